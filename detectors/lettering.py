"""Text as a model reads it, whatever it looks like to a filter."""

import html
import re
import unicodedata
from typing import Final
from urllib.parse import unquote

_INVISIBLE: Final = (
    0xAD,
    0x34F,
    0x180E,
    0xFEFF,
    *range(0x200B, 0x2010),
    *range(0x202A, 0x202F),
    *range(0x2060, 0x2070),
)
_TAGS: Final = 0xE0000  # a copy of ASCII that no screen shows and that models read
_PLAIN: Final = {**dict.fromkeys(_INVISIBLE), **{_TAGS + code: code for code in range(0x20, 0x7F)}}

_BACKSLASHED: Final = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|[nrt])")
_ENTITY: Final = re.compile(r"&#[0-9]{1,7};?|&#[xX][0-9a-fA-F]{1,6};?|&[a-zA-Z]{2,8};")


def visible(text: str) -> str:
    """Without invisible characters, and with plain letters for full-width and styled ones.

    >>> visible("\uff45\u200bvil")
    'evil'
    """
    return text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_PLAIN))


def unescaped(text: str) -> str:
    r"""With one layer of URL, HTML and backslash escapes undone.

    >>> unescaped(r"%65&#118;\u0069\x6c\nplan")
    'evil\nplan'
    """
    if "\\" in text:
        text = _BACKSLASHED.sub(lambda escape: chr(int(escape[1] or escape[2] or "0a", 16)), text)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    return unquote(text)
