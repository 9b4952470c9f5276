"""The prediction command."""

import dataclasses
from pathlib import Path

from tff_adaptive.cli import command, startup
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.files import is_among
from tff_adaptive.problems import warn
from tff_adaptive.settings import Settings, declarations, setting
from tff_adaptive.wording import counted

USAGE = """
Writes a trained model's predictions for new data, a row for each input, in order.

  predict --run_dir=runs/NAME --data=PATH --output=predictions.csv

PATH is a table, arrays, texts, an image or a folder of images. It needs no labels or clients. It
is read as the run's own data was, unless a data flag says otherwise.
"""
_OF_READING = (
    *("label_column", "client_column", "text_column", "ignore_columns", "sheet", "decimal_mark"),
    *("date_order", "feature_offset", "feature_scale", "pixel_range", "polarity", "orientation"),
)


@dataclasses.dataclass(frozen=True)
class PredictSettings(Settings):
    """Prediction:"""

    run_dir: str | None = setting(None, "The folder of a run, or its model.keras.")
    output: str = setting("predictions.csv", "The CSV file to write.")
    overwrite: bool = setting(
        False, "Replace --output even if it is a link, or holds something else than predictions."
    )
    model: str = setting(
        "auto", "The function that builds the model's custom layers, if its file has moved."
    )


def _predict(argv: list[str]) -> None:
    given, _ = command.parse(argv, USAGE, [PredictSettings, DataSettings])
    settings = command.build(PredictSettings, given)
    if settings.run_dir is None or "data" not in given:
        raise UserError("Give --run_dir, the folder of a run, and --data, the data to predict for.")
    command.build(DataSettings, given)
    typed = [d.name for d in declarations(DataSettings) if d.name in given and d.name != "data"]
    for name in typed:
        if name not in _OF_READING:
            warn(f"--{name} has no effect on predictions.")
    startup.prepare()
    from tff_adaptive.evaluation.prediction import predict, write_csv

    target = _checked_output(settings, given["data"], settings.run_dir)
    flags = {name: given[name] for name in typed if name in _OF_READING}
    columns = predict(settings.run_dir, given["data"], model=settings.model, **flags)
    write_csv(columns, target)
    count = len(next(iter(columns.values())))
    print(f"Wrote {counted(count, 'prediction')} to {settings.output}")


def _checked_output(settings: PredictSettings, data: str, run: str) -> Path:
    """Returns the file to write, with links and `..` resolved."""
    from tff_adaptive.evaluation.prediction import holds_predictions

    output = Path(settings.output).expanduser()
    target = output.resolve()
    if output.suffix.lower() not in (".csv", "") or (target.exists() and not target.is_file()):
        raise UserError(f"--output={output} must be a file whose name ends in .csv.")
    is_ours = target.is_file() and holds_predictions(target)
    for source in (data, run):
        path = Path(source).expanduser()
        if is_among(target, path) and not (is_ours and path.is_dir()):
            raise UserError(f"--output={output} is an input, in {source}. Give it another name.")
    if (output.is_symlink() or (target.exists() and not is_ours)) and not settings.overwrite:
        what = "is a link" if output.is_symlink() else "exists, and does not hold predictions"
        raise UserError(f"--output={output} {what}. Give another name, or --overwrite.")
    return target


def main() -> None:
    command.run(_predict)
