"""The values of training flags: reading them from text, and writing them for people."""

from collections.abc import Iterable, Mapping
from typing import Any

from tff_adaptive.config.config import FLAGS
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.learning.settings import short_name
from tff_adaptive.settings import declarations

DATA = tuple(declared.name for declared in declarations(DataSettings))
BUDGET = ("epsilon", "noise_multiplier")
NEVER_CHOSEN = (*(name for name, declared in FLAGS.items() if not declared.tunable), *DATA)
NO_PRIVACY = "no privacy"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def shown(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    return "default" if value is None else str(value)


def described(values: Mapping[str, Any]) -> str:
    """Returns settings as `name=value, name=value`."""
    return ", ".join(
        NO_PRIVACY
        if (name, value) in (("noise_multiplier", 0), ("epsilon", float("inf")))
        else f"{name}={shown(value)}"
        for name, value in values.items()
    )


def algorithm_names(specs: Iterable[str]) -> dict[str, str]:
    """Returns each value of `--algorithm` without its folder, if that still tells them apart."""
    short = {spec: short_name(spec) for spec in specs}
    return short if len(set(short.values())) == len(short) else {spec: spec for spec in short}


def varying(settings: list[dict[str, Any]]) -> list[str]:
    """Returns the names whose value is not the same in all of `settings`."""
    names = dict.fromkeys(name for one in settings for name in one)
    return [name for name in names if len({shown(one.get(name)) for one in settings}) > 1]
