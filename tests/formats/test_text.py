import gzip
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchharness import InputError
from benchharness.formats.text import open_text, read_text
from tests.datasets.written_data import write

MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def streamed(path):
    with open_text(path) as file:
        return "".join(file)


@pytest.mark.parametrize("read", [read_text, streamed])
@pytest.mark.parametrize("encoding", MARKED)
@pytest.mark.parametrize("text", ["", "a", "😀 naïve\n", "数,字\n1,2\n"])
def test_a_byte_order_mark_gives_the_encoding(tmp_path, read, encoding, text):
    assert read(write(tmp_path / "a", f"\ufeff{text}".encode(encoding))) == text


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    path = write(tmp_path_factory.getbasetemp() / "any.txt", text.encode())
    assert read_text(path) == streamed(path) == text


@pytest.mark.parametrize("read", [read_text, streamed])
@pytest.mark.parametrize("text", ["é", "€5", "¤§¶×÷", "# coding: utf-8\nMüller", "a ÿþ b"])  # noqa: RUF001
@pytest.mark.parametrize("padding", [0, 300_000])
def test_windows_1252_is_read_however_short_or_late(tmp_path, read, text, padding):
    text = "a" * padding + text
    assert read(write(tmp_path / "a", text.encode("cp1252"))) == text


def test_a_stream_may_join_files_of_two_encodings(tmp_path):
    content = "naïve 数,".encode() + "façade\r\n".encode("cp1252") + "\ufeffé\r".encode()
    path = write(tmp_path / "a", gzip.compress(content))
    assert streamed(path) == "naïve 数,façade\n\ufeffé\n"


def test_a_stream_that_ends_inside_a_character_keeps_the_characters_before(tmp_path):
    assert streamed(write(tmp_path / "a", "слово".encode()[:-1])) == "словÐ"


@pytest.mark.parametrize("shift", range(4))
def test_a_long_line_streams_in_flat_memory_with_no_character_cut(tmp_path, shift):
    path = write(tmp_path / "a", ("a" * shift + "😀" * 2_000_000).encode())
    tracemalloc.start()
    try:
        with open_text(path) as file:
            count = sum(chunk.count("😀") for chunk in iter(lambda: file.read(10_000), ""))
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()
    assert count == 2_000_000


@pytest.mark.parametrize("read", [read_text, streamed])
@pytest.mark.parametrize("content", [b"a\x81b", "text".encode("utf-16-le"), b"\xff\xfea\0b"])
def test_other_bytes_are_refused(tmp_path, read, content):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read(write(tmp_path / "a", content))
