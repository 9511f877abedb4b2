import csv
import gzip
import lzma
import zlib

import numpy as np
import pytest

import benchharness as bh
from tests.datasets.written_data import load, read_all, write
from tests.datasets.written_workloads import SAVED_AS, as_text, click_rows, contents

HEADER = ["label", *(f"I{i + 1}" for i in range(13)), *(f"C{i + 1}" for i in range(26))]
CLICKS = click_rows()


def clicks(tmp_path, content, name="day_0", **hparams):
    return contents(load("criteo1tb", write(tmp_path / name, content), **hparams))


def test_counts_are_logged_and_categories_hashed(tmp_path):
    _, splits = clicks(tmp_path, as_text(CLICKS, "\t").encode(), vocab_sizes=tuple(range(5, 31)))
    ours = [
        np.c_[s["targets"], s["inputs"]["counts"], s["inputs"]["categories"]]
        for s in splits.values()
    ]
    expected = [
        [
            int(row[0]),
            *(np.log1p(max(int(cell or 0), 0)) for cell in row[1:14]),
            *(zlib.crc32(cell.encode()) % size for size, cell in enumerate(row[14:], 5)),
        ]
        for row in CLICKS
    ]
    np.testing.assert_allclose(sorted(np.vstack(ours).tolist()), sorted(expected), rtol=1e-6)


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.sampled("quoted decimal commas", "title", "columns reversed", "repeated header")
def test_a_spreadsheets_copy_equals_the_original_log(tmp_path, way):
    floats = [[row[0], *(c and f"{c}.0" for c in row[1:14]), *row[14:]] for row in CLICKS]
    saved = clicks(tmp_path, SAVED_AS[way]([HEADER, *floats]), "a.csv")
    np.testing.assert_equal(saved, clicks(tmp_path, as_text(CLICKS, "\t").encode()))


@pytest.mark.parametrize("count", ["1,234", "1.234", "1 234", "1.234E+03", "1234,00", "1,234.0"])
def test_a_count_can_be_spelled_as_spreadsheets_do(tmp_path, count):
    logs = ([*CLICKS, ["1", cell, *CLICKS[0][2:]]] for cell in (count, "1234"))
    np.testing.assert_equal(*(clicks(tmp_path, as_text(log, "\t").encode()) for log in logs))


def test_a_folder_of_days_equals_one_log(tmp_path):
    write(tmp_path / "days" / "day_2.gz", gzip.compress(as_text(CLICKS[:20], "\t").encode()))
    write(tmp_path / "days" / "day_10", as_text(CLICKS[20:], "\t").encode())
    write(tmp_path / "days" / "readme.txt", b"Click logs")
    whole = clicks(tmp_path, as_text(CLICKS, "\t").encode())
    np.testing.assert_equal(contents(load("criteo1tb", tmp_path / "days")), whole)


def test_a_folder_may_mix_compressions_and_each_day_is_read_once(tmp_path):
    days = [as_text(click_rows(30)[start : start + 10], "\t").encode() for start in (0, 10, 20)]
    write(tmp_path / "mixed/day_0.gz", gzip.compress(days[0]))
    write(tmp_path / "mixed/day_1.xz", lzma.compress(days[1]))
    write(tmp_path / "mixed/day_1_00", days[1])
    write(tmp_path / "mixed/day_2", days[2])
    write(tmp_path / "mixed/day_2.xz", lzma.compress(days[2]))
    whole = load("criteo1tb", write(tmp_path / "whole", b"".join(days)))
    assert load("criteo1tb", tmp_path / "mixed").fingerprint == whole.fingerprint


def test_logs_named_as_held_out_are_not_trained_on(tmp_path):
    for name, rows in {"train": CLICKS[:30], "val": CLICKS[30:50], "Test": CLICKS[50:]}.items():
        write(tmp_path / f"{name}.csv", as_text(rows).encode())
    splits = load("criteo1tb", tmp_path).splits
    labels = [read_all(split)["targets"].ravel().tolist() for split in splits.values()]
    assert list(map(len, labels)) == [30, 20, 10]
    assert np.concatenate(labels).tolist() == [int(row[0]) for row in CLICKS]


def test_missing_cells_may_be_written_as_na(tmp_path):
    logs = [[cell or "NA" for cell in row] for row in CLICKS], CLICKS
    np.testing.assert_equal(*(clicks(tmp_path, as_text(log, "\t").encode()) for log in logs))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (CLICKS[0][1:], "day_0, line 61: 39 cells"),
        (["1", "5.000", *CLICKS[0][2:]], "line 61: the count 5.000 could have"),
        (["2", *CLICKS[0][1:]], "line 61: the label must be 0 or 1"),
        (["1", "x", *CLICKS[0][2:]], "line 61: a count must be a whole number"),
    ],
)
def test_a_bad_line_is_named(tmp_path, row, message):
    with pytest.raises(bh.InputError, match=message):
        clicks(tmp_path, as_text([*CLICKS, row], "\t").encode())


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("count", [20, 150])
@pytest.mark.sampled("20-False", "20-True")
def test_a_damaged_log_gives_an_input_error_or_finite_data(tmp_path, gzipped, count):
    rng, content = np.random.default_rng(0), as_text(CLICKS[:12], "\t").encode()
    content, refused = gzip.compress(content, mtime=0) if gzipped else content, 0
    for number in range(count):
        damaged = bytearray(content[: rng.integers(len(content))] if number % 3 == 0 else content)
        for position in rng.integers(len(damaged) + 1, size=2):
            damaged[position : position + 1] = rng.bytes(rng.integers(3))
        try:
            _, splits = clicks(tmp_path, bytes(damaged), f"day_{number}")
        except bh.InputError:
            refused += 1
        else:
            assert all(np.isfinite(split["inputs"]["counts"]).all() for split in splits.values())
    assert refused


def test_the_real_sample_equals_its_rows_as_the_original_log(tmp_path, real_data):
    with (real_data / "criteo_sample.csv").open() as file:
        rows = [[cell.removesuffix(".0") for cell in row] for row in csv.reader(file)][1:]
    sample = contents(load("criteo1tb", real_data / "criteo_sample.csv"))
    np.testing.assert_equal(sample, clicks(tmp_path, as_text(rows, "\t").encode()))


def test_days_in_numbered_parts_equal_one_log(tmp_path):
    for n, name in enumerate(["day_0_00", "day_0_01", "day_2_00", "day_10_00"]):
        write(tmp_path / "days" / name, as_text(CLICKS[15 * n : 15 * n + 15], "\t").encode())
    whole = clicks(tmp_path, as_text(CLICKS, "\t").encode())
    np.testing.assert_equal(contents(load("criteo1tb", tmp_path / "days")), whole)


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_test_log_without_labels_is_skipped_with_a_note(tmp_path, has_ids):
    rows = [["Id", *HEADER[1:]], *CLICKS] if has_ids else [row[1:] for row in CLICKS]
    write(tmp_path / "test.txt", as_text(rows, "\t").encode())
    whole = clicks(tmp_path, as_text(CLICKS, "\t").encode(), "train.txt")
    with pytest.warns(UserWarning, match=r"test\.txt has no labels"):
        np.testing.assert_equal(contents(load("criteo1tb", tmp_path)), whole)


def test_a_held_out_day_is_halved_into_test_and_valid(tmp_path):
    days = {"day_2": CLICKS[:20], "day_23_00": CLICKS[20:25], "day_23_01": CLICKS[25:40]}
    for name, rows in (days | {"day_230": CLICKS[40:]}).items():
        write(tmp_path / name, as_text(rows, "\t").encode())
    splits = load("criteo1tb", tmp_path, held_out_day=23).splits
    expected = {"train": CLICKS[:20] + CLICKS[40:], "test": CLICKS[20:30], "valid": CLICKS[30:40]}
    for name, rows in expected.items():
        counts = [[np.log1p(max(int(cell or 0), 0)) for cell in row[1:14]] for row in rows]
        np.testing.assert_allclose(read_all(splits[name])["inputs"]["counts"], counts, rtol=1e-6)
    assert splits["valid"].fingerprint() != splits["test"].fingerprint()
    with pytest.raises(bh.InputError, match="must be a folder with day_3 and other days"):
        load("criteo1tb", tmp_path, held_out_day=3)
    write(tmp_path / "test.tsv", as_text(CLICKS, "\t").encode())
    with pytest.raises(bh.InputError, match=r"test\.tsv is held out by its name"):
        load("criteo1tb", tmp_path, held_out_day=23)


def test_a_shared_table_has_a_row_for_each_value_of_each_column(tmp_path):
    rows = [[*row[:14], *[value] * 26] for row in CLICKS[:10] for value in ("", "68fd1e64")]
    path = write(tmp_path / "day_0", as_text(rows, "\t").encode())
    dataset = load("criteo1tb", path, shared_vocab_size=2**22)
    categories = read_all(dataset.splits["train"])["inputs"]["categories"]
    assert dataset.spec.vocab_sizes == (2**22,)
    assert len(np.unique(categories)) == 2 * 26
    assert categories.min() >= 0 and categories.max() < 2**22
