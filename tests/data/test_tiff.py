"""TIFF files whose tags say how to show them."""

import numpy as np
import pytest
from PIL import Image

LEVELS = np.random.default_rng(0).integers(20, 236, (6, 5), np.uint8)


@pytest.fixture(params=["raw", "tiff_lzw"])
def read(request, load, tmp_path):
    def read(values, tags):
        for label in "ab":
            (tmp_path / label).mkdir()
            for name in "12":
                path = tmp_path / label / f"{name}.tif"
                Image.fromarray(values).save(path, tiffinfo=tags, compression=request.param)
        return load(tmp_path).train.x[0, ..., 0].tolist()

    return read


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_orientation(orientation, turns, read):
    assert read(np.rot90(LEVELS, turns), {274: orientation}) == LEVELS.tolist()


def test_sixteen_bits_with_white_as_zero(read):
    assert read((255 - LEVELS).astype(np.uint16) * 257, {262: 0}) == LEVELS.tolist()
