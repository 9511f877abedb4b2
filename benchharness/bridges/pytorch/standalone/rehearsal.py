"""An optimizer on a few made-up tensors, where it can be tried before any result depends on it."""

import dataclasses
from collections.abc import Sequence

import torch

from .driver import Driver, seeded, set_gradient
from .failures import Refusal
from .groups import Trained
from .recipe import Recipe
from .survey import Survey

_SIDE = 8


class Rehearsal:
    """It has one tensor of each kind in `tensors`, whose values it does not use."""

    def __init__(
        self, recipe: Recipe, tensors: Sequence[Trained], rate: float, is_small: bool
    ) -> None:
        self._arguments = recipe, tensors, rate, is_small
        self.rate, self.is_small, self.number = rate, is_small, 0
        self._device = tensors[0].param.device
        kinds = {(one.role, one.param.ndim, one.rate, one.decay): one for one in tensors[::-1]}
        with seeded(0, self._device):
            made_up = [self._like(one) for one in tensors if one in kinds.values()]
            self.driver = Driver(recipe, made_up, rate)

    @classmethod
    def begun(
        cls, recipe: Recipe, tensors: Sequence[Trained], rate: float, steps: int
    ) -> "Rehearsal | None":
        """After `steps`. None if it fails, which is for the real tensors to confirm."""
        for is_small in (True, False):  # A class may have been told the real shapes.
            try:
                rehearsal = cls(recipe, tensors, rate, is_small)
                rehearsal.run(steps)
            except Refusal:
                raise
            except Exception:
                continue
            return rehearsal
        return None

    def anew(self) -> "Rehearsal":
        return Rehearsal(*self._arguments)

    def run(self, steps: int) -> None:
        for _ in range(steps):
            with seeded(self.number + 1, self._device):
                self.driver.step(self.number, self.rate, self.backward)
            self.number += 1

    def backward(self, _: str = "same") -> torch.Tensor:
        """That of a quadratic, whose minimum moves at each step."""
        params, generator = self.driver.params, torch.Generator().manual_seed(self.number + 1)
        grads = [p.detach() - torch.randn(p.shape, generator=generator).to(p) for p in params]
        set_gradient(params, grads)
        return torch.stack([grad.square().sum() for grad in grads]).sum() / 2

    def survey(self) -> Survey:
        return Survey(self.driver.params, self.driver.optimizers)

    def _like(self, one: Trained) -> Trained:
        shape = [min(side, _SIDE) if self.is_small else side for side in one.param.shape]
        values = torch.randn(shape).to(one.param)
        return dataclasses.replace(one, param=torch.nn.Parameter(values))
