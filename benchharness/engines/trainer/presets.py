"""The fixed hparams and search space of each algorithm on a workload, with `auto` filled in."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from benchharness import registry
from benchharness.bridges.algoperf.hparams import key_in_search_space
from benchharness.bridges.algoperf.loading import BRIDGE
from benchharness.engines.auto import ranges
from benchharness.engines.auto.draft import OPT, Draft, Problem, settle
from benchharness.engines.trainer.contender import Contender
from benchharness.engines.trainer.overrides import build, join, with_point
from benchharness.errors import InputError
from benchharness.hyperparameters.building import chosen_hparams
from benchharness.hyperparameters.config import Choice, read_config, select
from benchharness.hyperparameters.values import convert_all
from benchharness.plan.entries import Algorithm, Setting, Workload
from benchharness.plan.fields import at
from benchharness.plan.spaces import Hparams, Space, points_into_list
from benchharness.registry.table import Component
from benchharness.training.optimizer_check.effects import with_values
from benchharness.training.optimizer_check.step_sizes import Traits
from benchharness.training.optimizer_check.traits import group_options, traits_of
from benchharness.training.setup import TrialSetup

_L2 = "l2_decay_factor"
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
    settings = settle(functools.partial(_Draft, workload), algorithms, rivals, place_of)
    contenders = []
    for algorithm, setting in zip(algorithms, settings, strict=True):
        with at(place_of(algorithm)):
            contenders.append(Contender.pinned(workload, algorithm, setting.fixed, setting.space))
    return contenders


def searched_values(optimizer: Choice, held: Collection[str]) -> dict[str, list[Any]]:
    """For each hparam that `auto` would search, but for the rate: its start, and then its ends."""
    component, given = optimizer.component, dict(optimizer.hparams)
    return ranges.searched_values(
        component, given, functools.partial(_built, component, given), held
    )


def _built(component: Component, given: Hparams, changes: Hparams) -> Hparams | None:
    with contextlib.suppress(InputError):
        known = {key: value for key, value in given.items() if key in component.schema}
        choice = Choice(component, convert_all(known, component.schema, ""))
        return group_options(with_values(choice, changes))
    return None


def written_space(workload: Workload, algorithm: Algorithm) -> Space:
    """That of the algorithm, with a submission's hparams under `opt_hparams`."""
    space = algorithm.written_space
    name = (workload.hparams | algorithm.hparams).get("optimizer")
    is_submission = name and select(registry.optimizers, name, "optimizer").bridge == BRIDGE
    if not is_submission:
        return space
    start = algorithm.hparams.get("initializer")
    own = select(registry.initializers, start, "initializer").schema if start else ()
    return space.renamed(lambda key: key if key in own else key_in_search_space(key))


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


class _Draft(Draft):
    other_keys = frozenset({_L2})

    def __init__(self, workload: Workload, algorithm: Algorithm) -> None:
        self._recipe = workload.hparam_file
        given = join(self._recipe, workload.hparams, algorithm.hparams)
        super().__init__(workload, algorithm, given, written_space(workload, algorithm))
        if self.auto and self._is_submission:
            raise InputError(
                f"the submission {self.component.name} does not declare its hparams, so `auto` "
                "cannot search them. Give its tuning_search_space.json as search_space, or `none`."
            )

    @property
    def allows_mask(self) -> bool:
        return ("optimizer" not in self.own.keys and self._is_submission) or super().allows_mask

    def finished(self, masks: bool) -> Setting:
        # A submission has its own schedule, clipping and decay.
        return self.as_written() if self._is_submission else super().finished(masks)

    def best_form(self) -> Hparams:
        no_l2: Hparams = {} if _L2 in self.dropped else {_L2: None}
        return no_l2 | self._strongest_form() | self._reach()

    def initializer_ranges(self) -> dict[str, ranges.Range]:
        own = self._initializer
        return ranges.initializer_ranges(own, {*filter(self.sets, own.schema)}) if own else {}

    @property
    def initializer_keys(self) -> set[str]:
        return set(self._initializer.schema) if self._initializer else set()

    def built(self, changes: Hparams) -> Hparams | None:
        return _built(self.component, self.merged["opt_hparams"], changes)

    def measure(self, point: Hparams) -> Traits:
        given = with_point(self._recipe, self._strongest_form() | self.given, point)
        own = {k: v for k, v in given.items() if not k.startswith(("lr_hparams", "l2_decay"))}
        return traits_of(read_config(build(self._recipe, own)).optimizer, self.decay_name)

    @property
    def is_penalized(self) -> bool:
        return bool(self.given.get(_L2) or _L2 in self.own.keys)

    @functools.cached_property
    def merged(self) -> Hparams:
        return chosen_hparams(self._recipe, self.given)

    @functools.cached_property
    def component(self) -> Component:
        return select(registry.optimizers, self.merged["optimizer"], "optimizer")

    @functools.cached_property
    def problem(self) -> Problem:
        training = self._setup.config.training
        return Problem(
            roles={tensor.role for tensor in self._setup.workload.roles.values()},
            is_text=self._setup.dataset.spec.input_kind == "tokens",
            is_clipped=bool(training.grad_clip or training.adaptive_grad_clip),
            has_mask=bool(training.weight_decay_exclude),
        )

    @property
    def _initializer(self) -> Component | None:
        """That which the algorithm chooses. One of the workload's is part of the problem."""
        name = self.algorithm.hparams.get("initializer")
        return select(registry.initializers, name, "initializer") if name else None

    def _strongest_form(self) -> Hparams:
        form = _STRONGEST_FORMS.get(self.component.name, {})
        return {OPT + key: value for key, value in form.items() if not self.sets(OPT + key)}

    def _reach(self) -> Hparams:
        """Shampoo's limit on the sides that it preconditions, raised to cover the hidden ones."""
        if self.component.name != "distributed_shampoo" or self.sets(OPT + _LONGEST_SIDE):
            return {}
        hidden = (t for t in self._setup.workload.roles.values() if t.role in ("input", "hidden"))
        sides = (side for tensor in hidden for side in (tensor.fan_in, tensor.fan_out))
        return {OPT + _LONGEST_SIDE: max([self.component.schema[_LONGEST_SIDE].default, *sides])}

    @property
    def _is_submission(self) -> bool:
        return self.component.bridge == BRIDGE

    @functools.cached_property
    def _setup(self) -> TrialSetup:
        return problem_of(self.workload, self.given | self.own.extremes()[0])
