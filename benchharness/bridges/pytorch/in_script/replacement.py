"""The harness's optimizer over a script's parameters."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..standalone.driver import Backward, Driver, seeded
from ..standalone.failures import Refusal
from ..standalone.groups import Trained
from .choosing import Chosen
from .layout import Layout
from .roles import Tensor, first_matches, matching

_STEPS_TO_WATCH = 3


def trained_of(
    tensors: Sequence[Tensor], hparams: Mapping[str, Any], shares: Mapping[nn.Parameter, float]
) -> list[Trained]:
    """`shares` are further factors of their rates."""
    frozen, undecayed = (
        matching(hparams.get(key, ()), tensors, key)
        for key in ("frozen_params", "weight_decay_exclude")
    )
    factors = first_matches(hparams.get("lr_multipliers", ()), tensors, "lr_multipliers")
    ratios = {role: hparams.get(f"{role}_lr_ratio") or 1.0 for role in ("embedding", "head")}
    for role, ratio in ratios.items():
        if ratio != 1 and all(one.role != role for one in tensors):
            raise Refusal(f"{role}_lr_ratio is set, but no tensor has the role {role}.")
    if len(frozen) == len(tensors):
        raise Refusal("every parameter is frozen, which leaves nothing to train.")
    return [
        Trained(
            *one,
            rate=factors.get(one.name, 1.0) * shares.get(one.param, 1.0),
            decay=float(one.name not in undecayed),
            ratio=ratios.get(one.role, 1.0),
        )
        for one in tensors
        if one.name not in frozen
    ]


class Replacement:
    """`models` hold the parameters, and the first is the script's model."""

    def __init__(
        self,
        chosen: Chosen,
        hparams: Mapping[str, Any],
        trained: Sequence[Trained],
        models: Sequence[nn.Module],
        rate: float,
        is_fused: bool,
    ) -> None:
        recipe = chosen.recipe(hparams["opt_hparams"], is_fused)
        self.params, self.is_plain = [one.param for one in trained], chosen.is_plain
        self._clip, self._seed = hparams.get("grad_clip"), hparams["rng_seed"]
        self._layout = Layout(recipe, trained, models)
        with self._seeded(-1):
            self.driver = _FrugalDriver(recipe, self._layout.given, rate, next(iter(models), None))
        self._evaluation = contextlib.ExitStack()
        self.is_evaluating = False
        self.was_evaluated = not self.driver.has_eval
        self._size = len(list(models[0].parameters())) if models else 0
        for model in models if self.driver.has_eval else ():
            is_whole = len(list(model.parameters())) >= self._size
            model.register_forward_pre_hook(self._on_forward(is_whole))

    def step(self, number: int, rate: float, backward: Backward) -> None:
        def prepared(kind: str) -> torch.Tensor:
            self._layout.write_values()
            loss = backward(kind)
            if self._clip:
                nn.utils.clip_grad_norm_(self.params, self._clip)
            self._layout.read_gradients()
            return loss

        if self.is_evaluating:
            raise Refusal(
                f"{self.driver.recipe.name} is evaluated at other parameters than it trains, so "
                "the script must call model.train() before it trains."
            )
        self.was_evaluated = not self.driver.has_eval
        self._layout.read_values()
        with self._seeded(number):
            self.driver.step(number, rate, prepared)
        self._layout.write_values()

    def _seeded(self, number: int) -> Any:
        """All ranks must draw alike, and the script's batches must not depend on the optimizer."""
        seed = (self._seed * 1_000_003 + number) % 2**32
        return contextlib.nullcontext() if self.is_plain else seeded(seed, self.params[0].device)

    def _on_forward(self, is_whole: bool) -> Callable[..., None]:
        """A schedule-free optimizer has to be told when the script evaluates."""

        @torch.compiler.disable
        def hook(module: nn.Module, inputs: Any) -> None:
            # A checkpointed layer runs without gradients, and a frozen one may not be `training`.
            signs = not module.training, not torch.is_grad_enabled()
            if (any if is_whole else all)(signs) and not self.is_evaluating:
                self._evaluation.enter_context(self.driver.evaluating())
                self.is_evaluating = self.was_evaluated = True
                self._layout.write_values()
            elif not any(signs) and self.is_evaluating:
                self._evaluation.close()
                self.is_evaluating = False
                self._layout.write_values()

        return hook


class _FrugalDriver(Driver):
    """Nearly every class calls its closure at once, or never. After a few such steps, this one
    stops copying the parameters to find out whether the gradient is still that of the step."""

    _habits: tuple[list[bool], ...] = ()
    """For each call of the first steps, whether it found nothing changed."""

    def _closure(self, loss: torch.Tensor, backward: Backward) -> Callable[[], torch.Tensor]:
        if len(self._habits) == _STEPS_TO_WATCH:
            if not any(self._habits):
                return lambda: backward("fresh")
            if all(habit == [True] for habit in self._habits):
                unused = [loss]
                return lambda: unused.pop() if unused else backward("fresh")
            return super()._closure(loss, backward)
        grads = [param.grad for param in self.params]
        careful, habit = super()._closure(loss, backward), list[bool]()
        self._habits += (habit,)

        def closure() -> torch.Tensor:
            is_kept = all(p.grad is grad for p, grad in zip(self.params, grads, strict=True))
            result = careful()
            pairs = zip(self.params, grads, strict=True)
            is_kept = is_kept and all(g is None or torch.equal(p.grad, g) for p, g in pairs)  # type: ignore[arg-type]
            habit.append(is_kept and result is loss)
            return result

        return closure
