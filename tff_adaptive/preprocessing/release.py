"""The noise on every sum that preprocessing takes over clients."""

import dataclasses
import math

import numpy as np

from tff_adaptive.keys import derive_key


@dataclasses.dataclass(frozen=True)
class Release:
    """A Gaussian mechanism, for a sum to which each client adds a vector of norm at most 1.

    Releases with standard deviations `s_i` compose exactly to one with `(sum s_i^-2)^-1/2`, even
    where each sum is chosen from the results before it. So parts whose shares add up to 1 cost
    what the whole does.

    Attributes:
      stddev: 0 in a run without privacy.
      purpose: What the key is derived from, beside the secret.
    """

    stddev: float
    secret: bytes = dataclasses.field(repr=False)
    purpose: tuple[str, ...] = ()

    def part(self, name: str, share: float) -> "Release":
        """Returns a release with a share of this one's budget, and noise of its own."""
        return Release(self.stddev / math.sqrt(share), self.secret, (*self.purpose, name))

    def noised(self, total: np.ndarray) -> np.ndarray:
        """Adds the noise. Call it once: a second call would repeat it."""
        if not self.stddev:
            return total
        # The settings and predictions import this package, and neither needs TensorFlow for it.
        from tff_adaptive.privacy import normal

        # The same draws at two scales would give back the sum.
        key = derive_key(self.secret, *self.purpose, repr(float(self.stddev)))
        unit = normal.standard_normal(total.shape, key)
        return normal.add_noise(total, self.stddev, unit).numpy().astype(np.float64)
