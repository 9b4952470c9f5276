"""Arrays as images: their shape, their scale, and their 256 levels."""

import math

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.examples import Place, blocks
from tff_adaptive.errors import UserError

# The values of black and white.
Span = tuple[float, float]
UNIT, BYTE, WORD = (0.0, 1.0), (0.0, 255.0), (0.0, 65535.0)
ROUNDED = (
    "{} pixel values were rounded to the nearest of 256 levels. An array keeps its values with "
    "--image_shape=none."
)
# Resampling leaves values such as 1.0000001, which must not change the scale.
_SLACK = 1e-3
# How far from its level a pixel lands when it is saved as float16, or with four decimals.
_OFF_LEVEL = 0.07


def is_deep(x: np.ndarray) -> bool:
    """Whether an array has the type of pixels of up to 16 bits."""
    return x.dtype.kind == "u" and x.dtype.itemsize == 2


def span_of_depth(highest: float) -> Span:
    """Returns the span of the smallest usual bit depth that holds `highest`."""
    return 0.0, 2.0 ** next((bits for bits in (8, 10, 12, 14) if highest < 2**bits), 16) - 1


def usual_span(x: np.ndarray) -> Span:
    """Returns 0 to 1, 0 to 255, or the span of 16 bits, whichever the values suggest."""
    if is_deep(x) and x.max() > 255:
        return WORD
    return BYTE if any(x[rows].max() > 1 + _SLACK for rows in blocks(x)) else UNIT


def scaling_note(span: Span) -> str:
    return (
        f"Pixel values from {span[0]:g} to {span[1]:g} were scaled to 256 levels "
        "(--pixel_range overrides this)."
    )


def may_be_pixels(x: np.ndarray) -> bool:
    """Whether an array has an image's axes, and a pixel's type or values on 256 levels."""
    if x.ndim > 4 or x.dtype == np.uint8 or is_deep(x):
        return x.ndim <= 4
    unit = usual_span(x) == UNIT
    for rows in blocks(x, 1 << 18):
        values = x[rows].astype(np.float32) * (255 if unit else 1)
        levels = np.clip(np.rint(values), 0, 255)
        # The allowance shrinks to nothing at zero, or tiny readings would all pass for black.
        if not (np.abs(values - levels) <= np.minimum(levels, _OFF_LEVEL if unit else 1e-4)).all():
            return False
    return True


def shaped(x: np.ndarray, wanted: tuple[int, ...] | None, place: Place) -> np.ndarray:
    """Returns images as `(N, H, W, C)`. `wanted` is `--image_shape`."""
    size = math.prod(x.shape[1:])
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4 and x.shape[1:] != wanted:
        x = x.transpose(0, 2, 3, 1)  # PyTorch puts the channels first.
    if wanted:
        if (
            size % math.prod(wanted)
            or (len(wanted) == 3 and size != math.prod(wanted))
            or (x.ndim > 2 and x.shape[1:3] != wanted[:2])
        ):
            raise UserError(
                f"{place(0)}: an input of shape {x.shape[1:]} does not fit --image_shape="
                f"{','.join(map(str, wanted))}. Only image files are resized."
            )
        return x.reshape(len(x), *wanted[:2], -1)
    if x.ndim > 4:
        raise UserError(
            f"{place(0)}: an input of shape {x.shape[1:]} is not an image. --image_shape=none "
            "flattens it."
        )
    return x.reshape(len(x), *(x.shape[1:3] if x.ndim > 2 else (28, 28)), -1)


def as_bytes(x: np.ndarray, span: Span, place: Place) -> tuple[np.ndarray, int]:
    """Returns images as uint8, and how many values lay between two levels."""
    if x.dtype == np.uint8 and span == BYTE:
        return x, 0
    low, high = span
    slack = _SLACK * (high - low)
    limits.check_memory(place(0), x.size)
    levels, rounded = np.empty(x.shape, np.uint8), 0
    for rows in blocks(x, 1 << 18):
        values = x[rows].astype(np.float32)
        if not (values.min() >= low - slack and values.max() <= high + slack):
            inside = (values >= low - slack) & (values <= high + slack)
            row, *pixel = np.argwhere(~inside)[0]
            raise UserError(
                f"{place(rows.start + row)}: pixel {np.ravel_multi_index(pixel, x.shape[1:]) + 1} "
                f"is {values[(row, *pixel)]:g}, outside {low:g} to {high:g}. Give the values of "
                "black and white, as in --pixel_range=-1,1, or --image_shape=none if these are "
                "not images."
            )
        values -= low
        values *= 255 / (high - low)
        levels[rows] = np.clip(values + 0.5, 0, 255)
        values -= levels[rows]
        rounded += np.count_nonzero(np.abs(values, out=values) > _OFF_LEVEL)
    return levels, rounded
