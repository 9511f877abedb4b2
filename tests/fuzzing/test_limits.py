"""Files that claim or expand to far more than they hold cost little time and memory."""

import contextlib
import gzip
import itertools
import json
import lzma
import struct
import time
import tracemalloc
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import benchharness as bh
from benchharness.analysis.statistics.scaling.losses_file import read_losses
from benchharness.analysis.statistics.scoring import read_times
from benchharness.datasets.vision.idx import read_idx
from benchharness.studies.spec.study_file import read_study
from tests.datasets.written_data import load, read_all, write
from tests.datasets.written_pairs import write_aligned
from tests.datasets.written_recordings import phantom, write_volume
from tests.datasets.written_workloads import as_text, click_rows
from tests.fuzzing.targets import example, image, tensor, write_tfds
from tests.studies.support import study_file

HUGE_HEADER = struct.pack(">4B3I", 0, 0, 8, 3, 2**31, 28, 28)
MANY_CELLS = {"scales": dict.fromkeys(map(str, range(9000))), "budgets": [*range(1, 9000)]}
GZIP_BOMB = gzip.compress(b"1" * 10**6) * 2000


@contextlib.contextmanager
def quickly():
    start = time.process_time()
    yield
    assert time.process_time() - start < 5


@contextlib.contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        with quickly():
            yield
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


def test_an_idx_header_does_not_decide_what_is_allocated(tmp_path):
    packed = gzip.compress(HUGE_HEADER + np.random.default_rng(0).bytes(10**6))
    with in_little_memory(), pytest.raises(bh.InputError, match="bytes that it declares"):
        read_idx(write(tmp_path / "images", packed), 3)


@pytest.mark.parametrize(
    ("start", "read"),
    [
        (HUGE_HEADER, lambda path: read_idx(path, 3)),
        (b"", lambda path: load("text", path)),
        (as_text(click_rows(1) * 250).encode(), lambda path: load("criteo1tb", path)),
    ],
    ids=["idx", "text", "clicks"],
)
def test_a_gzip_bomb_is_refused(tmp_path, start, read):
    path = write(tmp_path / "day_0.gz", gzip.compress(start) + GZIP_BOMB)
    with in_little_memory(), pytest.raises(bh.InputError, match="over 100 times its size"):
        read(path)


def test_a_tensor_is_not_unpacked_beyond_its_shape(tmp_path):
    records = [example(x=zlib.compress(bytes(10**7)), label=0)] * 3
    with pytest.raises(bh.InputError, match="does not unpack to the 4 bytes"):
        load("tfds", write_tfds(tmp_path, records, tensor("zlib")), tfds_name="own")


def test_a_number_in_place_of_a_photograph_is_named(tmp_path):
    folder = write_tfds(tmp_path, [example(x=0.5, label=0)] * 3, image("-1"))
    with pytest.raises(bh.InputError, match=r"record \d of .* does not hold one image"):
        read_all(load("tfds", folder, tfds_name="own").splits["train"], seed=0)


def test_one_long_cell_does_not_widen_its_whole_column(tmp_path):
    rows = [["note", "y"], ["1" * 100_000 + "x", 0], *(["ab"[i % 2], i % 2] for i in range(1000))]
    path = write(tmp_path / "table.csv", as_text(rows).encode())
    with in_little_memory():
        assert load("table", path, target_column="y").spec.input_shape == (3,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", " " * 4_000_001, "limit of 4,000,000 bytes"),
        ("a.json", json.dumps([0] * 200_000), "more than 200,000 values"),
        ("a.yaml", "- 0\n" * 900_000, "more than 200,000 values"),
        ("a.yaml", "[" * 3_000_000, "more than 50 levels"),
        ("a.yaml", f"a: &a {'x' * 10**6}\nb: [{'*a, ' * 10**4}]", "characters, aliases included"),
        ("a.json", json.dumps({"a." * 2000: 1}), "more than 50 levels"),
        ("a.json", json.dumps({"a" * 10**6: {"b": 1}}), "name of over 1,000 characters"),
        ("a.json", json.dumps({"batch_size": "1" * 10**6 + "x"}), "must be a whole number"),
    ],
    ids=range(8),
)
def test_a_recipe_beyond_the_limits_is_refused(tmp_path, name, content, message):
    bh.build_hparams()  # The first call imports the components.
    with quickly(), pytest.raises(bh.InputError, match=message):
        bh.build_hparams(hparam_file=write(tmp_path / name, content.encode()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_trials": 1e9}, "the limit is 1,000,000"),
        ({"num_seeds": 10**30}, "the limit is 1,000,000"),
        ({"num_studies": 10**6}, "the limit is 1,000,000"),
        ({"w": {"vary": {"batch_size": list(range(10_000))}}}, "up to 1,000 workloads"),
        ({"w": {"budgets": [*range(1, 90_000), 89_999]}}, "budgets has 89999 twice"),
        (
            {"w": {"num_train_steps": None} | MANY_CELLS},
            "up to 1,000 workloads",
        ),
        (
            {"algorithms": dict.fromkeys(map(str, range(900))), "initializers": ["noop"] * 10_000},
            "up to 1,000 algorithms",
        ),
    ],
)
def test_a_study_of_absurd_size_is_refused(tmp_path, changes, message):
    with quickly(), pytest.raises(bh.InputError, match=message):
        read_study(study_file(tmp_path, **changes))


def test_a_huge_table_of_times_is_refused(tmp_path):
    with quickly(), pytest.raises(bh.InputError, match="limit of 200,000 cells"):
        read_times(write(tmp_path / "times.csv", b"a,1,2,3\n" * 10**6))


@pytest.mark.parametrize(
    ("counts", "message"),
    [((1, 10_001, 1, 1), "10,000"), ((1, 1, 101, 1), "100"), ((1, 1, 1, 1001), "1,000")],
)
def test_too_many_final_losses_are_refused(tmp_path, counts, message):
    rows = [[*row, 1] for row in itertools.product(*(range(1, n + 1) for n in counts))]
    text = as_text([["algorithm", "scale", "budget", "seed", "loss"], *rows])
    with quickly(), pytest.raises(bh.InputError, match=f"losses.csv .* limit is {message}\\.$"):
        read_losses(write(tmp_path / "losses.csv", text.encode()))


def test_an_xz_bomb_is_refused(tmp_path):
    path = write(tmp_path / "a.txt.xz", lzma.compress(b"1" * 10**6, preset=0) * 2000)
    with in_little_memory(), pytest.raises(bh.InputError, match="over 100 times its size"):
        load("text", path)


@pytest.mark.parametrize(
    "column",
    [
        lambda: pa.array(["a" * 20_000_000]),
        lambda: pa.DictionaryArray.from_arrays(np.zeros(100_000, "i4"), ["a" * 10**6]),
        lambda: pa.nulls(11_000_000, pa.string()),
    ],
    ids=["long", "repeated", "nulls"],
)
def test_a_parquet_bomb_is_refused(tmp_path, column):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": column()}), path, compression="zstd", store_schema=False)
    with in_little_memory(), pytest.raises(bh.InputError, match="over 100 times its size"):
        load("text", path)


def test_an_endless_line_of_json_is_refused(tmp_path):
    with write(tmp_path / "a.jsonl", b"[" * 2000).open("r+b") as file:
        file.truncate(10**10)  # Sparse, so it takes no room.
    with quickly(), pytest.raises(bh.InputError, match="a line of over 100,000,000 characters"):
        load("text", tmp_path / "a.jsonl")


def test_an_endless_sentence_is_refused(tmp_path):
    write(write_aligned(tmp_path) / "train.de", b"Hund " * 10**6)
    with (
        in_little_memory(),
        pytest.raises(bh.InputError, match=r"train\.de has a line of over 1,0"),
    ):
        load("aligned_text", tmp_path)


def test_text_that_cannot_be_tokenized_in_pieces_is_refused(tmp_path):
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    file = write(tmp_path / "tokenizer.json", model.to_str().encode())
    with quickly(), pytest.raises(bh.InputError, match=r"a\.txt has over 1,000,000 characters"):
        load("text", write(tmp_path / "a.txt", b"a" * 30_000_000), tokenizer=file)


@pytest.mark.parametrize(("dataset", "limit"), [("text", 500), ("aligned_text", 100)])
def test_a_huge_tokenizer_is_refused(tmp_path, dataset, limit):
    write(write_aligned(tmp_path) / "a.txt", b"text")
    with write(tmp_path / "tokenizer", b"").open("r+b") as file:
        file.truncate(10**10)
    with in_little_memory(), pytest.raises(bh.InputError, match=f"limit of {limit},000,000 bytes"):
        load(dataset, tmp_path, tokenizer=tmp_path / "tokenizer")


@pytest.mark.parametrize(
    ("side", "chunks", "message"),
    [(10**6, True, "limit is 4,096"), (24, None, "all the values"), (24, (1, 24, 24), "all the")],
)
def test_an_mri_volume_must_hold_what_it_declares(tmp_path, side, chunks, message):
    path = write_volume(tmp_path / "train" / "a.h5", phantom(), kspace=None)
    with h5py.File(path, "r+") as file:
        array = file.create_dataset("kspace", (3, side, side), "c8", chunks=chunks)
        if chunks:  # As after a conversion that was interrupted.
            array[0, 0, 0] = 1
    with in_little_memory(), pytest.raises(bh.InputError, match=message):
        load("fastmri", tmp_path, image_size=16)
