"""Real trials at several scales, budgets and batch sizes."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

from benchharness.analysis.report.study_page import study_page
from benchharness.errors import InputError
from benchharness.plan.manifest import read_manifest
from benchharness.results.study_results import load_results
from benchharness.studies.sweep import SweepOptions, sweep
from tests.studies.support import (
    ON_RAY,
    RATE,
    STUDY,
    UNTUNED,
    Counter,
    planned,
    run_phases,
    study_file,
)
from tests.support import PLUGINS, python

SCALED = {
    "num_train_steps": None,
    "scales": {"wide": {"hid_sizes": [16]}, "narrow": None},
    "budgets": [5],
    "baseline_budgets": [15],
    "tune_at": "narrow",
}


def scaled_file(folder, w=(), **changes):
    return study_file(folder, w=SCALED | dict(w), **{"baseline": "a"} | changes)


def results_of(directory):
    return load_results(directory, read_manifest(directory))


def finals(directory):
    return {run.record.path.parts[-3:]: run.rank[1] for run in results_of(directory).runs}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"baseline": "c"}, "baseline c is not one of the algorithms"),
        ({"initializers": ["noop", "orthogonal"]}, "baseline a has several initializers"),
        ({"w": {"baseline": "a"}}, "It goes at the top"),
        ({"w": {"tune_at": "narow"}}, "tune_at is narow, .* Did you mean"),
        ({"w": {"scales": ["narrow"]}}, "workloads.w.scales must map"),
        ({"w": {"budgets": [5, 5]}}, "budgets has 5 twice"),
        ({"w": {"budgets": [0]}}, r"workloads.w.budgets\[0\]"),
        ({"w": {"budgets": None}}, "budgets, which is missing"),
        ({"w": {"budgets": [15]}}, "has 15, which budgets already has"),
        ({"w": {"num_train_steps": 5}}, "Remove num_train_steps"),
        ({"w": {"max_train_secs": 5}}, "Remove max_train_secs"),
        ({"w": {"target": {"objective": "steps", "value": 1}}}, "must be `final`"),
        ({"w": {"vary": {"hid_sizes": [[4]]}}}, "scales.wide sets hid_sizes, which is under vary"),
        ({"w": {"scales": {"narrow": {}, "x": {"hid_size": [4]}}}}, "scales.x: .*hid_size"),
        ({"w": {"scales": {"narrow": {}, "x": {"hid_sizes": [0]}}}}, "scales.x: .*hid_sizes"),
        ({"w": {"scales": {"narrow": {}, "x": {"model": "nqm"}}}}, "scales.x: "),
        ({"w": {"scales": {"narrow": {}, "x": {RATE: 1}}}}, "would override the scale's"),
        ({"a": {"hparam_overrides": {"hid_sizes": [4]}}}, "would override the scale's"),
    ],
)
def test_a_mistake_is_named_before_any_trial(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        sweep(scaled_file(tmp_path, **changes), tmp_path / "out", SweepOptions(), Counter())
    assert not (tmp_path / "out").exists()


def test_a_scale_too_large_for_the_device_is_refused_before_any_trial(tmp_path):
    scales = {"narrow": {}, "huge": {"hid_sizes": [10**6, 10**6]}}
    with pytest.raises(InputError, match=r"scales.huge: .*memory"):
        planned(scaled_file(tmp_path, {"scales": scales}))


def test_a_decay_that_short_budgets_cut_off_is_refused(tmp_path):
    schedule = {"lr_hparams": {"schedule": "polynomial", "decay_steps": 15}}
    with pytest.raises(InputError, match="handicaps the short runs"):
        planned(scaled_file(tmp_path, a={"hparam_overrides": schedule}))


@pytest.mark.usefixtures("blank_plots")
def test_every_algorithm_and_budget_is_tuned_and_then_transferred_alike(tmp_path):
    algorithms = {
        "a": STUDY["algorithms"]["a"],
        "untuned": {"hparam_overrides": {RATE: 1e-3}} | UNTUNED,
    }
    path = scaled_file(
        tmp_path, algorithms=algorithms, search="adaptive", num_trials=5, num_studies=2
    )
    assert {job.workload for job in planned(path).jobs("tune")} == {
        "w (narrow, 5 steps)",
        "w (narrow, 15 steps)",
    }
    assert run_phases(path, tmp_path / "out") == 2 * (5 + 1 + 5 + 3 * 3 + 6 * 2)
    assert run_phases(path, tmp_path / "out") == 0
    results = results_of(tmp_path / "out")
    for wide, narrow in zip(results.workloads[:2], results.workloads[2:], strict=True):
        for there, here in zip(wide.entries, narrow.entries, strict=True):
            for repeat, source in zip(there.repeats, here.repeats, strict=True):
                rate = source.selected.record.hparams[RATE]
                tried = [run.record.hparams[RATE] for run in repeat.tuning]
                assert sorted(tried) == [rate / 2, rate, 2 * rate]
        for run in wide.runs:
            assert run.record.hparams["hid_sizes"] == (16,)
            assert run.record.last("global_step") == wide.plan.cell.budget
    page = study_page(results)
    assert "untuned lies at the edge of those checked, higher" in " ".join(page.warnings)
    assert len(page.tables["speedups"]) == 6


@pytest.mark.slow
@pytest.mark.parametrize("way", ["shards", "packs", "ray"])
@pytest.mark.sampled("shards")
def test_every_way_of_running_gives_the_same_trials(tmp_path, way):
    run_phases(path := scaled_file(tmp_path), tmp_path / "plain")
    out = tmp_path / "out"
    if way == "ray":
        python("-c", ON_RAY, "sweep", path, f"--experiment_dir={out}", "--executor=ray")
    elif way == "packs":
        run_phases(scaled_file(tmp_path, pack=2), out)
    else:
        sweep(path, out, SweepOptions(phase="tune", shard="0/2"), Counter())
        assert study_page(results_of(out)).tables["speedups"].speedup.isna().all()
        with pytest.raises(InputError, match="the retest cannot start"):
            sweep(path, out, SweepOptions(phase="retest"), Counter())
        for phase, index in [("tune", 1), ("tune", 0), ("tune", 1), ("retest", 0), ("retest", 1)]:
            sweep(path, out, SweepOptions(phase=phase, shard=f"{index}/2"), Counter())
    assert finals(out) == pytest.approx(finals(tmp_path / "plain"), rel=1e-4)


@pytest.mark.usefixtures("blank_plots")
def test_against_a_baseline_that_wastes_every_other_step_the_speed_up_is_two(tmp_path):
    workload = {
        "hparam_file": "nqm",
        "hparam_overrides": {"batch_size": 256},
        "budgets": [10, 20, 80],
        "baseline_budgets": [40],
        "eval_frequency": 10,
        "target": {"metric": "valid/mean_squared_error", "mode": "below"},
    }
    algorithms = {
        name: {"hparam_overrides": {"optimizer": name}, "search_space": [{RATE: 0.1}, {RATE: 1}]}
        for name in ("wasteful_sgd", "sgd")
    }
    changes = {"baseline": "wasteful_sgd", "plugins": [str(PLUGINS / "wasteful.py")]}
    path = study_file(
        tmp_path, workloads={"w": workload}, algorithms=algorithms, num_seeds=4, **changes
    )
    run_phases(path, tmp_path / "out")
    rows = study_page(results_of(tmp_path / "out")).tables["speedups"].query("algorithm == 'sgd'")
    assert list(rows.extrapolated) == [False, False, True]
    assert list(rows.speedup[:2]) == pytest.approx([2, 2], rel=0.03)
    assert (rows.ci_low < 2).all() and (rows.ci_high > 2).all()


def simulated_steps(size, rate, target, runs=100):
    """The mean first report at which SGD on the noisy quadratic (Zhang et al. 2019) meets a target.

    The loss fluctuates, so at small batches that is well before its expectation does.
    """
    rng, curvature = np.random.default_rng(0), 1 / np.arange(1, 101)
    weights, steps = np.ones((runs, 100)), 0
    while len(weights) and steps < 100 + 3000 / size:
        steps += 5 * len(weights) / runs
        for _ in range(5):
            noise = rng.normal(size=weights.shape) * np.sqrt(curvature / size)
            weights -= rate * (curvature * weights + noise)
        weights = weights[weights**2 @ curvature / 2 > target]
    return np.inf if len(weights) else steps


def critical_size(sizes, steps):
    def log_steps(size, least, critical):
        return np.log(least * (1 + critical / size))

    return optimize.curve_fit(log_steps, sizes, np.log(steps), (steps[-1], 10))[0][1]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_critical_batch_size_is_that_of_the_noisy_quadratic(tmp_path):
    sizes, rates, target = np.array([2, 8, 32, 128, 512]), 2 ** -np.arange(0, 5.5, 0.5), 0.1
    workload = {
        "hparam_file": "nqm",
        "vary": {"batch_size": sizes.tolist()},
        "num_train_steps": 2500,
        "eval_frequency": 5,
        "early_stopping_target_name": "valid/mean_squared_error",
        "early_stopping_target_value": target,
        "early_stopping_mode": "below",
        "target": {
            "metric": "valid/mean_squared_error",
            "mode": "below",
            "value": target,
            "objective": "steps",
        },
    }
    algorithms = {"sgd": {"search_space": [{RATE: rate} for rate in rates.tolist()]}}
    path = study_file(
        tmp_path, workloads={"w": workload}, algorithms=algorithms, num_trials=11, num_seeds=12
    )
    sweep(path, tmp_path / "out", SweepOptions(), Counter())
    [found] = pd.read_csv(tmp_path / "out" / "critical_batch_sizes.csv").itertuples()
    best = [min(simulated_steps(size, rate, target) for rate in rates) for size in sizes]
    assert found.ci_low < critical_size(sizes, best) < found.ci_high
    # One tuning seed does not always select the best rate, and the estimate is for those selected.
    workloads = results_of(tmp_path / "out").workloads
    selected = [w.entries[0].repeats[0].selected.record.hparams[RATE] for w in workloads]
    steps = [simulated_steps(*pair, target) for pair in zip(sizes, selected, strict=True)]
    assert found.critical_batch_size == pytest.approx(critical_size(sizes, steps), rel=0.2)
