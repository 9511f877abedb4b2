import pytest

from benchharness.analysis.report.trials_page import trials_page
from benchharness.analysis.statistics.fairness import warnings_about
from benchharness.results.records import Record
from tests.analysis.support import plan, results, trial


def passes(count):
    return {"passes_per_step": {"forward": count, "backward": count}}


def warnings(a, b, objective="steps"):
    def outcome(algorithm, *_):
        return trial(0.9, 0.1, **{"a": a, "b": b}[algorithm])

    return warnings_about(results(plan(value=0.5, objective=objective), outcome))


@pytest.mark.parametrize("objective", ["steps", "final"])
def test_steps_that_differ_in_cost_are_pointed_out(objective):
    [warning] = warnings({}, passes(2.5), objective)
    assert "1 forward and 1 backward for a; 2.5 forward and 2.5 backward for b" in warning


def test_an_unknown_cost_is_pointed_out():
    [warning] = warnings(passes(1), passes(None))
    assert "in a step of b is unknown" in warning


def test_equal_costs_and_comparisons_by_time_need_no_warning():
    assert not warnings({}, passes(1.0) | {"bridge": None})
    assert not warnings(passes(1), passes(2), "time")
    assert not warnings({}, {"bridge": "PyTorch"}, "steps")


def test_a_bridge_is_pointed_out():
    [warning] = warnings({}, {"bridge": "PyTorch"}, "time")
    assert "b ran through the PyTorch bridge" in warning


def test_older_trials_outside_a_study_are_judged_by_their_sam_rho(tmp_path):
    metadata, reports = trial(0.9, 0.1)
    records = [
        Record(tmp_path / str(rho), "done", metadata, {"sam_rho": rho}, reports) for rho in (0, 0.1)
    ]
    [warning] = trials_page(records).warnings
    assert "2 forward and 2 backward for sam_rho=0.1" in warning
