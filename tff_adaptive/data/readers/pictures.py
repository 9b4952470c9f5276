"""Encoded images, and folders of them."""

import collections
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tff_adaptive import limits
from tff_adaptive.data import naming, pixels
from tff_adaptive.data.examples import Examples, Names
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers import labels
from tff_adaptive.data.readers.archives import File
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems

# Pillow hands these to another program or decoder, or knows only their headers.
_NOT_DECODED = {"EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
Image.init()
_FORMATS = [name for name in Image.ID if name not in _NOT_DECODED]
SUFFIXES = {s for s, name in Image.registered_extensions().items() if name in (*_FORMATS, "MPO")}
SUFFIXES_OF_VERSION_1 = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
SUFFIXES_OF_VERSION_1 |= {".pgm", ".ppm"}
_LARGEST_TO_RESIZE = 1 << 26
_NEARLY_WHITE = 240
_PHOTOMETRIC = 262


class Pictures:
    """Decodes images into one array. They are grey if none of them has any colour."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, settings = inputs, inputs.settings
        self._shape = (None if settings.as_table else settings.shape_of_images) or ()
        self._as_version_1 = settings.reading_version == 1
        self._sources: list[tuple[Path | bytes, str]] = []
        self._changes: collections.Counter[str] = collections.Counter()
        # For images of more than 8 bits a pixel: their scale, and the highest value met.
        self._span = (None if self._as_version_1 else settings.black_and_white) or pixels.WORD
        self._highest: float | None = None
        self._floats = False
        if self._shape[2:] not in ((), (1,), (3,)):
            raise UserError(f"--image_shape asks for {self._shape[2]} channels. Give 1 or 3.")

    def add(self, source: Path | bytes, place: str) -> None:
        """Appends the image in a file or in bytes."""
        self._sources.append((source, place))

    def finish(self) -> tuple[str, ...]:
        """Hands the images to the inputs, and returns sentences on what was done to them."""
        x, notes = self._decode_all(), []
        span = self._inputs.settings.black_and_white or pixels.BYTE
        if self._highest is not None and not self._as_version_1:
            unit = self._floats and self._highest <= 1
            fitting = pixels.UNIT if unit else pixels.span_of_depth(self._highest)
            if not self._inputs.settings.pixel_range and fitting != self._span:
                self._span = fitting
                x = self._decode_all()
            span = pixels.BYTE
            notes.append(pixels.scaling_note(self._span))
        self._inputs.changes.update(self._changes)
        self._inputs.add(x, lambda row: self._sources[row][1], called="images", span=span)
        if self._shape:
            notes.append("Images of other sizes were resized to {} by {}.".format(*self._shape))
        return tuple(notes)

    def _decode_all(self) -> np.ndarray:
        x, first, count = None, "", len(self._sources)
        self._changes.clear()
        with Problems() as problems, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            for row, (source, place) in enumerate(self._sources):
                image = None
                with problems.collecting():
                    image = self._decode(source, place)
                if image is None:
                    continue
                if x is None:
                    limits.check_memory(f"The data around {place}", count * image.size)
                    channels = self._shape[2:] or image.shape[2:]
                    x, first = np.zeros((count, *image.shape[:2], *channels), np.uint8), place
                if image.shape[:2] != x.shape[1:3]:
                    problems.add(
                        "{} is {} high and {} wide, but {} is {} by {}. --image_shape={},{} "
                        "resizes them all.".format(
                            place, *image.shape[:2], first, *x.shape[1:3] * 2
                        )
                    )
                    continue
                if image.shape[2] > x.shape[3]:
                    x = x.repeat(3, axis=3)
                x[row] = image
        assert x is not None
        return x

    def _decode(self, source: Path | bytes, place: str) -> np.ndarray:
        try:
            # Given a path, Pillow maps a TIFF into memory, and scrambles it if it lies on its side.
            with (
                io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
                Image.open(file, formats=_FORMATS) as image,
            ):
                return self._converted(image, place)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # Pillow's many decoders fail in many ways.
            reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
            raise UserError(
                f"{place} cannot be read as an image ({reason}). Replace or remove it."
            ) from None

    def _converted(self, image: Any, place: str) -> np.ndarray:
        most = _LARGEST_TO_RESIZE if self._shape else limits.VALUES_PER_EXAMPLE
        limits.check(place, "pixels", image.width * image.height, most)
        changes = self._changes
        if getattr(image, "is_animated", False):
            changes["{} image files have several frames, of which only the first was read."] += 1
        if image.mode in ("RGB", "RGBA", "LA") and any(";16" in str(t[3]) for t in image.tile):
            changes["{} images with 16 bits in each channel were rounded to 256 levels."] += 1
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            # Pillow inverts a TIFF whose white is zero only up to 8 bits.
            inverted = image.format == "TIFF" and image.tag_v2.get(_PHOTOMETRIC) == 0
            image = self._in_8_bits(np.asarray(image), place)
            image = ImageOps.invert(image) if inverted else image
        if image.has_transparency_data:
            image = self._on_white(image.convert("RGBA"))
        grey = image.mode in ("1", "L") or self._shape[2:] == (1,)
        image = image.convert("L" if grey else "RGB")
        if self._shape and image.size != self._shape[1::-1]:
            image = image.resize((self._shape[1], self._shape[0]), Image.Resampling.LANCZOS)
        values = np.atleast_3d(np.asarray(image))
        return values[..., :1] if grey or (values == values[..., :1]).all() else values

    def _in_8_bits(self, values: np.ndarray, place: str) -> Image.Image:
        """Pillow's own conversion would cut the values off at 255."""
        self._highest = max(self._highest or 0, values.max())
        self._floats |= values.dtype.kind == "f"
        if self._as_version_1:
            values = values.clip(0, 65535)
        levels, rounded = pixels.as_bytes(values[None], self._span, lambda _: place)
        self._changes["{} pixel values were rounded to the nearest of 256 levels."] += rounded
        return Image.fromarray(levels[0])

    def _on_white(self, image: Image.Image) -> Image.Image:
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        alpha = np.asarray(image)[..., 3]
        if alpha.min() == 255:
            return flat
        if np.asarray(flat).min() >= _NEARLY_WHITE and np.ptp(alpha) and not self._as_version_1:
            self._changes[
                "{} images are white on transparent, and were read as black on white."
            ] += 1
            return Image.fromarray(255 - alpha)
        self._changes["{} images have transparent parts, which were made white."] += 1
        return flat


def read_unlabelled(files: Mapping[str, Path], inputs: Inputs) -> Examples:
    """Reads images to predict for, by the names that the predictions will give them."""
    pictures, inputs.files = Pictures(inputs), list(files)
    for name, path in files.items():
        pictures.add(path, name)
    pictures.finish()
    return Examples(np.zeros((len(files), 1), np.float32), inputs.files.__getitem__)


def read_folder(folder: File, stored: Sequence[Path], inputs: Inputs) -> Examples:
    """Reads `client/label/*` or `label/*`, with or without folders named train and test."""
    if not inputs.labelled:
        return read_unlabelled({str(p.relative_to(folder.content)): p for p in stored}, inputs)
    root = folder.path
    paths = [root / path.relative_to(folder.content) for path in stored]
    inputs.consulted.add("client_column")
    if inputs.settings.client_column not in (None, "none") or inputs.settings.label_column:
        raise UserError(
            f"{root} is a folder of images, whose folder names give clients and labels. Leave "
            "out --client_column and --label_column."
        )
    folders, splits = [], []
    with Problems() as problems:
        for path in paths:
            *above, label = path.relative_to(root).parts[:-1] or ("",)
            told = [naming.split_named(name) for name in above]
            splits.append(next((split for split in told if split is not None), 0))
            folders.append([*(n for n, s in zip(above, told, strict=True) if s is None), label])
            if not label or len(folders[-1]) > 2 or naming.split_named(label) is not None:
                problems.add(
                    f"{path} is not in {root}/CLIENT/LABEL/ or {root}/LABEL/. Move it, or give the "
                    "folder that holds the clients' or labels' folders."
                )
            elif len(folders[-1]) != len(folders[0]):
                problems.add(
                    f"{path} and {paths[0]} lie at different depths. Put every image in "
                    "CLIENT/LABEL/, or every image in LABEL/."
                )

    def place(row: int) -> str:
        return str(paths[row])

    pictures = Pictures(inputs)
    for content, path in zip(stored, paths, strict=True):
        pictures.add(content, str(path))
    clients = None
    if len(folders[0]) == 2 and inputs.settings.client_column is None:
        clients = Names.of([names[0] for names in folders], "client id", place)
    given, settings = [names[-1] for names in folders], inputs.settings
    y, names = labels.classes(given, place)
    if settings.has_targets:
        y, names = labels.targets({"label": given}, settings.task, lambda _: place)
    return Examples(y, place, clients, np.array(splits, np.int8), names, notes=pictures.finish())
