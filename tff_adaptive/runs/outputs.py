"""What a run leaves in its folder, beside its logs and checkpoints."""

import importlib.metadata
import math
import platform
import statistics
from pathlib import Path
from typing import Any

import numpy as np

import tff_adaptive
from tff_adaptive.config.flag_files import write_flags
from tff_adaptive.evaluation.evaluator import Scores, spread_over_clients
from tff_adaptive.files import write_text
from tff_adaptive.learning.settings import short_name
from tff_adaptive.models import fingerprint, storage
from tff_adaptive.participation.fairness import fairness_markdown, fairness_table
from tff_adaptive.privacy.lineage import OLD_NOISE_ROUNDS
from tff_adaptive.privacy.report import privacy_report
from tff_adaptive.privacy.sharing import Reason
from tff_adaptive.privacy.summary import as_charged
from tff_adaptive.runs.diagnosis import beats_baseline
from tff_adaptive.runs.setup import Setup
from tff_adaptive.store import folder, layout, logs
from tff_adaptive.store.checkpoints import Progress
from tff_adaptive.store.record import ModelRecord

_LIBRARIES = ("tensorflow", "tensorflow-federated", "tensorflow-privacy", "dp-accounting", "numpy")


def write_beginning(path: Path, setup: Setup) -> None:
    """Writes the record first: once that exists, the folder holds a run that can be resumed."""
    record, plan = setup.record, setup.schedule.plan
    folder.write_record(path, record)
    flags = record.flags
    if (plan.rounds, setup.config.privacy.budget) != (record.rounds_calibrated, record.budget):
        # Calibrating again would give other noise than this run has.
        flags = flags | {"epsilon": None, "deployment_epsilon": None, "bands": plan.bands}
        flags |= {"noise_multiplier": plan.noise_multiplier}
        flags |= {"rounds": plan.rounds, "megabytes": None}
    elif record.budget is not None:
        flags = flags | {"epsilon": record.budget, "rounds": flags["rounds"] and plan.rounds}
    write_flags(path, flags)
    if not (path / layout.CLIENT_IDS).exists():
        clients = setup.start.lineage.with_run(setup.division)
        layout.write_json(path / layout.CLIENT_IDS, clients, mode=0o600)


def write_model(path: Path, setup: Setup, rounds: int, old_noise_rounds: int = 0) -> None:
    """Writes the model as it stands, after the report, which thus never understates epsilon."""
    population, plan, record = setup.population, setup.schedule.plan, setup.record
    lineage = setup.start.lineage
    reasons = not_safe_because(setup, rounds)
    report = privacy_report(
        plan,
        rounds,
        not_safe_because=reasons,
        notes=setup.notes,
        initial_model=setup.config.model.initial_model,
        earlier_plans=record.earlier_plans,
        from_elsewhere=lineage.from_elsewhere,
        old_noise_rounds=old_noise_rounds,
        silo_names=population.train.ids.tolist(),
        masks_skipped=setup.config.runtime.skip_masks,
    )
    write_text(path / layout.PRIVACY, report)
    own_plan = plan.describe(rounds) | {OLD_NOISE_ROUNDS: old_noise_rounds}
    made = ModelRecord(
        model=setup.start.spec,
        schema=setup.prepared.schema,
        finished=rounds == plan.rounds,
        privacy_plans=(*(record.earlier_plans or lineage.plans), own_plan),
        not_safe_because=reasons,
        simulated_clients=population.simulated_clients or lineage.any_simulated,
        from_elsewhere=lineage.from_elsewhere,
    )
    storage.save(setup.model, path / layout.MODEL, made.as_members())


def write_summary(
    path: Path, setup: Setup, progress: Progress, scores: dict[str, Scores], more: dict[str, Any]
) -> dict[str, Any]:
    """Writes `summary.json`, whose presence says that the run has finished."""
    plan, record, population = setup.schedule.plan, setup.record, setup.population
    summary: dict[str, Any] = {"format_version": layout.FORMAT_VERSION}
    for split, scored in scores.items():
        spread = spread_over_clients(setup.task, population.splits[split], scored)
        summary |= {f"{split}_{name}": value for name, value in scored.metrics.items()}
        summary[f"{split}_worst_tenth_{setup.task.client_metric}"] = spread["worst_tenth"]
    seconds = [line["seconds"] for line in logs.read_log(path / layout.METRICS)]
    against_server = plan.epsilon_against_server(progress.round, keyed=True)
    summary |= more | {
        "epsilon": total_epsilon(setup, progress.round),
        "epsilon_of_this_run": plan.epsilon_after(progress.round),
        # What the server saw of earlier runs is not known.
        "epsilon_against_server": None if record.earlier_plans else against_server,
        "delta": plan.delta,
        "safe_to_share": not not_safe_because(setup, progress.round),
        "accountant": plan.accountant_used if plan.is_private else None,
        "task": setup.task.name,
        "main_metric": setup.task.metric,
        "algorithm": short_name(setup.config.client.algorithm),
        "sampling": plan.sampling,
        "noise_multiplier": plan.noise_multiplier,
        **as_charged(plan, progress.round),
        "population": plan.population,
        "clients_per_round": plan.clients_per_round,
        "rounds": progress.round,
        "seconds_per_round": statistics.median(seconds) if seconds else None,
        **progress.totals,
        "frozen_weights": setup.schedule.traffic.download.frozen_weights,
        "frozen_weight_bytes": setup.schedule.traffic.download.frozen_bytes,
        "weights_sha256": fingerprint.weights_sha256(setup.model.get_weights()),
        "data_sha256": record.fingerprints["data"],
        "model_sha256": record.fingerprints["model"],
        "algorithm_sha256": record.fingerprints["algorithm"],
        "versions": {
            "tff_adaptive": tff_adaptive.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
    }
    if not setup.config.participation.ideal:
        summary["fairness"] = _write_fairness(path, setup, scores.get("test"))
    summary = logs.plain(summary)
    summary["beats_baseline"] = beats_baseline(summary, len(population.test.y))
    layout.write_json(path / layout.SUMMARY, summary, mode=0o600)
    return summary


def total_epsilon(setup: Setup, rounds: int) -> float | None:
    """Returns the model's epsilon, with the runs on the same clients that it started from."""
    plan, earlier = setup.schedule.plan, setup.record.earlier_plans
    return plan.epsilon_with(earlier, rounds)[0] if earlier else plan.epsilon_after(rounds)


def not_safe_because(setup: Setup, rounds: int) -> tuple[Reason, ...]:
    """Returns every reason why the model of so many rounds is not safe to share."""
    reasons = [Reason[name] for name in setup.record.not_safe_because]
    epsilon = total_epsilon(setup, rounds)
    if not setup.schedule.plan.is_private:
        reasons.append(Reason.NO_NOISE)
    elif epsilon is None:
        reasons.append(Reason.NO_EPSILON)
    elif math.isinf(epsilon):
        reasons.append(Reason.UNBOUNDED)
    return tuple(reasons)


def _write_fairness(path: Path, setup: Setup, test: Scores | None) -> dict[str, Any]:
    population = setup.population
    ids = population.train.ids
    counts = {name: np.zeros(len(ids), np.int64) for name in ("asked", "reported")}
    for line in logs.read_log(path / layout.PARTICIPATION):
        for name, count in counts.items():
            count[np.searchsorted(ids, line[name])] += 1
    if test is not None and "correct" in test.by_example:
        _, trained, tested = np.intersect1d(ids, population.test.ids, return_indices=True)
        for name, by_example in [("correct", "correct"), ("total", "scored")]:
            values = np.add.reduceat(test.by_example[by_example], population.test.offsets[:-1])
            counts[name] = np.zeros(len(ids), np.int64)
            counts[name][trained] = values[tested]
    table = fairness_table(setup.schedule.fleet, **counts)
    write_text(path / "participation.md", fairness_markdown(table), mode=0o600)
    return table
