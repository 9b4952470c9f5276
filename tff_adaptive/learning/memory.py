"""An algorithm's state, on the server and on each client, and its second sum."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import limits
from tff_adaptive.errors import UserError
from tff_adaptive.learning import kept, parts
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.parts import Client, Server, Tensors
from tff_adaptive.privacy.plan import PrivacyPlan

OrderedDict = collections.OrderedDict


class Memory:
    """Carries an algorithm's states through a round. In the process's state they are flat lists.

    Args:
      specs: Of the trainable weights.

    Attributes:
      shapes: The states as the algorithm structures them, with a `TensorSpec` for each tensor.
    """

    def __init__(self, algorithm: Algorithm, specs: Sequence[tf.TensorSpec]) -> None:
        self._algorithm, self._specs = algorithm, list(specs)
        self.shapes = parts.state_shapes(algorithm, specs)

    # Sizes.

    @property
    def numbers_uploaded(self) -> int:
        sums = 2 if self._algorithm.second_sum else 1
        return sums * sum(spec.shape.num_elements() for spec in self._specs)

    @property
    def bytes_broadcast(self) -> int:
        return _bytes(self.shapes.broadcast)

    def check_size(self, plan: PrivacyPlan) -> None:
        """Refuses a run whose clients would keep more than a sixth of the memory.

        A round and a checkpoint each copy the table.
        """
        clients = min(plan.population, plan.rounds * plan.clients_per_round)
        size, limit = clients * _bytes(self.shapes.client), limits.memory() // 6
        if size > limit:
            raise UserError(
                f"This algorithm keeps {size / 1e9:,.1f} GB for the {clients:,} clients that may "
                f"take part, and the limit is {limit / 1e9:,.1f} GB, a sixth of the memory. Use a "
                "smaller model, or fewer --rounds or --clients_per_round."
            )

    # On the server.

    def initial(self, optimizer: Sequence[tf.TensorSpec] | None = None) -> dict[str, Any]:
        """Returns entries of the clients' slot. A row begins with what `optimizer` describes."""
        entries = {}
        if self._algorithm.next_server_state:
            zeros = [tf.zeros(spec.shape, spec.dtype) for spec in self._specs]
            state = parts.first_state(self._algorithm, "initial_server_state", zeros)
            entries["server"] = tf.nest.flatten(state)
        if self._algorithm.next_client_state or optimizer is not None:
            entries["kept"] = kept.empty([*(optimizer or ()), *tf.nest.flatten(self.shapes.client)])
        return entries

    def for_clients(self, state: Any) -> Any:
        """Returns the clients' slot, with only that part of the server's state that is sent."""
        if "server" not in state:
            return state
        whole = tf.nest.pack_sequence_as(self.shapes.server, list(state["server"]))
        return OrderedDict(state, server=tf.nest.flatten(parts.broadcast(self._algorithm, whole)))

    def after_round(self, state: Any, update: Any, second: Any, fraction: tf.Tensor) -> Any:
        """Returns the clients' slot with the server's next state, from the noised means."""
        whole = tf.nest.pack_sequence_as(self.shapes.server, list(state["server"]))
        server = Server(tf.nest.flatten(update), tf.nest.flatten(second), fraction)
        new = parts.next_state(self._algorithm, "next_server_state", whole, server)
        return OrderedDict(state, server=new)

    # On a client.

    def recall(
        self, sent: Any, client: Any, weights: Tensors, optimizer: Sequence[tf.Tensor] = ()
    ) -> tuple[dict[str, Any], Tensors]:
        """Returns the states as fields of a `Client`, and what the client's optimizer has saved."""
        fields, saved = {}, list(optimizer)
        if "server" in sent:
            broadcast = list(sent["server"])
            fields["server_state"] = tf.nest.pack_sequence_as(self.shapes.broadcast, broadcast)
        if "kept" in sent:
            first = parts.first_state(self._algorithm, "initial_client_state", weights)
            found = kept.row(sent["kept"], client, [*saved, *tf.nest.flatten(first)])
            saved, own = found[: len(saved)], found[len(saved) :]
            fields["state"] = tf.nest.pack_sequence_as(self.shapes.client, own)
        return fields, saved

    def conclude(self, update: Tensors, client: Client, clips: bool) -> tuple[Tensors, Tensors]:
        """Returns the client's term of the second sum and its next state, which may be empty."""
        second = parts.second_sum(self._algorithm, client)
        if not self._algorithm.next_client_state:
            return second, []
        if clips:
            norm = tf.linalg.global_norm([tf.cast(t, tf.float32) for t in (*update, *second)])
            client = dataclasses.replace(client, clip_factor=tf.minimum(client.clip_norm / norm, 1))
        return second, parts.next_state(self._algorithm, "next_client_state", client.state, client)

    # The message. One clip and one noise cover both sums, which makes them one sampled release.

    def message_type(self, update_type: tff.Type) -> tff.Type:
        return tff.to_type((update_type,) * 2) if self._algorithm.second_sum else update_type

    def message(self, like: Any, update: Tensors, second: Tensors) -> Any:
        packed = [tf.nest.pack_sequence_as(like, each) for each in (update, second) if each]
        return tuple(packed) if second else packed[0]


def _bytes(specs: Any) -> int:
    return sum(spec.shape.num_elements() * spec.dtype.size for spec in tf.nest.flatten(specs))


def check(algorithm: Algorithm, plan: PrivacyPlan | None, clients_are_numbered: bool) -> None:
    """Refuses state where it has no privacy argument, or nowhere to live."""
    if algorithm.has_state and algorithm.aggregator is not None:
        raise UserError(
            "An algorithm with state or a second sum needs the private aggregator. Leave out its "
            "own aggregator, and --client_weighting=examples."
        )
    if plan is not None and plan.trust.silos_share_noise:
        if algorithm.next_client_state or algorithm.second_sum:
            raise UserError(
                f"Under --noise_at={plan.noise_at} a silo takes no step of its own, and what it "
                "learned from its rows would have no noise. So it can keep no state and send no "
                "second sum, as this algorithm does. Use --noise_at=client."
            )
    elif algorithm.next_client_state:
        if not clients_are_numbered:
            raise UserError(
                "This algorithm keeps state on each client, and a dataset does not say which "
                "client it is. Run it with tff_adaptive.train, or with a plan for silos."
            )
        if (
            plan is not None
            and plan.is_private
            and not (plan.silos or plan.sampler.allows_client_state)
        ):
            how = f"--sampling={plan.sampling}" + " with --quorum" * (plan.quorum is not None)
            raise UserError(
                f"This algorithm keeps state on each client. Under {how}, that state could reveal "
                "who was sampled before, which the guarantee does not cover. Use "
                "--sampling=poisson without --quorum, or --sampling=min_separation."
            )
