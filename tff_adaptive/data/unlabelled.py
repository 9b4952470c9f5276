"""Reads data to predict for: inputs alone, in the order in which they are stored."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import conventions, load
from tff_adaptive.data.examples import Examples
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers import arrays
from tff_adaptive.data.words import Categories
from tff_adaptive.errors import UserError


@dataclasses.dataclass(frozen=True)
class Unlabelled:
    """Examples as a population holds them. `files` names each image's file, if each has one."""

    x: np.ndarray
    categories: Categories
    files: list[str]
    notes: list[str]


def read(data: Any, inputs: Inputs) -> Unlabelled:
    """Reads a path, or whatever `Population.from_arrays` takes as `x`."""
    is_path = isinstance(data, str | os.PathLike)
    source = os.fspath(data) if is_path else "data"
    with limits.within_memory(source):
        if is_path:
            inputs, examples = _read_path(source, inputs)
        else:
            examples = arrays.read(["x"], {"x": data}.get, source, inputs)
        if not len(examples):
            raise UserError(f"{source} holds no examples.")
        x, notes = inputs.finish()[0], list[str]()
        if x.dtype == np.uint8:
            x, notes = conventions.upright_on_white(
                x, examples.transposed, inputs.conventional, inputs.settings
            )
    return Unlabelled(x, inputs.categories, inputs.files, notes)


def _read_path(source: str, inputs: Inputs) -> tuple[Inputs, Examples]:
    from tff_adaptive.data.readers import pictures

    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() in pictures.SUFFIXES:
        return inputs, pictures.read_unlabelled({path.name: path}, inputs)
    if path.is_file() and path.suffix == ".npy":
        try:
            x = np.load(path, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} cannot be read as a plain array: {error}") from None
        return inputs, arrays.read(["x"], {"x": x}.get, source, inputs)
    inputs.settings = dataclasses.replace(inputs.settings, data=source)
    return load.read(inputs)
