"""What privacy.md says of a run on real sites, in place of what it says of a simulation."""

import math

from tff_adaptive.privacy.plan import PrivacyPlan

NOT_COVERED = """\
## What is not covered

- The time and memory that a site's answers take, and whether it met an error.
- Any other run on the same sites. Each site's own ledger covers them all.
- Code that a site's operator has allowed, and attacks on floating-point rounding.

## Which files are safe to share

| files | safe to share |
|---|---|
| `model.keras`, `privacy.md` | {model_is_safe} |
| `flags.txt`, `summary.json`, `metrics.jsonl`, `tensorboard/` | yes, if their settings, paths \
and times are no secret: the server has seen nothing without noise |
| `checkpoints/` | no need: only resuming reads them |
| a site's `scores.json` and `ledger.sqlite` | never: they hold exact scores and its secret |"""


def paragraphs(plan: PrivacyPlan) -> list[str]:
    parts = [
        "Each site ran on its own machine. It built the round from the settings, drew its samples "
        "and its noise from ChaCha20 with its own secret, and charged each answer to its own "
        "budget before sending it. A site that missed a round has spent less than is stated here."
    ]
    if plan.secure_aggregation:
        colluding = math.floor(plan.max_colluding_fraction * plan.population + 1e-9)
        parts.append(
            "The sum uses secure aggregation. Sites sign their keys and each round's survivors, so "
            "it withstands a server that breaks the protocol, colluding with "
            f"{colluding or 'none'} of the sites. **That trusts whoever issued "
            "the kits**, who could pose as any site."
        )
    return parts
