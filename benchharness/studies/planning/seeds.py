"""The seeds of a study's trials. Tuning and the retest draw from disjoint ranges."""

import functools

from benchharness.plan.manifest import FIRST_RETEST_SEED, digest
from benchharness.studies.spec.study_file import Study

Seeds = tuple[tuple[int, ...], ...]
"""For each repeat."""


def search_seed(study: Study) -> int:
    """Determines the points and the tuning trials' seeds. Each confirmation has another."""
    return _start(study.seed, "search", study.redraws) if study.redraws else study.seed


def tuning_seed(study: Study, repeat: int, index: int) -> int:
    """With `selection: model`, a repeat's trials share one, so that only their hparams differ."""
    return _start(search_seed(study), "tune", repeat) + index * (study.selection == "best")


def tuning_seeds(study: Study, num_repeats: int, count: int) -> Seeds:
    return tuple(
        tuple(tuning_seed(study, repeat, index) for index in range(count))
        for repeat in range(num_repeats)
    )


def retest_seeds(study: Study, num_repeats: int) -> Seeds:
    """A confirmation draws from a third range, so it never meets the first retest's seeds."""
    phase = f"confirmation {study.confirmations}" if study.confirmations else "retest"
    lowest = FIRST_RETEST_SEED * (2 if study.confirmations else 1)
    starts = (lowest + _start(study.seed, phase, repeat) for repeat in range(num_repeats))
    return tuple(tuple(range(start, start + study.num_seeds)) for start in starts)


@functools.cache
def _start(seed: int, phase: str, repeat: int) -> int:
    return int(digest([seed, phase, repeat]), 16) % 2**29
