"""`--algorithm_args` in a sweep: each of an algorithm's keywords is an axis of its own."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tff_adaptive.config.config import FLAGS
from tff_adaptive.learning.settings import keywords_of

FLAG = "algorithm_args"


def combinations(words: Sequence[str]) -> list[tuple[str, ...]]:
    """Expands `mu=0.1,1,rho=2`, or `mu=0.1,mu=1,rho=2`, into the arguments of each trial."""
    axes: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if "=" in word:
            name = word.partition("=")[0].strip()
        axes.setdefault(name, []).append(word if "=" in word or not name else f"{name}={word}")
    return list(itertools.product(*axes.values()))


def spread_out(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each keyword an entry. One that is named like a flag gets the prefix `algorithm_`."""
    keywords = keywords_of(flags.get(FLAG) or ())
    own = {f"algorithm_{k}" if k in FLAGS else k: value for k, value in keywords.items()}
    return {name: value for name, value in flags.items() if name != FLAG} | own
