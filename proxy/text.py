"""Reading text as people save it, and showing text that must not act on a terminal."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from unicodedata import category, east_asian_width

# C0 and C1 controls except tab and newline, line separators, bidi overrides, lone surrogates.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def decode(data: bytes) -> str:
    """Decode a file by its BOM, or else as UTF-8 or Windows-1252. Lines end in LF."""
    if data in (b"", BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE):  # the library misreads an empty text
        return ""
    from bs4 import UnicodeDammit  # slow to import, and a proxy with no files has no use for it

    # Latin-1 never fails, so the library never asks whichever detector happens to be installed.
    encodings = ["utf-8", "windows-1252", "latin-1"]
    text = UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Spell out every character that a terminal would obey instead of showing."""
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """A name that can neither act on a terminal nor pass for a line of its own."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def cells(text: str) -> int:
    """The number of terminal cells that the text takes."""
    if text.isascii():
        return len(text)
    shown = (char for char in text if category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if east_asian_width(char) in "WF" else 1 for char in shown)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some_of(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def table(rows: Sequence[Sequence[str]], *, right: bool = False, gap: int = 3) -> list[str]:
    """Lines of aligned columns, all equally wide. A cell's text can't act on the terminal."""
    safe = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cells, column)) for column in zip(*safe, strict=True)]

    def pad(text: str, width: int) -> str:
        spaces = " " * (width - cells(text))
        return spaces + text if right else text + spaces

    return [(" " * gap).join(map(pad, row, widths)) for row in safe]
