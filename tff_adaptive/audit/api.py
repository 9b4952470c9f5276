"""A whole audit in one call."""

import contextlib
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tff_adaptive.audit.settings import AuditSettings
from tff_adaptive.config.config import Config
from tff_adaptive.config.flag_files import write_flags
from tff_adaptive.config.resolve import resolve
from tff_adaptive.console import Console
from tff_adaptive.data.load import load_source
from tff_adaptive.errors import UserError
from tff_adaptive.files import write_text
from tff_adaptive.keys import derive_key, generator
from tff_adaptive.runs.api import loader, with_flags_of, without_objects
from tff_adaptive.store import folder, layout

RESULTS, WORDS, PLOT = "audit.json", "audit.md", "audit.png"
# Comparing every round with every other takes the cube of their number.
_MOST_ROUNDS = 5000
_NOT_USED = dict.fromkeys(
    ("eval_every", "eval_examples", "checkpoint_seconds", "metrics", "train_alone"),
    "in an audit, which neither evaluates nor saves its model",
)


def audit(
    *,
    canaries: int | None = None,
    verbose: bool = True,
    typed: Mapping[str, Any] | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Runs what `bin/audit.py` runs, and returns the content of `audit.json`.

    `flags` are those of `train`. `typed` are those to warn about if they have no effect.
    """
    settings = AuditSettings(canaries)
    given, data, objects = without_objects(flags)
    if given.get("resume"):
        raise UserError("An audit cannot be resumed. Leave out --resume.")
    config = Config.from_flags(given)
    _check_rounds(config.run.rounds or 1)
    console = Console(verbose)
    with contextlib.ExitStack() as stack:
        path = _claimed_folder(config.run.output_dir, stack)
        config, source = resolve(with_flags_of(data, given), loader(load_source, data))
        canaries = settings.canaries_among(source.outline.units, config.privacy)

        # TensorFlow takes seconds to load, so every mistake that can be is caught above.
        from tff_adaptive.audit import plot, report
        from tff_adaptive.audit.canaries import instrumented, with_canaries
        from tff_adaptive.audit.results import examine
        from tff_adaptive.audit.run import observe
        from tff_adaptive.audit.silos import PlantedRecords
        from tff_adaptive.runs import messages, setup
        from tff_adaptive.runtime.process import configure_tensorflow

        configure_tensorflow()
        code = setup.Code(
            **objects,
            more_clients=functools.partial(with_canaries, count=canaries),
            instrument=functools.partial(instrumented, config),
        )
        records = PlantedRecords(canaries, config.client.steps_per_round)
        code = records.code(**objects) if config.data.has_silos else code
        ready = setup.set_up(config, source, code, None)
        for line in messages.unused_flags(ready, flags if typed is None else typed, _NOT_USED):
            console.say(line)
        plan = ready.schedule.plan
        _check_rounds(plan.rounds * plan.steps_per_round)
        console.say(report.introduction(plan, canaries))
        store = stack.enter_context(tempfile.TemporaryFile(dir=path))
        if plan.silos:
            seen = records.observe(ready, store, console)
        else:
            seen = observe(ready, canaries, store, console)
        rng = generator(derive_key(ready.secret, ready.record.scope, "absent canaries"))
        results, every_round, final_model = examine(plan, seen, rng)

        words = report.in_words(plan, results)
        plot.draw(path / PLOT, results, every_round, final_model)
        write_text(path / WORDS, f"# Privacy audit\n\n{words}\n\n![The canaries' scores]({PLOT})\n")
        write_flags(path, ready.record.flags | {"canaries": canaries})
        layout.write_json(path / RESULTS, results)
    console.say(f"\n{words}\n\nThis is in {path / WORDS}, beside {RESULTS} and {PLOT}.")
    return results


def _check_rounds(rounds: int) -> None:
    if rounds > _MOST_ROUNDS:
        raise UserError(
            f"An audit takes at most {_MOST_ROUNDS} rounds, or steps of a silo, not {rounds}. "
            "Lower --rounds or --megabytes."
        )


def _claimed_folder(output_dir: str | None, stack: contextlib.ExitStack) -> Path:
    path = stack.enter_context(folder.chosen(output_dir))
    for name in (RESULTS, WORDS, PLOT, layout.FLAGS, layout.MODEL, layout.RECORD):
        if (path / name).exists():
            raise UserError(
                f"--output_dir={path} already holds {name}. Choose another folder: an audit trains "
                "a model of its own, and --flagfile=RUN/flags.txt gives it a run's settings."
            )
    stack.enter_context(folder.claim(path, resume=False))
    return path
