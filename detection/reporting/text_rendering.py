"""Text rendering with font fallback, for class names and file names in any script."""

import unicodedata
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from itertools import groupby

from PIL import Image, ImageDraw, ImageFont

from detection.utils.log import log

MAX_TEXT_LENGTH = 200  # characters; a longer text loses its start


@lru_cache(maxsize=1024)
def render_text(text: str, font_size: int) -> Image.Image:
    """Return one line of text as an alpha mask. A character that no font has is drawn as its escape sequence."""
    text = " ".join(unicodedata.normalize("NFC", text[-MAX_TEXT_LENGTH:]).split())
    text = "".join(character if _find_font(character) else ascii(character)[1:-1] for character in text)
    segments = [
        (_load_font(str(font_path), font_size), "".join(characters))
        for font_path, characters in groupby(text, _find_font)
    ]
    width = round(sum(font.getlength(segment) for font, segment in segments)) + 2
    mask = Image.new("L", (width, font_size * 4 // 3))
    left = 1.0
    for font, segment in segments:
        ImageDraw.Draw(mask).text((left, font_size), segment, 255, font, anchor="ls")
        left += font.getlength(segment)
    return mask


@cache
def _load_font(font_path: str, font_size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_path, font_size)


@cache
def _find_font(character: str) -> str | None:
    """Return the path of a font that has `character`. System fonts are scanned only if Matplotlib's font lacks it."""
    default_path = str(files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf")
    if character.isascii() or _has_glyph(default_path, character):
        return default_path
    for font_path in _list_system_fonts():
        if _has_glyph(font_path, character):
            return font_path
    _warn_missing_font_once()
    return None


@cache
def _list_system_fonts() -> list[str]:
    """Return the paths of the installed fonts, with the regular sans-serif ones first."""
    from matplotlib.font_manager import findSystemFonts

    return sorted(findSystemFonts(), key=lambda path: ("Regular" not in path, "Sans" not in path, path))


def _has_glyph(font_path: str, character: str) -> bool:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # the font is corrupt, or is a bitmap font with fixed sizes
        return bool(FT2Font(font_path).get_char_index(ord(character)) and _load_font(font_path, 12))
    return False


@cache
def _warn_missing_font_once() -> None:
    log.warning("Some characters are in no installed font, and are drawn as escape sequences. Install the Noto fonts.")
