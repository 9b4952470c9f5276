"""The export command."""

import dataclasses

from tff_adaptive.cli import command, startup
from tff_adaptive.errors import UserError
from tff_adaptive.settings import Settings, setting

USAGE = """
Writes a folder to hand over: the trained model in formats that take raw inputs and run without
this package, its guarantee, and a model card. Each model is checked against predict.

  export --run_dir=runs/NAME --output_dir=NAME_model
"""


@dataclasses.dataclass(frozen=True)
class ExportSettings(Settings):
    """Export:"""

    run_dir: str | None = setting(None, "The folder of a run.")
    output_dir: str | None = setting(None, "The folder to write, which must be new or empty.")
    formats: tuple[str, ...] = setting(
        (),
        "Of keras (Keras 3), onnx and, for images, tflite. By default, all that the model can be "
        "written in.",
    )
    allow_experiment: bool = setting(
        False, "Exports a model that is not safe to share. Its card then says so."
    )
    model: str = setting(
        "auto", "The function that builds the model's custom layers, if its file has moved."
    )


def _export(argv: list[str]) -> None:
    given, _ = command.parse(argv, USAGE, [ExportSettings])
    settings = command.build(ExportSettings, given)
    if not settings.run_dir or not settings.output_dir:
        raise UserError("Give --run_dir, the folder of a run, and --output_dir, a new folder.")
    startup.prepare()
    from tff_adaptive.exports.api import export

    for name, error in export(**dataclasses.asdict(settings)).items():
        print(f"{name} agrees with predict on made-up inputs, to within {error:.0e}.")
    print(f"Wrote {settings.output_dir}. Its README.md says how to use the model.")


def main() -> None:
    command.run(_export)
