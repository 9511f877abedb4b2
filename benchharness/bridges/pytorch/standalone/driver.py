"""Takes the steps of a PyTorch optimizer, as its authors' training loop would."""

import contextlib
import dataclasses
import functools
import inspect
import io
import logging
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .failures import Refusal
from .groups import Trained, build_optimizers
from .recipe import Call, Recipe

_NEGLIGIBLE = 1e-6

Backward = Callable[[str], torch.Tensor]
"""Sets each `.grad` on the step's batch, and returns the loss.

It is called with `same` once, as the step begins. `fresh` asks for the gradient at the present
parameters, and `sampled_labels` for that against labels drawn from the model's own predictions.
"""


class _Method(NamedTuple):
    first: Any
    others: list[Any]
    """The optimizers that have it, of which the first gets the arguments."""
    leading: str | None
    is_entered: bool


class Driver:
    """The recipe's optimizer, and AdamW for the roles that it is not given.

    Args:
        tensors: Those to train, in place.
        rate: A typical learning rate, to build it with.
        model: For a class that takes one. Without it, that gets a stand-in with no `forward`.
    """

    def __init__(
        self,
        recipe: Recipe,
        tensors: Sequence[Trained],
        rate: float,
        model: torch.nn.Module | None = None,
    ) -> None:
        self.recipe, self.params, rate = recipe, [one.param for one in tensors], rate or 1.0
        self._rate = rate
        self._methods: dict[int, _Method] = {}
        self._stretched = [one for one in tensors if one.ratio != 1]
        if self._stretched and _takes_group_rates(recipe, rate):
            tensors = [dataclasses.replace(one, rate=one.rate * one.ratio) for one in tensors]
            self._stretched = []
        self.optimizers = build_optimizers(recipe, tensors, rate, model)
        self._shares = [
            [float(group["lr"]) / rate if group.get("lr") else 0.0 for group in one.param_groups]
            for one in self.optimizers
        ]
        self._before = [param.detach().clone() for param in self.params]
        for call in recipe.calls:
            if not any(hasattr(one, call.method) for one in self.optimizers):
                raise Refusal(f"opt_hparams.calls has {call.method}, which {recipe.name} lacks.")
        for optimizer in self.optimizers:
            if hasattr(optimizer, "train"):
                optimizer.train()

    @property
    def has_rate(self) -> bool:
        return any(self._shares[0])

    @property
    def took_rate(self) -> bool:
        """False if the class has a rate of its own, and no `lr` or one that `**kwargs` drops."""
        recipe = self.recipe
        is_passed_on = recipe.rate_name and 1.0 in self._shares[0]
        return bool(recipe.rate_name in recipe.options or recipe.group_flag or is_passed_on)

    @property
    def has_eval(self) -> bool:
        return bool(self._with_eval)

    def is_schedule_free(self, eval_moves_params: bool) -> bool:
        """A class may have `eval()` only for an option that is off."""
        says_so = "schedulefree" in type(self.optimizers[0]).__name__.lower()
        return self.has_eval and (says_so or eval_moves_params)

    @functools.cached_property
    def least_rate(self) -> float:
        return _least_rate(self.recipe, self._rate)

    def step(self, number: int, rate: float, backward: Backward, num_labels: float = 1) -> None:
        """`number` counts from 0, and `num_labels` is how many terms the loss is the mean of."""
        rate = rate or self.least_rate
        for optimizer, shares in zip(self.optimizers, self._shares, strict=True):
            for group, share in zip(optimizer.param_groups, shares, strict=False):
                if share:
                    group["lr"] = share * rate
        with self._stretching():
            loss = backward("same")
            closure = self._closure(loss, backward)
            values = {"$loss": loss, "$step": number, "$num_labels": num_labels}
            values["$closure"] = closure
            for call in self.recipe.calls:
                if call.every and (number + 1) % call.every == 0:
                    self._call(call, backward, values)
            if not any(call.method == "step" and call.every for call in self.recipe.calls):
                for optimizer in self.optimizers[1:]:
                    optimizer.step()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[bool]:
        """Inside, the parameters are those of the class's `eval()`. Yields whether it has one."""
        if not self.has_eval:
            yield False
            return
        self._remember_params()
        try:
            for optimizer in self._with_eval:
                optimizer.eval()
            yield True
        finally:
            for optimizer in self._with_eval:
                optimizer.train()
            # `train()` undoes `eval()` only to rounding, and reports must not change training.
            for param, before in zip(self.params, self._before, strict=True):
                param.data.copy_(before)

    @property
    def _with_eval(self) -> list[Any]:
        return [one for one in self.optimizers if hasattr(one, "eval") and hasattr(one, "train")]

    def _call(self, call: Call, backward: Backward, values: dict[str, Any]) -> None:
        grads = [param.grad for param in self.params] if call.gradient == "sampled_labels" else []
        first, others, leading, is_entered = self._methods.get(id(call)) or self._look_up(call)
        if call.gradient != "same" and not is_entered:
            values = values | {"$loss": backward(call.gradient)}
        given = (call.arguments or {}).items()
        arguments = {k: values.get(v, v) if isinstance(v, str) else v for k, v in given}
        result = getattr(first, call.method)(*([values[leading]] if leading else []), **arguments)
        if is_entered:
            with result:
                backward("fresh" if call.gradient == "same" else call.gradient)
        for optimizer in others:
            getattr(optimizer, call.method)()
        if call.gradient == "sampled_labels":  # No later call may descend along that.
            self._set_grads(grads)

    def _look_up(self, call: Call) -> _Method:
        """Once, since reading a signature costs as much as a small step."""
        first, *others = (one for one in self.optimizers if hasattr(one, call.method))
        method, given = getattr(first, call.method), dict(call.arguments or {})
        leading = _first_argument(method, given) if call.method == "step" else None
        return self._methods.setdefault(
            id(call), _Method(first, others, leading, is_context(method))
        )

    def _closure(self, loss: torch.Tensor, backward: Backward) -> Callable[[], torch.Tensor]:
        self._remember_params()
        unused = [[None if p.grad is None else p.grad.clone() for p in self.params]]

        def closure() -> torch.Tensor:
            # Most classes call it at once, where the gradient is already known.
            if unused and all(map(torch.equal, self.params, self._before)):
                self._set_grads(unused.pop())
                return loss
            return backward("fresh")

        return closure

    @contextlib.contextmanager
    def _stretching(self) -> Iterator[None]:
        starts = [one.param.detach().clone() for one in self._stretched]
        yield
        for one, start in zip(self._stretched, starts, strict=True):
            one.param.data.copy_(start.lerp(one.param.data, one.ratio))

    def _set_grads(self, grads: Sequence[torch.Tensor | None]) -> None:
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad

    def _remember_params(self) -> None:
        for before, param in zip(self._before, self.params, strict=True):
            before.copy_(param.detach())


def set_gradient(params: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> None:
    """Copies `grads` in through autograd, so that the parameters' hooks run."""
    for param in params:
        param.grad = None
    # A class may freeze some itself.
    wanted = [index for index, param in enumerate(params) if param.requires_grad]
    torch.autograd.backward([params[i] for i in wanted], [grads[i] for i in wanted])


def is_context(method: Callable[..., Any]) -> bool:
    """Whether it is for a `with` around the backward pass."""
    return inspect.isgeneratorfunction(inspect.unwrap(method))


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global generators, and afterwards puts them back as they were."""
    gpus = [] if device.type == "cpu" else [device]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        (torch.manual_seed if gpus else torch.default_generator.manual_seed)(seed)
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed)
        yield


@contextlib.contextmanager
def off_stage() -> Iterator[None]:
    """For steps on made-up tensors, which should neither be heard nor compiled."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield


def _first_argument(step: Callable[..., Any], given: dict[str, Any]) -> str | None:
    first = next(iter(inspect.signature(step).parameters.values()), None)
    if (
        first is None
        or first.name in given
        or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD)
    ):
        return None
    if first.name == "loss":
        return "$loss"
    is_closure = first.default is first.empty or re.search("closure|fn|func", first.name)
    return "$closure" if is_closure else None


def _takes_group_rates(recipe: Recipe, rate: float) -> bool:
    """Some classes ignore the rates of all groups but one, or refuse them when they step."""
    if recipe.takes != "params" or not (recipe.rate_name or recipe.group_flag):
        return False
    if recipe.only_roles:
        return True
    driver = _tried(recipe, rate, [rate] * 3, second_factor=2)  # A first step may not move.
    # One with `eval()` keeps a copy of the parameters, which a longer step would leave behind.
    return driver is not None and (driver.has_eval or not torch.equal(*driver.params))


def _least_rate(recipe: Recipe, rate: float) -> float:
    """0, where a warm-up starts, unless the class divides by it."""
    for least in (0.0, _NEGLIGIBLE * rate):
        driver = _tried(recipe, rate, [least, rate, rate])
        if driver and all(param.isfinite().all() for param in driver.params):
            return least
    return 0.0


def _tried(
    recipe: Recipe, rate: float, rates: Sequence[float], second_factor: float = 1
) -> Driver | None:
    """After a step at each of `rates` on two equal matrices. None if it fails."""
    params = [torch.nn.Parameter(torch.eye(2)) for _ in range(2)]
    tensors = [Trained("0.weight", params[0], "hidden")]
    tensors += [Trained("1.weight", params[1], "hidden", rate=second_factor)]

    def backward(_: str) -> torch.Tensor:
        set_gradient(params, [torch.eye(2)] * 2)
        return torch.tensor(1.0)

    try:
        with off_stage(), seeded(0, params[0].device):
            driver = Driver(recipe, tensors, rate)
            driver.least_rate = 0.0
            for number, own in enumerate(rates):
                driver.step(number, own, backward)
    except Exception:
        return None
    return driver
