"""The private mean: clip and encode on each client, sum once, noise and divide on the server."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.aggregation import encoding, gaussian_noise, one_sum, secure_sum, vectors
from tff_adaptive.aggregation.codecs import Message, Round, codec_for
from tff_adaptive.privacy import queries
from tff_adaptive.privacy.graph_keys import fresh_key, split_key
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.settings import CLIP_NORM_RANGE

_KEY_TYPE = tff.TensorType(np.int64, [2])
TICKET_TYPE = tff.to_type(OrderedDict(key=_KEY_TYPE, asked=np.int32))


def build_private_aggregator(plan: PrivacyPlan) -> "PrivateMeanFactory":
    """Returns the aggregator that clips, compresses, sums and adds noise as `plan` says.

    The result is the noised sum over `plan.divisor`. Without privacy, it is the mean over the
    clients that reported, and zero if none did. An update whose norm is not finite counts as zero.
    An update of zero counts as neither clipped nor unclipped.

    The measurements have two parts. `private` is covered by the guarantee: `clip_norm`,
    `noise_stddev` (on the sum, or on each update with noise at the clients) and, with adaptive
    clipping, the noised `clipped_fraction`. `unprotected` is not: `clients`, the mean
    `update_norm` before clipping, the exact `clipped_fraction`, the count of `non_finite_updates`,
    and the round's `upload_bytes` and `entropy_coded_bytes`.

    With secure aggregation it needs a runtime that has secure sums. The in-process one does, and
    TFF's default worker does not.

    A plan pays for one sum in each round, so a round that uses it twice is refused. Aggregate a
    structure of both values instead.

    The state holds the key of the noise. Keep it secret, and never run two different cohorts from
    one state: they would get the same noise, which cancels in their difference. A loop that may go
    back to a saved state must draw the same cohorts again, by giving `plan.cohorts` a secret.

    With correlated noise the state also holds `noise_buffers`, which are as secret as the key, and
    `noise_stddev` is that of the independent noise before it is correlated. Call `next` exactly
    once for every round, even one without clients, and pass its state on whole.
    """
    return PrivateMeanFactory(plan)


def with_keys(state: Mapping[str, Any], noise_key: np.ndarray, public_key: np.ndarray) -> Any:
    """Returns the aggregator's state with these keys. Clients learn only `public_key`'s draws."""
    keys = {"noise_key": noise_key, "public_key": public_key}
    return OrderedDict(state, **{name: np.asarray(key, np.int64) for name, key in keys.items()})


class PrivateMeanFactory(tff.aggregators.UnweightedAggregationFactory):
    """See `build_private_aggregator`."""

    with_keys = staticmethod(with_keys)

    def __init__(self, plan: PrivacyPlan) -> None:
        if not isinstance(plan, PrivacyPlan):
            raise TypeError(f"Expected a PrivacyPlan, not {type(plan).__name__}.")
        self.plan = plan

    def create(self, value_type: tff.Type, keyed: bool = False) -> tff.templates.AggregationProcess:
        """Returns a process with `next(state, value)`. The server's noise follows from the state.

        Args:
          keyed: If false, clients draw fresh randomness at every call. If true, the process is
            repeatable and has `next(state, value, ticket)`. The last, of `TICKET_TYPE`, holds each
            client's secret key, which is new in each round, and the number of clients sampled.
        """
        return _process(_Steps(encoding.for_messages(self.plan), value_type), value_type, keyed)


class _Steps:
    """The TensorFlow parts of a round, in the order in which they run."""

    def __init__(self, plan: PrivacyPlan, value_type: tff.Type) -> None:
        self.plan = plan
        self.flattener = vectors.Flattener(value_type)
        self.codec = codec_for(plan, self.flattener.size)

    def initial_state(self) -> Any:
        # Two reads, because the key that clients see must tell nothing of the other.
        clip_norm = tf.constant(self.plan.clip_norm, tf.float32)
        state = OrderedDict(clip_norm=clip_norm, noise_key=fresh_key(), public_key=fresh_key())
        buffers = gaussian_noise.initial_buffers(self.plan, self.flattener.size)
        return OrderedDict(state, noise_buffers=buffers) if buffers else state

    def announce(self, state: Any) -> Round:
        bounds = [self.plan.max_dropout_fraction, self.plan.max_colluding_fraction]
        rotation_key = split_key(state["public_key"], 2)[0]
        return Round(state["clip_norm"], rotation_key, tf.constant(bounds, tf.float64))

    def fresh_ticket(self) -> Any:
        plan = self.plan
        draws = encoding.value_bits(plan) or plan.trust.noise_is_local
        key = fresh_key() if draws else tf.zeros([2], tf.int64)
        return OrderedDict(key=key, asked=plan.most_asked if plan.trust.noise_in_shares else 0)

    def client(self, public: Round, value: Any, ticket: Any) -> Any:
        update = self.flattener.flatten(value)
        norm = tf.sqrt(2 * tf.nn.l2_loss(update))
        finite = tf.math.is_finite(norm)
        norm = tf.where(finite, norm, 0.0)
        scale, clipped = tf.cast(finite, tf.float32), tf.constant(False)
        if self.plan.clipping != "none" and not self.plan.silos:  # A silo has clipped each unit.
            scale *= public.clip_norm / tf.maximum(norm, public.clip_norm)
            clipped = norm > public.clip_norm
        update = tf.math.multiply_no_nan(update, scale)
        # A client without examples must move the count no more than one who is absent.
        bit = tf.where(norm > 0, 0.5 - tf.cast(clipped, tf.float32), 0.0)
        message, saved = self.codec.encode(public, update, bit, ticket["key"], ticket["asked"])
        totals = tf.stack([tf.cast(x, tf.float64) for x in (norm, clipped, ~finite, saved)])
        # Of all that a round sums in the clear, a real site sends only what is named `sent`.
        sent = tf.constant(1, tf.float64), *message.plain
        return OrderedDict(unprotected=totals, sent=sent), message.masked

    def server(self, state: Any, plain: Any, masked: Any) -> Any:
        plan = self.plan
        (reports, *plain), totals = plain["sent"], plain["unprotected"]
        totals = tf.concat([[reports], totals], 0)
        noise_key, next_noise_key = split_key(state["noise_key"], 2)
        sums = Message(tuple(plain), tuple(masked))
        total, count, stddev = self.codec.decode(self.announce(state), sums, noise_key)
        buffers = state.get("noise_buffers")
        if plan.trust.server_adds_noise:
            total, count, buffers = gaussian_noise.add_noise(
                plan, total, count, stddev, noise_key, buffers
            )
        reported = tf.cast(tf.maximum(totals[0], 1), tf.float32)
        divisor = plan.divisor if plan.is_private else reported

        clip_norm, private = state["clip_norm"], OrderedDict[str, tf.Tensor]()
        if plan.clipping != "none":
            private.update(clip_norm=clip_norm, noise_stddev=stddev)
        if plan.clipping == "adaptive":
            private["clipped_fraction"] = tf.clip_by_value(0.5 - count / divisor, 0, 1)
            moved = queries.next_clip_norm(
                clip_norm, count, divisor, plan.clip_quantile, plan.clip_learning_rate
            )
            clip_norm = tf.clip_by_value(moved, CLIP_NORM_RANGE[0], plan.max_clip_norm)
        next_state = OrderedDict(
            clip_norm=clip_norm,
            noise_key=next_noise_key,
            public_key=split_key(state["public_key"], 2)[1],
        )
        if buffers:
            next_state["noise_buffers"] = buffers
        measurements = OrderedDict(private=private, unprotected=self._unprotected(totals))
        return next_state, self.flattener.restore(total / divisor), measurements

    def _unprotected(self, totals: tf.Tensor) -> Any:
        clients, norms, clipped, non_finite, saved = tf.unstack(totals, 5)
        upload = clients * encoding.upload_bytes_per_client(self.plan, self.flattener.size)
        return OrderedDict(
            clients=tf.cast(clients, tf.int32),
            update_norm=tf.cast(tf.math.divide_no_nan(norms, clients), tf.float32),
            clipped_fraction=tf.cast(tf.math.divide_no_nan(clipped, clients), tf.float32),
            non_finite_updates=tf.cast(non_finite, tf.int32),
            upload_bytes=tf.cast(upload, tf.int64),
            entropy_coded_bytes=tf.cast(upload - saved, tf.int64),
        )


def _process(steps: _Steps, value_type: tff.Type, keyed: bool) -> tff.templates.AggregationProcess:
    graph, moduli = tff.tensorflow.computation, steps.codec.moduli

    @tff.federated_computation
    def initialize() -> Any:
        return tff.federated_eval(graph(lambda: steps.initial_state()), tff.SERVER)

    def one_round(state: Any, client: Any, *inputs: Any) -> Any:
        announced = tff.federated_map(graph(lambda state: steps.announce(state)), state)
        sent = tff.federated_map(graph(client), (tff.federated_broadcast(announced), *inputs))
        plain = tff.federated_sum(sent[0])
        if moduli:
            masked = secure_sum.federated_modular_sums(sent[1], moduli)
        else:
            masked = tff.federated_value((), tff.SERVER)
        server = graph(lambda state, plain, masked: steps.server(state, plain, masked))
        output = tff.federated_map(server, (state, plain, masked))
        return tff.templates.MeasuredProcessOutput(output[0], output[1], output[2])

    def next_keyed(state: Any, value: Any, ticket: Any) -> Any:
        return one_round(state, lambda p, v, t: steps.client(p, v, t), value, ticket)

    def next_fresh(state: Any, value: Any) -> Any:
        return one_round(state, lambda p, v: steps.client(p, v, steps.fresh_ticket()), value)

    types = [initialize.type_signature.result, tff.FederatedType(value_type, tff.CLIENTS)]
    if keyed:
        types.append(tff.FederatedType(TICKET_TYPE, tff.CLIENTS))
    next_fn = tff.federated_computation(next_keyed if keyed else next_fresh, *types)
    return one_sum.OncePerRound(initialize, next_fn, steps.plan)
