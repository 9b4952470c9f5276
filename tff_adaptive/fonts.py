"""Chooses fonts that can draw users' text in a plot, such as class names in Japanese."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator

import matplotlib
from matplotlib import font_manager


@contextlib.contextmanager
def fonts_for(texts: Iterable[str], say: Callable[[str], None]) -> Iterator[None]:
    """Adds installed fonts for characters that the default lacks. Make and save the plot inside.

    `say` gets a warning if no installed font has some character.
    """
    families = list(matplotlib.rcParams["font.family"])
    wanted = {c for text in texts for c in text if c.isprintable() and not c.isspace()}
    missing = wanted - _characters(font_manager.findfont(font_manager.FontProperties()))
    # Not Matplotlib's cached list, which lacks any font installed since it first ran.
    for path in sorted(font_manager.findSystemFonts(), key=_preference) if missing else ():
        with contextlib.suppress(OSError, RuntimeError):  # A damaged font, or one of bitmaps.
            if found := missing & _characters(path):
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                missing -= found
        if not missing:
            break
    if missing:
        say(
            f"Warning: no installed font has {len(missing)} of the characters in the plot's "
            f"labels, such as {min(missing)!r}, so they are drawn as boxes. Install a font that "
            "has them (for Chinese, Japanese or Korean: apt install fonts-noto-cjk)."
        )
    with matplotlib.rc_context({"font.family": families}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def _characters(path: str) -> set[str]:
    return set(map(chr, font_manager.get_font(path).get_charmap()))


def _preference(path: str) -> tuple[bool, bool, str]:
    name = path.lower()
    return any(style in name for style in ("bold", "italic", "oblique")), "sans" not in name, name
