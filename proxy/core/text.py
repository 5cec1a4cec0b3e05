"""Reading text as people save it, and showing text that must not act on a terminal."""

import codecs
import re

# C0 and C1 controls except tab and newline, line separators, bidi overrides, lone surrogates.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 with a BOM, or failing those Windows-1252. Lines end in LF."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Spell out every character that a terminal would obey instead of showing."""
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
