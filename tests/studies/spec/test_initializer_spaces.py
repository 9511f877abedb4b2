"""What is searched of an initializer."""

import pytest

import benchharness as bh
from tests.studies.support import RATE, planned, study_file, with_submission

GAINS = {"init_gain": {"min": 1, "max": 2}}
RATES = {RATE: {"min": 0.01, "max": 1}}


def gain_range(tmp_path, space, entry):
    algorithms = {"sgd": {"search_space": space}}
    file = study_file(
        tmp_path, algorithms=algorithms, initializers=[{"name": "orthogonal"} | entry]
    )
    [search] = planned(file).manifest.workloads[0].searches
    if own := search.first_space.get("init_gain"):
        gains = {point.hparams["init_gain"] for point in search.repeats[0]}
        assert len(gains) == 2 and all(own.min <= gain <= own.max for gain in gains)
    return own and (own.min, own.max)


@pytest.mark.parametrize(
    ("space", "entry", "expected"),
    [
        ("auto", {}, (0.25, 4)),
        ("auto", {"search_space": GAINS}, (1, 2)),
        ("auto", {"search_space": "none"}, None),
        ("auto", {"hparam_overrides": {"init_gain": 1.4}}, None),
        ("auto", {"search_space": {"extends": "auto", "init_gain": None}}, None),
        (RATES, {}, None),
        (RATES, {"search_space": "auto"}, (0.25, 4)),
        ("none", {"search_space": GAINS}, (1, 2)),
    ],
)
def test_its_floats_are_searched_as_an_optimizers_are(tmp_path, space, entry, expected):
    assert gain_range(tmp_path, space, entry) == expected


@pytest.mark.parametrize(
    ("space", "entry", "message"),
    [
        ("auto", {"init_gian": GAINS["init_gain"]}, r"initializers\[0\].*init_gain"),
        ("auto", [{"init_gain": 1}], "ranges, not points"),
        ([{RATE: 0.1}], GAINS, "a list of points"),
        ([{RATE: 0.1}], "auto", "a list of points"),
    ],
)
def test_a_mistake_in_its_space_is_named(tmp_path, space, entry, message):
    with pytest.raises(bh.InputError, match=message):
        gain_range(tmp_path, space, {"search_space": entry})


def test_a_submission_does_not_take_its_range_for_an_hparam_of_its_own(tmp_path):
    entry = {"search_space": {"learning_rate": RATES[RATE]}}
    initializers = [{"name": "orthogonal", "search_space": GAINS}]
    file = with_submission(tmp_path, entry, initializers=initializers)
    [search] = planned(file).manifest.workloads[0].searches
    assert search.first_space.keys() == {"opt_hparams.learning_rate", "init_gain"}
