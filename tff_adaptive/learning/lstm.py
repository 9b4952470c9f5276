"""Keras's LSTM in stock TensorFlow ops, arranged for a client's small batches.

Keras multiplies by the input kernel in every time step, and adds up both kernels' gradients step
by step. With a batch of a few examples, those passes over the weights take most of the time. Here
the loops hold only the recurrence, and the rest is one product over all steps.

This graph is part of a model's fingerprint, so a change to it needs a way to resume stored runs.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Tensors = tuple[tf.Tensor, ...]


def faster_call(layer: tf.keras.layers.Layer) -> Callable[..., Any] | None:
    """Returns what can stand in for the `call` of an ordinary LSTM. None for any other layer."""
    if type(layer) is not tf.keras.layers.LSTM or not _is_ordinary(layer):
        return None
    original, cell = layer.call, layer.cell

    def call(inputs: Any, mask: Any = None, training: Any = None, initial_state: Any = None) -> Any:
        if mask is not None or initial_state is not None or not isinstance(inputs, tf.Tensor):
            return original(inputs, mask=mask, training=training, initial_state=initial_state)
        steps = tf.transpose(inputs[:, ::-1] if layer.go_backwards else inputs, [1, 0, 2])
        driven = tf.nn.bias_add(_rows(steps) @ cell.kernel, cell.bias)
        driven = tf.reshape(driven, [tf.shape(steps)[0], tf.shape(steps)[1], 4 * layer.units])
        outputs = _recurrence(driven, tf.convert_to_tensor(cell.recurrent_kernel))
        outputs.set_shape([*steps.shape[:2], layer.units])
        return tf.transpose(outputs, [1, 0, 2]) if layer.return_sequences else outputs[-1]

    return call


def _is_ordinary(layer: tf.keras.layers.LSTM) -> bool:
    activations = tf.keras.activations
    return (
        (layer.activation, layer.recurrent_activation) == (activations.tanh, activations.sigmoid)
        and layer.use_bias
        and layer.compute_dtype == layer.dtype
        and not (layer.dropout or layer.recurrent_dropout)
        and not (layer.stateful or layer.return_state or layer.time_major)
    )


@tf.custom_gradient
def _recurrence(driven: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Tensors]]:
    """Returns each step's output. `driven` has the inputs' part of the gates, with time first."""
    states = _replaceable(_states, "lstm")(driven, kernel)
    h = states[0]

    def gradient(upstream: tf.Tensor) -> Tensors:
        gates = _replaceable(_gate_gradients, "lstm_gradient")(upstream, kernel, states)
        return gates, tf.matmul(_rows(h[:-1]), _rows(gates[1:]), transpose_a=True)

    return h, gradient


def _replaceable(function: Callable[..., tf.Tensor], kernel: str) -> Any:
    """Marks a function as one for which runtime/native/c/lstm.c has a kernel."""
    return tf.function(function, autograph=False, experimental_implements=f"tff_adaptive_{kernel}")


def _states(driven: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Returns the outputs and six more tensors that the gradient needs, stacked."""
    length, units = tf.shape(driven)[0], kernel.shape[0]
    zeros = tf.zeros([tf.shape(driven)[1], units], driven.dtype)

    def step(t: tf.Tensor, h: tf.Tensor, c: tf.Tensor) -> tuple[Tensors, Tensors]:
        i, f, g, o = tf.split(tf.gather(driven, t) + h @ kernel, 4, 1)
        i, f, g, o = tf.sigmoid(i), tf.sigmoid(f), tf.tanh(g), tf.sigmoid(o)
        kept = f * c
        c = kept + i * g
        squashed = tf.tanh(c)
        h = o * squashed
        return (h, c), (h, i, f, g, o, kept, squashed)

    return tf.stack(_scan(step, length, (zeros, zeros), [units] * 7))


def _gate_gradients(upstream: tf.Tensor, kernel: tf.Tensor, states: tf.Tensor) -> tf.Tensor:
    """Returns the gradient by `driven`, from the gradient by the outputs."""
    h, i, f, g, o, kept, squashed = tf.unstack(states, 7)
    added, zeros = i * g, tf.zeros(tf.shape(h)[1:], h.dtype)
    # The derivatives of the cell by the first three gates' inputs, and of h by the fourth's.
    slopes = tf.concat([added * (1 - i), kept * (1 - f), i - added * g, h * (1 - o)], 2)
    h_by_c, transposed = o - h * squashed, tf.transpose(kernel)

    def step(t: tf.Tensor, dh: tf.Tensor, dc: tf.Tensor) -> tuple[Tensors, Tensors]:
        dh += tf.gather(upstream, t)
        dc += dh * tf.gather(h_by_c, t)
        gates = tf.concat([dc, dc, dc, dh], 1) * tf.gather(slopes, t)
        return (gates @ transposed, dc * tf.gather(f, t)), (gates,)

    return _scan(step, tf.shape(h)[0], (zeros, zeros), [kernel.shape[1]], reverse=True)[0]


def _scan(
    step: Callable[..., tuple[Tensors, Tensors]],
    length: tf.Tensor,
    state: Tensors,
    widths: list[int],
    reverse: bool = False,
) -> list[tf.Tensor]:
    """Runs `step(t, *state) -> (state, rows)` and stacks its rows. `tf.scan` would stack states."""

    def body(done: tf.Tensor, state: Tensors, arrays: list[tf.TensorArray]) -> Any:
        t = length - 1 - done if reverse else done
        state, rows = step(t, *state)
        return done + 1, state, [a.write(t, row) for a, row in zip(arrays, rows, strict=True)]

    arrays = [tf.TensorArray(state[0].dtype, length, element_shape=[None, n]) for n in widths]
    _, _, arrays = tf.while_loop(lambda done, *_: done < length, body, (0, state, arrays))
    return [array.stack() for array in arrays]


def _rows(steps: tf.Tensor) -> tf.Tensor:
    return tf.reshape(steps, [-1, steps.shape[-1]])
