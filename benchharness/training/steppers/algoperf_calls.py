"""Calls the functions of a submission with AlgoPerf's arguments, and checks what they return."""

import contextlib
import inspect
import itertools
import math
import sys
import time
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from benchharness.bridges.algoperf.hparams import Hyperparameters
from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError, describe_failure
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.training.setup import TrialSetup
from benchharness.training.steppers.algoperf_workload import SubmissionWorkload


class Current(NamedTuple):
    """What a submission is given, and returns."""

    optimizer_state: Any
    params: Tree
    model_state: Tree


class Times(NamedTuple):
    """The seconds spent on training and on evaluation, and when the last evaluation ended."""

    training: float = 0.0
    evaluation: float = 0.0
    last_evaluation: float = 0.0


class _Failure(InputError):
    """An exception in a submission, which tracing alone may have caused."""


class Calls:
    def __init__(self, setup: TrialSetup) -> None:
        choice, model = setup.config.optimizer, setup.workload.abstract_model
        self._name, self.module = choice.name, choice(None).fresh_module()
        self.hyperparameters = Hyperparameters(choice.hparams, choice.name)
        self._losses: list[tuple[float, float]] = []
        self._workload = SubmissionWorkload(setup, self._losses)
        self._shapes = compiler.shapes((model.params, model.model_state))
        self._takes_clock = "train_state" in inspect.signature(self.module.update_params).parameters

    def rehearse(self, params: Tree, model_state: Tree, batch: Batch) -> None:
        """Traces a step on shapes, which finds missing and unread hparams and wrong results."""

        def step(params: Tree, model_state: Tree, batch: Batch, key: jax.Array) -> None:
            current = Current(self.init(params, model_state, key), params, model_state)
            batch = self.select(current, 0, key, itertools.repeat(batch))
            self.prepare_for_eval(self.update(current, 0, key, [], batch, Times())[0], 1, key, [])

        try:
            jax.eval_shape(step, params, model_state, batch, np.zeros(2, np.uint32))
        except _Failure:  # A submission may need values. A real fault will show in the real step.
            return
        self.hyperparameters.warn_of_unread()

    def init(self, params: Tree, model_state: Tree, key: jax.Array) -> Any:
        arguments = self._workload, params, model_state, self.hyperparameters.value, key
        return self._call("init_optimizer_state", *arguments)

    def select(self, current: Current, step: int, key: jax.Array, queue: Iterator[Batch]) -> Batch:
        if not hasattr(self.module, "data_selection"):
            return next(queue)
        arguments = self._workload, queue, *current, self.hyperparameters.value, step, key
        return self._call("data_selection", *arguments)

    def update(
        self,
        current: Current,
        step: int,
        key: jax.Array,
        eval_results: list[Any],
        batch: Batch,
        times: Times,
    ) -> tuple[Current, float | None]:
        """Also returns the mean of the losses that the submission computed, if there are any."""
        self._losses.clear()
        clock = {
            "accumulated_submission_time": times.training,
            "accumulated_eval_time": times.evaluation,
            "accumulated_logging_time": 0.0,
            "last_eval_time": times.last_evaluation,
            "last_step_end_time": time.time(),
            "is_time_remaining": True,
            "training_complete": False,
            "validation_goal_reached": False,
            "test_goal_reached": False,
        }
        more = {"train_state": types.MappingProxyType(clock)} if self._takes_clock else {}
        new = self._advance("update_params", current, step, key, eval_results, batch=batch, **more)
        jax.block_until_ready(new)  # Until then, losses may still arrive.
        # A line search may overshoot and recover. `fsum` is the same in any order of arrival.
        if finite := [loss for loss in self._losses if math.isfinite(loss[0])]:
            total, weight = map(math.fsum, zip(*finite, strict=True))
            return new, total / (weight or 1)
        return new, math.nan if self._losses else None

    def prepare_for_eval(
        self, current: Current, step: int, key: jax.Array, eval_results: list[Any]
    ) -> Current:
        if not hasattr(self.module, "prepare_for_eval"):
            return current
        return self._advance("prepare_for_eval", current, step, key, eval_results)

    def _advance(
        self,
        function: str,
        current: Current,
        step: int,
        key: jax.Array,
        eval_results: list[Any],
        **more: Any,
    ) -> Current:
        result = self._call(
            function,
            workload=self._workload,
            current_param_container=current.params,
            current_params_types=self._workload.model_params_types,
            model_state=current.model_state,
            hyperparameters=self.hyperparameters.value,
            loss_type=self._workload.loss_type,
            optimizer_state=current.optimizer_state,
            eval_results=[tuple(result) for result in eval_results],
            global_step=step,
            rng=key,
            **more,
        )
        if isinstance(result, tuple | list) and len(result) == 3:
            # A model without state may get None for it.
            model = result[1], result[2] or {}
            leaves, replicated = jax.tree.leaves(model), devices.replicated()
            if all(hasattr(leaf, "dtype") for leaf in leaves):
                if any(getattr(leaf, "sharding", None) != replicated for leaf in leaves):
                    model = devices.place(model)
                if compiler.shapes(model) == self._shapes:
                    return Current(result[0], *model)
        raise InputError(
            f"{function} of the submission {self._name} must return (optimizer_state, params, "
            "model_state), the last two with the structure, shapes and dtypes that it was given."
        )

    def _call(self, function: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                return getattr(self.module, function)(*arguments, **keywords)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            failed = f"{function} of the submission {self._name} failed with"
            message = f"{failed} {describe_failure(error)}"
            if missing := self.hyperparameters.missing_in(error):
                raise InputError(f"{message}. Set opt_hparams.{missing}.") from error
            raise _Failure(message) from error
