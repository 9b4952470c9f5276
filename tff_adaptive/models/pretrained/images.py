"""ResNet, ViT and DINOv2: from an image's pixels, 0 to 1, to one vector."""

from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from tff_adaptive.models.pretrained.attention import attention
from tff_adaptive.models.pretrained.weights import Weights, dense, frozen, looked_up, positions

layers = tf.keras.layers
NAME = "pretrained_image_encoder"
# A ResNet takes any size, and enlarging small images any further only costs time.
_LEAST_SIDE, _MOST_ENLARGEMENT = 128, 4
_VIT = ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense")
_DINOV2 = ("norm1", "norm2", "mlp.fc1", "mlp.fc2")


def encoded(weights: Weights, images: Any, rank: int) -> Any:
    """Returns a vector of norm 1 for each image."""
    pixels = layers.Input(images.shape[1:])
    if weights.encoder.kind != "resnet":
        features = _transformer(weights, _scaled(weights, pixels), rank)
    elif rank:
        raise weights.encoder.refusal("--lora_rank adapts attention layers, and a resnet has none")
    else:
        features = _resnet(weights, _scaled(weights, pixels))
    return tf.keras.Model(pixels, layers.UnitNormalization()(features), name=NAME)(images)


def _scaled(weights: Weights, x: Any) -> Any:
    """Gives the whole image the size and the scale that the encoder was trained on."""
    encoder, channels = weights.encoder, weights.config.get("num_channels", 3)
    if not (processor := encoder.settings("preprocessor_config.json")):
        raise encoder.refusal("it has no preprocessor_config.json to say how it scales images")
    if x.shape[-1] not in (1, channels):
        raise encoder.refusal(f"it takes {channels} channels, and the images have {x.shape[-1]}")
    size = processor.get("do_center_crop") and processor.get("crop_size")
    size = size or processor.get("size", 224)
    if encoder.kind == "vit":
        size = weights.config.get("image_size", 224)
    if isinstance(size, dict):
        size = [size.get(side) or size["shortest_edge"] for side in ("height", "width")]
    if encoder.kind == "resnet":
        size = np.minimum(size, max(_LEAST_SIDE, _MOST_ENLARGEMENT * max(x.shape[1:3])))
    height, width = np.broadcast_to(size, 2).tolist()
    # Keras's Resizing differs from Pillow's, and between backends. A product is the same anywhere.
    if x.shape[1:3] != (height, width):
        x = layers.Permute((3, 1, 2))(x)
        for new, order in [(width, (1, 3, 2)), (height, (3, 2, 1))]:
            matrix = _resizing(x.shape[-1], new, processor.get("resample", 2))
            x = layers.Permute(order)(dense(x, matrix))
    if x.shape[-1] < channels:
        x = layers.Concatenate()([x] * channels)
    gain = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", 1) else 1)
    given = processor if processor.get("do_normalize", True) else {"image_mean": 0, "image_std": 1}
    mean, spread = (np.array(given.get(name, 0.5), float) for name in ("image_mean", "image_std"))
    return layers.Rescaling((gain / spread).tolist(), (-mean / spread).tolist())(x)


def _resizing(old: int, new: int, method: int) -> np.ndarray:
    """Returns the matrix that resizes a row of pixels as Pillow does."""
    return np.asarray(Image.fromarray(np.eye(old, dtype=np.float32)).resize((new, old), method))


def _resnet(weights: Weights, x: Any) -> Any:
    config, activation = weights.config, weights.activation("relu")

    def convolved(name: str, x: Any, stride: int = 1, activation: str | None = None) -> Any:
        """The batch normalization that follows is folded into the kernel."""
        kernel = weights.kernel(f"{name}.convolution")
        parts = ("weight", "bias", "running_mean", "running_var")
        gain, bias, mean, variance = (weights[f"{name}.normalization.{part}"] for part in parts)
        gain, size = gain / np.sqrt(variance + 1e-5), len(kernel)
        if stride > 1 and size > 1:  # Keras would pad one side more.
            x = layers.ZeroPadding2D(size // 2)(x)
        options = frozen(kernel * gain, bias - mean * gain) | {"activation": activation}
        padding = "same" if stride == 1 else "valid"
        return layers.Conv2D(len(gain), size, stride, padding, **options)(x)

    x = convolved("embedder.embedder", x, 2, activation)
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    is_basic = config.get("layer_type") == "basic"
    striding = 0 if is_basic or config.get("downsample_in_bottleneck") else 1
    for stage, depth in enumerate(config.get("depths", (3, 4, 6, 3))):
        for i in range(depth):
            block, count = f"encoder.stages.{stage}.layers.{i}", 2 if is_basic else 3
            stride = 2 if not i and (stage or config.get("downsample_in_first_stage")) else 1
            y = x
            for n in range(count):
                own = activation if n < count - 1 else None
                y = convolved(f"{block}.layer.{n}", y, stride if n == striding else 1, own)
            if stride > 1 or y.shape[-1] != x.shape[-1]:
                x = convolved(f"{block}.shortcut", x, stride)
            x = layers.Activation(activation)(layers.Add()([y, x]))
    return layers.GlobalAveragePooling2D()(x)


def _transformer(weights: Weights, x: Any, rank: int) -> Any:
    """Returns the last state of the class token."""
    if weights.config.get("use_swiglu_ffn"):
        raise weights.encoder.refusal("it has SwiGLU layers")
    name = "embeddings.patch_embeddings.projection"
    kernel = weights.kernel(name)
    patch, width = kernel.shape[:2], kernel.shape[3]
    x = layers.Conv2D(width, patch, patch, **frozen(kernel, weights[f"{name}.bias"]))(x)
    table = _positions(weights, *x.shape[1:3])
    x = layers.ZeroPadding1D((1, 0))(layers.Reshape((-1, width))(x))
    places = positions(layers.Flatten()(dense(x, np.zeros((width, 1)))))
    x = layers.Add()([x, looked_up(table, places)])

    is_vit = weights.encoder.kind == "vit"
    for i in range(weights.config.get("num_hidden_layers", 12)):
        block = f"encoder.layer.{i}"
        before, after, up, down = (f"{block}.{name}" for name in (_VIT if is_vit else _DINOV2))
        gains = [1 if is_vit else weights[f"{block}.layer_scale{n}.lambda1"] for n in (1, 2)]
        three = [f"{block}.attention.attention.{name}" for name in ("query", "key", "value")]
        attended = attention(weights, weights.normalized(before, x), three, rank)
        x = layers.Add()([x, weights.dense(f"{block}.attention.output.dense", attended, gains[0])])
        hidden = weights.dense(up, weights.normalized(after, x), 1, weights.activation("gelu"))
        x = layers.Add()([x, weights.dense(down, hidden, gains[1])])
    first = layers.Flatten()(layers.Cropping1D((0, len(table) - 1))(x))
    return weights.normalized("layernorm", first)


def _positions(weights: Weights, rows: int, columns: int) -> np.ndarray:
    """Returns what is added to the patches of such a grid, after the whole class token."""
    table = weights["embeddings.position_embeddings"][0]
    first, grid = table[:1] + weights["embeddings.cls_token"][0], table[1:]
    if len(grid) != rows * columns:
        side = round(len(grid) ** 0.5)
        down, across = _bicubic(side, rows), _bicubic(side, columns)
        grid = np.einsum(
            "ai,bj,ijc->abc", down, across, grid.reshape(side, side, -1), optimize=True
        )
    return np.concatenate([first, grid.reshape(rows * columns, -1)])


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns the matrix of PyTorch's bicubic interpolation, which DINOv2 learned with."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    t, a = np.abs(centres[:, None] - np.arange(-2, old + 2)), -0.75
    near, far = ((a + 2) * t - a - 3) * t * t + 1, a * (((t - 5) * t + 8) * t - 4)
    taps = np.select([t <= 1, t < 2], [near, far])
    return taps @ np.eye(old)[np.clip(np.arange(-2, old + 2), 0, old - 1)]
