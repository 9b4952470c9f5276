"""The trust models, samplers and mechanisms on offer, and the pairs that have a privacy proof.

Classes are named here and imported on first use, so that `--help` need not load the accountant.
"""

import dataclasses
import functools
import pkgutil
from typing import Any

from tff_adaptive.errors import UserError

_resolve_name = functools.cache(pkgutil.resolve_name)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A class, as `module:name` within this package, and the names that it may be paired with."""

    path: str
    pairs_with: tuple[str, ...] = ()

    def load(self) -> Any:
        return _resolve_name(f"{__package__}.{self.path}")


@dataclasses.dataclass(frozen=True)
class TrustEntry(Entry):
    """A trust model, with what the flags' checks must know of it.

    Attributes:
      trusts_server: Whether the server may see sums without noise, as correlated noise and
        preprocessing need.
    """

    trusts_server: bool = False
    needs_secure_aggregation: bool = False


# A pair is accepted if either of its two entries names the other.
SAMPLERS = {
    "poisson": Entry("samplers.poisson:Poisson", ("gaussian",)),
    "fixed": Entry("samplers.fixed:FixedSize", ("gaussian",)),
    "cyclic": Entry("samplers.cyclic:Cyclic", ("gaussian",)),
    "min_separation": Entry("samplers.min_separation:MinSeparation", ("gaussian",)),
}
MECHANISMS = {
    "gaussian": Entry("mechanisms.gaussian:Gaussian"),
    "banded": Entry("mechanisms.banded:Banded", ("cyclic", "min_separation")),
    "blt": Entry("mechanisms.blt:BufferedLinearToeplitz", ("min_separation",)),
}
TRUSTS = {
    "server": TrustEntry("trust.central:Central", trusts_server=True),
    "distributed": TrustEntry("trust.distributed:Distributed", needs_secure_aggregation=True),
    "client": TrustEntry("trust.local:Local"),
}
# The same choices of who adds the noise, where clients are silos.
SILO_TRUSTS = {
    "server": Entry("trust.silos:NoiseAtServer"),
    "distributed": Entry("trust.silos:NoiseInShares"),
    "client": Entry("trust.silos:OwnNoise"),
}


def samplers_for(mechanism: str) -> list[str]:
    """Returns the samplers with which `mechanism` has a privacy proof."""
    return [
        name
        for name, sampler in SAMPLERS.items()
        if mechanism in sampler.pairs_with or name in MECHANISMS[mechanism].pairs_with
    ]


def check_pair(sampling: str, mechanism: str) -> None:
    accepted = samplers_for(mechanism)
    if sampling not in accepted:
        raise UserError(
            f"--mechanism={mechanism} has no privacy proof with --sampling={sampling}. Use "
            f"{' or '.join(f'--sampling={name}' for name in accepted)}."
        )
