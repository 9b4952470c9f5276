import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager, image

from tff_adaptive.sweep.charts import Chart, Line
from tff_adaptive.sweep.plots import save_plots
from tff_adaptive.tasks.confusion_plot import save_confusion_plot


def write_font(path):
    """Writes a font with one character, drawn as a wide black bar."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in [(0, 900), (6000, 900), (6000, 0)]:
        pen.lineTo(corner)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "cat"])
    builder.setupCharacterMap({ord("猫"): "cat"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "cat": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (500, 0), "cat": (6000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": path.parent.name, "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


def confusion(folder, name, say):
    assert save_confusion_plot(np.eye(2, dtype=int), [name, "dog"], folder / "plot.png", say)
    return folder / "plot.png"


def sweep(folder, name, say):
    lines = [Line(name, [(1, 0.5, None), (2, 0.6, None)])]
    save_plots(folder, [Chart("plot", "", "round", "accuracy", {"": lines})], say)
    return folder / "plot.png"


@pytest.mark.parametrize("draw", [confusion, sweep])
def test_an_installed_font_is_used_and_a_missing_one_is_warned_of(draw, tmp_path, monkeypatch):
    fonts, said = [tmp_path / "damaged.ttf"], []
    fonts[0].write_text("not a font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: list(map(str, fonts)))

    def black_pixels():
        return (image.imread(draw(tmp_path, "猫", said.append))[..., :3].max(axis=-1) == 0).sum()

    with_boxes = black_pixels()
    assert len(said) == 1 and "'猫'" in said[0]
    fonts.append(tmp_path / "cat.ttf")
    write_font(fonts[1])
    assert black_pixels() > with_boxes + 800 and len(said) == 1


def test_too_many_classes_give_no_plot_and_leave_no_old_one(tmp_path):
    (tmp_path / "plot.png").touch()
    assert not save_confusion_plot(np.eye(1001), ["a"] * 1001, tmp_path / "plot.png")
    assert not list(tmp_path.iterdir())
