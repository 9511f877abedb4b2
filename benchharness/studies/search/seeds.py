"""The seeds of a study's trials. Tuning and the retest draw from disjoint ranges."""

from benchharness.plan.manifest import FIRST_RETEST_SEED, digest
from benchharness.studies.spec.study_file import Study

Seeds = tuple[tuple[int, ...], ...]
"""For each repeat."""


def search_seed(study: Study) -> int:
    """Determines the points and the tuning trials' seeds. Each confirmation has another."""
    return _start(study.seed, "search", study.redraws) if study.redraws else study.seed


def tuning_seed(study: Study, repeat: int, index: int) -> int:
    return _start(search_seed(study), "tune", repeat) + index


def tuning_seeds(study: Study, count: int) -> Seeds:
    starts = (tuning_seed(study, repeat, 0) for repeat in range(study.num_studies))
    return tuple(tuple(range(start, start + count)) for start in starts)


def retest_seeds(study: Study, confirmations: int = 0) -> Seeds:
    """A confirmation draws from a third range, so it never meets the first retest's seeds."""
    phase = f"confirmation {confirmations}" if confirmations else "retest"
    lowest = FIRST_RETEST_SEED * (2 if confirmations else 1)
    starts = (lowest + _start(study.seed, phase, repeat) for repeat in range(study.num_studies))
    return tuple(tuple(range(start, start + study.num_seeds)) for start in starts)


def _start(seed: int, phase: str, repeat: int) -> int:
    return int(digest([seed, phase, repeat]), 16) % 2**29
