"""Ablations, sensitivity and the tuning curve, on a formula whose answers are known."""

import dataclasses
import math

import pandas as pd
import pytest

import benchharness as bh
from benchharness.analysis.report.plots import charts
from benchharness.analysis.report.writing import write_report
from benchharness.analysis.statistics.follow_ups import ablations_of
from benchharness.plan.manifest import read_manifest
from benchharness.results.study_results import load_results
from benchharness.studies.cost.estimate import cost_of
from benchharness.studies.sweep import StudyMonitor, SweepOptions, checked_course
from tests.studies.planning.test_bracketing import RATES, run
from tests.studies.support import RATE, Counter, formula_study, planned, study_file, with_submission

ABLATIONS = {"no_boost": {"speed": 1.0}, "no_frill": {"frill": False}}
ASKED = {"sensitivity": ["lr"], "tuning_curve": True}
MAIN_TABLES = ("summary", "comparisons")


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr(charts, "render", lambda draw: {"pdf": b"", "svg": b""})


def study(ablations=None, w=(), space=RATES, **changes):
    fast = {"hparam_overrides": {"speed": 2.0, "frill": True}, "search_space": space}
    algorithms = {"slow": {"search_space": space}, "fast": fast}
    if ablations is not None:
        fast["ablations"] = ablations
    sizes = {"num_trials": 6, "num_studies": 4, "num_seeds": 1}
    return formula_study(w, **sizes | {"algorithms": algorithms} | changes)


def written_at(directory):
    return {file: file.stat().st_mtime_ns for file in directory.glob("trials/*/*/*/*")}


@pytest.fixture(scope="module")
def added(tmp_path_factory):
    """A finished study, to which all three were then added."""
    directory, counter = tmp_path_factory.mktemp("added"), Counter()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(charts, "render", lambda draw: {"pdf": b"", "svg": b""})
        before, files = run(study(), directory), written_at(directory)
        after = run(study(ABLATIONS, **ASKED), directory, counter)
    return directory, before, files, after, counter.count


def test_adding_them_trains_nothing_again_and_leaves_the_verdict_as_it_was(added):
    directory, before, files, after, count = added
    assert files.items() <= written_at(directory).items()
    for name in MAIN_TABLES:
        pd.testing.assert_frame_equal(before.tables[name], after.tables[name])
    assert before.page.verdicts == after.page.verdicts
    assert before.page.warnings == after.page.warnings
    assert before.page.introduction == after.page.introduction
    assert not read_manifest(directory).exploratory
    trials = after.tables["trials"].drop_duplicates("trial_dir")
    assert len(trials) == len(list(directory.glob("trials/*/*/*")))
    assert count == len(trials) - before.tables["trials"].trial_dir.nunique()
    assert (trials.phase == "sensitivity").sum() == 2 * 4 * 4
    phases = bh.load_measurements(directory).groupby("trial_dir").phase.first().value_counts()
    assert phases.to_dict() == trials.phase.value_counts().to_dict()


def test_the_part_that_matters_is_found_at_its_size_and_the_idle_one_is_not(added):
    table = pd.read_csv(added[0] / "ablations.csv").set_index("ablation")
    assert list(table)[:5] == ["algorithm", "difference", "ci_low", "ci_high", "verdict"]
    assert table.verdict.to_dict() == {"no_boost": "fast", "no_frill": "undecided"}
    assert table.difference["no_boost"] == pytest.approx(5 / 12**0.5 - 5 / 24**0.5, abs=0.01)
    assert table.difference["no_frill"] == 0 and table.equivalent["no_frill"]
    assert "With no_boost, fast is worse" in added[3].text


def test_sensitivity_scales_the_rate_that_each_repeat_selected(added):
    table, trials = pd.read_csv(added[0] / "sensitivity.csv"), added[3].tables["trials"]
    assert list(table)[:6] == ["algorithm", "hparam", "factor", "mean", "ci_low", "ci_high"]
    for name, own in table.groupby("algorithm"):
        rates = trials.lr[(trials.algorithm == name) & (trials.phase == "retest")]
        assert list(own.factor) == [0.25, 0.5, 1, 2, 4]
        costs = [sum(0.1 * math.log10(f * r / 0.03) ** 2 for r in rates) / 4 for f in own.factor]
        changes = own["mean"] - own["mean"].iloc[2]
        assert list(changes) == pytest.approx([cost - costs[2] for cost in costs], abs=1e-6)


@pytest.mark.parametrize("changes", [{}, {"selection": "best"}, {"prune": True}])
def test_the_tuning_curve_is_what_shorter_studies_find(tmp_path, changes):
    changes = changes | {"num_studies": 3}
    curve = run(study(num_trials=10, tuning_curve=True, **changes), tmp_path / "whole").tables[
        "tuning_curve"
    ]
    assert list(curve)[:5] == ["algorithm", "num_trials", "mean", "ci_low", "ci_high"]
    assert list(curve.num_trials) == [4, 8, 10] * 2
    for count in (4, 8):
        short = run(study(num_trials=count, **changes), tmp_path / str(count)).tables["summary"]
        own, columns = curve[curve.num_trials == count], ["mean", "ci_low", "ci_high"]
        assert own[columns].to_numpy() == pytest.approx(short[columns].to_numpy())


def test_asking_at_once_gives_the_same_as_adding_and_costs_what_was_predicted(added, tmp_path):
    document, counter = study(ABLATIONS, **ASKED), Counter()
    with checked_course(document, tmp_path, SweepOptions(), StudyMonitor()) as course:
        items = cost_of(course.plan(), course.library, course.executor).items
    predicted = pd.Series([i.count for i in items]).groupby([i.stage for i in items]).sum()
    assert predicted.to_dict() == {
        **{"tuning": 48, "retest": 8, "ablation": 56, "sensitivity": 32, "tuning curve": 8}
    }
    report = run(document, tmp_path, counter)
    assert predicted.sum() - 8 <= counter.count <= predicted.sum()
    for name in ("comparisons", "ablations", "sensitivity", "tuning_curve"):
        pd.testing.assert_frame_equal(report.tables[name], added[3].tables[name])


def test_a_file_that_leaves_the_keys_out_keeps_them_until_it_turns_them_off(tmp_path):
    run(study(ABLATIONS, num_trials=4, **ASKED), tmp_path)
    assert {"ablations", "sensitivity", "tuning_curve"} <= run(
        study(num_trials=4), tmp_path
    ).tables.keys()
    report = run(study({}, num_trials=4, sensitivity=False, tuning_curve=False), tmp_path)
    assert not report.page.follow_ups and not (tmp_path / "ablations.csv").exists()
    assert "already been retested" not in report.page.introduction


def test_shards_run_them_too(added, tmp_path):
    document = study(ABLATIONS, **ASKED)
    for phase in ["tune"] * 2 + ["retest"]:
        for shard in ("0/2", "1/2"):
            run(document, tmp_path, phase=phase, shard=shard)
    report = run(document, tmp_path, counter := Counter())
    assert counter.count == 0
    pd.testing.assert_frame_equal(report.tables["sensitivity"], added[3].tables["sensitivity"])


@pytest.mark.parametrize(
    "w",
    [
        {"budgets": [50], "baseline_budgets": "auto", "scales": {"s": {}, "l": {"size": 9}}},
        {
            "budgets": [50],
            "baseline_budgets": [200],
            "scales": {"s": {}, "l": {"size": 9}},
            "tune_at": "s",
        },
    ],
)
def test_an_ablation_gets_its_parents_trials_at_every_scale_and_moves_no_budget(tmp_path, w):
    sizes = {"num_trials": 13, "num_studies": 1, "num_seeds": 4, "baseline": "slow"}
    plain = run(study(w=w, **sizes), tmp_path)
    report = run(study({"no_boost": {"speed": 1.0}}, w, **sizes, **ASKED), tmp_path)
    columns = ["speedup", "ci_low", "ci_high"]
    pd.testing.assert_frame_equal(
        plain.tables["speedups"][columns], report.tables["speedups"][columns]
    )
    tuning = report.tables["trials"].query("phase == 'tune'")
    counts = tuning.groupby(["algorithm", "workload"]).size()
    assert counts["fast (no_boost)"].to_dict() == counts["fast"].to_dict()
    assert set(report.tables["ablations"].verdict) == {"fast"}
    assert len(report.tables["sensitivity"]) == 2 * 5 * len(counts["fast"])


def test_an_ablation_gets_as_many_trials_as_a_search_that_went_on(tmp_path):
    too_low = {"lr": {"min": 1e-6, "max": 1e-5, "scaling": "log", "widen": True}}
    document = study(ABLATIONS, space=too_low, max_trials=12, num_studies=1)
    counts = run(document, tmp_path).tables["trials"].query("phase == 'tune'").algorithm
    assert counts.value_counts().tolist() == [12] * 4


def test_a_searched_hparam_is_held_at_its_ablated_value(tmp_path):
    space = RATES | {"speed": {"min": 1, "max": 3}}
    trials = run(study({"off": {"speed": 0.5}}, space=space), tmp_path).tables["trials"]
    own = trials.query("algorithm == 'fast (off)'")
    assert set(own.speed) == {0.5} and own.lr.nunique() > 20


def test_a_factor_that_diverges_or_is_impossible_is_said_to(tmp_path):
    space = {
        "lr": {"min": 3, "max": 4},
        "beta": {"min": 0.6, "max": 0.7, "scaling": "one_minus_log"},
    }
    report = run(study(space=space, num_trials=2, sensitivity=["lr", "beta"]), tmp_path)
    table = (
        report.tables["sensitivity"].query("algorithm == 'fast'").set_index(["hparam", "factor"])
    )
    assert table.num_diverged["lr", 4] == 4 and math.isnan(table["mean"]["lr", 4])
    assert table.withheld["1 - beta"].tolist() == [""] * 4 + ["beta would be below 0"]
    assert "a divergence" in report.text
    betas = report.tables["trials"].query("phase == 'sensitivity'").beta
    assert 0.2 <= betas.min() <= 0.4 and 0.9 <= betas.max() <= 0.925


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": {"ablations": {"x": {"opt_hparams.momentun": 0}}}}, r"ablations\.x.*momentum"),
        ({"a": {"ablations": {"x": {"opt_hparams.momentum": "none of it"}}}}, r"ablations\.x"),
        ({"a": {"ablations": {"x": {"hid_sizes": [8]}}}}, "changes nothing"),
        ({"a": {"ablations": {"x": {}}}}, "must map the hparams"),
        ({"a": {"ablations": {"opt_hparams.momentum": 0}}}, "must map the hparams"),
        ({"a": {"ablations": ["x"]}}, "must map one or more names"),
        ({"ablations": {}}, "under an algorithm"),
        ({"a": {"sensitivity": True}}, "top of the file"),
        ({"sensitivity": ["lr_hparams.base_rl"]}, f"Did you mean {RATE}"),
        ({"sensitivity": ["optimizer"]}, "no algorithm has that as a number"),
        ({"sensitivity": {RATE: 2}}, "must be true, or a list"),
        ({"tuning_curve": [4, 8]}, "tuning_curve must be"),
    ],
)
def test_a_mistake_is_reported_before_the_first_trial(tmp_path, changes, message):
    with pytest.raises(bh.InputError, match=message):
        bh.run_study(study_file(tmp_path, **changes), tmp_path / "out")
    assert not list(tmp_path.glob("out/trials/*"))


def test_under_auto_a_variant_differs_only_in_its_change_and_the_place_of_its_ranges(tmp_path):
    ablations = {"plain": {"opt_hparams.beta1": 0}, "flat": {"lr_hparams.schedule": "constant"}}
    own = {
        "search_space": "auto",
        "hparam_overrides": {"optimizer": "adam"},
        "ablations": ablations,
    }
    [workload] = planned(study_file(tmp_path, a=own)).manifest.workloads
    parent, (plain, flat) = workload.searches[0], workload.follow_ups
    assert plain.fixed == parent.fixed and plain.first_space.keys() == parent.first_space.keys()
    assert {point.hparams["opt_hparams.beta1"] for point in plain.repeats[0]} == {0}
    assert flat.first_space.keys() == parent.first_space.keys() - {"lr_hparams.warmup_steps"}
    assert flat.fixed["lr_hparams.schedule"] == "constant"


@pytest.mark.parametrize("space", [[{"lr": 1}], {"beta1": {"min": 0.89, "max": 0.9}}])
def test_a_momentum_is_known_by_its_name_and_a_whole_rate_is_no_integer(tmp_path, space):
    fixed = {"lr": 1, "beta1": 0.9, "one_minus_beta2": 0.6, "layers": 6, "warmup": "10%"}
    algorithms = {"a": {"hparam_overrides": fixed, "search_space": space}}
    document = study(algorithms=algorithms, num_trials=1, num_studies=1, sensitivity=list(fixed))
    run(document, tmp_path, phase="tune")
    found = {
        search.origin.label: search.repeats[0][0].hparams
        for search in read_manifest(tmp_path).workloads[0].follow_ups
        if search.origin.amount == 0.5
    }
    assert found["1 - beta1"]["beta1"] == pytest.approx(0.95, abs=0.005)
    halves = {key: found[key][key] for key in fixed if key != "beta1"}
    assert halves == {"lr": 0.5, "one_minus_beta2": 0.3, "layers": 3, "warmup": "5%"}


def test_a_missed_target_is_not_passed_off_as_a_small_cost(tmp_path):
    target = {"metric": "valid/loss", "value": 1.525, "objective": "steps"}
    w, ablations = {"num_train_steps": 100, "target": target}, {"crawl": {"speed": 0.1}}
    report = run(study(ablations, w, [{"lr": 0.03}], sensitivity=True), tmp_path)
    assert list(report.tables["sensitivity"].query("algorithm == 'slow'").num_missed) == [
        4,
        0,
        0,
        0,
        4,
    ]
    assert "By a factor of 4, it costs up to a missed target for slow" in report.text
    assert "only nominal, since 4 of the runs missed the target" in report.text


def test_a_cost_that_only_one_direction_has_says_so(tmp_path):
    report = run(study(space=[{"lr": 0.03, "momentum": 0.6}], sensitivity=["momentum"]), tmp_path)
    assert "By a factor of 4, it costs up to 0 (if lower) for slow" in report.text


def test_an_ablation_that_nothing_reads_is_said_to_be_the_same_run(added):
    assert "With no_frill, fast ends exactly as before on every seed" in added[3].text


def test_a_variant_that_stopped_with_its_parent_while_it_gained_loses_only_fragilely(tmp_path):
    too_low = {"lr": {"min": 1e-6, "max": 1e-5, "scaling": "log", "widen": True}}
    run(study(ABLATIONS, space=too_low, num_trials=4, max_trials=4), tmp_path)
    manifest = dataclasses.replace(
        read_manifest(tmp_path), max_trials=72
    )  # As if they had settled.
    slower, _ = ablations_of(load_results(tmp_path, manifest))
    assert slower.row.verdict == "fast" and "at the edge" in slower.row.why_fragile


def test_a_joined_report_keeps_the_follow_ups_that_only_the_later_study_has(added, tmp_path):
    document = study()
    del document["algorithms"]["fast"]
    run(document, tmp_path / "first")
    joined = write_report([tmp_path / "first", added[0]], tmp_path / "joined")
    for name in ("ablations", "sensitivity", "tuning_curve"):
        pd.testing.assert_frame_equal(joined.tables[name], added[3].tables[name])


def test_an_entry_of_pytorchs_betas_may_be_ablated_with_a_plain_0(tmp_path):
    pytest.importorskip("torch")
    own = {"hparam_overrides": {"optimizer": "torch.optim.AdamW"}}
    plan = planned(study_file(tmp_path, a=own | {"ablations": {"x": {"opt_hparams.betas.0": 0}}}))
    betas = {
        repr(list(job.hparams["opt_hparams"]["betas"]))
        for job in plan.jobs("tune")
        if job.algorithm == "a (x)"
    }
    assert betas == {"[0.0, 0.999]"}


@pytest.mark.parametrize(
    ("own", "changes", "message"),
    [
        ({}, {"sensitivity": True}, "no algorithm has"),
        ({"ablations": {"x": {RATE: 1}}}, {}, "ignores"),
        ({"ablations": {"x": {"opt_hparams.betta1": 0}}}, {}, "lacks. Did you mean beta1"),
    ],
)
def test_what_a_submission_would_ignore_is_not_varied(tmp_path, own, changes, message):
    entry = {"search_space": [{"beta1": 0.9}]} | own
    with pytest.raises(bh.InputError, match=message):
        planned(with_submission(tmp_path, entry, **changes))


def test_an_hparam_that_a_submission_is_given_may_be_ablated(tmp_path):
    entry = {"search_space": [{"learning_rate": 0.01, "beta1": 0.9}]}
    plan = planned(
        with_submission(tmp_path, entry | {"ablations": {"x": {"opt_hparams.beta1": 0}}})
    )
    found = {job.algorithm: job.hparams["opt_hparams"]["beta1"] for job in plan.jobs("tune")}
    assert found == {"entry": 0.9, "entry (x)": 0}


def test_a_search_of_two_trials_has_no_curve_to_speak_of(tmp_path):
    document = study(num_trials=2, num_studies=1, tuning_curve=True)
    del document["algorithms"]["fast"]
    assert "too short for a curve" in run(document, tmp_path).text


def test_a_list_of_points_that_is_tried_on_is_followed_up_at_its_last_choice(tmp_path):
    too_low = {"lr": {"min": 1e-6, "max": 1e-5, "scaling": "log", "widen": True}}
    rates = [{"lr": 0.03 / 2**power} for power in range(7, -1, -1)]
    algorithms = {"gaining": {"search_space": too_low}, "listed": {"search_space": rates}}
    document = study(algorithms=algorithms, num_trials=6, max_trials=8, num_studies=1, **ASKED)
    trials = run(document, tmp_path).tables["trials"].query("algorithm == 'listed'")
    assert sorted(trials.lr[trials.phase == "sensitivity"]) == [0.0075, 0.015, 0.06, 0.12]
