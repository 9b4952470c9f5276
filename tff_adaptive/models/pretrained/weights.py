"""An encoder's safetensors files, as frozen Keras layers."""

import re
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.hub import Encoder

layers = tf.keras.layers
_RENAMED = {"gamma": "weight", "beta": "bias", "embeddings": "weight", "kernel": "weight"}
_RENAMED |= {"moving_mean": "running_mean", "moving_variance": "running_var"}
_PREFIX = re.compile(r"^(bert|dinov2|distilbert|mpnet|resnet|roberta|vit)\.")
_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "swish", "swish": "swish"}


class Weights:
    """Arrays under PyTorch's names, with kernels laid out as Keras has them."""

    def __init__(self, encoder: Encoder) -> None:
        import safetensors

        self.encoder, self.config = encoder, encoder.config
        self._arrays: dict[str, np.ndarray] = {}
        self._from_keras: set[str] = set()
        for path in encoder.weight_files():
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    for stored in file.keys():  # noqa: SIM118 (It is no mapping.)
                        self._add(stored, file.get_tensor(stored))
            except (safetensors.SafetensorError, TypeError) as error:
                raise encoder.refusal(f"its {path.name} cannot be read ({error})") from None

    def _add(self, stored: str, array: np.ndarray) -> None:
        *path, last = re.split(r"_\._|[./]+", stored.removesuffix(":0"))
        name = _PREFIX.sub("", ".".join([*path, _RENAMED.get(last, last)]))
        self._arrays[name] = array.astype(np.float32, copy=False)
        if last == "kernel":
            self._from_keras.add(name)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise self.encoder.refusal(f"its weights lack {name}, which a {self.encoder.kind} has")
        return self._arrays[name]

    def kernel(self, layer: str) -> np.ndarray:
        found = self[name := f"{layer}.weight"]
        return found if name in self._from_keras else found.transpose(*range(2, found.ndim), 1, 0)

    def activation(self, default: str) -> str:
        """Returns Keras's name of the activation in the configuration."""
        name = self.config.get("hidden_act", self.config.get("activation", default))
        if name not in _ACTIVATIONS:
            raise self.encoder.refusal(f"its activation is {name}, not {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def dense(self, layer: str, x: Any, gain: Any = 1.0, activation: str | None = None) -> Any:
        """Applies a linear layer, whose outputs are multiplied by `gain` before the activation."""
        kernel, name = self.kernel(layer), f"{layer}.bias"
        return dense(x, gain * kernel, gain * self[name] if name in self else None, activation)

    def normalized(self, layer: str, x: Any) -> Any:
        """Applies a layer normalization."""
        usual = 1e-6 if self.encoder.kind == "dinov2" else 1e-12
        values = [self[f"{layer}.weight"], self[f"{layer}.bias"]]
        epsilon = self.config.get("layer_norm_eps", usual)
        return layers.LayerNormalization(epsilon=epsilon, trainable=False, weights=values)(x)


def frozen(*arrays: np.ndarray | None) -> dict[str, Any]:
    """Returns the arguments of a layer that has this kernel and bias, and never changes them."""
    values = [array for array in arrays if array is not None]
    options = {"use_bias": len(values) > 1, "kernel_initializer": "zeros"}
    return options | {"trainable": False, "weights": values}


def dense(x: Any, kernel: np.ndarray, bias: Any = None, activation: str | None = None) -> Any:
    """Applies a frozen linear layer."""
    return layers.Dense(kernel.shape[1], activation, **frozen(kernel, bias))(x)


def looked_up(table: np.ndarray, rows: Any) -> Any:
    """Returns `table[rows]`."""
    table = table.astype(np.float32, copy=False)
    return layers.Embedding(*table.shape, "zeros", trainable=False, weights=[table])(rows)


def positions(x: Any) -> Any:
    """Returns 0, 1, 2 and so on for each row of `x`, which has one axis after the batch's."""
    return layers.Rescaling(0.0, list(range(x.shape[1])))(x)
