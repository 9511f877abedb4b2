"""Budgets in epochs, tokens and examples."""

import pytest

import benchharness as bh
from tests.studies.planning.test_bracketing import run, study
from tests.studies.support import UNTUNED, planned, study_file, text_workloads


def steps(path):
    return {
        w.name: w.searches[0].repeats[0][0].num_train_steps
        for w in planned(path).manifest.workloads
    }


def test_each_scale_and_batch_size_gets_the_steps_for_the_same_tokens(tmp_path):
    workloads = text_workloads(tmp_path)
    workloads["w"] |= {
        "budgets": ["6.4e3 tokens", "1k examples"],
        "vary": {"batch_size": [4, 8]},
        "scales": {"short": {}, "long": {"max_target_length": 4}},
    }
    assert steps(study_file(tmp_path, workloads=workloads, algorithms={"adam": UNTUNED})) == {
        f"w (batch_size={size}) ({scale}, {name})": count
        for size in (4, 8)
        for scale, length in (("short", 8), ("long", 4))
        for name, count in (
            ("6,400 tokens", 6400 // size // length),
            ("1,000 examples", 1000 // size),
        )
    }


def test_an_epoch_is_as_many_steps_as_num_epochs_gives(tmp_path):
    def file(**w):
        workloads = {"w": w | {"hparam_overrides": {"batch_size": 50, "num_epochs": 3}}}
        return study_file(tmp_path, workloads=workloads, algorithms={"adam": UNTUNED})

    assert steps(file(budgets=["3ep"])) == {"w (3 epochs)": steps(file())["w"]}


def test_the_speed_up_is_given_and_plotted_at_each_batch_size(tmp_path):
    w = {"budgets": ["6400 tokens"], "tokens": 8, "vary": {"batch_size": [2, 8]}}
    report = run(study({"fast": 2.0}, w), tmp_path)
    table = report.tables["speedups"].query("algorithm == 'fast'")
    assert list(table.budget) == [400, 100] and list(table.examples) == [800, 800]
    assert list(table.speedup) == pytest.approx([2, 2], rel=0.06)
    [headline] = report.page.headlines.values()
    assert "with batch_size 2 and" in headline and headline.endswith("after 6,400 tokens.")
    assert report.page.first_plot.title == "Speed-up by batch size"


@pytest.mark.parametrize(
    ("budgets", "algorithm", "message"),
    [
        (["2 days"], {}, "A budget in data is as"),
        (["100 tokens"], {}, "needs data that is tokens"),
        (["3 examples"], {}, "is 0 steps"),
        (["1e30 examples"], {}, "must be from 1 to"),
        (["100 examples", 10], {}, "equally long"),
        (["1ep", "1 epoch"], {}, "has 1 epoch twice"),
        (["1ep"], {"hparam_overrides": {"batch_size": 20}}, "put them under vary"),
        (["1ep"], {"search_space": {"batch_size": {"feasible_points": [10, 20]}}}, "under vary"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(tmp_path, budgets, algorithm, message):
    workloads = {"w": {"budgets": budgets, "hparam_overrides": {"batch_size": 10}}}
    with pytest.raises(bh.InputError, match=message):
        planned(study_file(tmp_path, workloads=workloads, algorithms={"adam": UNTUNED | algorithm}))


def test_an_algorithm_cannot_take_more_tokens_by_longer_examples(tmp_path):
    workloads = text_workloads(tmp_path)
    workloads["w"]["budgets"] = ["640 tokens"]
    algorithms = {"adam": UNTUNED | {"hparam_overrides": {"max_target_length": 16}}}
    with pytest.raises(bh.InputError, match="has 16 tokens an example"):
        planned(study_file(tmp_path, workloads=workloads, algorithms=algorithms))


def test_batch_sizes_are_compared_at_one_budget_though_the_longest_differs(tmp_path):
    w = {"budgets": ["800 examples", 200], "baseline_budgets": [], "vary": {"batch_size": [2, 8]}}
    report = run(study({"fast": 0.5}, w, num_studies=1), tmp_path)
    [headline] = report.page.headlines.values()
    assert "after 800 examples" in headline
    table = report.tables["speedups"].query("algorithm == 'fast' and examples == 800")
    assert headline.count("extrapolation") + headline.count("less than") == table.extrapolated.sum()
