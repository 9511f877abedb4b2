import io
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import benchharness as bh
from tests.datasets.text.test_token_files import with_header
from tests.datasets.text.test_tokens import all_tokens
from tests.datasets.written_data import load, write

TOKENS = np.random.default_rng(0).integers(30_000, size=6000)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_npy_shards_of_any_integer_type_give_their_tokens(tmp_path):
    parts = TOKENS.reshape(4, -1)
    for number, dtype in enumerate(["<u2", ">i4", "<u8"]):
        write(tmp_path / f"train_{number}.npy", npy(parts[number].astype(dtype)))
    write(tmp_path / "val.npy", npy(parts[3].reshape(30, 50)))
    dataset = load("text", tmp_path)
    assert all_tokens(dataset, "train") == parts[:3].ravel().tolist()
    assert all_tokens(dataset, "valid") == parts[3].tolist()
    assert dataset.spec.vocab_sizes == (TOKENS.max() + 1,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.npy", npy(TOKENS)[:-8], r"b\.npy is cut short"),
        ("b.npy", b"", r"b\.npy is cut short"),
        ("b.npy", npy(TOKENS) * 2, "counts 6,000 tokens"),
        ("b.npy", npy(TOKENS * 1.0), "must hold integers"),
        ("b.npy", npy(TOKENS.reshape(2, -1).T), "in C order"),
        ("b.npy", npy(TOKENS.astype(object)), "not a .npy array of integers"),
        ("b.npy", npy(np.r_[TOKENS, -100]), "has the token -100"),
        ("b.npy", npy(np.r_[TOKENS, 30_000]), r"b\.npy has the token 30000"),
        ("b.bin", with_header(np.r_[TOKENS, 30_000]), r"b\.bin has the token 30000"),
        ("b.bin", with_header(TOKENS)[:500], r"b\.bin counts 6,000 tokens"),
        ("b.bin", with_header(TOKENS)[:4], r"b\.bin has 4 bytes"),
        ("b.bin", b"", r"b\.bin has 0 bytes"),
        ("b.bin", bytes(4) + with_header(TOKENS)[4:], r"b\.bin has .* and not the header"),
    ],
    ids=range(13),
)
def test_a_bad_shard_among_good_ones_is_named(tmp_path, name, content, message):
    good = npy(TOKENS) if name.endswith(".npy") else with_header(TOKENS)
    write(tmp_path / name.replace("b", "a", 1), good)
    write(tmp_path / name, content)
    with pytest.raises(bh.InputError, match=message):
        load("text", tmp_path, vocab_size=30_000)


def test_threads_read_more_shards_than_files_may_be_open(tmp_path):
    for number, part in enumerate(TOKENS.reshape(600, 10)):
        write(tmp_path / f"{number:04}.bin", with_header(part))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        dataset = load("text", tmp_path, max_target_length=7)
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(all_tokens, [dataset] * 4))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found == [TOKENS.tolist()] * 4


@pytest.mark.skipif(not psutil.LINUX, reason="counts the bytes that are read")
@pytest.mark.parametrize("save", [with_header, lambda tokens: tokens.astype("<u2").tobytes()])
def test_a_later_start_reads_only_the_headers(tmp_path, save):
    for number in range(3):
        write(tmp_path / f"{number}.bin", save(np.tile(TOKENS, 100)))
    first = load("text", tmp_path)
    before = psutil.Process().io_counters().read_chars
    assert load("text", tmp_path).fingerprint == first.fingerprint
    assert psutil.Process().io_counters().read_chars - before < 100_000


def test_a_shard_that_is_replaced_during_training_is_not_read(tmp_path):
    dataset = load("text", write(tmp_path / "a.bin", with_header(TOKENS)))
    write(tmp_path / "a.bin", with_header(np.tile(TOKENS + 1, 2)))
    with pytest.raises(bh.InputError, match="has changed while it was in use"):
        all_tokens(dataset)
