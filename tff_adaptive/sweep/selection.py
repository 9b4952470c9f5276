"""Tuning under the guarantee: a secret number of random trials, of which only the best is released.

The schema is released once, before the trials. Nothing here tells how many trials there are or how
any of them did, since the guarantee needs that to stay secret.
"""

import dataclasses
import functools
import math
import secrets
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import dp_accounting

from tff_adaptive.config.config import Config
from tff_adaptive.config.inputs import scales_privately
from tff_adaptive.config.resolve import resolve
from tff_adaptive.data.load import load_source
from tff_adaptive.data.source import Source
from tff_adaptive.errors import DIVERGED, UserError
from tff_adaptive.keys import derive_key, generator
from tff_adaptive.privacy import catalog, search
from tff_adaptive.privacy.accounting import Charge
from tff_adaptive.privacy.sharing import verdict
from tff_adaptive.runs import api
from tff_adaptive.store import folder, layout
from tff_adaptive.store.record import read_record
from tff_adaptive.sweep import store, values
from tff_adaptive.sweep.grid import Configuration, Sweep
from tff_adaptive.sweep.running import Pool
from tff_adaptive.sweep.runs import FINISHED, Run
from tff_adaptive.sweep.worker import SEARCH

RELEASE = "release"
_METRICS_SHARE = 0.1
# An error bar on an accuracy, AUC or R² that hides most differences between settings.
_USELESS_ERROR = 0.1
# By default there are as many trials as configurations, on average, within these limits.
_USUAL_TRIALS = (3, 8)


@dataclasses.dataclass(frozen=True)
class _Search:
    """All that is fixed before the first trial, and kept through resumes. It is secret.

    Attributes:
      trials: The place in `configurations` of each trial's.
      shared: What each trial is given: the schema, and the plan's keywords that pay for it all.
    """

    configurations: list[Configuration]
    mean: float
    trials: list[int]
    shared: dict[str, Any]

    def flags(self, trial: int, **more: Any) -> dict[str, Any]:
        return self.configurations[self.trials[trial]].flags | {SEARCH: self.shared | more}


def holds_search(root: Path) -> bool:
    return (root / layout.SEARCH_RECORD).exists()


def select(
    root: Path,
    sweep: Sweep | None,
    mean: float | None,
    open_pool: Callable[[], Pool],
    say: Callable[[str], None],
) -> None:
    """Runs or continues the search in `root`. Without a `sweep`, that is the stored one."""
    if store.holds_sweep(root) or ((root / RELEASE).exists() and not holds_search(root)):
        raise UserError(f"--output_dir={root} holds a sweep or a release. Choose another folder.")
    with folder.claim(root, resume=False):
        fixed = _read(root) if sweep is None else _begun(root, sweep, mean)
        say(
            f"Private selection among {len(fixed.configurations)} configurations, in "
            f"{fixed.mean:g} trials on average. Their number is secret, so no progress is shown."
        )
        pool = open_pool()
        try:
            winner = _release_best(root, fixed, pool)
        except KeyboardInterrupt:
            place = shlex.quote(str(root))
            raise KeyboardInterrupt(f"Continue with --resume --output_dir={place}") from None
        finally:
            pool.close()
    summary, record = layout.read_json(root / RELEASE / layout.SUMMARY), read_record(root / RELEASE)
    assert record is not None
    name = f"private_validation_{summary['main_metric']}"
    say(f"Selected: {values.described({'algorithm': summary['algorithm']} | winner.swept)}.")
    if summary[name] is not None:
        say(
            f"Its validation {summary['main_metric']}, with noise, is {summary[name]:.4g} ± "
            f"{summary[name + '_stddev']:.2g}. Being the best of several, it leans high."
        )
    if summary[name] is None or summary[name + "_stddev"] > _USELESS_ERROR:
        say(
            "Warning: the scores were too noisy to choose by, so this choice is nearly random. "
            "With so few units, one run at the default settings is likely to be better."
        )
    say(f"The whole search has epsilon {summary['epsilon']}, delta {summary['delta']:g}.")
    say(f"The model is in {root / RELEASE}. Keep {root / layout.TRIALS} secret, or delete it.")
    say(verdict(record.not_safe_because))


def checked(sweep: Sweep, load: Callable[..., Source]) -> list[tuple[Configuration, Config]]:
    """Returns every configuration as a trial takes it, and refuses what has no argument."""
    if len(conditions := list(dict.fromkeys(arm.condition for arm in sweep.arms))) > 1:
        raise UserError(
            f"--private_selection chooses one model, and {conditions[0]} and {conditions[1]} are "
            "never chosen between. Give one budget and one set of data."
        )

    def scored(one: Configuration) -> Configuration:
        flags = {"metrics_share": _METRICS_SHARE} | one.flags | {"metrics_split": "validation"}
        _check_trial(flags)
        return dataclasses.replace(one, flags=flags)

    arms = [
        dataclasses.replace(arm, configurations=list(map(scored, arm.configurations)))
        for arm in sweep.arms
    ]
    facts = functools.cache(functools.partial(store.data_facts, load=load))
    named = store.with_names(dataclasses.replace(sweep, arms=arms), facts)
    found = [
        (one, resolve(one.flags, api.loader(load, None))[0])
        for arm in named.arms
        for one in arm.configurations
    ]
    if differing := values.varying([_outside_the_trials(config) for _, config in found]):
        raise UserError(
            f"The configurations differ in {differing[0]}, which --private_selection settles once "
            "for all trials. Give it one value."
        )
    return found


def _check_trial(flags: Mapping[str, Any]) -> None:
    config = Config.from_flags({**flags, "metrics_share": 0.0})
    privacy = config.privacy
    is_local = not privacy.trusts_server and config.data.privacy_unit == "client"
    refused = {
        "needs --epsilon, the budget of the whole search": privacy.budget is None,
        "scores its trials with noise, so it needs --metrics_share above 0": (
            not flags["metrics_share"]
        ),
        "chooses on validation data, so it needs --validation_fraction above 0": (
            not config.data.validation_fraction
        ),
        "does not hold against a server, which sees every trial. So leave out "
        "--secure_aggregation and --noise_at": privacy.secure_aggregation or is_local,
        "releases one model, and --algorithm=mrmtl has one for each client": (
            config.client.algorithm == "mrmtl"
        ),
        "runs its trials as simulations. Leave out --federation": flags.get("federation"),
    }
    for words in (words for words, applies in refused.items() if applies):
        raise UserError(f"--private_selection {words}.")


def _outside_the_trials(config: Config) -> dict[str, Any]:
    """Returns all that decides the schema's release and the guarantee's form."""
    flags = config.flags()
    names = [*vars(config.data), *vars(config.preprocessing), "initial_model", "epsilon", "delta"]
    names += ["initial_model_clients", "noise_at", "max_silos_per_unit"]
    return {f"--{name}": flags.get(name) for name in names} | {
        "--feature_scaling, whose default follows --model": scales_privately(config),
        "the neighbours of their --sampling": _neighbours(config).name,
    }


def _neighbours(config: Config) -> Any:
    return catalog.SAMPLERS[config.privacy.sampling].load().neighbours


def _begun(root: Path, sweep: Sweep, mean: float | None) -> _Search:
    """Draws the trials and releases the schema, unless `root` has done so already."""
    load = functools.cache(load_source)
    configurations, configs = map(list, zip(*checked(sweep, load), strict=True))
    mean = mean or min(max(len(configs), _USUAL_TRIALS[0]), _USUAL_TRIALS[1])
    if holds_search(root):
        stored = _read(root)
        names = ([one.name for one in each] for each in (stored.configurations, configurations))
        if next(names) != next(names) or stored.mean != mean:
            raise UserError(
                f"--output_dir={root} holds a private search with other settings, files or data. A "
                "search cannot change, and a new one in another folder costs its epsilon again."
            )
        return stored

    from tff_adaptive.runs import preparation  # It loads TensorFlow.

    config, secret = configs[0], secrets.token_bytes(32)
    source = api.loader(load, None)(config)
    prepared = preparation.prepare(config, source, secret)
    releases = min(config.flags().get("max_silos_per_unit") or 1, source.outline.clients)
    outside = Charge(delta=releases * prepared.charge.get("preprocessing_delta", 0.0))
    if noise := prepared.charge.get("preprocessing_noise_multiplier"):
        event = dp_accounting.GaussianDpEvent(noise / _neighbours(config).distance)
        outside += Charge((event,) * releases)
    budget, delta = config.privacy.budget, config.privacy.delta_for(source.outline.units)
    assert budget is not None
    bound = search.largest_within(budget, delta, mean, outside)
    charge = {**prepared.charge, "search": dataclasses.astuple(bound)}
    trials = search.draw_trials(mean, len(configs), generator(derive_key(secret, "trials")))
    fixed = _Search(configurations, mean, trials, prepared.as_json() | {"charge": charge})
    (root / layout.TRIALS).mkdir(0o700, exist_ok=True)
    stored_form = {"format_version": layout.FORMAT_VERSION, **dataclasses.asdict(fixed)}
    layout.write_json(root / layout.SEARCH_RECORD, stored_form, mode=0o600)
    return _read(root)


def _read(root: Path) -> _Search:
    stored = layout.read_json(root / layout.SEARCH_RECORD)
    try:
        configurations = [Configuration(**one) for one in stored["configurations"]]
        return _Search(configurations, stored["mean"], stored["trials"], stored["shared"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{root / layout.SEARCH_RECORD} is damaged: {error!r}.") from None


def _release_best(root: Path, fixed: _Search, pool: Pool) -> Configuration:
    paths = [root / layout.TRIALS / f"trial-{n + 1}" for n in range(len(fixed.trials))]
    unfinished = [n for n, path in enumerate(paths) if Run.read(path).status != FINISHED]
    _train(pool, [(paths[n], fixed.flags(n)) for n in unfinished])
    scores = {n: _score(run) for n, path in enumerate(paths) if (run := Run.read(path)).summary}
    if not scores:
        raise UserError("Every trial diverged, so there is no model. Search lower learning rates.")
    best = max(scores, key=scores.__getitem__)
    _train(pool, [(paths[best], fixed.flags(best, release=str(root / RELEASE)))])
    return fixed.configurations[fixed.trials[best]]


def _score(run: Run) -> float:
    score = run.summary[f"private_{run.measure.validation}"]
    return -math.inf if score is None else score


def _train(pool: Pool, trials: Sequence[tuple[Path, dict[str, Any]]]) -> None:
    """Divergence shows in weights that have had their noise, so such a trial merely loses.

    Any other failure could depend on the data without noise, and must not decide the winner.
    """
    waiting, going = list(trials), 0
    while waiting or going:
        while waiting and going < pool.size:
            path, flags = waiting.pop(0)
            path.mkdir(exist_ok=True)
            pool.start(path, flags)
            going += 1
        path, error = pool.wait()
        going -= 1
        if error and not error.startswith(DIVERGED):
            raise UserError(
                f"A trial failed, so the search has stopped and released nothing. If you can "
                f"remove the cause, repeat the command to go on. In {path}: {error}"
            )
