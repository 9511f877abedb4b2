"""The fixed hparams and search space of each algorithm on a workload, with `auto` filled in.

What `auto` gives to one algorithm, it gives to all, so they are resolved together.
"""

import functools
import re
from collections.abc import Callable, Collection, Sequence

from benchharness import registry
from benchharness.bridges.algoperf.hparams import key_in_search_space
from benchharness.bridges.algoperf.loading import BRIDGE
from benchharness.engines.trainer import auto_ranges
from benchharness.engines.trainer.auto_ranges import Range
from benchharness.engines.trainer.contender import Contender
from benchharness.engines.trainer.overrides import build, join, with_point
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.building import chosen_hparams
from benchharness.hyperparameters.config import read_config, select
from benchharness.hyperparameters.schema import RATE_RATIOS
from benchharness.plan.entries import Algorithm, Workload
from benchharness.plan.fields import at
from benchharness.plan.spaces import RATE, Auto, Hparams, Space, as_hparam, points_into_list
from benchharness.registry.table import Component
from benchharness.training.optimizer_check.traits import Traits, traits_of
from benchharness.training.setup import TrialSetup

SCHEDULE, COOLDOWN = "lr_hparams.schedule", "lr_hparams.cooldown_fraction"
WARM_UP, MASK = "lr_hparams.warmup_steps", "weight_decay_exclude"
_OPT = "opt_hparams."
_UNDECAYED_ROLES = ("bias", "scale")
_DECAYING, _CONSTANT = "warmup_stable_decay_warmup", "constant_warmup"
_LONGEST_SIDE = "skip_preconditioning_dim_size_gt"
_STRONGEST_FORMS: dict[str, Hparams] = {
    "distributed_shampoo": {
        "graft_type": "RMSPROP",
        "decoupled_weight_decay": True,
        "moving_average_for_momentum": True,
        "preconditioning_compute_steps": 10,
        "start_preconditioning_step": 10,
        "merge_small_dims_block_size": 128,  # The default turns a small kernel into a vector.
    },
    "prodigy": {"safeguard_warmup": True},
}


def resolve(
    workload: Workload,
    algorithms: Sequence[Algorithm],
    rivals: Sequence[Algorithm],
    place_of: Callable[[Algorithm], str],
) -> list[Contender]:
    """`rivals` run only at the workload's other budgets."""
    drafts = []
    for algorithm in (*algorithms, *rivals):
        with at(place_of(algorithm)):
            drafts.append(_Draft(workload, algorithm))
    autos = [draft for draft in drafts if draft.auto]
    masks = bool(autos) and all(draft.allows_mask for draft in drafts)
    settings = []
    for draft in drafts[: len(algorithms)]:
        with at(place_of(draft.algorithm)):
            settings.append(draft.finished(masks) if autos else draft.as_written())
    return settings


def written_space(workload: Workload, algorithm: Algorithm) -> Space:
    """The ranges or points that the file gives, without any of `auto`."""
    space = Space(algorithm.space.added) if isinstance(algorithm.space, Auto) else algorithm.space
    name = (workload.hparams | algorithm.hparams).get("optimizer")
    is_submission = name and select(registry.optimizers, name, "optimizer").bridge == BRIDGE
    return space.renamed(key_in_search_space) if is_submission else space


def problem_of(workload: Workload, given: Hparams) -> TrialSetup:
    """Loads the data and the model, without the algorithm."""
    problem = {
        key: value
        for key, value in given.items()
        if not key.startswith(("opt_hparams", "lr_hparams", "optimizer"))
        and not points_into_list(key)
    }
    return TrialSetup.for_training(
        read_config(build(workload.hparam_file, problem)), workload.options
    )


class _Draft:
    """One algorithm on one workload. `given` has what the user fixed."""

    def __init__(self, workload: Workload, algorithm: Algorithm) -> None:
        self.algorithm, self._workload = algorithm, workload
        self._recipe, space = workload.hparam_file, algorithm.space
        self.given = join(self._recipe, workload.hparams, algorithm.hparams)
        self.auto = space if isinstance(space, Auto) else None
        self._own = written_space(workload, algorithm)
        if self.auto and self._is_submission:
            raise InputError(
                f"the submission {self._component.name} does not declare its hparams, so `auto` "
                "cannot search them. Give its tuning_search_space.json as search_space, or `none`."
            )
        if self.auto and "optimizer" in self._own.keys:
            raise InputError("`auto` is for one optimizer. Make each an algorithm of its own.")
        self._dropped = self.auto.dropped if self.auto else frozenset()
        self._held = {*algorithm.hparams, *workload.varied_keys}

    @property
    def allows_mask(self) -> bool:
        """Whether the others can be spared the decay on biases and norms without an advantage."""
        if "optimizer" in self._own.keys:
            return False
        if self._is_submission or not self._decays or self._sets(MASK):
            return True
        return self._traits.takes_mask

    def as_written(self) -> Contender:
        return self._setting(self.given, self._own)

    def finished(self, masks: bool) -> Contender:
        if self._is_submission:  # It has its own schedule, clipping and decay.
            return self.as_written()
        treatment = self._schedule() | self._clipping() | self._mask(masks)
        if self.auto:
            return self._searched_by_auto(self._strongest_form() | self._reach() | treatment)
        fixed, space = treatment | self.given, self._own
        if SCHEDULE in treatment and not self._sets(WARM_UP):
            fixed[WARM_UP] = _start_of(auto_ranges.WARM_UP_RANGE)
        own = {*self.algorithm.hparams, *space.keys}
        if space.dimensions and not any(key.startswith("lr_multipliers") for key in own):
            space = self._extended({k: r for k, r in self._ratios().items() if "embedding" in k})
        return self._setting(fixed, space)

    def _searched_by_auto(self, treatment: Hparams) -> Contender:
        fixed = {"l2_decay_factor": None} | treatment | self.given
        if SCHEDULE in self._dropped:
            fixed.setdefault(SCHEDULE, self._merged["lr_hparams"]["schedule"])
        schedule = (self._own.extremes()[0] | fixed)[SCHEDULE]
        has = select(registry.schedules, schedule, SCHEDULE).schema
        traits, default_rate = self._traits, self._component.adapted.default_rate
        ranges = {
            RATE: auto_ranges.rate_range(traits.step, default_rate),
            WARM_UP: auto_ranges.WARM_UP_RANGE,
        }
        ranges = {key: value for key, value in ranges.items() if key.split(".")[1] in has}
        if self._decay_name and not (
            fixed["l2_decay_factor"] or "l2_decay_factor" in self._own.keys
        ):
            ranges[_OPT + self._decay_name] = auto_ranges.decay_range(traits.step, traits.shrinkage)
        ranges |= self._own_ranges | self._ratios()
        self._check_dropped({*fixed, *ranges})
        # These have no default that suits the optimizer, so they stay at their starts.
        for key in {RATE, WARM_UP} & self._dropped & ranges.keys():
            fixed.setdefault(key, _start_of(ranges[key]))
        if "l2_decay_factor" in self._dropped and "l2_decay_factor" not in self.given:
            del fixed["l2_decay_factor"]
        return self._setting(fixed, self._extended(ranges))

    def _extended(self, ranges: dict[str, Range]) -> Space:
        """The user's ranges, and those of `ranges` that the user has not settled."""
        settled = {*self._held, *self._dropped, *self._own.keys}
        kept = {k: r for k, r in ranges.items() if not {k, re.sub(r"\.\d+$", "", k)} & settled}
        dimensions = {key: value.dimension for key, value in kept.items()}
        starts = {key: value.start for key, value in kept.items() if value.start is not None}
        return Space(dimensions | dict(self._own.dimensions), starts=starts)

    def _setting(self, fixed: Hparams, space: Space) -> Contender:
        self._workload.check_leaves_alone(self.algorithm, space.keys)
        return Contender.pinned(self._workload, self.algorithm, fixed, space)

    def _schedule(self) -> Hparams:
        if self._sets(SCHEDULE):
            return {}
        name = _CONSTANT if self._traits.is_schedule_free else _DECAYING
        has = {f"lr_hparams.{key}" for key in select(registry.schedules, name, SCHEDULE).schema}
        own = {key for key in self._chosen if key.startswith("lr_hparams.")}
        if not self.auto and own - has - {"lr_hparams.scale_by_batch_size"}:
            return {}  # Those are hparams of the recipe's schedule.
        is_open = COOLDOWN in has and not self._sets(COOLDOWN)
        return {SCHEDULE: name} | ({COOLDOWN: 0.6} if is_open else {})

    def _clipping(self) -> Hparams:
        training = self._setup.config.training
        is_clipped = training.grad_clip or training.adaptive_grad_clip or self._sets("grad_clip")
        is_text = self._setup.dataset.spec.input_kind == "tokens"
        return {"grad_clip": 1.0} if is_text and not is_clipped else {}

    def _mask(self, masks: bool) -> Hparams:
        if self._sets(MASK):
            return {}
        if not (masks and self._decay_name and self._traits.takes_mask):
            return {MASK: []}
        if self._setup.config.training.weight_decay_exclude:
            return {}
        is_needed = self._roles.intersection(_UNDECAYED_ROLES)
        return {MASK: [f"role:{role}" for role in _UNDECAYED_ROLES]} if is_needed else {}

    def _strongest_form(self) -> Hparams:
        form = _STRONGEST_FORMS.get(self._component.name, {})
        return {_OPT + key: value for key, value in form.items() if not self._sets(_OPT + key)}

    def _reach(self) -> Hparams:
        """Shampoo's limit on the sides that it preconditions, raised to cover the hidden ones."""
        if self._component.name != "distributed_shampoo" or self._sets(_OPT + _LONGEST_SIDE):
            return {}
        hidden = (t for t in self._setup.workload.roles.values() if t.role in ("input", "hidden"))
        sides = (side for tensor in hidden for side in (tensor.fan_in, tensor.fan_out))
        return {_OPT + _LONGEST_SIDE: max([self._component.schema[_LONGEST_SIDE].default, *sides])}

    def _ratios(self) -> dict[str, Range]:
        return {
            RATE_RATIOS[role]: found
            for role, found in auto_ranges.RATIO_RANGES.items()
            if role in self._roles and RATE_RATIOS[role] not in self.given
        }

    def _check_dropped(self, known: set[str]) -> None:
        known |= {*self._held, *RATE_RATIOS.values(), SCHEDULE, COOLDOWN, MASK, "grad_clip"}
        known |= {_OPT + name for name in self._component.schema}
        if unknown := sorted(self._dropped - known):
            raise InputError(
                f"search_space drops {unknown[0]}, which `auto` neither searches nor sets."
                f"{suggestion(unknown[0], known)}"
            )

    def _sets(self, key: str) -> bool:
        return key in self._chosen

    @property
    def _chosen(self) -> set[str]:
        return {*self.given, *self._own.keys, *self._dropped}

    @functools.cached_property
    def _merged(self) -> Hparams:
        return chosen_hparams(self._recipe, self.given)

    @functools.cached_property
    def _component(self) -> Component:
        return select(registry.optimizers, self._merged["optimizer"], "optimizer")

    @property
    def _is_submission(self) -> bool:
        return self._component.bridge == BRIDGE

    @functools.cached_property
    def _decay_name(self) -> str | None:
        return auto_ranges.decay_name(self._component, self._merged["opt_hparams"])

    @property
    def _decays(self) -> bool:
        if not self._decay_name:
            return False
        key = _OPT + self._decay_name
        is_searched = key in self._own.keys or (self.auto and key not in self._held | self._dropped)
        given = self._merged["opt_hparams"]
        default = auto_ranges.defaults_of(self._component, given)[self._decay_name]
        return bool(is_searched or given.get(self._decay_name, default))

    @functools.cached_property
    def _own_ranges(self) -> dict[str, Range]:
        def names(keys: Collection[str]) -> set[str]:
            return {key.removeprefix(_OPT) for key in keys if key.startswith(_OPT)}

        held, given = names({*self._held, *self._dropped}), self._merged["opt_hparams"]
        ranges = auto_ranges.own_ranges(self._component, given, held, names(self._own.keys))
        return {_OPT + name: found for name, found in ranges.items()}

    @functools.cached_property
    def _traits(self) -> Traits:
        """Measured where the search starts, so that they do not depend on the defaults."""
        ranges = self._extended(self._own_ranges) if self.auto else self._own
        point = ranges.extremes()[0] | dict(ranges.starts)
        given = with_point(self._recipe, self._strongest_form() | self.given, point)
        own = {k: v for k, v in given.items() if not k.startswith(("lr_hparams", "l2_decay"))}
        return traits_of(read_config(build(self._recipe, own)).optimizer, self._decay_name)

    @functools.cached_property
    def _setup(self) -> TrialSetup:
        return problem_of(self._workload, self.given | self._own.extremes()[0])

    @functools.cached_property
    def _roles(self) -> set[str]:
        return {tensor.role for tensor in self._setup.workload.roles.values()}


def _start_of(found: Range) -> object:
    return as_hparam(found.dimension, found.start)
