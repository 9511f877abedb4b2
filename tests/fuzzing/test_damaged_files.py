import json
import random

import pytest

from benchharness import InputError
from benchharness.hyperparameters.values import to_plain
from benchharness.plan.manifest import read_manifest
from tests.analysis import support
from tests.analysis.support import RATE
from tests.fuzzing import corpus_targets, result_targets, targets

TARGETS = targets.TARGETS + corpus_targets.TARGETS + result_targets.TARGETS


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seeds", ["few", pytest.param("many", marks=pytest.mark.exhaustive)])
def test_a_damaged_file_is_refused_or_read_rightly(tmp_path, target, seeds):
    few, many = (1, 40) if target in result_targets.SLOW else (8, 150)
    outcomes = set()
    for seed in range(many):
        if seeds == "few" and seed >= few and outcomes == {"read", "refused"}:
            break
        try:
            target(tmp_path / str(seed), random.Random(seed))
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan, search: plan.update(retest_seeds=[]), "do not match the seeds"),
        (lambda plan, search: search["space"][RATE].update(min=None), "has no range"),
        (lambda plan, search: search["space"][RATE].update(min=1), "has no range"),
        (lambda plan, search: search["repeats"][0][0]["hparams"].update({RATE: 10**400}), "large"),
        (lambda plan, search: search.update(algorithm="\ud800"), "surrogates"),
    ],
    ids=range(5),
)
def test_a_plan_that_contradicts_itself_is_refused(tmp_path, change, message):
    content = to_plain(support.plan())
    change(content, content["workloads"][0]["searches"][0])
    (tmp_path / "study.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=rf"study\.json is damaged: .*{message}"):
        read_manifest(tmp_path)
