"""The flags that say which data to load and how to read it."""

import dataclasses
import math
from collections.abc import Sequence

from tff_adaptive.errors import UserError
from tff_adaptive.settings import Role, Settings, only_with, setting
from tff_adaptive.tables.names import as_name
from tff_adaptive.targets import TARGETS, ForATask, Target

_UNITS = ("example", "client")
PUBLIC, EXACT = "public", "exact"
HOSPITALS = "sample_hospitals"
BUILT_IN = ("sample", HOSPITALS, "emnist", "shakespeare")


@dataclasses.dataclass(frozen=True)
class DataSettings(Settings, ForATask):
    """Data:"""

    data: str = setting(
        "sample",
        "sample (5,000 embedded digits), sample_hospitals (2,800 made-up patients of four "
        "hospitals), emnist or shakespeare (each downloaded once), or the "
        "path of a file or folder: .npz, CSV, TSV, Excel, JSON, LEAF, Parquet, TFF SQLite, HDF5, "
        "IDX or images, also in a zip or tar archive.",
        role=Role.FILE,
    )
    task: str = setting(
        "classification",
        "What to predict: one class, numbers, several labels at once, or a text's next token.",
        choices=tuple(TARGETS),
        tunable=False,
    )
    classes: str = setting("all", "Keep every class, or only 0 to 9.", choices=("all", "digits"))

    schema: str | None = setting(
        None,
        "A file that `dataset.py schema` wrote, which declares the data's columns, categories and "
        "classes public; public, if the data is a public benchmark; or exact, for an experiment "
        "that takes the classes and the columns' kinds as they are. Without it, they are found "
        "with noise, within epsilon.",
        role=Role.FILE,
        tunable=False,
    )
    class_names: tuple[str, ...] = setting(
        (),
        "The classes or labels, which this declares public. Labels that are numbers may be "
        "positions in this list. Without it, a model knows those that enough clients have.",
        tunable=False,
    )
    privacy_unit: str = setting(
        "client",
        "What epsilon protects: a whole client; each example; or each person, by the column that "
        "names them. With the last two, a client is a silo that holds many.",
        tunable=False,
    )
    client_column: str | None = setting(
        None,
        "The column or array that names each example's client; filename if each file in a folder "
        "is one client; or none, which makes each row one. Found by its name if not given. A "
        "file without a header has columns 1, 2, 3 and so on.",
    )
    label_column: str | None = setting(
        None,
        "The column or array that holds the labels. Found by its name if not given. Regression and "
        "multilabel take several, with commas between them.",
    )
    ignore_columns: tuple[str, ...] = setting((), "Columns that are not features.")
    categorical_columns: tuple[str, ...] = setting(
        (), "Columns whose numbers stand for categories. Columns of words do anyway."
    )
    sheet: str | None = setting(
        None, "The sheet of a workbook to read. By default the one that has labels."
    )
    decimal_mark: str = setting(
        "auto",
        "How a text file writes one and a half: 1.5 (point) or 1,5 (comma).",
        choices=("auto", "point", "comma"),
    )
    date_order: str = setting(
        "auto",
        "What comes first in a date such as 01/02/2020.",
        choices=("auto", "day", "month"),
    )
    feature_offset: tuple[str, ...] = setting(
        (),
        "Public constants to subtract from a table's features: one for all, one for each, or "
        "NAME=VALUE pairs. Do not compute them from private data.",
    )
    feature_scale: tuple[str, ...] = setting(
        (), "Public constants to divide features by, after --feature_offset and written alike."
    )

    text_column: str | None = setting(
        None, "The column that holds the text. Found by its name if not given."
    )
    vocabulary: str = setting(
        "characters",
        "characters (printable ASCII), or a file with one word on each line. It is taken as "
        "public, so do not make it from private text. --model=hf:NAME brings its own.",
        role=Role.FILE,
    )
    sequence_length: int | None = setting(
        None,
        "Tokens in an example. For next_token, texts are cut into windows of this length, by "
        "default 80 characters or 20 words. To classify a text, its first so many are used, by "
        "default 256 characters, 64 words or 128 of a pretrained encoder's tokens.",
        at_least=1,
        at_most=100_000,
    )

    image_shape: tuple[str, ...] = setting(
        (),
        "HEIGHT,WIDTH or HEIGHT,WIDTH,CHANNELS: read rows of numbers as images of this shape, "
        "or resize image files to it. none reads any input as a table.",
    )
    pixel_range: tuple[str, ...] = setting(
        (), "LOW,HIGH: the pixel values of black and white, if not 0,1 or 0,255."
    )
    polarity: str = setting(
        "auto",
        "auto inverts grey images whose corners are black, so that the background is white.",
        choices=("auto", "keep", "invert"),
    )
    orientation: str = setting(
        "auto",
        "auto transposes EMNIST's IDX and CSV files, which store images column by column.",
        choices=("auto", "keep", "transpose"),
    )

    partition: str | None = setting(
        None,
        "Share the examples among simulated clients, in place of any real ones. The run is "
        "then an experiment.",
        choices=("iid", "dirichlet", "shards"),
    )
    num_clients: int | None = setting(
        None,
        "How many clients to simulate. By default 500 for the sample, and otherwise one for "
        "every 100 examples.",
        at_least=1,
    )
    dirichlet_alpha: float = setting(
        0.5,
        "For --partition=dirichlet: smaller gives more label skew.",
        at_least=1e-3,
        at_most=1e6,
        needs=[only_with("partition", "dirichlet")],
    )
    shards_per_client: int = setting(
        2,
        "For --partition=shards: roughly how many classes a client sees.",
        at_least=1,
        needs=[only_with("partition", "shards")],
    )

    test_fraction: float = setting(
        0.1, "The share held out for testing, if the data has no test split.", above=0, below=1
    )
    test_by: str = setting(
        "example",
        "Test on examples of every client, or on whole clients that are never trained on.",
        choices=_UNITS,
    )
    validation_fraction: float = setting(
        0.0, "The share of the training data held out for validation.", at_least=0, below=1
    )
    validation_by: str = setting(
        "example",
        "Validate on examples of every client, or on whole clients.",
        choices=_UNITS,
        needs=[only_with("validation_fraction")],
    )
    split_seed: int = setting(
        0, "The public seed of partitions and splits. It is unrelated to --seed.", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data == "shakespeare" and self.predicts is Target.CLASS:  # It has no classes.
            object.__setattr__(self, "task", "next_token")
        if self.data == HOSPITALS:
            object.__setattr__(self, "client_column", self.client_column or "filename")
            object.__setattr__(self, "label_column", self.label_column or "readmitted")
        if self.classes == "digits" and self.predicts is not Target.CLASS:
            raise UserError(f"--classes=digits is for classification, not --task={self.task}.")
        if self.class_names and (self.classes == "digits" or self.predicts is Target.NEXT_TOKEN):
            raise UserError("--class_names does not go with --classes=digits or next_token.")
        names = tuple(map(as_name, self.class_names))
        if len(set(names) - {""}) < len(names):
            raise self._refuse("class_names", "different names")
        object.__setattr__(self, "class_names", names)
        # Reading these checks them, so that a bad flag is refused before any file is opened.
        _ = self.shape_of_images, self.black_and_white, self.constants("feature_offset")
        if any(value == 0 for _, value in self.constants("feature_scale")):
            raise self._refuse("feature_scale", "numbers other than 0")

    @property
    def has_targets(self) -> bool:
        """Whether an example's label is a row of numbers, which several columns may give."""
        return self.predicts in (Target.NUMBERS, Target.LABEL_SET)

    @property
    def schema_file(self) -> str | None:
        return None if self.schema in (PUBLIC, EXACT) else self.schema

    @property
    def names_text(self) -> bool:
        """Whether the flags say that the data is text."""
        given = self.text_column or self.sequence_length or self.vocabulary != "characters"
        return self.predicts is Target.NEXT_TOKEN or bool(given)

    @property
    def has_silos(self) -> bool:
        return self.privacy_unit != "client"

    @property
    def person_column(self) -> str | None:
        return None if self.privacy_unit in _UNITS else self.privacy_unit

    @property
    def as_table(self) -> bool:
        """Whether inputs are to be read as rows of numbers, even if they look like images."""
        return [word.lower() for word in self.image_shape] == ["none"]

    @property
    def shape_of_images(self) -> tuple[int, ...] | None:
        """`--image_shape` as two or three numbers."""
        if not self.image_shape or self.as_table:
            return None
        words = [word.strip() for word in ",".join(self.image_shape).replace("x", ",").split(",")]
        if len(words) not in (2, 3) or not all(
            word.isdecimal() and len(word) < 6 and int(word) for word in words
        ):
            raise self._refuse("image_shape", "like 28,28 or 32,32,3, or none")
        return tuple(map(int, words))

    @property
    def black_and_white(self) -> tuple[float, float] | None:
        """`--pixel_range` as numbers."""
        if not self.pixel_range:
            return None
        values = [value for _, value in self.constants("pixel_range")]
        if len(values) != 2 or values[0] >= values[1]:
            raise self._refuse("pixel_range", "two rising numbers, like -1,1")
        return values[0], values[1]

    def constants(self, flag: str) -> list[tuple[str, float]]:
        """Returns a flag's numbers, each with the column it names or an empty string."""
        return constants(flag, getattr(self, flag))

    def _refuse(self, flag: str, wanted: str) -> UserError:
        return UserError(f"--{flag}={','.join(getattr(self, flag))} must be {wanted}.")


def constants(flag: str, items: Sequence[str]) -> list[tuple[str, float]]:
    """Returns the numbers of a flag, each with the column that it names or an empty string."""
    pairs = []
    for item in items:
        name, _, number = item.rpartition("=")
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"--{flag}={','.join(items)} must be finite numbers.")
        pairs.append((name.strip(), value))
    if len({bool(name) for name, _ in pairs}) > 1:
        raise UserError(f"--{flag}={','.join(items)} must be all numbers or all NAME=VALUE pairs.")
    return pairs
