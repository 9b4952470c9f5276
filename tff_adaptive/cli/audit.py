"""The audit command."""

from tff_adaptive.audit.settings import AuditSettings
from tff_adaptive.cli import command, startup
from tff_adaptive.cli.train import filed_and_typed
from tff_adaptive.config import config

USAGE = """
Checks the privacy guarantee by experiment: trains with canary clients, and then looks for them.

  audit                                   the embedded sample, at epsilon 8
  audit --noise_multiplier=0              what a leak looks like
  audit --flagfile=runs/NAME/flags.txt    the settings of an earlier run

It takes the training flags, and writes audit.json, audit.md and audit.png. It saves no model, so
it cannot be resumed, and the flags for evaluation and checkpoints have no effect. The exit status
is 3 if a check fails.
"""
_CHECK_FAILED = 3


def _audit(argv: list[str]) -> None:
    filed, typed = filed_and_typed(argv, USAGE, more=[AuditSettings])
    startup.prepare()
    from tff_adaptive.audit.api import audit

    if audit(**config.overlay(filed, typed), typed=typed)["failed_checks"]:
        raise SystemExit(_CHECK_FAILED)


def main() -> None:
    command.run(_audit)
