import pytest

from benchharness.analysis.statistics.fairness import warnings_about
from tests.analysis.support import plan, results, trial


@pytest.mark.parametrize("sizes", [{"a": 64, "b": 64}, {"a": 64, "b": 256}])
def test_algorithms_that_are_evaluated_on_different_samples_get_a_warning(sizes):
    def outcome(algorithm, point, seed):
        metadata, reports = trial(1)
        return metadata, reports.assign(**{"test/num_examples": sizes[algorithm]})

    found = "".join(warnings_about(results(plan(), outcome)))
    assert ("different samples of test, of 64 to 256 examples" in found) == (sizes["b"] != 64)
