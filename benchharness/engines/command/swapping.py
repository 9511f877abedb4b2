"""The setting of an algorithm whose optimizer takes the place of a script's."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from benchharness.bridges.pytorch import classes
from benchharness.bridges.pytorch.standalone.finding import MORE
from benchharness.bridges.signatures import as_hparam
from benchharness.engines.auto.draft import MASK, OPT, SCHEDULE, Draft, Problem
from benchharness.engines.command.optimizers import OWN, locate
from benchharness.engines.command.rates import schema_of
from benchharness.engines.command.survey import Survey
from benchharness.errors import InputError
from benchharness.hyperparameters.merging import expand, flatten
from benchharness.hyperparameters.schema import RATE_RATIOS, TrainingHparams
from benchharness.hyperparameters.values import convert_all, to_plain
from benchharness.plan.entries import Algorithm, Setting, Workload
from benchharness.plan.spaces import Hparams, joined
from benchharness.registry.signature import REQUIRED, read_schema
from benchharness.registry.table import Adapted, Component
from benchharness.training.optimizer_check.step_sizes import DECAY, Traits, step_and_shrinkage

_OF_THE_TRAINER = (
    *(MASK, *RATE_RATIOS.values(), "lr_multipliers"),
    *("frozen_params", "param_roles", "grad_clip"),
)


def is_for_the_swap(key: str) -> bool:
    return key.partition(".")[0] in ("optimizer", "opt_hparams", "lr_hparams", *_OF_THE_TRAINER)


class SwapDraft(Draft):
    def __init__(self, workload: Workload, algorithm: Algorithm, survey: Survey) -> None:
        given = workload.hparams | algorithm.hparams
        super().__init__(workload, algorithm, given, algorithm.written_space)
        self._survey, self._optimizer = survey, locate(given["optimizer"], workload.options.base)

    def as_written(self) -> Setting:
        """There is no recipe, and a constant rate would leave every budget without its decay."""
        return self._pinned(Setting(self.fixed_schedule() | self.given, self.own))

    def finished(self, masks: bool) -> Setting:
        return self._pinned(super().finished(masks))

    def schedule_keys(self, name: str) -> Collection[str]:
        return schema_of(name)

    def built(self, changes: Hparams) -> Hparams | None:
        with contextlib.suppress(InputError):
            hparams = self._opt_hparams({OPT + key: value for key, value in changes.items()})
            return self._ask("group_options", hparams=hparams)
        return None

    def measure(self, point: Hparams) -> Traits:
        name, is_schedule_free = self.decay_name, self._signature["has_eval"]
        step, shrinkage, takes_mask = None, None, False

        def path(rate: float, values: Mapping[str, float]) -> np.ndarray:
            nonlocal is_schedule_free
            hparams = self._opt_hparams(point | {OPT + key: values[key] for key in values})
            kernels, is_schedule_free = self._survey.path(
                optimizer=self._optimizer, hparams=hparams, rate=rate
            )
            return kernels

        self._opt_hparams(point)  # So that a wrong one is not taken for a failure to measure.
        with contextlib.suppress(InputError):  # As one that needs the real model.
            step, shrinkage = step_and_shrinkage(path, name)
        if name in ("weight_decay", "group_hparams.weight_decay"):
            with contextlib.suppress(InputError):
                hparams = self._opt_hparams(point | {OPT + name: DECAY})
                takes_mask = self._ask("takes_mask", hparams=hparams)
        return Traits(step, shrinkage, is_schedule_free, takes_mask)

    @functools.cached_property
    def merged(self) -> Hparams:
        own = expand(self.given, "hparams").get("opt_hparams", {})
        return {"opt_hparams": own, "lr_hparams": {"schedule": OWN}}

    @functools.cached_property
    def problem(self) -> Problem:
        model = self._survey.ask("model")
        roles = {role for _, role, _ in model["tensors"]}
        return Problem(roles=roles, is_text=model["is_text"], is_clipped=model["is_clipped"])

    @functools.cached_property
    def component(self) -> Component:
        """It has the signature of the real one, which only the script's Python can import."""

        def build(**hparams: Any) -> None: ...

        signature = self._signature
        options = [*map(_parameter, signature["options"])]
        if signature["is_built_in"]:
            vars(build)["__signature__"] = inspect.Signature(list(map(as_hparam, options)))
            adapted = Adapted(build)
        else:
            named = {MORE if p.kind is p.VAR_KEYWORD else p.name: p for p in options}
            adapted = classes.with_options(build, named, signature["is_muon"])
        search = ast.literal_eval(signature["search"])
        name = self.given["optimizer"]
        return Component(name, object, {}, False, lambda _: adapted, search=search)

    @functools.cached_property
    def _signature(self) -> Hparams:
        return self._ask("signature")

    def _ask(self, method: str, **arguments: Any) -> Any:
        return self._survey.ask(method, optimizer=self._optimizer, **arguments)

    def _pinned(self, setting: Setting) -> Setting:
        """Checked, and with every default, so that later sweeps need not ask the script."""
        fixed = self._defaults_filled_in(setting.fixed)
        if SCHEDULE not in {*fixed, *setting.space.keys}:
            raise InputError(
                f"its lr_hparams are not those of the usual schedule. Give {SCHEDULE}."
            )
        for index, point in enumerate(setting.space.extremes()):
            hparams = joined(fixed, point, self._integers)
            general = {
                k: v for k, v in read_schema(TrainingHparams).items() if k in _OF_THE_TRAINER
            }
            hparams |= convert_all({k: hparams[k] for k in general if k in hparams}, general, "")
            hparams["opt_hparams"] = self._opt_hparams(point)
            if not index:
                own = {key: value for key, value in hparams.items() if is_for_the_swap(key)}
                self._ask("vet", hparams=to_plain(own | {"lr_hparams": {}}))
        # An integer stays, so that `joined` rounds what is drawn for it.
        searched = setting.space.dimensions.keys() - self._integers
        return Setting({k: v for k, v in fixed.items() if k not in searched}, setting.space)

    @property
    def _integers(self) -> set[str]:
        return {OPT + key for key, own in self.component.schema.items() if own.annotation is int}

    def _defaults_filled_in(self, given: Hparams) -> Hparams:
        defaults = {
            k: own.default
            for k, own in self.component.schema.items()
            if own.default is not REQUIRED
        }
        return to_plain(flatten(defaults, OPT) | given)

    def _opt_hparams(self, point: Hparams) -> Hparams:
        given = joined(self._defaults_filled_in(self.given), point, self._integers)
        own, schema = given.get("opt_hparams", {}), self.component.schema
        is_open = self.component.adapted.takes_any
        others = {key: value for key, value in own.items() if is_open and key not in schema}
        declared = {key: value for key, value in own.items() if key not in others}
        return to_plain(convert_all(declared, schema, self.component.name, prefix=OPT) | others)


def _parameter(option: Hparams) -> inspect.Parameter:
    if option["takes_any"]:
        return inspect.Parameter(option["name"], inspect.Parameter.VAR_KEYWORD)
    default = REQUIRED if option["is_required"] else object()
    return inspect.Parameter(
        option["name"],
        inspect.Parameter.KEYWORD_ONLY,
        default=ast.literal_eval(option["default"]) if "default" in option else default,
        annotation=option["annotation"],
    )
