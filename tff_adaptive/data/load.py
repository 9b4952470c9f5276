"""Loads the data that `--data` names. Nothing here imports TensorFlow."""

import dataclasses
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from tff_adaptive import limits
from tff_adaptive.data.assemble import assemble
from tff_adaptive.data.examples import Examples
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.population import Population
from tff_adaptive.data.readers import npz, paths
from tff_adaptive.data.settings import DataSettings

_SAMPLE_CLIENTS = 500
_SAMPLE_NOTE = (
    "This is the embedded sample of 5,000 MNIST digits, meant for trying things out. "
    "--data=emnist downloads federated EMNIST, whose clients are 3,400 real writers."
)


def load_population(
    settings: DataSettings,
    *,
    hold_out: bool = True,
    feature_names: Sequence[str] = (),
    vocabulary: Sequence[str] = (),
    categorical: Sequence[str] | None = None,
) -> Population:
    """Reads, partitions and splits the data.

    Args:
        hold_out: Whether to make the splits that the data lacks. If not, `test` may be empty.
        feature_names: The columns that a trained model takes. A table that names its columns must
            have these, and is put in this order.
        categorical: Which of that model's columns are categories.
        vocabulary: The tokens of a trained model of text, in place of `--vocabulary`.
    """
    with limits.within_memory(settings.data):
        inputs, examples = read(Inputs(settings, feature_names, categorical, vocabulary))
        return Population(**assemble(inputs, examples, settings.data, hold_out=hold_out))


def read(inputs: Inputs) -> tuple[Inputs, Examples]:
    """Reads the source that the settings of `inputs` name."""
    settings = inputs.settings
    if settings.data == "sample":
        count = settings.num_clients or _SAMPLE_CLIENTS
        inputs = Inputs(dataclasses.replace(settings, num_clients=count))
        with resources.as_file(resources.files(__package__) / "sample.npz") as path:
            examples = npz.read(path, "The sample", inputs)
        return inputs, dataclasses.replace(examples, notes=(_SAMPLE_NOTE,))
    if settings.data == "shakespeare":
        from tff_adaptive.data import shakespeare

        return inputs, shakespeare.read(inputs)
    if settings.data == "emnist":
        from tff_adaptive.data import emnist

        return inputs, emnist.read(inputs)
    return inputs, paths.read(Path(settings.data).expanduser(), inputs)
