import pytest

from benchharness import InputError
from benchharness.plan.spaces import Auto
from benchharness.studies.spec.study_file import read_study
from tests.studies.support import RATE, study_file


def test_the_candidate_is_found_however_its_accents_are_stored(tmp_path):
    path = study_file(tmp_path, algorithms={"caf\xe9": None, "b": None}, candidate="cafe\u0301")
    assert read_study(path).candidates == ("caf\xe9",)


def test_a_range_whose_width_overflows_is_refused(tmp_path):
    path = study_file(tmp_path, a={"search_space": {RATE: {"min": -1e308, "max": 1e308}}})
    with pytest.raises(InputError, match="too wide"):
        read_study(path)


@pytest.mark.parametrize(
    ("metric", "better", "worse"),
    [("bleu", "above", "below"), ("perplexity", "below", "above"), ("wer", "below", "greater")],
)
def test_a_known_metric_brings_its_direction_and_the_opposite_is_refused(
    tmp_path, metric, better, worse
):
    def target(mode):
        own = {"target": {"metric": f"valid/{metric}", "mode": mode}}
        return read_study(study_file(tmp_path, w=own)).workloads[0].target

    assert target(None).mode == better
    with pytest.raises(InputError, match=f"valid/{metric} would win, which is the worst"):
        target(worse)


def test_the_shortest_study_is_tuned_adaptively_in_five_repeats_against_adamw():
    study = read_study({"workloads": {"w": {"budgets": [5, 10]}}, "algorithms": ["muon", "adam"]})
    assert (study.num_studies, study.num_seeds, study.search) == (5, 3, "adaptive")
    assert (study.num_trials, study.max_trials, study.baseline) == (25, 72, "adam")
    assert [algorithm.space for algorithm in study.algorithms] == [Auto(), Auto()]
    assert study.workloads[0].target.metric == "valid/ce_loss"


@pytest.mark.parametrize(
    ("keys", "lengths"),
    [
        ({"num_trials": 7}, (7, None)),
        ({"max_trials": 9}, (9, 9)),
        ({"max_trials": 200}, (25, 200)),
        ({"num_trials": 7, "max_trials": 9}, (7, 9)),
        ({"algorithms": {"a": {"search_space": [{}] * 99}}}, (99, 99)),
    ],
)
def test_num_trials_alone_fixes_the_length_of_the_searches(keys, lengths):
    study = read_study({"workloads": {"w": {}}, "algorithms": ["adam"]} | keys)
    assert (study.num_trials, study.max_trials) == lengths
