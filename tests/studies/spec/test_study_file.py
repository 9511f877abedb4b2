import pytest

from benchharness import InputError
from benchharness.studies.spec.study_file import read_study
from tests.studies.support import RATE, study_file


def test_the_candidate_is_found_however_its_accents_are_stored(tmp_path):
    path = study_file(tmp_path, algorithms={"caf\xe9": None, "b": None}, candidate="cafe\u0301")
    assert read_study(path).candidates == ("caf\xe9",)


def test_a_range_whose_width_overflows_is_refused(tmp_path):
    path = study_file(tmp_path, a={"search_space": {RATE: {"min": -1e308, "max": 1e308}}})
    with pytest.raises(InputError, match="too wide"):
        read_study(path)


@pytest.mark.parametrize(("metric", "mode"), [("bleu", "below"), ("bits_per_byte", "above")])
def test_a_mode_that_would_select_the_worst_trial_gets_a_warning(tmp_path, metric, mode):
    target = {"metric": f"valid/{metric}", "mode": mode}
    with pytest.warns(UserWarning, match=f"the worst valid/{metric} would win"):
        read_study(study_file(tmp_path, w={"target": target}))
