"""The interface for an algorithm: what a client does before the clip, and the server after it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tff_adaptive.errors import UserError

if TYPE_CHECKING:
    import tensorflow_federated as tff

PARTS = ("client_penalty", "gradient_transform", "update_transform", "client_scalars")


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """A federated algorithm, as the parts in which it differs from the flags' choices.

    FedProx, for example, adds `mu / 2 * ||w - w0||^2` to each client's loss:

    >>> import tensorflow as tf
    >>> def proximal(weights, broadcast_weights):
    ...     pairs = zip(weights, broadcast_weights)
    ...     return 0.01 * tf.add_n([tf.nn.l2_loss(w - w0) for w, w0 in pairs])
    >>> fedprox = Algorithm(lambda: tf.keras.optimizers.SGD(0.05), client_penalty=proximal)

    Weights, gradients and updates are lists with a tensor for each trainable weight. The four
    client-side functions are traced once, so they use TensorFlow ops. Each may also take a keyword
    `client`, which has:

    - `weights` and `broadcast_weights`: the client's present weights, and those that it was sent;
    - `clip_norm`: this round's clip norm, which is infinite without clipping by a privacy plan;
    - `gradient_at(weights)`: the gradient of the loss, without the penalty, on the present batch,
      or after training on all of the client's examples;
    - `seed()`: a new seed for `tf.random.stateless_*`, so that random parts repeat.

    The guarantee holds with any of these parts but `aggregator`.

    Attributes:
      client_optimizer: A function that returns a new Keras optimizer, or a TFF optimizer.
      client_penalty: `(weights, broadcast_weights) -> scalar`, added to the loss.
      update_transform: `update -> update`, before the clip. As in TFF, an update is the broadcast
        weights minus the trained ones. One that is not finite or has another shape becomes zero.
      server_optimizer: A TFF optimizer, which takes the noised mean update as its gradient.
      aggregator: Any TFF aggregation factory, in place of the private one. There is then no
        guarantee. A weighted factory weighs clients by their number of examples.
      gradient_transform: `gradient -> gradient`, in every step, before the penalty's is added.
      client_scalars: `update -> {name: scalar}`, after `update_transform`. Their means over clients
        are logged as `client_<name>`, without noise.
    """

    client_optimizer: "Callable[[], Any] | tff.learning.optimizers.Optimizer | None" = None
    client_penalty: Callable[..., Any] | None = None
    update_transform: Callable[..., Any] | None = None
    server_optimizer: "tff.learning.optimizers.Optimizer | None" = None
    aggregator: Any = None
    gradient_transform: Callable[..., Any] | None = None
    client_scalars: Callable[..., Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        for name in PARTS:
            part = getattr(self, name)
            if part is not None and not callable(part):
                raise UserError(f"An Algorithm's {name} must be a function, not {part!r}.")
