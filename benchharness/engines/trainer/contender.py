"""An algorithm with its setting on one of the trainer's workloads."""

import dataclasses
import functools
from typing import Self

from benchharness.engines.trainer.overrides import build, with_point
from benchharness.hyperparameters.merging import flatten
from benchharness.plan.entries import Algorithm, Setting, Workload
from benchharness.plan.spaces import Hparams, Space


@dataclasses.dataclass(frozen=True)
class Contender:
    workload: Workload
    algorithm: Algorithm
    fixed: Hparams
    space: Space

    @classmethod
    def pinned(
        cls, workload: Workload, algorithm: Algorithm, chosen: Hparams, space: Space
    ) -> Self:
        """With every hparam fixed that is the same at all points, so no default can change it."""
        first, *others = map(flatten, cls(workload, algorithm, chosen, space).ends)
        fixed = {
            key: value
            for key, value in first.items()
            if all(key in other and other[key] == value for other in others)
            if key not in {"rng_seed", *space.keys} and value != {}
        }
        # A point may leave out a key of the others, or change one entry of a list.
        varying = {key: value for key, value in chosen.items() if key not in fixed}
        return cls(workload, algorithm, fixed | varying, space)

    @property
    def setting(self) -> Setting:
        return Setting(self.fixed, self.space)

    @functools.cached_property
    def ends(self) -> list[Hparams]:
        """The hparams at the ends of each range, which a search may never draw."""
        recipe = self.workload.hparam_file
        return [build(recipe, with_point(recipe, self.fixed, p)) for p in self.space.extremes()]
