import struct

import jax.numpy as jnp
import numpy as np
import pytest

import benchharness as bh
from tests.datasets.text.test_tokens import TEXT, targets
from tests.datasets.written_data import load, write

rng = np.random.default_rng(0)


def with_header(tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.pad([magic, version, len(tokens)], (0, 253)).astype("<i4")
    return header.tobytes() + tokens.astype(dtype).tobytes()


@pytest.mark.parametrize(("form", "size"), [((), 500), ((20240801, 7, "<u4"), 128_256)])
def test_shards_with_llm_cs_header_give_their_tokens(tmp_path, form, size):
    tokens = rng.integers(size, size=(3, 300))
    for name, part in zip(("train_000001", "train_000002", "val_000000"), tokens, strict=True):
        write(tmp_path / f"web_{name}.bin", with_header(part, *form))
    dataset = load("text", tmp_path)
    assert targets(dataset.splits["train"]) == tokens[:2].ravel()[1:].tolist()
    assert targets(dataset.splits["valid"]) == tokens[2, 1:].tolist()
    assert dataset.spec.vocab_sizes == (tokens.max() + 1,)


@pytest.mark.parametrize(
    ("dtype", "tokens"),
    [
        ("int32", np.arange(1000) % 10),
        ("int64", rng.integers(3, size=1000)),
        ("uint32", rng.integers(500_000, size=1000)),
        ("uint8", np.arange(1000) % 50),
        ("uint8", rng.integers(200, size=1000)),
        ("uint8", np.frombuffer(TEXT.encode()[:1000] + b"\xff\xfe", "u1")),
    ],
)
def test_another_dtype_is_refused_until_it_is_named(tmp_path, dtype, tokens):
    for name in ("train.bin", "val.bin"):
        tokens.astype(dtype).tofile(tmp_path / name)
    with pytest.raises(bh.InputError, match="Set token_dtype"):
        load("text", tmp_path)
    assert targets(load("text", tmp_path, token_dtype=dtype).splits["train"]) == tokens[1:].tolist()


@pytest.mark.parametrize(
    "tokens",
    [
        np.arange(1000) % 3,
        np.arange(1000) % 300,
        np.r_[np.arange(999) % 50, 50_256],
        np.minimum(rng.zipf(1.2, 5000), 50_256),
        rng.integers(32_000, size=5000) * (np.arange(5000) % 100 < 20),
    ],
)
@pytest.mark.filterwarnings("error")
def test_ordinary_uint16_needs_no_hparam(tmp_path, tokens):
    path = write(tmp_path / "train.bin", tokens.astype("<u2").tobytes())
    assert load("text", path).spec.vocab_sizes == (tokens.max() + 1,)


@pytest.mark.parametrize(
    ("content", "dtype", "message"),
    [
        (with_header(np.arange(99))[:-2], None, "counts 99 tokens"),
        (with_header(np.arange(99)), "int32", "header says uint16"),
        (with_header(np.arange(99), 20240522), None, "header of an unknown kind"),
        (np.arange(-1, 99, dtype="<i4").tobytes(), "int32", "has the token -1"),
        (np.arange(999, dtype="<u2")[1:].tobytes(), "int32", "Is token_dtype right"),
        (np.arange(99, dtype="<f4").tobytes(), None, "floats or big-endian"),
        (np.arange(99, dtype=">i4").tobytes(), None, "floats or big-endian"),
        (np.arange(0, 50_000, 7, dtype=">u2").tobytes(), None, "big-endian"),
        (np.arange(0, 50_000, 7, dtype=">i4").tobytes(), None, "big-endian"),
    ],
    ids=range(9),
)
def test_a_file_that_is_not_what_it_says_is_refused(tmp_path, content, dtype, message):
    with pytest.raises(bh.InputError, match=message):
        load("text", write(tmp_path / "train.bin", content), token_dtype=dtype)


WORDS = (rng.zipf(1.1, 5000) % 700).astype("<u2")


@pytest.mark.parametrize("dtype", ["float16", jnp.bfloat16, "float32", "float64"])
@pytest.mark.parametrize("named", [None, "uint16"])
def test_floats_are_not_read_as_tokens(tmp_path, dtype, named):
    path = write(tmp_path / "train.bin", WORDS.astype(dtype).tobytes())
    with pytest.raises(bh.InputError, match="seems to hold floats"):
        load("text", path, token_dtype=named)


@pytest.mark.parametrize(
    ("header", "tokens", "footer"),
    [
        (b"TOKS\1\0\0\0", rng.integers(32_000, size=5000).astype("<u2"), b""),
        (struct.pack("<I", 5000), WORDS, b""),
        (struct.pack("<IIQ", 7, 1, 10_000).ljust(64, b"\0"), WORDS * 40, b""),
        (struct.pack("<II", 0xC0DE_BA5E, 2), WORDS, b""),
        (struct.pack("<II", 1_234_567, 150_000), WORDS.astype("<u4"), b""),
        (b"", WORDS, b"index:end!"),
    ],
    ids=["magic", "count", "bytes", "number", "wide", "footer"],
)
def test_what_another_tool_puts_around_its_tokens_is_refused(tmp_path, header, tokens, footer):
    path = write(tmp_path / "train.bin", header + tokens.tobytes() + footer)
    with pytest.raises(bh.InputError, match="header" if header else "footer"):
        load("text", path, token_dtype=tokens.dtype.name)


@pytest.mark.filterwarnings("error")
def test_no_plain_shard_is_taken_for_one_with_a_header(tmp_path):
    for number in range(200):
        size, length = rng.choice([65, 300, 8000, 50_257]), rng.integers(600, 9000)
        tokens = rng.permutation(size)[rng.zipf(1.1, length) % size]
        tokens.astype("<u2").tofile(tmp_path / f"{number}.bin")
    assert load("text", tmp_path, token_dtype="uint16").spec.vocab_sizes == (50_257,)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_bare_tokens_named_npy_are_read_once_their_type_is_named(tmp_path, dtype):
    for name in ("part-0.npy", "val.npy"):
        WORDS.astype(dtype).tofile(tmp_path / name)
    with pytest.raises(bh.InputError, match="set token_dtype"):
        load("text", tmp_path)
    assert targets(load("text", tmp_path, token_dtype=dtype).splits["train"]) == WORDS[1:].tolist()
