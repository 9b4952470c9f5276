"""The built-in models. Each takes `(input_shape, num_classes)` and gives logits.

They hold only stock layers, so that a saved model loads in plain Keras.
"""

import tensorflow as tf

from tff_adaptive.errors import UserError
from tff_adaptive.models import fixed_features

layers = tf.keras.layers
Shape = tuple[int, ...]
_CENTRING = "centre_pixels"


def uncentred_mlp(input_shape: Shape, num_classes: int) -> tf.keras.Model:
    """Two hidden layers of 200 units on the raw input, as in TFF's tutorials."""
    return _mlp([layers.Input(input_shape)], num_classes)


def centred_mlp(input_shape: Shape, num_classes: int) -> tf.keras.Model:
    """`uncentred_mlp` on centred pixels, which is what `--model=mlp` gives for images.

    Noise on a first-layer weight counts in proportion to its input, so a white background of ones
    would collect the most noise and tell the least.
    """
    return _mlp([layers.Input(input_shape), _centring(input_shape)], num_classes)


def _mlp(inputs: list[tf.keras.layers.Layer], num_classes: int) -> tf.keras.Model:
    hidden = [layers.Dense(200, "relu") for _ in range(2)]
    stack = [*inputs, layers.Flatten(), *hidden, layers.Dense(num_classes)]
    return tf.keras.Sequential(stack, name="mlp")


def colour_cnn(input_shape: Shape, num_classes: int) -> tf.keras.Model:
    """A CNN for private training on photographs, with under 27,000 weights for ten classes.

    Group normalization keeps activations in scale as noise lengthens the weights.
    """
    _require_images("colour_cnn", input_shape, 8)
    stack = [layers.Input(input_shape), _centring(input_shape)]
    if (shrink := min(input_shape[:2]) // 32) > 1:
        stack.append(layers.AveragePooling2D(shrink))
    for filters in (16, 32, 48):
        stack += [
            layers.Conv2D(filters, 3, padding="same", use_bias=False),
            layers.MaxPool2D(),
            layers.GroupNormalization(4),
            layers.Activation("tanh"),
        ]
    model = tf.keras.Sequential(stack, name="colour_cnn")
    model.add(
        layers.AveragePooling2D([-(-side // 4) for side in model.output_shape[1:3]], padding="same")
    )
    model.add(layers.Flatten())
    model.add(layers.Dense(num_classes, kernel_initializer="zeros"))
    return model


def normalized_cnn(input_shape: Shape, num_classes: int) -> tf.keras.Model:
    """A CNN for private training on handwriting, in which every layer is learned.

    Each convolution's output is normalized, so noise that lengthens the filters leaves the
    activations in scale. Characters are small and central, so it drops a seventh of the image on
    each side, and reads the rest at full resolution.
    """
    _require_images("normalized_cnn", input_shape, 12)
    margins = [(side // 7,) * 2 for side in input_shape[:2]]
    stack = [layers.Input(input_shape), layers.Cropping2D(margins), _centring(input_shape)]
    for filters, size, padding, window in ((32, 5, "valid", 2), (64, 3, "same", 3)):
        stack += [
            layers.Conv2D(filters, size, padding=padding, use_bias=False),
            layers.MaxPool2D(window, 2),
            layers.LayerNormalization(axis=[1, 2, 3], center=False, scale=False),
            layers.ReLU(),
        ]
    stack += [layers.Flatten(), layers.Dense(num_classes, kernel_initializer="zeros")]
    return tf.keras.Sequential(stack, name="normalized_cnn")


def centres_pixels(model: tf.keras.Model) -> bool:
    """Whether a model begins as `centred_mlp` does."""
    return any(layer.name == _CENTRING for layer in model.layers)


def _centring(input_shape: Shape) -> tf.keras.layers.Layer:
    """Centres pixels by constants, since statistics of the data would cost privacy."""
    if input_shape == (28, 28, 1):  # Handwriting: the white background becomes zero.
        return layers.Rescaling(-4.0, 4.0, name=_CENTRING)
    return layers.Rescaling(4.0, -2.0, name=_CENTRING)


def cnn(input_shape: Shape, num_classes: int) -> tf.keras.Model:
    """The dropout CNN of Reddi et al. 2021: 1.2 million weights on EMNIST."""
    _require_images("cnn", input_shape, 6)
    stack = [
        layers.Input(input_shape),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Dropout(0.25),
        layers.Flatten(),
        layers.Dense(128, "relu"),
        layers.Dropout(0.5),
        layers.Dense(num_classes),
    ]
    return tf.keras.Sequential(stack, name="cnn")


def cnn_1d(input_shape: Shape, num_classes: int) -> tf.keras.Model:
    """A small CNN for series of shape `(steps, channels)`, such as windows of sensor readings."""
    if len(input_shape) != 2:
        raise UserError(
            f"--model=cnn_1d needs examples of shape (steps, channels), and these have the shape "
            f"{input_shape}. Use --model=mlp or a model of your own."
        )
    stack = [
        layers.Input(input_shape),
        layers.Conv1D(16, 5, padding="same", activation="tanh"),
        layers.Conv1D(32, 5, 2, "same", activation="tanh"),
        # Pooling to at most eight steps keeps their order, and the weights few at any length.
        layers.AveragePooling1D(-(-input_shape[0] // 16), padding="same"),
        layers.Flatten(),
        layers.Dense(num_classes),
    ]
    return tf.keras.Sequential(stack, name="cnn_1d")


def small_cnn(input_shape: Shape, num_classes: int) -> tf.keras.Model:
    """A CNN for private training, where every weight takes its share of the noise."""
    _require_images("small_cnn", input_shape, 26)
    stack = [
        layers.Input(input_shape),
        layers.Rescaling(-1 / 0.16, (1 - 0.036) / 0.16),
        layers.Conv2D(16, 8, 2, "same", activation="tanh"),
        layers.MaxPool2D(2, 1),
        layers.Conv2D(32, 4, 2, activation="tanh"),
        layers.MaxPool2D(2, 1),
        layers.Flatten(),
        layers.Dense(32, "tanh"),
        layers.Dense(num_classes),
    ]
    return tf.keras.Sequential(stack, name="small_cnn")


def fixed_cnn(input_shape: Shape, num_classes: int) -> tf.keras.Model:
    """A linear classifier on fixed features of handwriting: only its last layer is trained.

    Images become grey and 28x28 first, so for photographs train a CNN instead.
    """
    _require_images("fixed_cnn", input_shape, 4)
    images = layers.Input(input_shape)
    # The loss is convex, so a random start would only be noise to unlearn.
    head = layers.Dense(num_classes, kernel_initializer="zeros", name="logits")
    return tf.keras.Model(images, head(fixed_features.character_features(images)), name="fixed_cnn")


def _require_images(name: str, shape: Shape, smallest: int) -> None:
    if len(shape) != 3 or min(shape[:2]) < smallest:
        raise UserError(
            f"--model={name} needs images of at least {smallest}x{smallest}, and the examples have "
            f"the shape {shape}. Use --model=mlp or a model of your own."
        )
