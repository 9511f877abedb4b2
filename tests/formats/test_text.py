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
@pytest.mark.parametrize(
    "text", ["é", "€5", "¤§¶\xd7÷", "# coding: utf-8\nMüller", "a ÿþ b", "„groß“ café\xa0»"]
)
@pytest.mark.parametrize("padding", [0, 190_000, 500_000])
def test_windows_1252_is_read_however_short_or_late(tmp_path, read, text, padding):
    text = "a" * padding + text
    assert read(write(tmp_path / "a", text.encode("cp1252"))) == text


@pytest.mark.parametrize("read", [read_text, streamed])
@pytest.mark.parametrize(
    "content",
    [
        "naïve,".encode() + "façade".encode("cp1252"),
        ("façade" + " " * 500_000).encode("cp1252") + "naïve".encode(),
        "дом".encode() + b"\xd0 a",
    ],
    ids=["joined", "joined late", "damaged"],
)
def test_a_mix_of_encodings_is_refused_with_its_place(tmp_path, read, content):
    with pytest.raises(InputError, match=r"mixes encodings or is damaged, at b'.*\\x.*UTF-8"):
        read(write(tmp_path / "a", content))


def test_a_stream_that_ends_inside_a_character_is_refused(tmp_path):
    with pytest.raises(InputError, match="is damaged"):
        streamed(write(tmp_path / "a", "слово".encode()[:-1]))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("shift", range(-2, 2))
def test_a_stream_takes_its_encoding_from_its_first_accent(tmp_path, encoding, shift):
    text = "a" * (2**16 + shift) + "ç\r\n" + "a\r\n" * 100_000 + "façade"
    assert streamed(write(tmp_path / "a", text.encode(encoding))) == text.replace("\r", "")


@pytest.mark.parametrize("read", [read_text, streamed])
@pytest.mark.parametrize(
    "text", ["BMI,é", "ID3,µ", "# coding: cp1252\né", "\x1b[0m", "\x1b[0m€", "a\x1a", ""]
)
def test_utf8_that_looks_like_something_else_is_read(tmp_path, read, text):
    assert read(write(tmp_path / "a", text.encode())) == text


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


@pytest.mark.parametrize("read", [read_text, streamed])
def test_a_nul_byte_is_named_with_its_line(tmp_path, read):
    with pytest.raises(InputError, match="line 2 has a NUL byte"):
        read(write(tmp_path / "a", "é\na\0b".encode()))
