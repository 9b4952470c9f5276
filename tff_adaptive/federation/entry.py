"""`train`, which runs a simulation unless its flags or its folder name a federation."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tff_adaptive.federation import kits
from tff_adaptive.runs import api
from tff_adaptive.store import layout


def is_federated(flags: Mapping[str, Any]) -> bool:
    folder = flags.get("resume") and flags.get("output_dir")
    is_stored = folder and (Path(folder).expanduser() / layout.FEDERATION).exists()
    return bool(flags.get("federation") or is_stored)


def train_on_sites(flags: Mapping[str, Any], **options: Any) -> api.Result:
    kits.check_installed()
    from tff_adaptive.federation import coordinator

    return coordinator.train(flags, **options)


@functools.wraps(api.train)
def train(**flags: Any) -> api.Result:
    if not is_federated(flags):
        return api.train(**flags)
    options = {name: flags.pop(name) for name in ("callback", "verbose") if name in flags}
    return train_on_sites(flags, **options)
