"""What the command does: run a sweep or a private search, redraw a sweep, and compare runs."""

import contextlib
import functools
import shlex
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from tff_adaptive.config import typed_flags
from tff_adaptive.config.config import Config
from tff_adaptive.data.load import load_source
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.runtime import ray
from tff_adaptive.store import folder, layout
from tff_adaptive.sweep import running, selection, store
from tff_adaptive.sweep.description import SweepSettings
from tff_adaptive.sweep.existing import standings_of_folders
from tff_adaptive.sweep.grid import Sweep
from tff_adaptive.sweep.processes import Processes
from tff_adaptive.sweep.report import write_report
from tff_adaptive.sweep.standings import Standing, standing_of

Say = Callable[[str], None]


def run_sweep(
    sweep: Sweep,
    settings: SweepSettings,
    typed: Collection[str],
    prepare: Callable[[], None],
    say: Say,
) -> bool:
    """Trains what is missing and reports. Returns whether every arm has a result.

    `typed` are the flags to warn about if no trial uses them. `prepare` is a module's
    function that readies a new process for TensorFlow.
    """
    open_pool = functools.partial(_pool, settings, prepare)
    is_new = not (settings.output_dir and Path(settings.output_dir).expanduser().exists())
    if not is_new or settings.runtime != "local" or settings.dry_run:
        return _run(sweep, settings, typed, open_pool, store.data_facts, say)
    # Every trial is still to run, so their processes can start before the data is checked.
    with contextlib.closing(open_pool()) as pool:
        read: Callable[[DataSettings], store.DataFacts] = store.data_facts
        if isinstance(pool, Processes):
            pool.warm_up(sum(running.count_trials(sweep)))
            read = pool.data_facts
        return _run(sweep, settings, typed, lambda: pool, read, say)


def run_selection(
    sweep: Sweep | None, settings: SweepSettings, prepare: Callable[[], None], say: Say
) -> None:
    """Tunes under the guarantee. Without a `sweep`, it continues the one in the folder."""
    if settings.dry_run:
        count = len(selection.checked(sweep, functools.cache(load_source))) if sweep else 0
        say(f"Configurations to draw from: {count}." if sweep else "The search has begun.")
        return
    prepare()
    root, pool = (
        _destination(settings.output_dir, True),
        functools.partial(_pool, settings, prepare),
    )
    selection.select(root, sweep, settings.selection_trials, pool, say)


def _run(
    sweep: Sweep,
    settings: SweepSettings,
    typed: Collection[str],
    open_pool: Callable[[], running.Pool],
    read: Callable[[DataSettings], store.DataFacts],
    say: Say,
) -> bool:
    facts = functools.cache(read)
    root = Path(settings.output_dir or "").expanduser()
    if settings.output_dir:
        sweep = store.continuing(root, sweep)
    sweep = store.with_names(sweep, facts, root)
    configs = [Config.from_flags(one.flags) for arm in sweep.arms for one in arm.configurations]
    unused = [
        {**typed_flags.without_effect(c.flags()), **facts(c.data).unused_flags} for c in configs
    ]
    everywhere = {k: why for k, why in unused[0].items() if all(k in each for each in unused)}
    for warning in typed_flags.warnings(typed, everywhere):
        say(warning)
    counts = running.count_trials(sweep)
    for arm, count in zip(sweep.arms, counts, strict=True):
        title = Standing(arm.name, arm.condition, [], []).title
        say(f"{title}: configurations {len(arm.configurations)}, trials {count}")
    if settings.dry_run:
        say(f"Trials in all: {sum(counts)}.")
        return True
    root = _destination(settings.output_dir)
    with folder.claim(root, resume=False):
        store.write_sweep(root, sweep)
        say(f"Trials in all: {sum(counts)}, in {root / store.TRIALS}.")
        try:
            running.run_trials(root, sweep, open_pool, say)
        except KeyboardInterrupt:
            place = shlex.quote(str(root))
            raise KeyboardInterrupt(f"Continue with --resume --output_dir={place}") from None
        standings = _standings(root, sweep)
        write_report(root, standings, say)
    return all(any(outcome.finished for outcome in s.reported) for s in standings)


def report_on(paths: Sequence[Path], output_dir: str | None, say: Say) -> None:
    """Trains nothing. One sweep's folder is redrawn, and any other folders' runs are compared."""
    for path in filter(selection.holds_search, paths):
        raise UserError(
            f"{path} holds a private search, whose guarantee a report of its trials would undo. "
            f"Its result is in {path / selection.RELEASE}."
        )
    if len(paths) == 1 and store.holds_sweep(paths[0]):
        standings = _standings(paths[0], store.read_sweep(paths[0]))
        root = _destination(output_dir or str(paths[0]))
    else:
        standings = standings_of_folders(paths)
        root = _destination(output_dir)
    if store.holds_sweep(root) and [path.resolve() for path in paths] != [root.resolve()]:
        raise UserError(f"--output_dir={root} holds a sweep and its report. Choose another folder.")
    root.mkdir(parents=True, exist_ok=True)
    write_report(root, standings, say)


def _standings(root: Path, sweep: Sweep) -> list[Standing]:
    return [standing_of(root, sweep, arm) for arm in sweep.arms]


def _destination(output_dir: str | None, is_search: bool = False) -> Path:
    if output_dir is None:
        return folder.new_folder(Path("runs"))
    root = Path(output_dir).expanduser()
    if selection.holds_search(root) and not is_search:
        raise UserError(f"--output_dir={root} holds a private search. Choose another folder.")
    if (root / layout.FLAGS).exists():
        raise UserError(f"--output_dir={root} holds a single run. Choose another folder.")
    return root


def _pool(settings: SweepSettings, prepare: Callable[[], None]) -> running.Pool:
    if settings.runtime == "local":
        return Processes(settings.workers, prepare)
    ray.check_installed()
    from tff_adaptive.sweep.cluster import Cluster

    return Cluster(settings.workers, settings.ray_address, prepare)
