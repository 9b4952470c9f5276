"""The training command."""

from collections.abc import Sequence
from typing import Any

from tff_adaptive.cli import command, startup
from tff_adaptive.config import config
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
    filed, typed = filed_and_typed(argv, usage, more)
    return config.overlay(filed, typed)


def filed_and_typed(
    argv: Sequence[str], usage: str = USAGE, more: Sequence[type[Settings]] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the flags from flag files, and those on the command line itself."""
    groups = [*more, *config.GROUPS.values()]
    command.parse(argv, usage, groups)
    filed, typed = (
        command.parse(words, usage, groups)[0] for words in command.split_flag_files(argv)
    )
    return filed, typed


def _train(argv: list[str]) -> None:
    filed, typed = filed_and_typed(argv)
    startup.prepare()
    from tff_adaptive.data.load import load_source
    from tff_adaptive.federation import entry
    from tff_adaptive.runs.api import train_with

    if entry.is_federated(flags := config.overlay(filed, typed)):
        entry.train_on_sites(flags, typed=typed, after_imports=startup.after_imports)
        return

    def load(settings: Any) -> Any:
        with startup.importing_beside(settings.data):
            return load_source(settings)

    train_with(load, flags, typed=typed, after_imports=startup.after_imports)


def main() -> None:
    command.run(_train)
