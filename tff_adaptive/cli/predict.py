"""The prediction command."""

import dataclasses
from pathlib import Path

from tff_adaptive.cli import command, startup
from tff_adaptive.data.settings import READING, DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.settings import Settings, declarations, setting
from tff_adaptive.wording import counted

USAGE = """
Writes a trained model's predictions for new data, a row for each input, in order.

  predict --run_dir=runs/NAME --data=PATH --output=predictions.csv

PATH is a table, arrays, texts, an image or a folder of images. It needs no labels or clients. It
is read as the run's own data was, unless a data flag says otherwise.
"""
_OF_READING = (*READING, "sheet", "decimal_mark")


@dataclasses.dataclass(frozen=True)
class PredictSettings(Settings):
    """Prediction:"""

    run_dir: str | None = setting(None, "The folder of a run, or its model.keras.")
    output: str = setting("predictions.csv", "The CSV file to write.")
    model: str = setting(
        "auto", "The function that builds the model's custom layers, if its file has moved."
    )


def _predict(argv: list[str]) -> None:
    given, _ = command.parse(argv, USAGE, [PredictSettings, DataSettings])
    settings = command.build(PredictSettings, given)
    if settings.run_dir is None or "data" not in given:
        raise UserError("Give --run_dir, the folder of a run, and --data, the data to predict for.")
    command.build(DataSettings, given)
    output, data = Path(settings.output).expanduser(), Path(given["data"]).expanduser()
    if output.is_dir() or output.suffix.lower() not in (".csv", ""):
        raise UserError(f"--output={output} must be a file whose name ends in .csv.")
    if output.exists() and data.exists() and output.samefile(data):
        raise UserError(f"--output={output} is the data. Give it another name.")
    typed = [d.name for d in declarations(DataSettings) if d.name in given and d.name != "data"]
    for name in typed:
        if name not in _OF_READING:
            warn(f"--{name} has no effect on predictions.")
    startup.prepare()
    from tff_adaptive.runs.prediction import predict, write_csv

    flags = {name: given[name] for name in typed if name in _OF_READING}
    columns = predict(settings.run_dir, given["data"], model=settings.model, **flags)
    write_csv(columns, output)
    print(f"Wrote {counted(len(next(iter(columns.values()))), 'prediction')} to {output}")


def main() -> None:
    command.run(_predict)
