"""What a silo is given in a round, beside the broadcast."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.learning.feeds import ArrayFeed
from tff_adaptive.learning.parts import Tensors
from tff_adaptive.learning.silos.clipping import Tally
from tff_adaptive.learning.silos.layers import slow_layer
from tff_adaptive.learning.silos.layerwise import Layerwise
from tff_adaptive.learning.traced import Trace
from tff_adaptive.privacy.graph_keys import fresh_key


@dataclasses.dataclass(frozen=True)
class SiloFeed:
    """A silo's place in the plan, all its rows as `x` and `y`, and the number of each row's unit.

    Attributes:
      dtype: Of the stored examples. With it, the input also has the keys that `ArrayFeed` has, and
        a round can be repeated. Without, a silo draws new keys from the operating system.
      layerwise: The model's fast path, if it has one.
    """

    dtype: np.dtype | None = None
    layerwise: Layerwise | None = None

    @staticmethod
    def of(trace: Trace, dtype: np.dtype, one_row_each: bool) -> "SiloFeed":
        """Returns the feed of a run, with the fast path if the model has one."""
        is_fast = slow_layer(trace.trained.keras) is None and not trace.model.losses
        return SiloFeed(dtype, Layerwise(trace, one_row_each) if is_fast else None)

    @property
    def has_keys(self) -> bool:
        return self.dtype is not None

    def input_fields(self, batch_spec: Any) -> collections.OrderedDict[str, Any]:
        fields = collections.OrderedDict[str, Any](silo=np.int32)
        fields["units"] = tff.TensorType(np.int32, [None])
        if self.dtype is not None:
            return fields | ArrayFeed(self.dtype, 0, 1).input_fields(batch_spec)
        x, y = (batch_spec["x"], batch_spec["y"]) if isinstance(batch_spec, Mapping) else batch_spec
        return fields | {"x": tff.types.tensorflow_to_type(x), "y": tff.types.tensorflow_to_type(y)}

    def keys(self, silo_input: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the key of the sampling and the noise, and the model's and the algorithm's."""
        if self.has_keys:
            return silo_input["shuffle_key"], silo_input["model_key"]
        return fresh_key(), fresh_key()

    # The audit overrides the rest, to plant its canaries and to see what each step releases.

    def first_tally(self, weights: Tensors) -> Tally:
        return Tally()

    def planted(self, silo_input: Any) -> Any:
        """Returns how many units without rows are sampled beside the others, and numbered first."""
        return 0

    def sum_over(
        self,
        silo_input: Any,
        chosen: tf.Tensor,
        clipped_sum: Callable[[tf.Tensor, Tally], tuple[Tensors, Tally]],
        clip_norm: tf.Tensor,
        tally: Tally,
    ) -> tuple[Tensors, Tally]:
        return clipped_sum(chosen, tally)

    def after_noise(self, step: Any, gradient: Tensors, watched: Any) -> Any:
        return watched
