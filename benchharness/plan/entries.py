"""The workloads and algorithms of a study, as its file gives them."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from benchharness.errors import InputError
from benchharness.hyperparameters.merging import flatten
from benchharness.plan.manifest import Cell, Target, Variation
from benchharness.plan.spaces import Auto, Hparams, Space, entries_of


@dataclasses.dataclass(frozen=True)
class Algorithm:
    name: str
    key: str
    """Where the file defines it."""
    hparams: Hparams
    space: Space | Auto
    label: str
    """Its name without that of its initializer."""
    is_listed: bool = False
    """Whether the file lists names alone, each of which must then say what runs."""
    ablations: Mapping[str, Hparams] = dataclasses.field(default_factory=dict)
    searches_initializer: bool | None = None
    """Whether `auto` searches its initializer's floats. None: if its own space is `auto`."""

    @property
    def written_space(self) -> Space:
        """The ranges or points that the file gives, without any of `auto`."""
        return Space(self.space.added) if isinstance(self.space, Auto) else self.space


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """What an engine makes of the keys of a workload that are its own."""

    options: Any
    """Whatever it needs to run a trial, besides hparams. It must be picklable."""
    hparams: Hparams = dataclasses.field(default_factory=dict)
    hparam_file: Path | None = None
    plugins: tuple[str, ...] = ()
    max_train_secs: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload(EngineSettings):
    """One scale, budget and varied value of an entry of the file."""

    name: str
    key: str
    """Where the file defines it."""
    family: str
    """The name of that entry."""
    engine: str
    target: Target
    variation: Variation | None = None
    cell: Cell | None = None
    shortest_budget: int = 0
    """Of its family."""

    @property
    def is_automatic(self) -> bool:
        return bool(self.cell and self.cell.is_automatic)

    @property
    def varied_keys(self) -> set[str]:
        return set(flatten({self.variation.key: self.variation.value})) if self.variation else set()

    def check_leaves_alone(self, algorithm: Algorithm, searched: Collection[str]) -> None:
        """Refuses an algorithm that would override the scale or what is varied."""
        own = {*algorithm.hparams, *searched}
        if self.variation and self.variation.key in own:
            raise InputError(f"the algorithm sets {self.variation.key}, which is under vary.")
        if entries := sorted(entries_of(self.varied_keys, searched)):
            raise InputError(f"the algorithm searches {entries[0]}, whose list is under vary.")
        scaled = self.cell.hparams if self.cell else {}
        if lost := sorted(own.intersection(scaled) | entries_of(scaled, own)):
            raise InputError(
                f"the algorithm sets or searches {lost[0]}, which would override the scale's. "
                "Remove it from either."
            )


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the search of one algorithm on one workload fixes, and what it varies."""

    fixed: Hparams
    space: Space
