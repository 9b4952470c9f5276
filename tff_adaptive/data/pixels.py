"""Arrays as images: their shape, scale, colour and polarity, and their 256 levels."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import naming
from tff_adaptive.data.cells import Levels, Picture
from tff_adaptive.data.release import Release
from tff_adaptive.data.rows import Place, Rows, blocks, in_column
from tff_adaptive.data.schema import Images, Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.units import Units
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn

# The value of white for each usual scale. An image's answer is a position here, or `_NEITHER`.
_WHITES = np.array([1, 255, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1], np.float32)
_UNIT, _BYTE, _NEITHER = 0, 1, len(_WHITES)
# Resampling leaves values such as 1.0000001, which are not worth a warning.
_SLACK = 1e-3
# How far from its level a pixel lands when it is saved as float16, or with four decimals.
_OFF_LEVEL = 0.07
BLACK, _DARK_CORNERS = 16, 0.75
_BLOCK = 1 << 19
_EMNIST_CLASS_COUNTS = (27, 47, 62)
QUESTIONS = 4


def _is_deep(x: Any) -> bool:
    return x.dtype.kind == "u" and x.dtype.itemsize == 2


def parts(rows: Rows) -> Iterator[tuple[int, Any]]:
    """Yields the arrays of a packed column, each with its first row."""
    for start, x in rows.inputs[0].blocks(in_column(rows.place, rows.names[0])):
        if x.dtype.kind not in "biuf":
            raise UserError(f"{rows.place(start)}: the inputs are {x.dtype}. They must be numbers.")
        limits.check_shape(rows.place(start), x.shape)
        if not math.prod(x.shape[1:]):
            raise UserError(f"{rows.place(start)}: the input is empty. It needs a number.")
        yield start, x


def example_shape(rows: Rows) -> tuple[int, ...]:
    """Returns the shape that all of a packed column's arrays have, or the first image file's."""
    each = parts(rows)
    shape = next(each)[1].shape[1:]
    for start, x in () if rows.format == "pictures" else each:
        if x.shape[1:] != shape:
            raise UserError(
                f"{rows.place(start)}: the input has shape {x.shape[1:]}, but earlier ones have "
                f"{shape}. All must be alike."
            )
    return shape


def are_images(rows: Rows, settings: DataSettings) -> bool | None:
    """Whether names, shapes and flags make a packed column images, or None if its values must."""
    shape, is_features = example_shape(rows), naming.plain(rows.names[0]) in ("feature", "features")
    if settings.as_table or settings.shape_of_images:
        return not settings.as_table
    if len(shape) < 2:
        return shape == (28 * 28,) and not is_features
    is_digit = len(shape) <= 3 and (28, 28) in (shape[:2], shape[1:])
    flagged = settings.pixel_range or (settings.polarity, settings.orientation) != ("auto", "auto")
    if is_features and len(shape) == 2 and shape != (28, 28):
        return False
    if is_digit or flagged or naming.names_images(rows.names[0]):
        return True
    return None if len(shape) <= 3 else False


def look_like_images(rows: Rows, units: Units, release: Release) -> bool:
    """Whether most units' examples have a pixel's type, or values on 256 levels."""
    answers = np.concatenate(
        [_on_levels(x[some]) for _, x in parts(rows) for some in blocks(x, _BLOCK)]
    )
    off, on = release.vote(units.of_row, answers, 2)
    return on - off > release.deviation


def _on_levels(x: np.ndarray) -> np.ndarray:
    if x.dtype == np.uint8 or _is_deep(x):
        return np.ones(len(x), int)
    values = x.reshape(len(x), -1).astype(np.float32)
    unit = (_scales(x) == _UNIT)[:, None]
    values = values * np.where(unit, np.float32(255), np.float32(1))
    levels = np.clip(np.rint(values), 0, 255)
    # The allowance shrinks to nothing at zero, or tiny readings would all pass for black.
    near = np.abs(values - levels) <= np.minimum(levels, np.where(unit, _OFF_LEVEL, 1e-4))
    return (np.count_nonzero(~near, axis=1) <= values.shape[1] // 50).astype(int)


def _scales(x: np.ndarray) -> np.ndarray:
    """Returns the scale that each image shows. A stray pixel or two do not change it."""
    flat = np.asarray(x).reshape(len(x), -1)
    if isinstance(x, Picture):
        return np.full(len(x), _BYTE)
    if _is_deep(x):
        return np.searchsorted(_WHITES, flat.max(axis=1))

    def many(pixels: np.ndarray) -> np.ndarray:
        return np.count_nonzero(pixels, axis=1) > min(
            max(1, flat.shape[1] // 100), flat.shape[1] - 1
        )

    return np.select([many((flat < -0.05) | (flat > 260)), many(flat > 1.5)], [_NEITHER, _BYTE])


def settle(
    schema: Schema, rows: Rows, units: Units, settings: DataSettings, release: Release
) -> Schema:
    """Returns the schema with the images' shape, scale and polarity, as most units have them."""
    wanted = schema.shape or settings.shape_of_images
    if rows.format != "pictures":
        shape = schema.shape or _shaped(next(parts(rows))[1][:1], wanted, rows.place, 0).shape[1:]
    elif len(shape := wanted or example_shape(rows)[:2]) < 3:
        coloured = np.concatenate([np.full(len(x), x.shape[3] > 1) for _, x in parts(rows)])
        of_colour = release.part("colour", 1 / QUESTIONS)
        grey, colour = of_colour.vote(units.of_row, coloured.astype(int), 2)
        # Grey images lose nothing as colour ones, so a clear tenth of the units is enough.
        is_colour = colour > min(grey, max(3 * of_colour.deviation, 0.1 * len(units)))
        shape = (*shape[:2], 3 if is_colour else 1)
    images = Images(conventional=rows.conventional)
    if not settings.pixel_range:
        white = _white(rows, units, release.part("scale", 1 / QUESTIONS))
        images = dataclasses.replace(images, white=white)
    schema = dataclasses.replace(schema, form="images", shape=shape, images=images)
    schema = schema.with_flags(vars(settings))
    if settings.polarity == "auto" and shape[2] == 1 and not rows.conventional:
        dark = _dark_corners(_levels(rows, schema, quiet=True))
        of_polarity = release.part("polarity", 1 / QUESTIONS)
        light, black = of_polarity.vote(np.repeat(units.of_row, 4), dark.ravel().astype(int), 2)
        if black > max(_DARK_CORNERS * (light + black), 2 * of_polarity.deviation):
            assert schema.images is not None
            images = dataclasses.replace(schema.images, inverted=True)
            return dataclasses.replace(schema, images=images)
    return schema


def _white(rows: Rows, units: Units, release: Release) -> float:
    if rows.conventional and all(x.dtype == np.uint8 for _, x in parts(rows)):
        return 255.0
    answers = np.concatenate(
        [
            np.full(len(x), _UNIT)
            if isinstance(x, Levels)
            else np.concatenate([_scales(x[some]) for some in blocks(x, _BLOCK)])
            for _, x in parts(rows)
        ]
    )
    votes, margin = release.vote(units.of_row, answers, _NEITHER + 1), 3.5 * release.deviation
    if votes[_NEITHER] > max(margin, 0.1 * len(units)):
        raise UserError(
            f"The pixels of {rows.source} are outside 0 to 1 and 0 to 255. Give the values of "
            "black and white, as in --pixel_range=-1,1, or --image_shape=none if these are not "
            "images."
        )
    deep = np.flatnonzero(votes[_BYTE + 1 : _NEITHER] > max(margin, 0.01 * len(units)))
    if len(deep):
        return float(_WHITES[_BYTE + 1 + deep[-1]])
    return 1.0 if votes[_UNIT] - votes[_BYTE] > release.deviation else 255.0


def _dark_corners(x: np.ndarray) -> np.ndarray:
    return x[:, [0, 0, -1, -1], [0, -1, 0, -1], 0] < BLACK


def _shaped(x: np.ndarray, wanted: tuple[int, ...] | None, place: Place, row: int) -> np.ndarray:
    """Returns images as `(N, H, W, C)`. They may be grey where colour is wanted, or the reverse."""
    size = math.prod(x.shape[1:])
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4 and x.shape[1:] != wanted:
        x = x.transpose(0, 2, 3, 1)  # PyTorch puts the channels first.
    if wanted:
        channels, rest = divmod(size, wanted[0] * wanted[1])
        convertible = x.ndim > 2 and {channels, *wanted[2:]} <= {1, 3}
        fits = not rest and (wanted[2:] in ((), (channels,)) or convertible)
        if not fits or (x.ndim > 2 and x.shape[1:3] != wanted[:2]):
            raise UserError(
                f"{place(row)}: an input of shape {x.shape[1:]} does not fit the images' shape, "
                f"{','.join(map(str, wanted))}. Only image files are resized, by --image_shape."
            )
        return x.reshape(len(x), *wanted[:2], -1)
    if x.ndim > 4:
        raise UserError(
            f"{place(row)}: an input of shape {x.shape[1:]} is not an image. --image_shape=none "
            "flattens it."
        )
    return x.reshape(len(x), *(x.shape[1:3] if x.ndim > 2 else (28, 28)), -1)


def _as_bytes(x: np.ndarray, images: Images, counts: np.ndarray) -> np.ndarray:
    """Adds to `counts` how many values were clipped and rounded, and how many images rescaled."""
    low, high = images.black, images.white
    if isinstance(x, Picture) and not (low >= 0 and 1 < high <= 255):
        return x
    if x.dtype == np.uint8 and (low, high) == (0, 255):
        return x
    values = np.nan_to_num(np.asarray(x, np.float32), nan=-np.inf) - np.float32(low)
    factor = np.full(len(x), 255 / (high - low), np.float32)
    if low == 0 and high in (1, 255):  # An image that plainly has the other scale keeps that.
        scales, flat = _scales(x), values.reshape(len(x), -1)
        other = scales == _BYTE
        if high == 255:
            other = (scales == _UNIT) & ((flat > 0) & (flat < 1)).any(axis=1)
        factor[other] = high
        if _is_deep(x):
            other = scales > _BYTE
            factor[other] = 255 / _WHITES[-1]
        counts[2] += np.count_nonzero(other)
    with np.errstate(over="ignore"):
        values *= factor.reshape(-1, 1, 1, 1)
    outside = np.abs(values - 127.5) > 255 * (0.5 + _SLACK)
    levels = np.clip(values + 0.5, 0, 255).astype(np.uint8)
    counts[0] += np.count_nonzero(outside)
    counts[1] += np.count_nonzero((np.abs(values - levels) > _OFF_LEVEL) & ~outside)
    return levels


def _fitted(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Gives images the schema's colour and, where decoding could not, its size."""
    if x.shape[1:] == shape or (x.shape[1:3] == shape[:2] and x.shape[3] == 1):
        return x
    from PIL import Image

    each = (Image.fromarray(np.asarray(one if x.shape[3] > 1 else one[..., 0])) for one in x)
    each = (image.convert("L" if shape[2] == 1 else "RGB") for image in each)
    sized = (image.resize((shape[1], shape[0]), Image.Resampling.LANCZOS) for image in each)
    return np.stack([np.atleast_3d(np.asarray(image)) for image in sized])


def _levels(rows: Rows, schema: Schema, *, quiet: bool = False) -> np.ndarray:
    images, shape, found = schema.images, schema.shape, list(parts(rows))
    assert images is not None
    if rows.conventional and not images.conventional and found[0][1].dtype == np.uint8:
        images = Images()
    if (
        len(found) == 1
        and found[0][1].dtype == np.uint8
        and (images.black, images.white) == (0, 255)
    ):
        whole = _shaped(found[0][1], shape, rows.place, 0)
        if whole.shape[1:] == shape:  # A memory-mapped array stays one.
            return np.asarray(whole) if isinstance(whole, Picture) else whole
    limits.check_memory(rows.source, len(rows) * math.prod(shape))
    x, counts = np.empty((len(rows), *shape), np.uint8), np.zeros(3, int)
    for start, part in found:
        # A file of more than 8 bits is resized only once its scale is known.
        wanted = None if rows.format == "pictures" else shape
        for some in blocks(part, _BLOCK):
            block = _as_bytes(_shaped(part[some], wanted, rows.place, start), images, counts)
            counts[2] += len(block) * (block.shape[3] > shape[2])
            x[start:][some][: len(block)] = _fitted(block, shape)
    if counts[0] > x.size * (0.5 if schema.basis == "noised" else 0.05) and not rows.is_forgiven:
        raise UserError(
            f"{counts[0] / x.size:.0%} of the pixels of {rows.source} are outside {images.black:g} "
            f"to {images.white:g}. Give the values of black and white, as in --pixel_range=-1,1."
        )
    warnings = (
        f"{{}} pixel values were outside {images.black:g} to {images.white:g}, and were clipped.",
        "{} pixel values were rounded to the nearest of 256 levels. An array keeps its values "
        "with --image_shape=none.",
        "{} images had another scale or more colour than the rest, and were converted.",
    )
    for count, warning in zip(counts.tolist(), warnings, strict=True):
        if count and not quiet:
            warn(warning.format(f"{count:,}"))
    return x


def read(rows: Rows, schema: Schema, settings: DataSettings) -> tuple[np.ndarray, list[str]]:
    """Returns upright uint8 images as the schema has them, and sentences on what that took."""
    if not rows.is_packed:
        raise UserError(
            f"The schema is for images of shape {schema.shape}, and {rows.source} is a table."
        )
    images, x, notes = schema.images, _levels(rows, schema), []
    assert images is not None
    if (images.black, images.white) != (0, 255):
        notes.append(
            f"Pixel values from {images.black:g} to {images.white:g} were scaled to 256 levels "
            "(--pixel_range overrides this)."
        )
    # Our own layout has been inverted already, if its source needed that.
    is_done = rows.conventional and not images.conventional and settings.polarity == "auto"
    if images.inverted is None and not is_done:
        dark = (_dark_corners(x).mean(axis=1) > _DARK_CORNERS) & (x.shape[3] == 1)
        x = np.where(dark.reshape(-1, 1, 1, 1), 255 - x, x)
    elif images.inverted and not is_done:
        limits.check_memory("Inverting the images", x.nbytes)
        x = np.invert(np.asarray(x))
        notes.append(
            "The images were inverted, as --polarity asks."
            if settings.polarity == "invert"
            else "The images have black corners, so they were inverted to make the background "
            "white (--polarity=keep overrides this)."
        )
    if settings.polarity == "auto" and x.shape[3] == 1 and _dark_corners(x).mean() > _DARK_CORNERS:
        other = "keep" if images.inverted and not is_done else "invert"
        warn(
            "As the model gets them, the images have black corners. If their background should "
            f"be white, give --polarity={other}."
        )
    why = rows.transposed
    is_digit = x.shape[1:] == (28, 28, 1)
    if rows.format == "idx" and is_digit and len(schema.classes) in _EMNIST_CLASS_COUNTS:
        why = why or "their classes are those of EMNIST, which stores them column by column"
    if images.orientation == "transpose" or (images.orientation == "auto" and why):
        x = x.transpose(0, 2, 1, 3)
        notes.append(
            f"The images were transposed, because {why} (--orientation=keep overrides this)."
            if images.orientation == "auto"
            else "The images were transposed, as --orientation asks."
        )
    return x, notes
