"""Collects the model's inputs in blocks: uint8 images, float32 features or int32 tokens."""

import collections
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import naming, pixels, text
from tff_adaptive.data.examples import Place, blocks
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.words import Categories, Words
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.tables.names import listed, plain
from tff_adaptive.tokens import Vocabulary

_TOO_LARGE = "{} values above 16,777,216 were rounded, since float32 keeps about seven digits."
UNSCALED_NOTE = (
    "Features are used unscaled. If they are far from -1 to 1, give public constants with "
    "--feature_offset and --feature_scale."
)


class Inputs:
    """The rows that readers have added so far.

    Known images become bytes as they arrive, so a file of floats never lies in memory whole. A
    single array that needs no change is kept as it is, and so stays memory-mapped.

    Attributes:
        feature_names: The columns of a trained model, or else of the first table.
        vocabulary: The tokens of a trained model, or else of the first text.
        conventional: Whether the source is in our own layout, whose scale and polarity are given.
        consulted: The flags for particular formats that a reader had a use for.
        changes: How many values or files each lossy step changed, by the warning's text.
        labelled: Whether to read labels, clients and splits. Data to predict for needs none.
        files: In data to predict for, the file of each image.
        categories: After `finish`, the names in each column of categories, by its position.
    """

    def __init__(
        self,
        settings: DataSettings,
        feature_names: Sequence[str] = (),
        categorical: Collection[str] | None = None,
        vocabulary: Sequence[str] = (),
        *,
        labelled: bool = True,
    ) -> None:
        self.settings, self.labelled = settings, labelled
        self.words = Words(settings.categorical_columns, categorical)
        self.categories: Categories = {}
        self.feature_names = feature_names
        self.vocabulary = tuple(vocabulary)
        self.files: list[str] = []
        self.conventional = False
        self.consulted: set[str] = set()
        self.changes: collections.Counter[str] = collections.Counter()
        self._for_model = bool(feature_names)
        self._shape: tuple[int, ...] | None = None
        self._blocks: list[tuple[np.ndarray, pixels.Span | None]] = []
        # Blocks whose kind or bit depth only all of the data can settle.
        self._waiting: list[tuple[np.ndarray, Place]] = []
        self._known_images = False
        self._bytes = self._rows = 0

    def add(
        self,
        x: np.ndarray,
        place: Place,
        *,
        called: str = "",
        span: pixels.Span | None = None,
    ) -> None:
        """Appends rows.

        Args:
            called: The source's name for them, which may say that they are images or features.
            span: The values of black and white, if the source settles them.
        """
        if not len(x):
            return
        if self.vocabulary or self.settings.text_column or self.settings.task == "next_token":
            raise UserError(
                f"{place(0)} is not text, which --task=next_token, --text_column and a model of "
                "text need. Give --data=shakespeare, or a file with a column of text."
            )
        if x.dtype.kind not in "biuf":
            raise UserError(f"{place(0)}: the inputs have type {x.dtype}. They must be numbers.")
        limits.check_shape(place(0), x.shape)
        if not x[0].size:
            raise UserError(f"{place(0)}: the input is empty. It needs at least one number.")
        settings, table = self.settings, plain(called) == "features"
        if x.ndim <= 2:
            images = bool(settings.shape_of_images) or (x[0].size == 784 and not table)
        else:
            images = self._are_images(x, called)
        if images or x.ndim > 2:
            self.consulted.add("image_shape")
        series = table and x.ndim == 3 and x.dtype.kind == "f" and not settings.shape_of_images
        flattened = series and settings.reading_version == 1 and x[0].size != 784
        if settings.as_table or flattened or (x.ndim <= 2 and not images):
            self._add_features(x.reshape(len(x), -1), place)
        elif series and settings.reading_version > 1 and x.shape[1:] != (28, 28):
            self._add_features(x, place)
        elif self._waiting or not images or (pixels.is_deep(x) and settings.reading_version > 1):
            self._count(x, place)
            self._waiting.append((x, place))
        else:
            self._add_images(x, place, span)
        self._known_images |= images
        self._rows += len(x)

    def add_columns(
        self,
        names: Sequence[str],
        get: Callable[[int], Any],
        place: Place,
        *,
        mark: str = "",
        categorical: Collection[int] = (),
    ) -> None:
        """Appends rows of a table that may have words and gaps. `get` returns a column's cells.

        Args:
            mark: The source's decimal mark, if it has one.
            categorical: The columns that the source itself says are categories.
        """
        self.consulted.add("categorical_columns")
        known = {*categorical, *self.words.categorical(self.feature_names or names)}

        def read(i: int, name: str) -> np.ndarray:
            def at(row: int) -> str:
                return f"{place(row)}, column {name!r}"

            return self.words.read(i, name, get(i), self._rows, at, mark, i in known)

        block = np.array([read(i, name) for i, name in enumerate(names)])
        self.add(block.T, place, called="features")

    def add_tokens(self, x: np.ndarray, place: Place) -> None:
        """Appends rows of int32 positions in `vocabulary`."""
        self._keep(x, None, place)

    def _are_images(self, x: np.ndarray, called: str) -> bool:
        settings = self.settings
        return (
            settings.reading_version == 1
            or naming.names_images(called)
            or bool(settings.image_shape or settings.pixel_range)
            or (settings.polarity, settings.orientation) != ("auto", "auto")
            or (x.ndim <= 4 and (28, 28) in (x.shape[1:3], x.shape[2:]))
        )

    def line_up(self, own: Sequence[str], source: str) -> list[int]:
        """Returns the positions in `own` of a model's features, or of those of earlier files."""
        wanted = self.feature_names = self.feature_names or own
        have, want = list(map(plain, own)), list(map(plain, wanted))
        if have == want:
            return list(range(len(own)))
        where, known = {name: i for i, name in enumerate(have)}, set(want)
        lacking = [name for name in wanted if plain(name) not in where]
        extra = [name for name in own if plain(name) not in known]
        if self._for_model and len(lacking) == len(wanted) == len(own):
            warn(
                f"{source} has none of the model's columns {listed(wanted)}, so its own "
                f"{listed(own)} were taken in their order."
            )
            return list(range(len(own)))
        if self._for_model and lacking:
            raise UserError(
                f"{source} lacks the model's columns {listed(lacking, 100)}. Add them"
                + (f", or rename {listed(extra, 100)}." if extra else ".")
            )
        if lacking or len(where) < len(own) or (extra and not self._for_model):
            odd = sorted([*lacking, *extra]) or own
            raise UserError(
                f"{source} and the data before it differ in the columns {listed(odd, 100)}. "
                "Give every file the same ones, each with a name of its own."
            )
        if extra and self.labelled:
            warn(f"The model does not take the columns {listed(extra)}, so they were left out.")
        return [where[name] for name in want]

    def finish(self) -> tuple[np.ndarray, list[str]]:
        """Returns all the rows, and sentences on what was done to them."""
        notes = self._settle_waiting()
        spans = {span for _, span in self._blocks}
        if len(spans) > 1 and spans != {pixels.UNIT, pixels.BYTE}:
            raise UserError("The files differ in the type or bit depth of inputs. Save them alike.")
        span = pixels.BYTE if len(spans) > 1 else spans.pop()
        if len(self._blocks) == 1:
            x = self._blocks.pop()[0]
        else:
            first = self._blocks[0][0]
            end = sum(len(block) for block, _ in self._blocks)
            x = np.empty((end, *first.shape[1:]), first.dtype)
            while self._blocks:
                block, own = self._blocks.pop()
                x[end - len(block) : end] = block if own == span else self._among_bytes(block)
                end -= len(block)
        self.categories = self.words.finish(x)
        for warning, count in (+self.changes).items():
            warn(warning.format(f"{count:,}"))
        if self.vocabulary:
            return x, [text.describe(x, Vocabulary(self.vocabulary))]
        scaled = self.settings.feature_offset or self.settings.feature_scale
        if span is None and scaled:
            notes.append("Features were scaled by the constants given, which are taken as public.")
        elif span is None:
            notes.append(UNSCALED_NOTE)
        elif scaled:
            raise UserError(
                "--feature_offset and --feature_scale are for tables, and these are images. Use "
                "--pixel_range, or --image_shape=none to read them as a table."
            )
        elif span != pixels.BYTE:
            notes.append(pixels.scaling_note(span))
        return x, notes

    def _among_bytes(self, block: np.ndarray) -> np.ndarray:
        """Values of 0 and 1, among others up to 255, were only very dark. Fractions were not."""
        if self.settings.reading_version == 1 or np.isin(block, (0, 255)).all():
            return block > 127
        self.changes["{} images were scaled from 0 to 1, and the rest from 0 to 255."] += len(block)
        return block

    def _settle_waiting(self) -> list[str]:
        waiting, self._waiting, self._bytes = self._waiting[::-1], [], 0
        images = self._known_images or all(pixels.may_be_pixels(x) for x, _ in waiting)
        top = max((x.max() for x, _ in waiting if pixels.is_deep(x)), default=0)
        while waiting:
            x, place = waiting.pop()
            if images:
                deep = top > 255 and pixels.is_deep(x) and not self.settings.pixel_range
                self._add_images(x, place, pixels.span_of_depth(top) if deep else None)
            else:
                self._add_features(x, place)
        return [
            "The inputs are not on a grid of 256 levels, so they were kept as features in their "
            "own shape. If they are images, give --pixel_range."
        ] * (not images)

    def _count(self, block: np.ndarray, place: Place) -> None:
        if not isinstance(block, np.memmap):
            self._bytes += block.nbytes
            limits.check_memory(place(0), self._bytes)

    def _keep(self, block: np.ndarray, span: pixels.Span | None, place: Place) -> None:
        if self._shape not in (None, block.shape[1:]):
            raise UserError(
                f"{place(0)}: the input has shape {block.shape[1:]}, but earlier ones have "
                f"{self._shape}. All must be alike."
            )
        self._shape = block.shape[1:]
        self._count(block, place)
        self._blocks.append((block, span))

    def _add_images(self, x: np.ndarray, place: Place, span: pixels.Span | None) -> None:
        x = pixels.shaped(x, self.settings.shape_of_images, place)
        given = self.settings.black_and_white
        if not (span or given) and x.dtype == np.uint8 and self.conventional:
            span = pixels.BYTE
        span = span or given or pixels.usual_span(x)
        levels, rounded = pixels.as_bytes(x, span, place)
        self.changes[pixels.ROUNDED] += rounded
        self._keep(levels, span, place)

    def _add_features(self, x: np.ndarray, place: Place) -> None:
        for flag in ("pixel_range", "polarity", "orientation"):
            if getattr(self.settings, flag) not in ((), "auto", "keep"):
                raise UserError(
                    f"--{flag} is for images, and this is a table. Leave it out, or give "
                    "--image_shape to read the rows as images."
                )
        names = self.feature_names
        if len(names) != x.shape[-1]:
            names = [str(column + 1) for column in range(x.shape[-1])]
        offset = self._constants("feature_offset", names, x.shape[1:], 0.0)
        scale = self._constants("feature_scale", names, x.shape[1:], 1.0)
        scaled = offset.any() or (scale != 1).any()
        ready = x.dtype == np.float32 and not scaled
        if not ready:
            limits.check_memory(place(0), 4 * x.size)
        features = x if ready else np.empty(x.shape, np.float32)
        for rows in blocks(x):
            if not ready:
                with np.errstate(over="ignore"):
                    # Rounding first gives the same result whether the file had 32 or 64 bits.
                    single = x[rows].astype(np.float32)
                    features[rows] = (single - offset) / scale if scaled else single
                large = np.abs(single) >= 2**24
                self.changes[_TOO_LARGE] += np.count_nonzero(single[large] != x[rows][large])
            if np.isfinite(features[rows]).all():
                continue
            # Only a table can have gaps.
            found = np.argwhere(
                np.isinf(features[rows]) | (np.isnan(features[rows]) & (x.ndim > 2))
            )
            if len(found):
                row, column = rows.start + found[0, 0], found[0, -1]
                columns = listed([names[i] for i in np.unique(found[:, -1])])
                raise UserError(
                    f"{place(row)}, column {names[column]!r}: the value is "
                    f"{x[(row, *found[0, 1:])]}. Features must be finite in float32: fill in such "
                    f"values with a public constant, or remove the examples. See columns {columns}."
                )
            # NaN has many bit patterns, and examples are hashed by their bits.
            features = np.array(features) if features is x else features
            features[rows][np.isnan(features[rows])] = np.nan
        self._keep(features, None, place)

    def _constants(
        self, flag: str, names: Sequence[str], shape: tuple[int, ...], default: float
    ) -> np.ndarray:
        """Returns a constant for each position along the last axis, or for each value."""
        pairs = self.settings.constants(flag)
        constants = np.full(len(names), default)
        if pairs and pairs[0][0]:
            for name, value in pairs:
                constants[naming.position(names, name, flag, "the list of features")] = value
        elif len(pairs) in (1, len(names)):
            constants[:] = [value for _, value in pairs]
        elif len(pairs) == math.prod(shape):
            return np.reshape([value for _, value in pairs], shape)
        elif pairs:
            raise UserError(
                f"--{flag} has {len(pairs)} numbers for {len(names)} features "
                f"({listed(names)}). Give one for all, one for each, or NAME=VALUE pairs."
            )
        return constants
