"""What `auto` fixes and searches. What it gives to one algorithm, it gives to all."""

import abc
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

from benchharness import registry
from benchharness.engines.auto import ranges
from benchharness.engines.auto.ranges import Range
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.config import select
from benchharness.hyperparameters.schema import RATE_RATIOS
from benchharness.plan.entries import Algorithm, Setting, Workload
from benchharness.plan.fields import at
from benchharness.plan.spaces import RATE, Auto, Hparams, Space, as_hparam
from benchharness.registry.table import Component
from benchharness.training.optimizer_check.step_sizes import Traits

SCHEDULE, COOLDOWN = "lr_hparams.schedule", "lr_hparams.cooldown_fraction"
WARM_UP, MASK = "lr_hparams.warmup_steps", "weight_decay_exclude"
OPT = "opt_hparams."
_UNDECAYED_ROLES = ("bias", "scale")
_DECAYING, _CONSTANT = "warmup_stable_decay_warmup", "constant_warmup"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """What `auto` must know of a workload."""

    roles: Collection[str]
    is_text: bool
    is_clipped: bool
    has_mask: bool = False


def settle(
    draft_of: Callable[[Algorithm], "Draft"],
    algorithms: Sequence[Algorithm],
    rivals: Sequence[Algorithm],
    place_of: Callable[[Algorithm], str],
) -> list[Setting]:
    """`rivals` run only at the workload's other budgets."""
    drafts = []
    for algorithm in (*algorithms, *rivals):
        with at(place_of(algorithm)):
            drafts.append(draft_of(algorithm))
    has_auto = masks = any(draft.auto for draft in drafts)
    for draft in drafts:
        with at(place_of(draft.algorithm)):
            masks = masks and draft.allows_mask
    settings = []
    for draft in drafts[: len(algorithms)]:
        with at(place_of(draft.algorithm)):
            setting = draft.finished(masks) if has_auto else draft.as_written()
            settings.append(draft.with_initializer(setting))
            draft.workload.check_leaves_alone(draft.algorithm, settings[-1].space.keys)
    return settings


class Draft(abc.ABC):
    """One algorithm on one workload. An engine's subclass knows the optimizer and the model.

    Args:
        given: What the user fixed.
        own: The ranges or points that the user wrote.
    """

    other_keys: ClassVar[frozenset[str]] = frozenset()
    """Those that `best_form` may set."""

    def __init__(
        self, workload: Workload, algorithm: Algorithm, given: Hparams, own: Space
    ) -> None:
        self.workload, self.algorithm, self.given, self.own = workload, algorithm, given, own
        self.auto = algorithm.space if isinstance(algorithm.space, Auto) else None
        if self.auto and "optimizer" in own.keys:
            raise InputError("`auto` is for one optimizer. Make each an algorithm of its own.")
        self.dropped = self.auto.dropped if self.auto else frozenset()
        self._held = {*algorithm.hparams, *workload.varied_keys}

    @property
    @abc.abstractmethod
    def component(self) -> Component: ...

    @property
    @abc.abstractmethod
    def problem(self) -> Problem: ...

    @property
    @abc.abstractmethod
    def merged(self) -> Hparams:
        """`opt_hparams` and `lr_hparams` as they are without `auto`."""

    @abc.abstractmethod
    def built(self, changes: Hparams) -> Hparams | None:
        """See `ranges.Built`."""

    @abc.abstractmethod
    def measure(self, point: Hparams) -> Traits: ...

    @property
    def is_penalized(self) -> bool:
        """Whether a term of the loss takes the place of the weight decay."""
        return False

    def best_form(self) -> Hparams:
        """What `auto` sets, where the optimizer's defaults would handicap it."""
        return {}

    def initializer_ranges(self) -> dict[str, Range]:
        return {}

    @property
    def initializer_keys(self) -> set[str]:
        return set()

    def schedule_keys(self, name: str) -> Collection[str]:
        return select(registry.schedules, name, SCHEDULE).schema

    @property
    def allows_mask(self) -> bool:
        """Whether the others can be spared the decay on biases and norms without an advantage."""
        if "optimizer" in self.own.keys:
            return False
        return not self._decays or self.sets(MASK) or self._traits.takes_mask

    def as_written(self) -> Setting:
        return Setting(self.given, self.own)

    def finished(self, masks: bool) -> Setting:
        treatment = self._clipping() | self._mask(masks)
        if self.auto:
            return self._searched_by_auto(self.best_form() | self._schedule() | treatment)
        space, own = self.own, {*self.algorithm.hparams, *self.own.keys}
        if space.dimensions and not any(key.startswith("lr_multipliers") for key in own):
            space = self._extended({k: r for k, r in self._ratios().items() if "embedding" in k})
        return Setting(self.fixed_schedule() | treatment | self.given, space)

    def with_initializer(self, setting: Setting) -> Setting:
        """An initializer's floats are searched as an optimizer's are, or its rival's would win."""
        asked, space = self.algorithm.searches_initializer, setting.space
        if not (self.auto if asked is None else asked):
            return setting
        found = {key: own for key, own in self.initializer_ranges().items() if not self.sets(key)}
        dimensions = {key: own.dimension for key, own in found.items()} | dict(space.dimensions)
        starts = {key: own.start for key, own in found.items() if own.start is not None}
        return Setting(setting.fixed, Space(dimensions, space.listed, starts | dict(space.starts)))

    def fixed_schedule(self) -> Hparams:
        """That of `auto`, for an algorithm that searches a space of its own."""
        if (schedule := self._schedule()) and not self.sets(WARM_UP):
            return schedule | {WARM_UP: _start_of(ranges.WARM_UP_RANGE)}
        return schedule

    def sets(self, key: str) -> bool:
        return key in self._chosen

    @functools.cached_property
    def decay_name(self) -> str | None:
        return ranges.decay_name(self._defaults)

    def _searched_by_auto(self, treatment: Hparams) -> Setting:
        fixed = treatment | self.given
        if SCHEDULE in self.dropped:
            fixed.setdefault(SCHEDULE, self.merged["lr_hparams"]["schedule"])
        has = self.schedule_keys((self.own.extremes()[0] | fixed)[SCHEDULE])
        traits, default_rate = self._traits, self.component.adapted.default_rate
        found = {RATE: ranges.rate_range(traits.step, default_rate), WARM_UP: ranges.WARM_UP_RANGE}
        found = {key: value for key, value in found.items() if key.split(".")[1] in has}
        if self.decay_name and not self.is_penalized:
            found[OPT + self.decay_name] = ranges.decay_range(traits.step, traits.shrinkage)
        found |= self._own_ranges | self._ratios()
        self._check_dropped({*fixed, *found})
        # These have no default that suits the optimizer, so they stay at their starts.
        for key in {RATE, WARM_UP} & self.dropped & found.keys():
            fixed.setdefault(key, _start_of(found[key]))
        return Setting(fixed, self._extended(found))

    def _extended(self, found: dict[str, Range]) -> Space:
        """The user's ranges, and those of `found` that the user has not settled."""
        settled = {*self._held, *self.dropped, *self.own.keys}
        kept = {k: r for k, r in found.items() if not {k, re.sub(r"\.\d+$", "", k)} & settled}
        dimensions = {key: value.dimension for key, value in kept.items()}
        starts = {key: value.start for key, value in kept.items() if value.start is not None}
        return Space(dimensions | dict(self.own.dimensions), starts=starts)

    def _schedule(self) -> Hparams:
        if self.sets(SCHEDULE):
            return {}
        name = _CONSTANT if self._traits.is_schedule_free else _DECAYING
        has = {f"lr_hparams.{key}" for key in self.schedule_keys(name)}
        own = {key for key in self._chosen if key.startswith("lr_hparams.")}
        if not self.auto and own - has - {"lr_hparams.scale_by_batch_size"}:
            return {}  # Those are hparams of the recipe's schedule.
        is_open = COOLDOWN in has and not self.sets(COOLDOWN)
        return {SCHEDULE: name} | ({COOLDOWN: 0.6} if is_open else {})

    def _clipping(self) -> Hparams:
        is_clipped = self.problem.is_clipped or self.sets("grad_clip")
        return {"grad_clip": 1.0} if self.problem.is_text and not is_clipped else {}

    def _mask(self, masks: bool) -> Hparams:
        if self.sets(MASK):
            return {}
        if not (masks and self.decay_name and self._traits.takes_mask):
            return {MASK: []}
        if self.problem.has_mask:
            return {}
        is_needed = any(role in self.problem.roles for role in _UNDECAYED_ROLES)
        return {MASK: [f"role:{role}" for role in _UNDECAYED_ROLES]} if is_needed else {}

    def _ratios(self) -> dict[str, Range]:
        return {
            RATE_RATIOS[role]: found
            for role, found in ranges.RATIO_RANGES.items()
            if role in self.problem.roles and RATE_RATIOS[role] not in self.given
        }

    def _check_dropped(self, known: set[str]) -> None:
        known |= {*self._held, *RATE_RATIOS.values(), SCHEDULE, COOLDOWN, MASK, "grad_clip"}
        known |= {OPT + name for name in self.component.schema} | self.other_keys
        known |= self.initializer_keys
        if unknown := sorted(self.dropped - known):
            raise InputError(
                f"search_space drops {unknown[0]}, which `auto` neither searches nor sets."
                f"{suggestion(unknown[0], known)}"
            )

    @property
    def _chosen(self) -> set[str]:
        return {*self.given, *self.own.keys, *self.dropped}

    @functools.cached_property
    def _defaults(self) -> Hparams:
        return ranges.defaults_of(self.component, self.merged["opt_hparams"], self.built)

    @property
    def _decays(self) -> bool:
        if not self.decay_name:
            return False
        key = OPT + self.decay_name
        is_searched = key in self.own.keys or (self.auto and key not in self._held | self.dropped)
        value = self.merged["opt_hparams"].get(self.decay_name, self._defaults[self.decay_name])
        return bool(is_searched or value)

    @functools.cached_property
    def _own_ranges(self) -> dict[str, Range]:
        def names(keys: Collection[str]) -> set[str]:
            return {key.removeprefix(OPT) for key in keys if key.startswith(OPT)}

        held = names({*self._held, *self.dropped})
        found = ranges.own_ranges(
            self.component, self.merged["opt_hparams"], self.built, held, names(self.own.keys)
        )
        return {OPT + name: each for name, each in found.items()}

    @functools.cached_property
    def _traits(self) -> Traits:
        """Measured where the search starts, so that they do not depend on the defaults."""
        space = self._extended(self._own_ranges) if self.auto else self.own
        return self.measure(space.extremes()[0] | dict(space.starts))


def _start_of(found: Range) -> object:
    return as_hparam(found.dimension, found.start)
