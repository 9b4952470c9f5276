"""Tells whether a finished model beats the trivial baseline and, if not, why and what to change.

It reads metrics without noise, so no guarantee covers what it says.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from tff_adaptive.config.config import DEFAULT_ROUNDS
from tff_adaptive.data.preprocessing import fitting
from tff_adaptive.models.settings import ADDITIVE
from tff_adaptive.privacy.accumulated import noise_to_signal
from tff_adaptive.runs import noise_check
from tff_adaptive.runs.setup import Setup
from tff_adaptive.tables.names import listed

Lines = Sequence[Mapping[str, Any]]
# The least R² that counts as learning something.
_LEAST_R2 = 0.01
# Noise is the likely cause above the first ratio to the updates, and advice aims at the second.
_NOISY, _QUIET = 0.25, 0.1
# Updates that have shrunk by this factor while the model is still useless have died out.
_VANISHED = 20


def beats_baseline(summary: Mapping[str, Any], examples: int) -> bool | None:
    """Whether the main test metric is clearly above the best constant's, if it has a value."""
    metric = summary["main_metric"]
    score, baseline = summary.get(f"test_{metric}"), summary.get(f"test_baseline_{metric}")
    if score is None or baseline is None:
        return None
    if metric == "auc":
        return _ranks_well(summary, examples)
    if metric == "r2":
        return bool(score > baseline + _LEAST_R2)
    return bool(score > baseline + math.sqrt(baseline * (1 - baseline) / examples))


def _ranks_well(summary: Mapping[str, Any], examples: int) -> bool:
    """Whether the AUC is more than two standard errors above that of a guess."""
    auc, majority = summary.get("test_auc"), summary["test_baseline_accuracy"]
    if auc is None or majority == 1:
        return False
    return bool(auc > 0.5 + max(0.05, 2 / math.sqrt(12 * examples * majority * (1 - majority))))


def explanation(setup: Setup, summary: Mapping[str, Any], lines: Lines) -> list[str]:
    """Returns a run's last line, unless its model beats the baseline. `lines` are its log's."""
    if summary.get("beats_baseline") is not False:
        return []
    examples = len(setup.population.test.y)
    if summary["main_metric"] == "accuracy" and _ranks_well(summary, examples):
        return [
            "Warning: the model's accuracy is no better than the baseline's, as it is seldom sure "
            f"of the rarer class. It does rank examples (AUC {summary['test_auc']:.2f}), so use "
            "its probabilities with a lower threshold in place of its predicted class."
        ]
    causes = _diverged, _noise, _ignored_columns, _died_out, _too_short
    cause = next(filter(None, (each(setup, lines) for each in causes)), None) or _no_signal(setup)
    return [f"Warning: the model is no better than the baseline. {cause}"]


def advice_on_divergence(setup: Setup) -> str:
    rate = "final" if setup.config.client.optimizer == "adabound" else "client"
    advice = f"Lower --{rate}_learning_rate."
    if len(setup.population.input_shape) == 1 and not setup.population.vocabulary:
        advice += (
            " If the features or targets are far from 1, scale them with --feature_scaling=private "
            "or with public constants."
        )
    return advice


def _diverged(setup: Setup, lines: Lines) -> str | None:
    lost, sent = (sum(line[name] for line in lines) for name in ("non_finite_clients", "clients"))
    if lost <= sent / 4:
        return None
    return f"{lost / sent:.0%} of the updates were not finite. {advice_on_divergence(setup)}"


def _noise(setup: Setup, lines: Lines) -> str | None:
    plan, weights = setup.schedule.plan, setup.trainable_weights
    ratio, noisy, quiet = noise_to_signal(plan, weights), _NOISY, _QUIET
    if is_table := setup.start.spec in ADDITIVE:
        ratio *= math.sqrt(weights)
        noisy, quiet = noise_check.NOISY_TABLE, noise_check.QUIET_TABLE
    if ratio <= noisy:
        return None
    remedies = noise_check.remedies(plan, ratio / quiet)
    remedies.append("fewer columns (--ignore_columns)" if is_table else "a smaller model")
    schema, also = setup.prepared.schema, ""
    if ignored := fitting.hidden(schema):
        also = f" It also hid the scales or categories of {len(ignored)} of the columns."
    return (
        f"The likely cause is the noise that hides one of only {plan.units:,} "
        f"{'units' if plan.silos else 'clients'}.{also} "
        f"Use {', or '.join(remedies)}."
    )


def _ignored_columns(setup: Setup, lines: Lines) -> str | None:
    if not (names := fitting.hidden(setup.prepared.schema)):
        return None
    return (
        f"It ignores {listed(names)}, where too few units have values for a scale or categories to "
        f"be found privately. {fitting.DECLARE_SCALES}"
    )


def _died_out(setup: Setup, lines: Lines) -> str | None:
    norms = [line["update_norm"] for line in lines if line.get("update_norm") is not None]
    if setup.start.spec in ADDITIVE or len(norms) < 10:
        return None
    if statistics.median(norms[-5:]) * _VANISHED > max(norms[:5]):
        return None
    return (
        "Its updates died out, as when large steps switch off all of a layer's ReLU units. Lower "
        "the clients' and the server's learning rates, or centre the inputs in the model's first "
        "layer."
    )


def _too_short(setup: Setup, lines: Lines) -> str | None:
    rounds = setup.schedule.plan.rounds
    if rounds >= DEFAULT_ROUNDS / 5:
        return None
    return f"{rounds} rounds may be too few. Start again without --rounds, or with more."


def _no_signal(setup: Setup) -> str:
    config = setup.config
    cause = "The noise is small, so the" if setup.schedule.plan.is_private else "The"
    chosen = [
        f"--{name}"
        for name in ("client_learning_rate", "final_learning_rate", "server_learning_rate")
        if name in config.given
    ]
    if setup.start.spec in ADDITIVE:
        cause += " columns may say little about the label, each on its own."
        advice = "try --model=mlp, which also learns how columns interact"
    else:
        cause += " learning rates may not suit this model, or its inputs say little of the label."
        advice = "search for better rates with bin/compare.py"
    advice = f"leave out {' and '.join(chosen)}, or {advice}" if chosen else advice
    return f"{cause} Check --label_column, or {advice}."
