"""Each silo's entry in `summary.json`: its guarantee, its scores, and those of training alone."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tff_adaptive.config import silo_defaults
from tff_adaptive.evaluation.evaluator import Evaluator, Scores
from tff_adaptive.keys import derive_key
from tff_adaptive.learning import recipes
from tff_adaptive.learning.constraints import apply_constraints
from tff_adaptive.learning.local_training import assign
from tff_adaptive.learning.silos.alone import build_training_alone
from tff_adaptive.learning.silos.feed import SiloFeed
from tff_adaptive.privacy.accumulated import noise_in_silo, noise_to_signal
from tff_adaptive.privacy.report import format_epsilon
from tff_adaptive.privacy.report.silos import as_charged
from tff_adaptive.runs.outputs import total_epsilon
from tff_adaptive.runs.setup import Setup
from tff_adaptive.runs.trainer import ClientInputs, ClientKeys
from tff_adaptive.runtime.cohort import Cohort
from tff_adaptive.store.logs import plain
from tff_adaptive.text_tables import markdown

_MOST_LISTED = 12


def entries(
    setup: Setup,
    first_weights: Any,
    scores: Scores | None,
    evaluator: Evaluator,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Returns `silos`, and means over them. It leaves the model with other weights than it had."""
    plan, task, test = setup.schedule.plan, setup.task, setup.population.test
    names = setup.population.train.ids.tolist()
    silos = as_charged(plan, plan.rounds, names)
    if setup.record.earlier_plans:  # They compose for the dearest unit, which bounds every silo.
        total = total_epsilon(setup, plan.rounds)
        silos = [s | {"epsilon": total, "epsilon_of_this_run": s["epsilon"]} for s in silos]
    if scores is None:
        return {"silos": silos}
    bounds = list(itertools.pairwise(test.offsets.tolist()))
    places = [names.index(name) if name in names else None for name in test.ids.tolist()]
    scored = {"test": scores}
    if setup.config.run.train_alone:
        say("Training each silo alone at the same epsilon, to compare. --notrain_alone skips this.")
        alone, variables = _trained_alone(setup, first_weights), setup.model.trainable_variables

        def turns() -> Iterator[tuple[int, int]]:
            for place, rows in zip(places, bounds, strict=True):
                own = first_weights.trainable if place is None else alone[place]
                assign(variables, apply_constraints(own, [v.constraint for v in variables]))
                yield rows

        x = setup.features.in_batches(("test", len(test.y)), test.x) if setup.features else test.x
        scored["alone_test"] = evaluator(x, test.y, turns())
    metrics = [task.metric, *(["rmse", "mae"] if task.link is None else ["accuracy"])]
    for place, (start, stop) in zip(places, bounds, strict=True):
        for how, each in scored.items() if place is not None and start < stop else ():
            rows = {name: values[start:stop] for name, values in each.by_example.items()}
            found = task.metrics(test.y[start:stop], rows)
            silos[place or 0] |= plain({f"{how}_{name}": found.get(name) for name in metrics})
    means = {}
    for key in (f"{how}_{name}" for how in scored for name in metrics):
        if values := [silo[key] for silo in silos if silo.get(key) is not None]:
            means[f"{key}_mean_of_clients"] = statistics.fmean(values)
    return means | {"silos": silos}


def _trained_alone(setup: Setup, first_weights: Any) -> dict[int, list[np.ndarray]]:
    """Each silo uses the run's schema and settings, at the rate that suits its own noise."""
    config, run = setup.config, setup.schedule.plan
    steps = run.rounds * run.steps_per_round
    changes: dict[str, Any] = {"epsilon": None}
    if run.is_private and (run.trust.silos_share_noise or run.silos_per_unit > 1):
        changes = {"epsilon": run.epsilon_after(run.rounds), "noise_multiplier": None}
    changes |= {"rounds": 1, "steps_per_round": steps, "noise_at": "client"}
    plan = dataclasses.replace(run, max_silos_per_unit=1, **changes)

    def rate(noise: float) -> float:
        weights = setup.trainable_weights
        return silo_defaults.learning_rate(config, setup.start.spec, weights, steps, noise)

    together = rate(noise_to_signal(run, weights=1))
    gains = [min(1.0, rate(noise_in_silo(silo, steps)) / together) for silo in plan.silos]
    algorithm = recipes.completed(setup.own_algorithm, config.client, config.server, 1)
    if algorithm.next_client_state or algorithm.next_server_state:  # Its parts need the others.
        algorithm = dataclasses.replace(algorithm, gradient_transform=None)
    assert isinstance(setup.feed, SiloFeed)
    train = build_training_alone(
        setup.trace.model_fn, algorithm, setup.feed, plan, gains, config.server.averaging_power
    )
    scope = setup.secret, setup.record.noise_scope, "alone", steps
    keys = []
    for silo in range(plan.population):
        noise, model, unused = (derive_key(*scope, silo, use) for use in range(3))
        keys.append(ClientKeys(silo, noise, model, unused, plan.population))
    numbers, *columns = train(first_weights, Cohort(ClientInputs.of(setup), keys))
    return {number: [column[place] for column in columns] for place, number in enumerate(numbers)}


def sentences(setup: Setup, summary: Mapping[str, Any]) -> list[str]:
    """Says what `entries` put in a summary, if anything."""
    metric = "rmse" if setup.task.link is None else setup.task.metric
    silos = [silo for silo in summary.get("silos", ()) if silo.get(f"test_{metric}") is not None]
    if not silos:
        return []
    keys = [key for key in (f"test_{metric}", f"alone_test_{metric}") if key in silos[0]]

    def shown(value: float | None) -> str:
        return "none" if value is None else f"{value:.4g}"

    rows = [["silo", "units", "epsilon", f"test {metric}", "alone"][: 3 + len(keys)]]
    for silo in silos if len(silos) <= _MOST_LISTED else ():
        epsilon = "none" if silo["epsilon"] is None else format_epsilon(silo["epsilon"])
        about = silo["name"], f"{silo['units']:,}", epsilon
        rows.append([*about, *(shown(silo[key]) for key in keys)])
    means = (shown(summary.get(f"{key}_mean_of_clients")) for key in keys)
    rows.append([f"mean of {len(silos)}", "", "", *means])
    return [markdown(rows, escape=False)]
