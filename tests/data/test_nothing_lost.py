"""No value, file or channel is changed or dropped unless the user is told how many."""

import numpy as np
import pytest
from PIL import Image

from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError

RANDOM = np.random.default_rng(0)
LEVELS = RANDOM.integers(20, 256, (8, 6, 5), np.uint8)
Y = np.arange(8) % 2


def rows(population):
    return sorted(row.tolist() for split in population.splits.values() for row in split.x)


def folder_of(root, images, suffixes=("png",)):
    for i, image in enumerate(images):
        path = root / str(i % 2) / f"{i}.{suffixes[i % len(suffixes)]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return root


@pytest.mark.parametrize(
    "x",
    [
        RANDOM.uniform(36.1, 36.4, (8, 16, 3)),
        RANDOM.random((8, 3, 8, 8)),
        RANDOM.random((8, 196, 4)),
        RANDOM.random((8, 4, 4)) * 1e-6,
        RANDOM.normal(size=(8, 2, 3, 4, 5)),
        RANDOM.integers(-2000, 2000, (8, 16, 3)),
    ],
)
def test_readings_keep_their_values_and_shape(x):
    assert rows(Population.from_arrays(x, Y)) == sorted(np.float32(x).tolist())


@pytest.mark.parametrize(
    "x", [LEVELS / 255, LEVELS * 1.0, np.float16(LEVELS / 255), np.round(LEVELS / 255, 4)]
)
def test_floats_on_256_levels_are_images(x, caplog):
    assert rows(Population.from_arrays(x, Y)) == sorted(LEVELS[..., None].tolist())
    assert "rounded" not in caplog.text


def test_one_file_off_the_grid_keeps_all_as_floats(load, tmp_path):
    parts = [LEVELS / 255, RANDOM.random(LEVELS.shape)]
    for i, x in enumerate(parts):
        np.savez(tmp_path / f"client_{i}.npz", x=x, y=Y)
    assert rows(load(tmp_path)) == sorted(np.float32(np.concatenate(parts)).tolist())


@pytest.mark.parametrize(
    ("name", "side", "flags"),
    [("images", 6, {}), ("x", 28, {}), ("x", 6, {"pixel_range": ("0", "255")})],
)
def test_rounding_of_known_images_is_counted(name, side, flags, load, tmp_path, caplog):
    x = np.full((8, side, side), 100.0)
    x[:7, 0, 0] = 100.4
    np.savez(tmp_path / "data.npz", y=Y, **{name: x})
    assert (load(tmp_path / "data.npz", **flags).train.x == 100).all()
    assert "7 pixel values were rounded" in caplog.text and "All 8 inputs are equal" in caplog.text


@pytest.mark.parametrize("flags", [{}, {"pixel_range": ("0", "4095")}])
def test_twelve_bits_keep_256_levels(flags, load, tmp_path, caplog):
    scans = np.arange(4096, dtype=np.uint16).reshape(8, 16, 32)
    wanted = sorted(np.floor(scans[..., None] / 4095 * 255 + 0.5).tolist())
    assert rows(load(folder_of(tmp_path, scans), **flags)) == wanted
    assert rows(Population.from_arrays(scans, Y, **flags)) == wanted
    assert caplog.text.count("pixel values were rounded") == 2
    with pytest.raises(UserError, match="outside 0 to 1023"):
        load(tmp_path, pixel_range=("0", "1023"))


def test_every_type_is_read_and_other_files_are_counted(load, tmp_path, caplog):
    lossless = ("png", "tga", "pcx", "sgi", "jp2", "dib", "pnm", "im")
    folder_of(tmp_path, LEVELS, lossless)
    assert rows(load(tmp_path)) == sorted(LEVELS[..., None].tolist())
    folder_of(tmp_path, LEVELS[:3], ("jfif", "eps", "jpe"))
    (tmp_path / "README.md").write_text("Scans")
    assert len(rows(load(tmp_path))) == 10
    assert "2 of the 12 files" in caplog.text and "1.eps" in caplog.text


def test_hidden_images_are_counted_and_clutter_is_not(load, tmp_path, caplog):
    folder_of(tmp_path, LEVELS)
    for name in (".copy.png", "._0.png", ".DS_Store"):
        Image.fromarray(LEVELS[0]).save(tmp_path / "0" / name, "PNG")
    assert len(rows(load(tmp_path))) == 8
    assert "1 of the 9 files" in caplog.text and ".copy.png" in caplog.text


def test_every_unreadable_image_is_named_and_postscript_is_never_run(load, tmp_path):
    folder_of(tmp_path, LEVELS)
    Image.fromarray(LEVELS[0]).save(tmp_path / "0" / "a.png", "EPS")
    (tmp_path / "1" / "b.png").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"(?s)a\.png cannot .*unknown format.*b\.png cannot"):
        load(tmp_path)


def test_white_strokes_on_a_clear_background_are_kept(load, tmp_path, caplog):
    images = [np.dstack([np.full((6, 5, 3), 255, np.uint8), 255 - ink]) for ink in LEVELS]
    assert rows(load(folder_of(tmp_path, images))) == sorted(LEVELS[..., None].tolist())
    assert "8 images are white on transparent" in caplog.text


def test_later_frames_are_counted(load, tmp_path, caplog):
    first, second = map(Image.fromarray, LEVELS[:2])
    first.save(folder_of(tmp_path, LEVELS) / "0" / "a.tif", save_all=True, append_images=[second])
    load(tmp_path)
    assert "1 image files have several frames" in caplog.text
