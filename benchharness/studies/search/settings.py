"""What one algorithm's search on one workload fixes and what it varies."""

import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Self

from benchharness.errors import InputError
from benchharness.hyperparameters.merging import flatten
from benchharness.studies.search.overrides import build, points_into_list, with_point
from benchharness.studies.spec.spaces import Hparams, Space
from benchharness.studies.spec.study_file import Algorithm
from benchharness.studies.spec.workloads import StudyWorkload


@dataclasses.dataclass(frozen=True)
class Setting:
    """`fixed` has every hparam that is the same at all points, so no default can change it."""

    algorithm: Algorithm
    recipe: Path | None
    fixed: Hparams
    space: Space

    @classmethod
    def pinned(
        cls, workload: StudyWorkload, algorithm: Algorithm, chosen: Hparams, space: Space
    ) -> Self:
        """With the defaults filled in around `chosen`."""
        first, *others = map(flatten, cls(algorithm, workload.hparam_file, chosen, space).ends)
        fixed = {
            key: value
            for key, value in first.items()
            if all(key in other and other[key] == value for other in others)
            if key not in {"rng_seed", *space.keys} and value != {}
        }
        # A point may leave out a key of the others, or change one entry of a list.
        varying = {key: value for key, value in chosen.items() if key not in fixed}
        return cls(algorithm, workload.hparam_file, fixed | varying, space)

    def at(self, point: Hparams) -> Hparams:
        """All the hparams of a point, checked."""
        return build(self.recipe, with_point(self.recipe, self.fixed, point))

    @functools.cached_property
    def ends(self) -> list[Hparams]:
        """The hparams at the ends of each range, which a search may never draw."""
        return [self.at(point) for point in self.space.extremes()]


def held_keys(workload: StudyWorkload, algorithm: Algorithm) -> set[str]:
    """Those that `auto` does not search, since the algorithm or `vary` sets them."""
    return {*algorithm.hparams, *_varied_leaves(workload)}


def check_no_clash(workload: StudyWorkload, algorithm: Algorithm, space: Space) -> None:
    own, variation = {*algorithm.hparams, *space.keys}, workload.variation
    if variation and variation.key in own:
        raise InputError(f"the algorithm sets {variation.key}, which is under vary.")
    if entries := sorted(_entries_of(_varied_leaves(workload), space.keys)):
        raise InputError(f"the algorithm searches {entries[0]}, whose list is under vary.")
    scaled = workload.cell.hparams if workload.cell else {}
    if lost := sorted(own.intersection(scaled) | _entries_of(scaled, own)):
        raise InputError(
            f"the algorithm sets or searches {lost[0]}, which would override the scale's. Remove "
            "it from either."
        )


def _varied_leaves(workload: StudyWorkload) -> set[str]:
    variation = workload.variation
    return set(flatten({variation.key: variation.value})) if variation else set()


def _entries_of(lists: Collection[str], keys: Collection[str]) -> set[str]:
    prefixes = tuple(f"{name}." for name in lists)
    return {key for key in keys if key.startswith(prefixes) and points_into_list(key)}
