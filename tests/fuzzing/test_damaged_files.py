import random

import pytest

from benchharness import InputError
from tests.fuzzing import corpus_targets, result_targets, targets


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "target", targets.TARGETS + corpus_targets.TARGETS + result_targets.TARGETS
)
def test_a_damaged_file_is_refused_or_read_rightly(tmp_path, target):
    count, refused = 40 if target in result_targets.SLOW else 150, 0
    for seed in range(count):
        try:
            target(tmp_path / str(seed), random.Random(seed))
        except InputError:
            refused += 1
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert 0 < refused < count
