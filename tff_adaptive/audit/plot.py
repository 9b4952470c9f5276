"""The two distributions that each adversary tries to tell apart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tff_adaptive.audit.report import ADVERSARIES
from tff_adaptive.audit.statistics.attack import Finding
from tff_adaptive.files import replacing
from tff_adaptive.privacy.report import format_epsilon

_BINS = 45


def draw(path: Path, results: Mapping[str, Any], every_round: Finding, final: Finding) -> None:
    """Writes a panel for each adversary."""
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    claim = f"Claimed epsilon {format_epsilon(results['claimed_epsilon'])}"
    claim += f" at delta {results['delta']:g}"
    figure.suptitle(claim if results["noise_multiplier"] else "No noise, and no claim")
    combined = "log-likelihood ratio of the cosines with all rounds"
    labels = (
        "cosine" if every_round.scores_are_cosines else combined,
        "cosine with the model's change",
    )
    panels, founds = figure.subplots(1, 2), (results, results["final_model"])
    for axes, adversary, finding, found, label in zip(
        panels, ADVERSARIES, (every_round, final), founds, labels, strict=True
    ):
        _histograms(axes, finding)
        axes.set_xlabel(label)
        axes.set_title(
            f"From {adversary}: estimate {found['estimated_epsilon']:,.2f}, "
            f"lower bound {found['epsilon_lower_bound']:.2f}",
            fontsize="medium",
        )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=110)


def _histograms(axes: Axes, finding: Finding) -> None:
    edges = np.histogram_bin_edges(np.concatenate([finding.scores, finding.absent_scores]), _BINS)
    for scores, name, colour in [
        (finding.absent_scores, "took no part", "tab:gray"),
        (finding.scores, "took part", "tab:orange"),
    ]:
        shares = 100 * np.histogram(scores, edges)[0] / len(scores)
        label = f"{len(scores):,} canaries that {name}"
        axes.stairs(shares, edges, fill=True, alpha=0.55, color=colour, label=label)
    label = "threshold, chosen on other canaries"
    axes.axvline(finding.threshold, color="black", linestyle="--", linewidth=1, label=label)
    axes.set_ylabel("% of the group")
    axes.spines[["top", "right"]].set_visible(False)
