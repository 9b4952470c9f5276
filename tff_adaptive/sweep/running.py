"""Runs what a sweep still lacks: each arm's search, and then its best on the fresh seeds."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from tff_adaptive.files import write_text
from tff_adaptive.sweep import store, values
from tff_adaptive.sweep.grid import Sweep
from tff_adaptive.sweep.measures import shown
from tff_adaptive.sweep.runs import FINISHED, UNFINISHED, Run
from tff_adaptive.sweep.standings import standing_of


class Pool(Protocol):
    """Somewhere to run `size` trials at once."""

    size: int

    def start(self, path: Path, flags: Mapping[str, Any]) -> None: ...

    def wait(self) -> tuple[Path, str]: ...

    def close(self) -> None: ...


def count_trials(sweep: Sweep) -> list[int]:
    """Returns how many trials each arm has, in both stages."""
    return [
        len(arm.configurations) * len(sweep.search_seeds) + len(sweep.seeds)
        if sweep.searches(arm)
        else len(arm.configurations) * len(sweep.seeds)
        for arm in sweep.arms
    ]


def run_trials(
    root: Path, sweep: Sweep, open_pool: Callable[[], Pool], say: Callable[[str], None]
) -> None:
    """Tries each unfinished trial once, even one that failed before. Opens no pool needlessly."""
    flags = {
        store.trial_path(root, configuration, seed): configuration.flags | {"seed": seed}
        for arm in sweep.arms
        for configuration in arm.configurations
        for seed in (*sweep.search_seeds, *sweep.seeds)
    }
    known: dict[Path, Run] = {}

    def read(path: Path, seed: int) -> Run:
        if path not in known:
            run = Run.read(path, seed)
            known[path] = run if run.status == FINISHED else Run(path, seed, {}, "")
        return known[path]

    total = sum(count_trials(sweep))
    going: dict[Path, str] = {}
    pool, news = None, ""
    try:
        while True:
            waiting, ended = _waiting(root, sweep, read)
            if news or (ended and pool is None):
                say(f"[{ended}/{total}] {news or 'finished earlier'}")
            if not waiting and not going:
                return
            pool = pool or open_pool()
            for path in [path for path in waiting if path not in going][: pool.size - len(going)]:
                path.mkdir(parents=True, exist_ok=True)
                (path / store.FAILURE).unlink(missing_ok=True)
                going[path] = waiting[path]
                pool.start(path, flags[path])
            path, error = pool.wait()
            run = Run.read(path, flags[path]["seed"])
            if run.status != FINISHED:
                run = Run(path, run.seed, {}, error or run.error or "It left no summary.")
                write_text(path / store.FAILURE, run.error + "\n")
            known[path] = run
            news = f"{going.pop(path)}: {_verdict(run)}"
    finally:
        if pool is not None:
            pool.close()


def _waiting(
    root: Path, sweep: Sweep, read: Callable[[Path, int], Run]
) -> tuple[dict[Path, str], int]:
    """Returns the trials that can run now, with their titles, and how many others have ended."""
    waiting: dict[Path, str] = {}
    ended = 0
    for arm in sweep.arms:
        standing = standing_of(root, sweep, arm, read)
        for _, outcome, run in standing.trials():
            if run.status == UNFINISHED:
                settings = values.described(outcome.swept | {"seed": run.seed})
                waiting.setdefault(run.path, f"{standing.title}, {settings}")
            else:
                ended += 1
    return waiting, ended


def _verdict(run: Run) -> str:
    if run.error:
        return f"failed. {run.error.splitlines()[0]}"
    measure = run.measure
    if (score := run.summary.get(measure.validation)) is None:
        return "finished"
    return f"validation {measure.title} {shown(measure.metric, score)}"
