"""The training command."""

from collections.abc import Sequence
from typing import Any

from tff_adaptive.cli import command, startup
from tff_adaptive.runs import config
from tff_adaptive.settings import Settings

USAGE = """
Trains a model across simulated clients, with client-level differential privacy.

  train                                   the embedded sample, at epsilon 8
  train --data=emnist --epsilon=2         federated EMNIST
  train --resume --output_dir=runs/NAME   continues a run
"""


def parse_flags(
    argv: Sequence[str], usage: str = USAGE, more: Sequence[type[Settings]] = ()
) -> dict[str, Any]:
    """Returns the flags that were given. Those typed out win over those from a flag file."""
    groups = [*more, *config.GROUPS.values()]
    everything, _ = command.parse(argv, usage, groups)
    from_files = [i for i, word in enumerate(argv) if word.lstrip("-").startswith("flagfile")]
    from_files += [i + 1 for i in from_files if "=" not in argv[i]]
    typed, _ = command.parse([w for i, w in enumerate(argv) if i not in from_files], usage, groups)
    filed, _ = command.parse([w for i, w in enumerate(argv) if i in from_files], usage, groups)
    return config.overlay(filed, typed) if filed else everything


def _train(argv: list[str]) -> None:
    given = parse_flags(argv)
    startup.prepare()
    from tff_adaptive.runs.api import train

    train(**given)


def main() -> None:
    command.run(_train)
