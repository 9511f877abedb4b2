import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import benchharness as bh
from tests.datasets.written_data import load, write
from tests.datasets.written_workloads import SAVED_AS, as_text, contents

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "length": rng.normal(5, 2, 50).round(2),
        "count": rng.integers(0, 3000, 50),
        "colour": rng.choice(["red", "green", "None"], 50),
        "label": rng.integers(0, 3, 50),
    }
)
ROWS = [list(FRAME), *FRAME.astype(str).to_numpy().tolist()]


def table(tmp_path, content, **hparams):
    content = content if isinstance(content, bytes) else as_text(content).encode()
    path = write(tmp_path / "table.csv", content)
    return contents(load("table", path, **{"target_column": "label"} | hparams))


def edited(row, column, cell):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = cell
    return rows


def test_features_are_one_hot_and_standardized_by_the_training_rows(tmp_path):
    spec, raw = table(tmp_path, ROWS, standardize=False)
    assert (spec.input_shape, spec.output_shape, spec.train_size) == ((5,), (3,), 40)
    ours = np.vstack([np.c_[split["inputs"], split["targets"]] for split in raw.values()])
    colours, labels = (pd.factorize(FRAME[name])[0] for name in ("colour", "label"))
    expected = np.c_[np.eye(3)[colours], FRAME[["count", "length"]], labels]
    np.testing.assert_allclose(sorted(ours.tolist()), sorted(expected.tolist()), rtol=1e-6)
    train = raw["train"]["inputs"]
    expected = (raw["test"]["inputs"] - train.mean(0)) / train.std(0)
    np.testing.assert_allclose(table(tmp_path, ROWS)[1]["test"]["inputs"], expected, atol=1e-5)


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, way):
    np.testing.assert_equal(table(tmp_path, SAVED_AS[way](ROWS)), table(tmp_path, ROWS))


def test_class_names_letter_case_thousands_and_an_index_change_nothing(tmp_path):
    names = FRAME["label"].map({0: "Zebra", 1: "ant", 2: "moth"})
    dressed = FRAME.assign(label=names.where(FRAME.index % 2 == 0, names.str.upper()))
    dressed["count"] = FRAME["count"].map("{:,}".format)
    np.testing.assert_equal(table(tmp_path, dressed.to_csv().encode()), table(tmp_path, ROWS))


def test_parquet_and_npz_equal_csv(tmp_path):
    FRAME.astype({"colour": "category"}).set_axis(FRAME.index**2).to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", **{name: np.array(FRAME[name].tolist()) for name in FRAME})
    for name in ("a.parquet", "a.npz"):
        dataset = load("table", tmp_path / name, target_column="label")
        np.testing.assert_equal(contents(dataset), table(tmp_path, ROWS))


def test_the_fingerprint_that_stored_trials_hold_is_unchanged(tmp_path):
    path = write(tmp_path / "a.csv", as_text(edited(7, 0, "")).encode())
    with pytest.warns(UserWarning, match="lacks 1 values"):
        assert load("table", path, target_column="label").fingerprint == "cc390c019364eea8"


def test_two_parquet_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([[0, 1] * 9] * 3, ["x", "x", "y"]), tmp_path / "a.parquet")
    with pytest.raises(bh.InputError, match="two columns named x"):
        load("table", tmp_path / "a.parquet", target_column="y")


def test_images_in_an_npz_keep_their_shape(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((20, 4, 4, 3), np.uint8), y=np.arange(20) % 2)
    assert load("table", tmp_path / "a.npz", target_column="y").spec.input_shape == (4, 4, 3)


def test_an_npz_may_have_bytes_as_classes_but_needs_rows_and_features(tmp_path):
    def spec(x):
        np.savez(tmp_path / "a.npz", x=x, y=np.resize(["é".encode(), b"\xe9"], len(x)))
        return load("table", tmp_path / "a.npz", target_column="y").spec

    assert spec(np.ones((20, 3))).output_shape == (2,)
    for shape, message in {(0, 3): "no rows", (20, 0): "no features"}.items():
        with pytest.raises(bh.InputError, match=message):
            spec(np.ones(shape))


def test_a_class_of_one_row_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="line 8, column label: no other row has the class 11"):
        table(tmp_path, edited(7, 3, "11"))


def test_a_class_that_may_mean_unknown_is_pointed_out(tmp_path):
    rows = [["x", "label"], *([str(i), ["cat", "dog", "NA"][i % 3]] for i in range(20))]
    with pytest.warns(UserWarning, match="line 4, column label: NA counts as a class"):
        table(tmp_path, rows)


def test_a_last_cell_may_be_quoted_and_span_lines(tmp_path):
    noted = as_text([[*row, "a\nnote"] for row in ROWS]).rstrip().encode()
    np.testing.assert_equal(
        table(tmp_path, noted, ignore_columns=("a note",)), table(tmp_path, ROWS)
    )


def test_a_missing_feature_becomes_the_mean_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="length .* lacks 1 values"):
        _, splits = table(tmp_path, edited(7, 0, "N/A"))
    assert sum((split["inputs"][:, -1] == 0).sum() for split in splits.values()) == 1


@pytest.mark.parametrize(
    ("rows", "hparams", "message"),
    [
        (edited(7, 0, "5.2x"), {}, "table.csv, line 8, column length: '5.2x' is not a plain"),
        (edited(7, 0, "5,2"), {}, "line 8, column length"),
        (edited(7, 0, "1e99"), {}, "line 8, column length: the value is too large"),
        (edited(3, 3, ""), {}, "line 4, column label: the value is missing"),
        (edited(3, 3, "0.5"), {}, "line 4, column label: .* table_regression|=table_regression"),
        (edited(0, 1, "Length"), {}, "two columns named length"),
        ([*ROWS, ["Total", "3"]], {}, "line 52: 2 cells, but a row must have 4"),
        (ROWS[:1], {}, "no rows"),
        (ROWS, {"target_column": "lable"}, "Did you mean label"),
        (ROWS, {"target_column": "colour", "task": "regression"}, "needs numbers"),
        (
            [["price", "label"], *([f"${i % 3}", "1"] for i in range(20))],
            {},
            "line 2, column price",
        ),
        ([["id", "label"], *([f"a{i}", "1"] for i in range(30))], {}, "ignore_columns"),
        ([["x", "label"], *([["1,234", "1"]] * 20)], {}, "line 2, column x: 1,234 .* decimal_mark"),
        (
            b"x,label,note\n" + b'1,0,a\n2,1,"b\n' + b"3,1,c\n" * 20,
            {},
            "line 3: .* quote left open",
        ),
        (ROWS, {"ignore_columns": ("Label",)}, "label is the target_column"),
        ([["x", "label"], *([str(i), "cat"] for i in range(20))], {}, "only the class cat"),
        (b"\0\1\2", {}, "not text"),
        (b"\x93NUMPY\1\0", {}, "numpy.savez"),
        (b"PAR1 and nothing else", {}, "as Parquet"),
    ],
    ids=range(19),
)
def test_a_fault_is_named_with_its_place(tmp_path, rows, hparams, message):
    with pytest.raises(bh.InputError, match=message):
        table(tmp_path, rows, **hparams)


def test_nothing_is_unpickled(tmp_path):
    class Marks:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.savez(tmp_path / "a.npz", x=np.array([Marks()] * 20), y=np.arange(20) % 2)
    with pytest.raises(bh.InputError, match="without unpickling"):
        load("table", tmp_path / "a.npz", target_column="y")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.exhaustive
def test_the_regression_recipe_fits_a_line(tmp_path):
    x = rng.normal(size=(500, 3))
    pd.DataFrame(x).assign(target=x @ [1, -2, 0.5]).to_csv(tmp_path / "a.csv")
    hps = bh.build_hparams(hparam_file="table_regression")
    *_, last = bh.train(hps, tmp_path / "trial", data_dir=tmp_path / "a.csv")
    assert last["test/mean_squared_error"] < 0.01


def test_real_values_are_not_trained_with_cross_entropy(tmp_path):
    np.savez(tmp_path / "a.npz", x=rng.normal(size=(50, 3)), y=rng.normal(size=(50, 2)))
    overrides = {"target_column": "y", "task": "regression"}
    hps = bh.build_hparams(dataset="table", hparam_overrides=overrides)
    with pytest.raises(bh.InputError, match="has real values"):
        next(bh.train(hps, tmp_path / "trial", data_dir=tmp_path / "a.npz"))
