import codecs
import subprocess
import sys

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


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE])
def test_an_empty_file_is_empty_and_no_cause_for_a_warning(mark, caplog):
    assert decode(mark) == "" and not caplog.records


def test_bytes_that_windows_1252_lacks_are_left_to_no_detector():
    data = "会話、結果\n一番、良い、とても満足しています\n".encode("shift_jis")
    assert decode(data) == data.decode("latin-1")


def test_serving_with_no_files_does_not_import_the_decoder():
    code = """
import sys
from proxy.cli import serve
serve.Settings(serve.Config(), print)
sys.exit("bs4" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
