"""The samplers and noise mechanisms on offer, and the pairs of them that have a privacy proof.

Classes are named here and imported on first use, so that `--help` need not load the accountant.
"""

import pkgutil
from typing import Any, NamedTuple

from tff_adaptive.errors import UserError


class Entry(NamedTuple):
    """A class, as `module:name` within this package, and the names that it may be paired with."""

    path: str
    pairs_with: tuple[str, ...] = ()

    def load(self) -> Any:
        return pkgutil.resolve_name(f"{__package__}.{self.path}")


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
