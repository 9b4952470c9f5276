"""Every use of Keras's private API. `tests/test_keras_internals.py` fails if one changes."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf


def all_layers(model: tf.keras.layers.Layer) -> list[tf.keras.layers.Layer]:
    """Returns `model` and the layers inside it, at any depth, in the order of their making."""
    return list(model._flatten_layers())


def own_weights(layer: tf.keras.layers.Layer) -> list[tf.Variable]:
    """Returns a layer's weights without its sublayers', in an order that freezing leaves alone."""
    return [*layer._trainable_weights, *layer._non_trainable_weights]


def calls_in_order(model: tf.keras.layers.Layer) -> list[Any] | None:
    """Returns the nodes of a functional or sequential model, each after those that feed it."""
    if not getattr(model, "_is_graph_network", False):
        return None
    by_depth = model._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def is_random(layer: tf.keras.layers.Layer) -> bool:
    """Whether the layer itself is of a kind that can draw random numbers, as dropout is."""
    return hasattr(layer, "_random_generator")


def has_mask(tensor: Any) -> bool:
    """Whether a mask of padded steps travels with a tensor of a functional model."""
    return getattr(tensor, "_keras_mask", None) is not None


def has_input_losses(model: tf.keras.Model) -> bool:
    """Whether the model's last call added any loss beside its weights' regularizers."""
    return len(model.losses) > sum(len(layer._callable_losses) for layer in all_layers(model))


def logits_behind(probabilities: tf.Tensor) -> tf.Tensor | None:
    """Returns the input of the Keras softmax or sigmoid that gave this tensor, if one did."""
    return getattr(probabilities, "_keras_logits", None)


def forget_global_seed() -> None:
    """Undoes Keras's part of `set_random_seed`."""
    sys.modules["keras.src.backend"]._SEED_GENERATOR.generator = None


def build_optimizer(optimizer: Any, variables: Sequence[tf.Variable]) -> None:
    """Creates the state of a current or a legacy optimizer."""
    if isinstance(optimizer, tf.keras.optimizers.legacy.Optimizer):
        optimizer._create_all_weights(variables)
    else:
        optimizer.build(variables)


class OptimizerBase(tf.keras.optimizers.Optimizer):
    """What a subclass needs of Keras's optimizer. It must apply weight decay itself."""

    def _set_first_learning_rate(self, learning_rate: Any) -> None:
        self._learning_rate = self._build_learning_rate(learning_rate)

    def _serialized_learning_rate(self) -> Any:
        return self._serialize_hyperparameter(self._learning_rate)

    def _is_first_build(self) -> bool:
        is_first, self._built = not getattr(self, "_built", False), True
        return is_first

    def _position_of(self, variable: tf.Variable) -> int:
        return self._index_dict[self._var_key(variable)]

    def _decays(self, variable: tf.Variable) -> bool:
        return self._use_weight_decay(variable)

    def _apply_weight_decay(self, variables: Sequence[tf.Variable]) -> None:
        pass


@contextlib.contextmanager
def drawing_from(
    model: tf.keras.Model, next_seed: Callable[[], tf.Tensor], dropout: Callable[..., tf.Tensor]
) -> Iterator[None]:
    """Within the block, the model's random layers are stateless and take their seeds from here."""
    keyed = {"_rng_type": "stateless", "make_seed_for_stateless_op": next_seed, "dropout": dropout}
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if is_random(layer):
                stack.enter_context(with_attributes(layer._random_generator, _built=True, **keyed))
        yield


@contextlib.contextmanager
def with_stored_statistics(model: tf.keras.Model) -> Iterator[None]:
    """Within the block, the model's batch normalisation acts as in inference."""
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if isinstance(layer, tf.keras.layers.BatchNormalization):
                stack.enter_context(with_attributes(layer, _get_training_value=lambda _: False))
        yield


@contextlib.contextmanager
def with_calls(
    model: tf.keras.Model, call_for: Callable[[tf.keras.layers.Layer], Callable[..., Any] | None]
) -> Iterator[None]:
    """Within the block, each layer for which `call_for` gives a function has it as its `call`."""
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if call := call_for(layer):
                stack.enter_context(with_attributes(layer, call=call))
        yield


@contextlib.contextmanager
def without_cudnn_twins() -> Iterator[None]:
    """Within the block, and if there is no GPU, an LSTM or GRU is traced for the CPU alone.

    Keras would also trace cuDNN's version and its gradient, in case Grappler wants to swap them.
    """
    skipped = {} if tf.config.get_visible_devices("GPU") else {"function_register": _nothing}
    with with_attributes(sys.modules["keras.src.layers.rnn.gru_lstm_utils"], **skipped):
        yield


def _nothing(*_: Any, **__: Any) -> None:
    pass


@contextlib.contextmanager
def with_attributes(target: object, **attributes: Any) -> Iterator[None]:
    """Within the block, `target` has these attributes, of which Keras tracks none."""
    before = {name: vars(target)[name] for name in attributes if name in vars(target)}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(target)[name]
        vars(target).update(before)


def set_call(layer: tf.keras.layers.Layer, call: Callable[..., Any]) -> None:
    """Gives one layer another `call`, which Keras neither tracks nor saves."""
    vars(layer)["call"] = call


def ends_of(model: tf.keras.Model) -> tuple[Any, Any]:
    """Returns a functional model's own inputs and outputs, in the structures that it was given."""
    return model._nested_inputs, model._nested_outputs
