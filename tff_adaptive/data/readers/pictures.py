"""Encoded images, and folders of them."""

import collections
import io
import itertools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tff_adaptive import limits
from tff_adaptive.data import naming
from tff_adaptive.data.cells import Cells, Picture
from tff_adaptive.data.readers.archives import File, entries
from tff_adaptive.data.rows import (
    Names,
    Place,
    Request,
    Rows,
)
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems, warn

# Pillow hands these to another program or decoder, or knows only their headers.
_NOT_DECODED = {"EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
Image.init()
_FORMATS = [name for name in Image.ID if name not in _NOT_DECODED]
SUFFIXES = {s for s, name in Image.registered_extensions().items() if name in (*_FORMATS, "MPO")}
_LARGEST_TO_RESIZE = 1 << 26
_NEARLY_WHITE = 240
_PHOTOMETRIC = 262


def decode(sources: Sequence[Any], place: Place, request: Request) -> Cells:
    """Returns images from files or bytes. Each is grey if it has no colour.

    One of more than 8 bits keeps its values and its size, until a schema gives its scale.
    """
    decoder, images = _Decoder(request.image_shape or ()), list[np.ndarray]()
    with Problems() as problems, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        for row, source in enumerate(sources):
            with problems.collecting():
                image = decoder.decode(source, place(row))
                if not images:
                    limits.check_memory(f"The data around {place(row)}", len(sources) * image.size)
                    first = place(row)
                images.append(image)
                if not request.image_shape and image.shape[:2] != images[0].shape[:2]:
                    problems.add(
                        "{} is {} high and {} wide, but {} is {} by {}. --image_shape={},{} "
                        "resizes them all.".format(
                            place(row), *image.shape[:2], first, *images[0].shape[:2] * 2
                        )
                    )
    for warning, count in decoder.changes.items():
        warn(warning.format(f"{count:,}"))
    runs = (
        np.stack(list(run)) for _, run in itertools.groupby(images, lambda x: (x.shape, x.dtype))
    )
    return Cells(tuple(x.view(Picture) if x.dtype == np.uint8 else x for x in runs))


class _Decoder:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self.changes: collections.Counter[str] = collections.Counter()
        if shape[2:] not in ((), (1,), (3,)):
            raise UserError(f"--image_shape asks for {shape[2]} channels. Give 1 or 3.")

    def decode(self, source: Any, place: str) -> np.ndarray:
        if not isinstance(source, Path | bytes):
            raise UserError(f"{place} holds no image. Remove the example.")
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
        changes = self.changes
        if getattr(image, "is_animated", False):
            changes["{} image files have several frames, of which only the first was read."] += 1
        if image.mode in ("RGB", "RGBA", "LA") and any(";16" in str(t[3]) for t in image.tile):
            changes["{} images with 16 bits in each channel were rounded to 256 levels."] += 1
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            # Pillow inverts a TIFF whose white is zero only up to 8 bits.
            inverted = image.format == "TIFF" and image.tag_v2.get(_PHOTOMETRIC) == 0
            values = np.asarray(image)[..., None]
            if values.dtype.kind != "f" or values.max() > 255:
                values = np.rint(values).clip(0, 65535).astype(np.uint16)
            return (1 if values.dtype.kind == "f" else 65535) - values if inverted else values
        if image.has_transparency_data:
            image = self._on_white(image.convert("RGBA"))
        grey = image.mode in ("1", "L") or self._shape[2:] == (1,)
        image = image.convert("L" if grey else "RGB")
        if self._shape and image.size != self._shape[1::-1]:
            image = image.resize((self._shape[1], self._shape[0]), Image.Resampling.LANCZOS)
        values = np.atleast_3d(np.asarray(image))
        return values[..., :1] if grey or (values == values[..., :1]).all() else values

    def _on_white(self, image: Image.Image) -> Image.Image:
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        alpha = np.asarray(image)[..., 3]
        if alpha.min() == 255:
            return flat
        if np.asarray(flat).min() >= _NEARLY_WHITE and np.ptp(alpha):
            self.changes[
                "{} images are white on transparent, and were read as black on white."
            ] += 1
            return Image.fromarray(255 - alpha)
        self.changes["{} images have transparent parts, which were made white."] += 1
        return flat


def _rows(folder: File, files: Mapping[str, Path], request: Request, /, **roles: Any) -> Rows:
    place = list(files).__getitem__
    images = decode(list(files.values()), place, request)
    shape = request.image_shape
    notes = ("Images of other sizes were resized to {} by {}.".format(*shape),) if shape else ()
    # Any client's folder may bring a split, so the folders are no public header.
    fixed: dict[str, Any] = dict(is_packed=True, is_open=True, format="pictures", notes=notes)
    return Rows(str(folder.path), place, ["images"], [images], **fixed, **roles)


def read_unlabelled(folder: File, files: Mapping[str, Path], request: Request) -> Rows:
    """Reads images to predict for, by the names that the predictions will give them."""
    return _rows(folder, files, request, files=list(files))


def read_folder(folder: File, stored: Sequence[Path], request: Request) -> Rows:
    """Reads `client/label/*` or `label/*`, with or without folders named train and test."""
    if not request.labelled:
        files = {str(path.relative_to(folder.content)): path for path in stored}
        return read_unlabelled(folder, files, request)
    root = folder.path
    paths = [root / path.relative_to(folder.content) for path in stored]
    if request.settings.client_column not in (None, "none") or request.settings.label_column:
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

    files = dict(zip(map(str, paths), stored, strict=True))
    clients = None
    if len(folders[0]) == 2 and request.settings.client_column is None:
        clients = Names.of([names[0] for names in folders], "client id", list(files).__getitem__)
        clients = clients.with_empty(_client_folders(folder, stored))
    labels = {"label": Cells.of([names[-1] for names in folders])}
    return _rows(
        folder, files, request, labels=labels, clients=clients, split=np.array(splits, np.int8)
    )


def _client_folders(folder: File, stored: Sequence[Path]) -> list[str]:
    """Returns the names of the folders beside those of clients, which may hold no image."""
    parents = set()
    for path in {path.parent for path in stored}:
        parent = folder.content
        for name in path.relative_to(folder.content).parts:
            if naming.split_named(name) is None:
                break
            parent /= name
        parents.add(parent)
    names = (each.name for parent in parents for each in entries(parent) if each.is_dir())
    return [name for name in names if name[0] != "." and naming.split_named(name) is None]
