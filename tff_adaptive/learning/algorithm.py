"""The interface for an algorithm: what a client does before the clip, and the server after it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tff_adaptive.errors import UserError

if TYPE_CHECKING:
    import tensorflow_federated as tff

PARTS = ("client_penalty", "gradient_transform", "update_transform", "client_scalars")
STATE_PARTS = (
    *("initial_server_state", "next_server_state", "broadcast", "second_sum"),
    *("initial_client_state", "next_client_state", "start_weights", "personal_weights"),
)
_NEEDS = {
    "initial_server_state": "next_server_state",
    "next_server_state": "initial_server_state",
    "broadcast": "next_server_state",
    "second_sum": "next_server_state",
    "initial_client_state": "next_client_state",
    "next_client_state": "initial_client_state",
    "personal_weights": "next_client_state",
}


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """A federated algorithm, as the parts in which it differs from the flags' choices.

    FedProx, for example, adds `mu / 2 * ||w - w0||^2` to each client's loss:

    >>> import tensorflow as tf
    >>> def proximal(weights, broadcast_weights):
    ...     pairs = zip(weights, broadcast_weights)
    ...     return 0.01 * tf.add_n([tf.nn.l2_loss(w - w0) for w, w0 in pairs])
    >>> fedprox = Algorithm(lambda: tf.keras.optimizers.SGD(0.05), client_penalty=proximal)

    Weights, gradients and updates are lists with a tensor for each trainable weight. The
    functions are traced once, so they use TensorFlow ops. The penalty, the transforms and the
    scalars may also take a keyword `client`, which has:

    - `weights` and `broadcast_weights`: the client's present weights, and those that it was sent;
    - `clip_norm`: this round's clip norm, which is infinite without clipping by a privacy plan;
    - `gradient_at(weights)`: the gradient of the loss, without the penalty, on the present batch,
      or after training on all of the client's examples;
    - `seed()`: a new seed for `tf.random.stateless_*`, so that random parts repeat;
    - `state` and `server_state`: what the client has kept, and what it was sent of the server's;
    - in `second_sum` and `next_client_state`, `mean_gradient`: the mean of the loss's gradients
      over this round's steps, which in a silo have had their noise;
    - in `next_client_state`, `clip_factor`: what the clip multiplies the client's message by.

    A state is any lists and dictionaries of tensors, and keeps its structure and shapes.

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
      initial_server_state: `zeros like the weights -> state`.
      next_server_state: `(state, server) -> state`, after the noise. `server` has `mean_update`,
        `second_mean`, and the `fraction` of the population that they are means over.
      broadcast: `state -> the part of it that clients are sent`. By default that is all.
      second_sum: `client -> a list like the weights`, after training. It is clipped and noised
        together with the update, so the two share the clip norm and cost one release.
      initial_client_state: `broadcast_weights -> state`, in a client's first round.
      next_client_state: `(state, client) -> state`, after training.
      start_weights: `client -> weights` to train from, in place of the broadcast ones.
      personal_weights: `a client's state -> weights`, by which that client is scored.
    """

    client_optimizer: "Callable[[], Any] | tff.learning.optimizers.Optimizer | None" = None
    client_penalty: Callable[..., Any] | None = None
    update_transform: Callable[..., Any] | None = None
    server_optimizer: "tff.learning.optimizers.Optimizer | None" = None
    aggregator: Any = None
    gradient_transform: Callable[..., Any] | None = None
    client_scalars: Callable[..., Mapping[str, Any]] | None = None
    initial_server_state: Callable[..., Any] | None = None
    next_server_state: Callable[..., Any] | None = None
    broadcast: Callable[..., Any] | None = None
    second_sum: Callable[..., Any] | None = None
    initial_client_state: Callable[..., Any] | None = None
    next_client_state: Callable[..., Any] | None = None
    start_weights: Callable[..., Any] | None = None
    personal_weights: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        for name, needed in _NEEDS.items():
            if getattr(self, name) is not None and getattr(self, needed) is None:
                raise UserError(f"An Algorithm with {name} also needs {needed}.")
        for name in (*PARTS, *STATE_PARTS):
            part = getattr(self, name)
            if part is not None and not callable(part):
                raise UserError(f"An Algorithm's {name} must be a function, not {part!r}.")

    @property
    def has_state(self) -> bool:
        return bool(self.next_server_state or self.next_client_state)

    @property
    def needs_mean_gradient(self) -> bool:
        return bool(self.second_sum or self.next_client_state)
