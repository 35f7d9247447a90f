"""Selection of a system font that has the glyphs of a label. facecli bundles no font."""

from contextlib import suppress
from functools import lru_cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# For Linux, macOS and Windows: alphabetic scripts first, then Chinese, Japanese and Korean.
_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf", "arial.ttf"),
    *("NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc", "malgun.ttf", "msyh.ttc", "YuGothR.ttc"),
)
_UNMAPPED_CHARACTER = "\U0010fffd"


def select_font(text: str, size: int) -> tuple[str, Font]:
    """Return the text to draw and its font. If no font covers `text`, non-ASCII is escaped."""
    characters = frozenset(character for character in text if not character.isascii())
    if characters and (font_path := _find_font_path(characters)):
        return text, ImageFont.truetype(font_path, size)
    return text.encode("ascii", "backslashreplace").decode(), ImageFont.load_default(size)


@lru_cache(maxsize=4096)
def _find_font_path(characters: frozenset[str]) -> str | None:
    for name in _SYSTEM_FONTS:
        with suppress(OSError):  # The font is not installed.
            font = ImageFont.truetype(name, 16)
            missing_glyph = bytes(font.getmask(_UNMAPPED_CHARACTER))
            if all(bytes(font.getmask(character)) != missing_glyph for character in characters):
                return str(font.path)
    return None
