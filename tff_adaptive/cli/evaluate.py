"""The evaluation command."""

import dataclasses
import shlex
from pathlib import Path

from tff_adaptive.cli import command, startup
from tff_adaptive.cli.train import parse_flags
from tff_adaptive.data.load import for_other_data, load_source
from tff_adaptive.data.population import Population
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation.settings import PersonalizationSettings
from tff_adaptive.problems import warn
from tff_adaptive.settings import Settings, declarations, setting
from tff_adaptive.store import layout
from tff_adaptive.store.record import ModelRecord, read_record

USAGE = """
Reports a trained model's accuracy: pooled, over clients and by class.

  evaluate --run_dir=runs/NAME               on the run's own test data
  evaluate --run_dir=runs/NAME --data=PATH   on other data
  evaluate --run_dir=runs/NAME --personalize after each client fine-tunes it
"""


@dataclasses.dataclass(frozen=True)
class EvaluateSettings(Settings):
    """Evaluation:"""

    run_dir: str | None = setting(None, "The folder of the run to evaluate.")
    split: str | None = setting(
        None,
        "Which examples to use. By default the test split, or all of other data that has none.",
        choices=("test", "validation", "train", "all"),
    )
    model: str = setting(
        "auto", "The function that builds the model's custom layers, if its file has moved."
    )
    output_dir: str | None = setting(
        None, "Where evaluation.json, clients.csv and plots go. By default RUN_DIR/evaluation."
    )


def _evaluate(argv: list[str]) -> None:
    given, _ = command.parse(argv, USAGE, [EvaluateSettings, PersonalizationSettings, DataSettings])
    settings = command.build(EvaluateSettings, given)
    personal = command.build(PersonalizationSettings, given)
    if personal.personalize and settings.split in ("train", "all"):
        raise UserError(
            f"--personalize trains on the training split, so --split={settings.split} would score "
            "examples that it has seen. Use test or validation."
        )
    for declared in declarations(PersonalizationSettings):
        if declared.needs and declared.name in given and not personal.personalize:
            warn(f"--{declared.name} has no effect without --personalize.")
    if settings.run_dir is None:
        raise UserError("Give --run_dir, the folder of a run.")
    path = Path(settings.run_dir).expanduser()
    for name in (layout.MODEL, layout.FLAGS):
        if not (path / name).is_file():
            raise UserError(f"--run_dir={path} holds no {name}. Give the folder of a run.")
    stored = parse_flags([f"--flagfile={path / layout.FLAGS}"])
    record = read_record(path)
    _check_finished(path, record)
    own_data = "data" not in given
    if own_data and "federation" in stored:
        raise UserError(f"The run in {path} was on real sites, which keep their data. Give --data.")
    # Other data is read by the model's schema alone, and may be laid out differently.
    kept = (
        stored
        if own_data
        else {name: stored[name] for name in ("task", "classes") if name in stored}
    )
    flags = command.build(DataSettings, kept | given | {"schema": None})
    startup.prepare()
    source = load_source(flags, record.schema if record else None)
    schema = source.exact_schema() if record is None else record.schema
    if record and not own_data:
        schema = for_other_data(source, schema)
    hold_out = own_data or personal.personalize or settings.split is not None
    population = Population.of(source, schema.with_flags(vars(flags)), hold_out=hold_out)
    summary = layout.read_json(path / layout.SUMMARY) if (path / layout.SUMMARY).exists() else {}
    if own_data and summary.get("data_sha256", population.sha256) != population.sha256:
        print("Warning: this data, or its split, is not the one that the run was trained with.")

    from tff_adaptive.evaluation.assessment import assess

    split = settings.split or ("test" if own_data or len(population.test) else "all")
    out = Path(settings.output_dir or path / "evaluation").expanduser()
    _, lines = assess(path / layout.MODEL, settings.model, population, split, out, personal)
    print("\n".join(lines))


def _check_finished(path: Path, record: ModelRecord | None) -> None:
    if not record or (path / layout.SUMMARY).exists():
        return
    done = record.rounds
    advice = f"Finish it with: train --resume --output_dir={shlex.quote(str(path))}"
    if done == 0:
        raise UserError(f"The run in {path} is unfinished, and its model is untrained. {advice}")
    if not record.finished:
        print(f"Warning: this run is unfinished, and its model is that of round {done}. {advice}")


def main() -> None:
    command.run(_evaluate)
