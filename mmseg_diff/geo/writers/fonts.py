"""Choosing a font that has the glyphs of a user's text."""

from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from matplotlib.font_manager import findfont, fontManager, get_font

_CJK_PACKAGE = "noto_cjk_sans_jp_regular"  # Its one font covers Chinese, Japanese and Korean.


@lru_cache(maxsize=1024)
def find_font(text: str) -> str:
    """Return the path of DejaVu Sans, Noto Sans CJK or a system font: the first that has all."""
    paths: list[str] = [findfont("DejaVu Sans")]
    if (spec := find_spec(_CJK_PACKAGE)) and spec.origin:
        paths += map(str, Path(spec.origin).parent.glob("*.otf"))
    paths += sorted({font.fname for font in fontManager.ttflist if "Last" not in font.name})
    codes = [ord(character) for character in text if character.isprintable()]
    return next((p for p in paths if all(map(get_font(p).get_char_index, codes))), paths[0])
