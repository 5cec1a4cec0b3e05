import codecs

import pytest

from proxy.text import decode

TEXTS = [
    "é",
    "£5",
    "Müller;gut\n",
    "it’s – “so” €5",
    "a+b +AGE- ~{ab~}",
    '<meta charset="koi8-r">é',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", [*TEXTS, "x" * 300_000 + "é"], ids=lambda text: text[:9])
def test_a_short_file_reads_rightly_however_it_was_saved(text, encoding):
    assert decode(text.encode(encoding)) == text


def test_big_endian_text_and_every_kind_of_line_end():
    assert decode(codecs.BOM_UTF16_BE + "日\r\n本\r語".encode("utf-16-be")) == "日\n本\n語"
    assert decode(b"") == ""
