"""Catches the calls by which a script builds and steps its optimizer.

The script keeps the object that it built, with its groups, scheduler and `zero_grad`. Only what
its `step` does is replaced.
"""

import atexit
import contextlib
import functools
import os
import time
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..standalone.failures import Refusal, is_numerical
from ..standalone.finding import is_of_torch
from .channel import Channel
from .swap import Swap

_STATE_KEY = "benchharness"
_EXPLICIT = "Let the script take its optimizer from benchharness.script.optimizer(model)."


class Interceptor:
    """In the mode `watch`, it only counts the steps of the script's own optimizer."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._is_watching = channel, channel.instructions["mode"] == "watch"
        self._built: list[weakref.ref[Any]] = []
        self._swap: Swap | None = None
        self._own: Any = None
        """The script's optimizer, once it is known which."""
        self._is_busy = self._clips = self._has_hooks = False
        self._hooked_step = torch.optim.Optimizer.profile_hook_step(self._step)
        self._count, self._began = 0, 0.0
        self._scaler: Any = None

    def install(self) -> None:
        _wrap(torch.optim.Optimizer, "__init__", self._init)
        if self._channel.instructions["mode"] == "survey":
            for name in ("clip_grad_norm_", "clip_grad_value_"):
                _wrap(torch.nn.utils, name, self._clip)
                _wrap(torch.nn.utils.clip_grad, name, self._clip)
            _wrap(torch.nn.utils, "clip_grads_with_norm_", self._clip)  # As Accelerate does.

    def _init(self, init: Callable[..., None], optimizer: Any, *given: Any, **named: Any) -> None:
        init(optimizer, *given, **named)
        if self._is_busy:
            return
        if not self._built:
            self._install_the_rest()
        self._built.append(weakref.ref(optimizer))
        optimizer.built_rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]

        def step(own: Any, *given: Any, **named: Any) -> Any:
            return (self._hooked_step if self._has_hooks else self._step)(own, *given, **named)

        if not self._is_watching:
            optimizer.register_state_dict_post_hook(self._save)
            optimizer.register_load_state_dict_pre_hook(self._load)
        optimizer.step = types.MethodType(torch.compiler.disable(step), optimizer)

    def _install_the_rest(self) -> None:
        self._channel.send(built=True)
        _wrap(torch.amp.GradScaler, "step", self._scaled_step)
        atexit.register(self._at_exit, os.getpid())
        if not self._is_watching:
            _wrap(torch.autograd, "backward", torch.compiler.disable(self._backward))
            for name in ("register_step_pre_hook", "register_step_post_hook"):
                _wrap(torch.optim.Optimizer, name, self._register)
            _wrap(torch.optim.lr_scheduler.LRScheduler, "step", self._scheduler_step)

    def _backward(
        self, backward: Callable[..., None], tensors: Any, *rest: Any, **named: Any
    ) -> None:
        if self._is_busy:
            return backward(tensors, *rest, **named)
        loss = tensors if isinstance(tensors, torch.Tensor) and tensors.numel() == 1 else None
        if not self._swap and self._alive():
            with self._working():
                self._begun(loss)
        if self._swap:
            self._swap.note(loss)
        self._is_busy = True  # A checkpointed layer calls it again.
        try:
            return backward(tensors, *rest, **named)
        finally:
            self._is_busy = False

    def _step(self, optimizer: Any, *given: Any, **named: Any) -> Any:
        self._began = self._began or time.monotonic()
        if self._is_watching:
            self._own = self._own or next(iter(self._explicit()), optimizer)
        if self._is_watching or (
            optimizer is not self._own and self._explicit() not in ([], [optimizer])
        ):
            result = type(optimizer).step(optimizer, *given, **named)
            if optimizer is self._own:
                self._stepped(is_applied=not getattr(optimizer, "found_inf", 0))
            return result
        closure, result = given[0] if given else named.get("closure"), None
        if closure:
            with torch.enable_grad():
                result = closure()
        with self._working():
            swap = self._begun(None)
            if optimizer is not self._own:
                raise Refusal(_several([self._own, optimizer]))
            is_applied = swap.step(self._count, closure, self._scaler, self._clips)
        self._stepped(is_applied)
        return result

    def _scaled_step(
        self, step: Any, scaler: Any, optimizer: Any, *given: Any, **named: Any
    ) -> Any:
        """A step that the scaler skips has used its batch, and so counts."""
        before, self._scaler = self._count, scaler
        result = step(scaler, optimizer, *given, **named)
        self._began = self._began or time.monotonic()
        is_own = self._own is None or optimizer.param_groups is self._own.param_groups
        if is_own and self._count == before:
            if self._swap:
                self._swap.losses.clear()
            self._stepped(is_applied=False)
        return result

    def _scheduler_step(self, step: Any, scheduler: Any, *given: Any, **named: Any) -> None:
        """One of a fixed length would fail in a longer run."""
        is_overruled = self._swap and not self._swap.follows_script
        if not (is_overruled and self._count and scheduler.optimizer is self._own):
            step(scheduler, *given, **named)

    def _register(self, register: Any, *given: Any, **named: Any) -> Any:
        """Running hooks costs time even where there are none."""
        self._has_hooks |= not self._is_busy
        return register(*given, **named)

    def _clip(self, clip: Any, *given: Any, **named: Any) -> Any:
        self._clips = True
        return clip(*given, **named)

    def _stepped(self, is_applied: bool) -> None:
        self._count += 1
        # The clock began with the first step, after that step's gradient.
        seconds = (time.monotonic() - self._began) * self._count / max(self._count - 1, 1)
        self._channel.send_step(self._count, is_applied, seconds)

    def _begun(self, loss: torch.Tensor | None) -> Swap:
        """It waits for the first loss, whose graph shows the head."""
        if self._swap is None:
            found = self._explicit() or self._alive()
            by_params = {frozenset(_params(each)): each for each in found}  # The last counts.
            if foreign := [each for each in found if not is_of_torch(type(each))]:
                kind = type(foreign[0])
                raise Refusal(
                    f"the script's optimizer {kind.__module__}.{kind.__name__} is not of "
                    f"torch.optim, and may do more than take a step. {_EXPLICIT}"
                )
            if len(by_params) > 1:
                raise Refusal(_several(list(by_params.values())))
            [self._own] = by_params.values()
            self._swap = Swap(self._channel, self._own, loss)
        return self._swap

    def _alive(self) -> list[Any]:
        return [optimizer for each in self._built if (optimizer := each()) is not None]

    def _explicit(self) -> list[Any]:
        return [each for each in self._alive() if getattr(each, "is_for_benchharness", False)][-1:]

    def _save(self, optimizer: Any, state: dict[str, Any]) -> None:
        if self._swap and optimizer is self._own:
            state[_STATE_KEY] = [each.state_dict() for each in self._swap.optimizers]

    def _load(self, optimizer: Any, state: dict[str, Any]) -> None:
        if _STATE_KEY not in state:
            return
        with self._working():
            if not self._swap:
                raise Refusal(
                    "the script resumed from the checkpoint of another trial, and so would take "
                    "too few steps. Pass {trial_dir} as its output folder."
                )
            for each, own in zip(self._swap.optimizers, state[_STATE_KEY], strict=True):
                each.load_state_dict(own)

    def _at_exit(self, process: int) -> None:
        """A script may give up at a NaN without printing it."""
        if process != os.getpid() or self._own is None:
            return
        if not all(param.isfinite().all() for param in _params(self._own)):
            self._channel.send(diverged="its parameters are not finite")
        elif self._swap and (fault := self._swap.fault_at_the_end()):
            self._channel.send(refused=fault)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Inside, optimizers and backward passes are the harness's own."""
        self._is_busy = True
        try:
            yield
        except Refusal as refusal:
            self._channel.end("refused", refusal)
        except Exception as error:
            if self._swap and is_numerical(error):
                self._channel.end("diverged", error)
            raise
        finally:
            self._is_busy = False


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*given: Any, **named: Any) -> Any:
        return wrapper(original, *given, **named)

    setattr(owner, name, wrapped)


def _params(optimizer: Any) -> list[torch.nn.Parameter]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _several(optimizers: list[Any]) -> str:
    names = " and ".join(type(each).__name__ for each in optimizers)
    return f"the script has the optimizers {names}, and the swap replaces only one. {_EXPLICIT}"
