import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive import Population, PrivacyPlan, train
from tff_adaptive.errors import UserError
from tff_adaptive.store.logs import read_log

layers = tf.keras.layers


def test_a_warm_start_on_the_same_clients_composes_epsilon(finished, small, tmp_path, write_table):
    noise = finished.summary["noise_multiplier"]
    flags = {"clients_per_round": 20, "noise_multiplier": noise, "server_learning_rate": 1e-9}
    flags |= {"rounds": 3, "initial_model": finished.output_dir, "algorithm": "fedavg"}
    flags["schema"] = "public"
    same = train(**flags, data=small["data"], output_dir=tmp_path / "same")
    plan = PrivacyPlan(population=60, clients_per_round=20, rounds=1, noise_multiplier=noise)
    assert same.summary["epsilon"] == pytest.approx(plan.epsilon_after(12 + 3), abs=1e-3)
    assert same.summary["test_accuracy"] == finished.summary["test_accuracy"]
    assert finished.output_dir.name in (tmp_path / "same" / "privacy.md").read_text()

    strangers = write_table(tmp_path / "others.npz", classes=4, seed=1, prefix="other")
    other = train(
        **flags, data=strangers, initial_model_clients="other", output_dir=tmp_path / "other"
    )
    assert other.summary["epsilon"] == plan.epsilon_after(3)
    body, _, head, _ = other.model.get_weights()
    np.testing.assert_allclose(body, finished.model.get_weights()[0], atol=1e-6)
    assert head.shape == (16, 4)


def in_float64(input_shape, num_classes):
    wide = layers.Dense(num_classes, dtype="float64", name="wide")
    return tf.keras.Sequential([tf.keras.Input(input_shape), wide])


def test_float64_weights_train_except_with_the_servers_momentum(small, tmp_path):
    flags = small | {"model": in_float64, "rounds": 1, "output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match=r"needs float32 weights, and wide/kernel:0 is float64"):
        train(**flags)
    trained = train(**flags | {"server_momentum": 0}).model.get_weights()[1]
    assert trained.dtype == np.float64 and trained.any()


def with_batch_norm(input_shape, num_classes):
    frozen = tf.keras.Sequential([layers.Dense(8), layers.BatchNormalization()])
    frozen.trainable = False
    nested = tf.keras.Sequential([tf.keras.Sequential([layers.BatchNormalization()])])
    stack = [tf.keras.Input(input_shape), frozen, nested, layers.Dense(num_classes)]
    return tf.keras.Sequential(stack)


def test_frozen_layers_and_batch_statistics_are_neither_changed_nor_uploaded(small, tmp_path):
    source = with_batch_norm((4,), 7)
    source.set_weights([weight + 0.25 for weight in source.get_weights()])
    source.save(tmp_path / "source.keras")
    flags = small | {"model": with_batch_norm, "clipping": "fixed", "rounds": 2}
    result = train(**flags, initial_model=tmp_path / "source.keras", output_dir=tmp_path / "run")

    saved = tf.keras.models.load_model(tmp_path / "run" / "model.keras")
    for before, after in zip(
        source.non_trainable_weights, saved.non_trainable_weights, strict=True
    ):
        np.testing.assert_array_equal(before, after)
    assert not np.array_equal(source.trainable_weights[0], saved.trainable_weights[0])
    clients = sum(line["clients"] for line in read_log(tmp_path / "run" / "metrics.jsonl"))
    assert result.summary["upload_bytes"] == clients * 4 * (8 + 8 + 8 * 3 + 3)


def test_a_subclassed_model_trains_and_resumes(small, tmp_path):
    class Net(tf.keras.Model):
        def __init__(self, classes):
            super().__init__()
            self.head = layers.Dense(classes, kernel_regularizer="l2")

        def call(self, x):
            return self.head(x)

    flags = small | {"model": lambda shape, classes: Net(classes), "output_dir": tmp_path}
    first = train(**flags).summary
    assert first["test_accuracy"] > 0.7
    assert train(**flags, resume=True).summary == first


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("cnn", "needs images"),
        ("no_such_module:build", "could not be imported"),
        ("missing.py:build", "no file"),
        ("json:nothing", "no function called nothing"),
        (lambda shape, classes: 3, "not a Keras model"),
        (lambda shape, classes: 1 / 0, r"ZeroDivisionError.*test_own_models.py, line"),
        (lambda shape, classes: tf.keras.Sequential([layers.Dense(9)]), "needs 3 logits"),
    ],
)
def test_an_unfit_model_is_explained_and_leaves_the_folder_free(small, tmp_path, model, message):
    with pytest.raises(ValueError, match=message):
        train(**small | {"model": model}, output_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_unfit_initial_model_is_explained(small, tmp_path):
    (tmp_path / "junk.keras").write_text("junk")
    with pytest.raises(ValueError, match=r"junk\.keras"):
        train(**small, initial_model=tmp_path / "junk.keras", output_dir=tmp_path / "run")
    stack = [tf.keras.Input((4,)), layers.Dense(5), layers.Dense(3)]
    tf.keras.Sequential(stack).save(tmp_path / "narrow.keras")
    with pytest.raises(ValueError, match="does not fit"):
        train(**small, initial_model=tmp_path / "narrow.keras", output_dir=tmp_path / "run")


def test_colour_images_of_another_size_train_with_the_defaults(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=1200)
    images = rng.integers(100, size=(1200, 6, 9, 3), dtype=np.uint8)
    images[np.arange(1200), :, :, labels] += 100
    people = Population.from_arrays(images, np.array(["red", "green", "blue"])[labels])
    result = train(data=people, noise_multiplier=0, rounds=8, seed=1, output_dir=tmp_path)
    assert result.model.input_shape == (None, 6, 9, 3)
    assert result.summary["test_accuracy"] > 0.95


def test_a_constrained_softmax_model_trains_from_a_saved_model(small, tmp_path):
    head = tf.keras.layers.Dense(
        3, "softmax", kernel_initializer="zeros", kernel_constraint="non_neg"
    )
    tf.keras.Sequential([tf.keras.Input((4,)), head]).save(tmp_path / "saved", save_format="tf")
    flags = {"model": "auto", "initial_model": tmp_path / "saved", "rounds": 4, "verbose": False}
    flags |= {"loss": "categorical_crossentropy", "metrics": ["CategoricalAccuracy"]}
    result = train(**small | flags, output_dir=tmp_path / "run")
    assert result.summary["test_categorical_accuracy"] == pytest.approx(
        result.summary["test_accuracy"]
    )
    assert result.summary["test_accuracy"] > result.summary["test_baseline_accuracy"]
    assert tf.keras.models.load_model(tmp_path / "run/model.keras").get_weights()[0].min() >= 0


def test_a_resume_refuses_a_layer_with_another_argument(small, tmp_path):
    def leaky(slope):
        def build(shape, classes):
            return tf.keras.Sequential(
                [tf.keras.layers.Dense(classes), tf.keras.layers.LeakyReLU(slope)]
            )

        return build

    flags = small | {"rounds": 1, "output_dir": tmp_path, "verbose": False}
    train(**flags | {"model": leaky(0.1)})
    with pytest.raises(ValueError, match=r"--model=.* has changed"):
        train(**flags | {"model": leaky(0.3)}, resume=True)


def test_recurrent_dropout_trains_and_acc_is_the_accuracy(small, tmp_path):
    def recurrent(shape, classes):
        stack = [layers.Reshape((-1, 1)), layers.LSTM(4, recurrent_dropout=0.1)]
        return tf.keras.Sequential([layers.Input(shape), *stack, layers.Dense(classes)])

    flags = small | {"model": recurrent, "rounds": 1, "algorithm": "fedavg", "metrics": "acc"}
    del flags["final_learning_rate"]
    result = train(**flags, output_dir=tmp_path / "run")
    assert result.model.get_weights()[-1].any() and 0 < result.summary["test_accuracy"] < 1


@pytest.mark.parametrize("method", ["train_step", "compute_loss"])
def test_a_model_that_trains_itself_is_refused(method, small, tmp_path):
    def own(shape, classes):
        x = layers.Input(shape)
        return type("Own", (tf.keras.Model,), {method: lambda *_: {}})(x, layers.Dense(classes)(x))

    with pytest.raises(UserError, match=f"its own {method}.*Algorithm"):
        train(**small | {"model": own}, output_dir=tmp_path / "run")
