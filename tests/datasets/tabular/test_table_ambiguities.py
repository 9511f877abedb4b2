"""Tables that could be misread are read rightly, or refused with a way out that works."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from tests.datasets.tabular.test_table import table
from tests.datasets.written_data import load, write
from tests.datasets.written_workloads import as_text

rng = np.random.default_rng(0)
NUMBERS = rng.normal(50, 10, (40, 2)).round(2)
REGRESSION = {"task": "regression"}


def with_column(values):
    return [["x", "label"], *([values[i % len(values)], i % 2] for i in range(60))]


def all_targets(splits):
    return sorted(np.concatenate([split["targets"].ravel() for split in splits.values()]))


def test_a_list_in_a_text_column_does_not_choose_the_decimal_mark(tmp_path):
    rows = [["sizes", "label"], ["3,4", "1.125"], ["S", "2.250"], ["M", "10.375"]]
    assert all_targets(table(tmp_path, rows, **REGRESSION)[1]) == [1.125, 2.25, 10.375]
    rows[2][0] = rows[3][0] = "5,6"
    with pytest.raises(bh.InputError, match=r"1\.125 could have decimals or thousands"):
        table(tmp_path, rows, **REGRESSION)
    _, splits = table(tmp_path, rows, categorical_columns=("sizes",), **REGRESSION)
    assert all_targets(splits) == [1.125, 2.25, 10.375]


@pytest.mark.parametrize("target", ["2", "cat", "7"])
def test_a_table_without_a_header_is_refused_or_read_by_position(tmp_path, target):
    rows = [[i % 5 + 0.5, i % 3, ["cat", "dog"][i % 2]] for i in range(30)]
    with pytest.raises(bh.InputError, match="set has_header to false"):
        table(tmp_path, rows, target_column=target)
    _, splits = table(tmp_path, rows, target_column="2", has_header=False)
    assert all_targets(splits) == [0] * 15 + [1] * 15


@pytest.mark.parametrize(("names", "says"), [("0 1", None), ("2020 2021", None), ("450 700", True)])
def test_a_header_may_be_numbers(tmp_path, names, says):
    rows, target = [names.split(), *NUMBERS], names.split()[1]
    _, splits = table(tmp_path, rows, target_column=target, has_header=says, **REGRESSION)
    np.testing.assert_allclose(all_targets(splits), sorted(NUMBERS[:, 1]), rtol=1e-6)


@pytest.mark.parametrize("names", ["TT Tt tt CC", "a A b B", "AABB AaBb aabb CCDD", "Co CO Ni Fe"])
def test_codes_that_differ_by_case_are_not_merged_unasked(tmp_path, names):
    rows = with_column(names.split())
    for target in ("x", "label"):
        with pytest.raises(bh.InputError, match=r"only in letter case.*case_sensitive"):
            table(tmp_path, rows, target_column=target)
    assert table(tmp_path, rows, target_column="x", case_sensitive=True)[0].num_outputs == 4
    merged = table(tmp_path, rows, target_column="x", case_sensitive=False)[0]
    assert merged.num_outputs == len(set(names.lower().split()))


@pytest.mark.parametrize(
    "values",
    [
        *(
            [form.format(n) for n in range(10, 18)]
            for form in (
                *("{} kg", "{}cm", "{}.5k", "{} km/h", "{} m2", "USD {}", "R$ {}", "{} years"),
                *("{}%", "<{}", "2024-03-{}", "03/{}/2024", "{} Mar 2024", "March {}, 2024"),
                *("{}-Mar-24", "{}:30", "2024-03-01T{}:00:00Z", "20{}-Q1", "1:{} PM"),
            )
        ),
        *([gap, gap, gap, "1.5", gap, "2"] for gap in ("ND", ".", "<LOD", "--", "#DIV/0!")),
        [*["not measured"] * 9, *"123456"],
    ],
    ids=lambda values: values[0],
)
def test_numbers_and_dates_become_categories_only_on_request(tmp_path, values):
    with pytest.raises(bh.InputError, match=r"line \d+, column x: .* categorical_columns"):
        table(tmp_path, with_column(values))
    spec, _ = table(tmp_path, with_column(values), categorical_columns=("x",))
    assert spec.input_shape == (len(set(values)),)


def test_text_in_parquet_is_checked_too(tmp_path):
    frame = pd.DataFrame({"x": [f"{i % 9}.5" for i in range(40)], "y": np.arange(40) % 2})
    frame.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(bh.InputError, match="is a number stored as text"):
        load("table", tmp_path / "a.parquet", target_column="y")
    hparams = {"target_column": "y", "categorical_columns": ("x", "y")}
    assert load("table", tmp_path / "a.parquet", **hparams).spec.input_shape == (9,)


@pytest.mark.parametrize(
    "values",
    [
        "1st 2nd 3rd 4th 5th 6th 7th",
        "A1 A2 A3 B1 B2 B3 C1",
        "1A 1B 2A 2B 3A 3B 4A",
        "3G 4G 5G",
        "18-24 25-34 35-44 45-54 65+",
        "Jan Feb Mar May",
        "Good Average Poor Total",
        "4x4 2WD 4WD",
        "2019-20 2020-21 2021-22",
    ],
)
@pytest.mark.filterwarnings("error")
def test_real_categories_are_read(tmp_path, values):
    assert table(tmp_path, with_column(values.split()))[0].input_shape == (len(values.split()),)


@pytest.mark.parametrize("ignored", [(), ("name",)])
@pytest.mark.parametrize(
    ("label", "statistic", "position"),
    [
        ("Total", np.sum, 40),
        ("Grand total:", np.sum, 0),
        ("SUM", np.sum, 20),
        ("Mean", np.mean, 40),
        ("Median", np.median, 40),
        ("", np.sum, 40),
        ("", np.mean, 40),
        ("a", np.mean, 0),
    ],
)
def test_a_summary_row_is_named(tmp_path, label, statistic, position, ignored):
    rows = [["ab"[i % 2], *pair] for i, pair in enumerate(NUMBERS)]
    rows.insert(position, [label, *statistic(NUMBERS, axis=0).round(2)])
    with pytest.raises(bh.InputError, match=f"line {position + 2}: the row .* Delete the row"):
        table(tmp_path, [["name", "x", "label"], *rows], ignore_columns=ignored, **REGRESSION)


def test_a_last_row_called_total_is_refused_whatever_its_numbers(tmp_path):
    rows = [["name", "x", "label"], *(["ab"[i % 2], *pair] for i, pair in enumerate(NUMBERS))]
    with pytest.raises(bh.InputError, match="line 42: the row 'Total' summarizes"):
        table(tmp_path, [*rows, ["Total", 1, 2]], **REGRESSION)
    assert (
        table(tmp_path, [*rows[:9], ["Total", 1, 2], *rows[9:]], **REGRESSION)[0].train_size == 33
    )


def test_a_subtotal_is_named(tmp_path):
    rows = [["name", "x", "label"]]
    for part in np.split(NUMBERS, 2):
        rows += [*(["a", *pair] for pair in part), ["Subtotal", *part.sum(0).round(2)]]
    with pytest.raises(bh.InputError, match="line 22: the row 'Subtotal' summarizes"):
        table(tmp_path, rows, **REGRESSION)


def test_ordinary_rows_are_not_taken_for_summaries(tmp_path):
    for seed in range(100):
        draw = np.random.default_rng(seed)
        values = draw.integers(draw.choice([2, 5, 100]), size=(draw.integers(8, 60), 2))
        spec, _ = table(tmp_path, [["x", "label"], *values], **REGRESSION)
        assert spec.train_size + spec.valid_size + spec.test_size == len(values)


def test_one_hot_columns_are_held_in_memory_about_once(tmp_path):
    rows = [["city", "x", "label"], *([f"c{i % 500}", i % 7, i % 2] for i in range(10_000))]
    path = write(tmp_path / "a.csv", as_text(rows).encode())
    table(tmp_path, with_column(["a", "b"]))  # The first call imports the components.
    tracemalloc.start()
    spec = load("table", path, target_column="label").spec
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert spec.input_shape == (501,)
    assert peak < 1.5 * 10_000 * 501 * 4


def with_positives_only_in_train(tmp_path):
    rows = [["x", "label"], *([i, 0] for i in range(300))]
    _, splits = table(tmp_path, rows, standardize=False, **REGRESSION)
    for i in splits["train"]["inputs"][:6, 0]:
        rows[1 + int(i)][1] = 1
    return rows, write(tmp_path / "rare.csv", as_text(rows).encode())


def test_a_study_refuses_a_valid_split_of_one_class_before_any_trial(tmp_path):
    _, path = with_positives_only_in_train(tmp_path)
    workload = {
        "dataset": "table",
        "metrics": "binary_classification_metrics",
        "data_dir": str(path),
        "hparam_overrides": {"target_column": "label", "hid_sizes": [2], "batch_size": 8},
        "num_train_steps": 2,
        "target": {"metric": "valid/auc_roc", "mode": "above"},
    }
    study = {"workloads": {"rare": workload}, "algorithms": {"baseline": {}}}
    file = write(tmp_path / "study.json", json.dumps(study).encode())
    with pytest.raises(bh.InputError, match=r"rare.*valid has one class.*stratify"):
        bh.run_study(file, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_valid_split_of_one_class_is_refused_and_stratify_cures_it(tmp_path):
    rows, path = with_positives_only_in_train(tmp_path)

    def train(**overrides):
        overrides |= {"target_column": "label", "hid_sizes": [2], "batch_size": 8}
        hps = bh.build_hparams(
            dataset="table", metrics="binary_classification_metrics", hparam_overrides=overrides
        )
        return list(bh.train(hps, tmp_path / "trial", data_dir=path, num_train_steps=0))

    with pytest.raises(bh.InputError, match=r"valid has one class.*stratify"):
        train()
    assert not (tmp_path / "trial").exists()
    assert 0 <= train(stratify=True)[-1]["valid/auc_roc"] <= 1
    _, splits = table(tmp_path, rows, stratify=True, standardize=False)
    assert [np.bincount(s["targets"]).min() for s in splits.values()] == [4, 1, 1]
    assert sorted(np.concatenate([s["inputs"][:, 0] for s in splits.values()])) == list(range(300))


@pytest.mark.parametrize(
    "form", ["0x{}e", "-0X{}", "0o1{}", "{}_000", "{}.1D+03", "tensor({}.25)", "np.int64({})"]
)
def test_numbers_as_programs_write_them_are_no_categories(tmp_path, form):
    rows = with_column([form.format(n) for n in range(1, 6)])
    with pytest.raises(bh.InputError, match=r"column x: .* is not a plain number"):
        table(tmp_path, rows)
    assert table(tmp_path, rows, categorical_columns=("x",))[0].input_shape == (5,)


@pytest.mark.parametrize("form", ["1{}0/80", "{} janvier 2024"])
def test_numbers_and_dates_in_an_unknown_notation_are_named(tmp_path, form):
    with pytest.warns(UserWarning, match="column x: .* may be a number or a date"):
        table(tmp_path, with_column([form.format(n) for n in range(1, 10)]))


@pytest.mark.filterwarnings("error")
def test_styles_of_house_are_categories(tmp_path):
    styles = ["1Story", "2Story", "1.5Fin", "1.5Unf", "2.5Fin", "2.5Unf", "SLvl", "SFoyer"]
    _, splits = table(tmp_path, with_column(styles))
    assert splits["train"]["inputs"].shape[1] == len(styles)
