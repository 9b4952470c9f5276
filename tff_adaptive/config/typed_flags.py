"""No flag that a user types is ignored in silence. Flag files and presets do not count as typed."""

from collections.abc import Collection, Mapping
from typing import Any

from tff_adaptive.config.config import FLAGS


def without_effect(flags: Mapping[str, Any]) -> dict[str, str]:
    """Returns why each flag has no effect with the others, for those that have none."""
    unmet = ((name, need) for name, declared in FLAGS.items() for need in declared.needs)
    return {name: need.words for name, need in unmet if not need.is_met(flags)}


def warnings(typed: Collection[str], reasons: Mapping[str, str]) -> list[str]:
    return [
        f"Warning: --{name} has no effect {reasons[name]}." for name in typed if name in reasons
    ]
