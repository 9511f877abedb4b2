"""Keys for scales and budgets in the wrong place, and settings that make `tune_at` unfair."""

import pytest

from benchharness.errors import InputError
from benchharness.studies.spec.study_file import read_study
from tests.studies.support import planned, study_file


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budgets": [5]}, "budgets is not a known key. It goes under a workload"),
        ({"a": {"budgets": [5]}}, "a.budgets is not a known key. It goes under a workload"),
        ({"w": {"scales": {"x": {"hparam_overrides": {"width": 8}}}}}, "x takes its hparams dir"),
        ({"w": {"scales": {"x": {"num_train_steps": 5}}}}, "all scales share the workload's"),
    ],
)
def test_a_misplaced_key_is_told_where_it_goes(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_study(study_file(tmp_path, **changes))


def test_mup_for_only_some_algorithms_gets_a_warning_if_rates_are_transferred(tmp_path):
    workload = {"scales": {"narrow": {}, "wide": {"hid_sizes": [16]}}, "tune_at": "narrow"}
    mup = {"parameterization": "mup", "base_hparams": {"hid_sizes": [8]}}
    with pytest.warns(UserWarning, match="wide, algorithms.a .* under mup, and algorithms.b with"):
        planned(study_file(tmp_path, w=workload, a={"hparam_overrides": mup}))
