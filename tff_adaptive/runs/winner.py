"""What the winner of a private selection releases."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tff_adaptive.config.flag_files import write_flags
from tff_adaptive.privacy.sharing import Reason
from tff_adaptive.runs import outputs
from tff_adaptive.runs.setup import Setup
from tff_adaptive.store import layout

# None of these tells of the data without noise, or of the other trials.
_RELEASED = ("format_version", "epsilon", "delta", "task", "main_metric", "algorithm", "rounds")


def write_release(path: Path, setup: Setup, summary: Mapping[str, Any]) -> None:
    """Writes the finished model, its report, its settings and its score with noise."""
    reasons = [name for name in setup.record.not_safe_because if name != Reason.CANDIDATE.name]
    record = dataclasses.replace(setup.record, not_safe_because=reasons)
    winner, rounds = dataclasses.replace(setup, record=record), setup.schedule.plan.rounds
    path.mkdir(exist_ok=True)
    outputs.write_model(path, winner, rounds)
    write_flags(path, record.flags)
    shown = {k: v for k, v in summary.items() if k in _RELEASED or k.startswith("private_")}
    shown["safe_to_share"] = not outputs.not_safe_because(winner, rounds)
    layout.write_json(path / layout.SUMMARY, shown)
