"""A whole experiment in one call."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tff_adaptive.config.config import Config
from tff_adaptive.config.inputs import initial_schema
from tff_adaptive.config.resolve import resolve
from tff_adaptive.console import Console
from tff_adaptive.data.load import load_source
from tff_adaptive.data.population import Population
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.source import Source
from tff_adaptive.errors import UserError
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.store import folder
from tff_adaptive.user_code import FROM_PYTHON, name_of

if TYPE_CHECKING:
    import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run: the content of its `summary.json`, its folder, and the trained model."""

    summary: dict[str, Any]
    output_dir: Path
    model: "tf.keras.Model"


def train(
    *,
    loss: Any = None,
    metrics: Sequence[Any] = (),
    callback: Callable[[dict[str, Any]], object] | None = None,
    verbose: bool = True,
    **flags: Any,
) -> Result:
    """Runs what `bin/train.py` runs, and writes the same folder.

        result = train(epsilon=8, rounds=30, callback=lambda line: print(line["epsilon"]))
        result.summary["test_accuracy"]

    Args:
      loss: A Keras loss or its name, or any `loss(labels, logits)`. The default is the task's.
      metrics: Keras metrics, their names, or functions. Each is reported as `test_<name>`.
      callback: Called after each round with its line of `metrics.jsonl`. It may raise
        `KeyboardInterrupt`, which saves the run for resuming.
      verbose: Whether to print the guarantee and the progress.
      **flags: Any flag, by its name. `data` may also be a data frame, a mapping of columns, a
        tuple `(x, y)` or `(x, y, client_ids)`, `ClientData` or a `Population`. `algorithm` may be
        an `Algorithm`, and `model` a `function(input_shape, num_classes)`.

    Raises:
      ValueError: For a setting, file or model that cannot be used.
    """
    flags |= {name: value for name, value in [("loss", loss), ("metrics", metrics)] if value}
    return train_with(load_source, flags, typed=flags, callback=callback, verbose=verbose)


def train_with(
    load: Callable[[DataSettings], Source],
    flags: Mapping[str, Any],
    *,
    typed: Mapping[str, Any] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    verbose: bool = True,
    after_imports: Callable[[], None] = lambda: None,
    known_to_save: bool = False,
    is_trial: bool = False,
    search: Mapping[str, Any] | None = None,
) -> Result:
    """Does `train`, and asks `load` for the data that the flags name.

    So a caller that already holds the data need not read it again, and flags.txt still names it.
    `typed` are the flags to warn about if they have no effect. By default that is all of them.
    With `known_to_save`, the model is not saved once before training to see that it can be.
    `is_trial` says that a sweep chose the seed. `search` is as in `Code`.
    """
    given, data, objects = without_objects(flags)
    # A resumed run is checked against its stored settings, not against the defaults.
    run_flags = {name: value for name, value in given.items() if name in ("resume", "output_dir")}
    config = Config.from_flags(run_flags if given.get("resume") else given)
    console = Console(verbose)
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(folder.chosen(config.run.output_dir))
        record = stack.enter_context(folder.claim(path, config.run.resume))
        if record is None and config.run.resume:
            console.say(f"{path} holds no run yet, so one starts from the beginning.")
        given = given if record else with_flags_of(data, given)
        config, source = resolve(given, loader(load, data), record)

        # TensorFlow takes seconds to load, so every mistake that can be is caught above.
        from tff_adaptive.runs import messages, setup, winner
        from tff_adaptive.runs.loop import Loop
        from tff_adaptive.runs.trainer import Trainer
        from tff_adaptive.runtime.choice import prepare

        after_imports()
        prepare(config.runtime)
        code = setup.Code(**objects, is_trial=is_trial, search=search)
        ready = setup.set_up(config, source, code, record)
        del source  # Its rows take as much memory as the population.
        warnings = messages.unused_flags(ready, flags if typed is None else typed)
        for line in (*warnings, *messages.introduction(ready, path)):
            console.say(line)
        trainer = Trainer(ready)
        stack.enter_context(trainer.running(console.say))
        loop = Loop(path, ready, trainer, console)
        if not known_to_save:
            loop.try_saving()
        summary = loop.run(callback)
        if search and "release" in search:
            winner.write_release(Path(search["release"]), ready, summary)
    for line in messages.conclusion(ready, summary, path):
        console.say(line)
    return Result(summary, path, ready.model)


def loader(load: Callable[[DataSettings], Source], data: Any) -> Callable[[Config], Source]:
    """Returns what `resolve` takes, for `data` from Python or else for `--data`."""

    def read(config: Config) -> Source:
        earlier, settings, own = initial_schema(config), config.data, data
        if isinstance(data, Population):
            assert data.origin is not None
            own, source = data.origin
            settings = dataclasses.replace(source.settings, **_changed(settings))
            if earlier is None and settings == dataclasses.replace(
                source.settings, data=FROM_PYTHON
            ):
                return source
        return (
            load(settings)
            if own is None and earlier is None
            else load_source(settings, earlier, own)
        )

    return read


def _changed(settings: DataSettings) -> dict[str, Any]:
    return {name: v for name, v in vars(settings).items() if v != getattr(DataSettings, name)}


def with_flags_of(data: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the data flags that a `Population` was made with, so that the run states them."""
    if not (isinstance(data, Population) and data.origin):
        return dict(given)
    return _changed(data.origin[1].settings) | dict(given)


def without_objects(flags: Mapping[str, Any]) -> tuple[dict[str, Any], Any, dict[str, Any]]:
    """Takes Python objects out of the flags. Returns the rest, the data, and `Code`'s fields."""
    given, data, objects = dict(flags), None, {}
    if not isinstance(given.get("data"), str | os.PathLike | None):
        data, given["data"] = given["data"], FROM_PYTHON
    if isinstance(data, Population):
        if data.origin is None:
            raise UserError(
                "Make a Population with from_arrays or from_client_data, and keep it so."
            )
        if given.setdefault("task", data.task) != data.task:
            raise UserError(
                f"task={given['task']!r} was given with a Population made for {data.task}. "
                f"Make it with task={given['task']!r}."
            )
    if hasattr(given.get("model"), "layers"):
        raise UserError("model must be a function(input_shape, num_classes), not a built model.")
    if callable(given.get("model")):
        objects["builder"], given["model"] = given["model"], name_of(given["model"])
    if isinstance(given.get("algorithm"), Algorithm):
        objects["algorithm"], given["algorithm"] = given["algorithm"], FROM_PYTHON
    if isinstance(arguments := given.get("algorithm_args"), Mapping):
        given["algorithm_args"] = [f"{name}={value}" for name, value in arguments.items()]
    if not isinstance(given.get("loss"), str | None):
        objects["loss"] = given.pop("loss")
    if isinstance(lists := given.get("categories"), Mapping):
        given["categories"] = [f"{key}={'|'.join(map(str, each))}" for key, each in lists.items()]
    if isinstance(given.get("label_column"), list | tuple):
        given["label_column"] = ",".join(given["label_column"])
    if isinstance(given.get("metrics"), str):
        given["metrics"] = given["metrics"].split(",")
    if metrics := given.pop("metrics", None):
        metrics = [metrics] if callable(metrics) else list(metrics)
        objects["metrics"] = [metric for metric in metrics if not isinstance(metric, str)]
        if names := [metric for metric in metrics if isinstance(metric, str)]:
            given["metrics"] = names
    return given, data, objects
