import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw

from tff_adaptive.errors import UserError
from tff_adaptive.models import architectures

EMNIST = (28, 28, 1)
STROKES = {
    "E": [(0.6, -1), (-0.6, -1), (-0.6, 0), (0.4, 0), (-0.6, 0), (-0.6, 1), (0.6, 1)],
    "H": [(-0.6, -1), (-0.6, 1), (-0.6, 0), (0.6, 0), (0.6, -1), (0.6, 1)],
    "O": [(-0.6, -1), (0.6, -1), (0.6, 1), (-0.6, 1), (-0.6, -1)],
    "Z": [(-0.6, -1), (0.6, -1), (-0.6, 1), (0.6, 1)],
}


def letters(radius=7, centre=(14, 14), slant=0.0, side=28):
    images = []
    for stroke in STROKES.values():
        image = Image.new("L", (224, 224), 255)
        points = np.array(stroke) @ [[1, 0], [slant, 1]] * radius + centre
        ImageDraw.Draw(image).line([tuple(p) for p in 8 * points], 0, round(1.8 * radius))
        images.append(np.asarray(image.resize((side, side), Image.Resampling.BOX)))
    return np.float32(images)[..., None] / 255


def features(model, images):
    return tf.keras.Model(model.input, model.get_layer("features").output)(images).numpy()


def cosines(first, second):
    flat = (x.reshape(len(x), -1) for x in (first, second))
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in flat)
    return first @ second.T


@pytest.fixture(scope="module")
def fixed():
    return architectures.fixed_cnn(EMNIST, 10)


@pytest.mark.parametrize(
    ("name", "classes", "weights"),
    [("uncentred_mlp", 10, 199_210), ("cnn", 62, 1_206_590), ("small_cnn", 10, 26_010)],
)
def test_published_models_have_their_published_sizes(name, classes, weights):
    assert getattr(architectures, name)(EMNIST, classes).count_params() == weights


@pytest.mark.parametrize("name", ["cnn", "small_cnn", "fixed_cnn"])
@pytest.mark.parametrize("shape", [(30,), (3, 28, 1)])
def test_cnns_refuse_tables_and_tiny_images(name, shape):
    with pytest.raises(UserError, match=f"--model={name} needs images.*--model=mlp"):
        getattr(architectures, name)(shape, 10)


def test_only_the_last_layer_is_trained(fixed):
    assert [tuple(w.shape) for w in fixed.trainable_weights] == [(536, 10), (10,)]


@pytest.mark.parametrize(
    "change", [{"centre": (10.5, 17)}, {"radius": 11}, {"slant": 0.4}, {"slant": -0.4}]
)
def test_features_ignore_place_size_and_slant(fixed, change):
    plain, changed = letters(), letters(**change)
    alike = cosines(features(fixed, plain), features(fixed, changed))
    assert np.diag(cosines(1 - plain, 1 - changed)).mean() < 0.7
    assert np.diag(alike).min() > 0.85
    assert list(alike.argmax(axis=0)) == [0, 1, 2, 3]


def test_size_features_grow_with_the_character(fixed):
    small, large = (features(fixed, letters(radius))[:, 512:528] for radius in (5, 9))
    assert (large > small).all()


def test_an_example_does_not_depend_on_its_batch(fixed):
    np.testing.assert_allclose(
        features(fixed, letters()[:1]), features(fixed, letters())[:1], atol=1e-3
    )


def test_blank_black_and_one_dot_images_have_bounded_features(fixed):
    images = np.ones((3, *EMNIST), np.float32)
    images[1] = images[2, 0, 0] = 0
    assert (np.linalg.norm(features(fixed, images), axis=1) < 19).all()


@pytest.mark.parametrize(("side", "channels"), [(56, 3), (20, 1)])
def test_other_sizes_and_colour_give_the_same_features(fixed, side, channels):
    model = architectures.fixed_cnn((side, side, channels), 4)
    found = features(model, np.repeat(letters(side=side), channels, axis=-1))
    assert np.diag(cosines(found, features(fixed, letters()))).min() > 0.9


def test_saved_model_is_stock_keras_and_loads_in_safe_mode(tmp_path):
    model = architectures.fixed_cnn(EMNIST, 4)
    kernel = features(model, letters()).T
    model.get_layer("logits").set_weights([kernel, np.zeros(4)])
    model.save(tmp_path / "model.keras")
    loaded = tf.keras.models.load_model(tmp_path / "model.keras", safe_mode=True)
    kinds = {type(layer).__name__ for layer in loaded.layers}
    assert "Lambda" not in kinds
    assert all(hasattr(tf.keras.layers, kind) for kind in kinds)
    assert len(loaded.trainable_weights) == 2
    np.testing.assert_allclose(loaded(letters()), kernel.T @ kernel, atol=1e-2)


def test_features_are_the_same_in_a_graph_as_tff_builds_it():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        model = architectures.fixed_cnn(EMNIST, 10)
        session.run(tf.compat.v1.global_variables_initializer())
        found = session.run(model.get_layer("features").output, {model.input: letters()})
    # Building in a graph switches Keras's layer classes to graph mode, until one is built eagerly.
    eager = architectures.fixed_cnn(EMNIST, 10)
    np.testing.assert_allclose(found, features(eager, letters()), atol=1e-3)
