"""What a study's directory has spent on tuning, and what the page says of it."""

import dataclasses

import pytest

from benchharness.analysis.report.study_page import study_page
from benchharness.results.ledger import FIRST_RETEST_SEED
from tests.analysis.support import RATE, plan, results, trial, with_points, write_trial

SEEDS = (FIRST_RETEST_SEED, FIRST_RETEST_SEED + 1)
PLAN = dataclasses.replace(plan(trials=3), retest_seeds=(SEEDS,))


def outcome(algorithm, point, seed):
    return trial(9, 9, 9, abs(point - 1))


def leave(directory, algorithm, seeds, point="old"):
    paths = [directory / "trials" / "w" / algorithm / f"{point}-{seed}" for seed in seeds]
    for path in paths:
        write_trial(path, *trial(4, 3, 2, 1, global_step=40), {})
    return paths


def spent(page):
    return page.tables["summary"][["trials_spent", "steps_spent"]].to_numpy().tolist()


def test_an_unedited_study_spent_its_plan(tmp_path):
    page = study_page(results(PLAN, outcome, tmp_path))
    assert (spent(page), page.warnings) == ([[3, 120], [3, 120]], [])
    assert "tuned in 3 trials" in page.introduction
    assert "2 fresh seeds" in page.introduction
    columns = list(page.tables["summary"])
    assert columns[-5:] == ["optimizer_state_bytes", "trials_spent", "steps_spent", "scope", RATE]


def test_a_range_that_was_moved_twice_is_disclosed(tmp_path):
    for point in ("first", "second"):
        leave(tmp_path, "a", [0, 1, 2, *SEEDS], point)
    page = study_page(results(PLAN, outcome, tmp_path))
    assert spent(page) == [[9, 360], [3, 120]]
    [warning] = page.warnings
    assert "tuning was unequal" in warning
    assert "9 for a and 3 for b" in warning
    assert "6 more tuning trials on a" in page.introduction
    assert "fresh" not in page.introduction


def test_equal_retuning_is_disclosed_without_a_warning(tmp_path):
    for algorithm in "ab":
        leave(tmp_path, algorithm, [0, 1, 2, FIRST_RETEST_SEED + 9])
    page = study_page(results(PLAN, outcome, tmp_path))
    assert (spent(page), page.warnings) == ([[6, 240], [6, 240]], [])
    assert "6 more tuning trials on a and b" in page.introduction
    assert "fresh seeds" in page.introduction


def test_damaged_old_trials_count_with_what_is_left_and_other_files_do_not(tmp_path):
    one, two, three = leave(tmp_path, "a", [0, 1, 2])
    (one / "meta_data.json").write_text("{")
    (two / "meta_data.json").write_bytes(b"\xff\0\x81")
    (two / "measurements.csv").write_bytes(b"\xff\0\x81\n\n\x81,\n")
    (three / "meta_data.json").write_text('{"status": "incomplete", "global_step": null}')
    (three / "measurements.csv").write_text("loss,global_step\n1,10\n1,20\n1,3")
    (one.parent / "notes-1").write_text("mine")
    (one.parent / "unstarted-1").mkdir()
    assert spent(study_page(results(PLAN, outcome, tmp_path)))[0] == [6, 120 + 40 + 0 + 20]


def test_pending_trials_have_spent_nothing(tmp_path):
    page = study_page(results(PLAN, lambda *_: trial(status="pending"), tmp_path))
    assert spent(page) == [[0, 0], [0, 0]]


@pytest.mark.parametrize(("dropped", "warnings"), [(0, 0), (3, 1)])
def test_pruned_searches_are_equal_in_steps_and_not_in_trials(tmp_path, dropped, warnings):
    def pruning(algorithm, point, seed):
        return (
            trial(99, 99, status="incomplete")
            if point > 1 and algorithm == "a"
            else outcome(algorithm, point, seed)
        )

    points = [{RATE: rate} for rate in (0.1, 0.2, 0.3, 0.4)]
    manifest = with_points(PLAN, points, only="a", pruning_limits=((20, 10),))
    manifest = dataclasses.replace(manifest, prune=True, num_trials=3, tuning_seeds=((0, 1, 2, 3),))
    leave(tmp_path, "b", range(dropped))
    page = study_page(results(manifest, pruning, tmp_path))
    assert spent(page) == [[4, 120], [3 + dropped, 120 + 40 * dropped]]
    assert ["120 for a and 240 for b" in text for text in page.warnings] == [True] * warnings
    assert "the steps of 3 full trials" in page.introduction
    assert list(page.tables["trials"].global_step[:4]) == [40, 40, 20, 20]


def test_a_confirmations_seeds_are_not_called_unused_after_another_selection(tmp_path):
    confirmed = dataclasses.replace(PLAN, confirmations=1)
    assert "used again" not in study_page(results(confirmed, outcome, tmp_path)).notes[0]
    leave(tmp_path, "a", SEEDS, "p0")
    assert "used again" in study_page(results(confirmed, outcome, tmp_path)).notes[0]
