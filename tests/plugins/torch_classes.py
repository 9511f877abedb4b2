"""PyTorch optimizers with the habits of published ones."""

import os
import random

import numpy as np
import torch

import benchharness as bh

register = bh.registry.optimizers.register


class Average:
    def __init__(self, value):
        self.value = value


@register("restless")
class Restless(torch.optim.Optimizer):
    """Draws from five generators, and keeps state in attributes, objects, views and bfloat16."""

    def __init__(self, params, lr=0.1, noise=0.01):
        super().__init__(params, {"lr": lr, "noise": noise})
        self.count, self.python = 0, random.Random(1)
        self.torch, self.shrink = torch.Generator().manual_seed(2), lambda count: 1 / (1 + count)

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        if os.environ.get("KILL_AT") == str(self.count):
            os.kill(os.getpid(), 9)
        if os.environ.get("FAIL_AT") == str(self.count):
            raise RuntimeError("as asked")
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    both = torch.zeros(2, *p.shape, dtype=torch.bfloat16, device=p.device)
                    state.update(both=both, momentum=both[1], average=Average(np.float64(0)))
                state["momentum"].lerp_(p.grad.bfloat16(), 0.5)
                state["average"].value += random.random() + np.random.rand() + self.python.random()
                noise = torch.randn_like(p) + torch.randn(p.shape, generator=self.torch).to(p)
                size = group["noise"] * state["average"].value * self.shrink(self.count)
                p -= group["lr"] * (state["both"].sum(0) + size * noise)


@register("averaging")
class Averaging(torch.optim.SGD):
    """Is evaluated at the mean of its iterates, and like schedule-free returns only to rounding."""

    def __init__(self, params, **options):
        super().__init__(params, **options)
        self.training = False

    def step(self):
        assert self.training
        super().step()
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("iterates", []).append(p.detach().clone())

    def _move(self, training):
        for p, state in self.state.items():
            offset = torch.stack(state["iterates"]).mean(0) - state["iterates"][-1]
            p.data += -offset if training else offset
        self.training = training

    def train(self):
        self._move(True)

    def eval(self):
        self._move(False)


@register("sharpness_aware")
class SharpnessAware(torch.optim.Optimizer):
    """Wraps another optimizer, and calls the closure after moving the parameters through .data."""

    def __init__(self, params, rho=0.05, **options):
        super().__init__(params, options)
        self.rho, self.base = rho, torch.optim.SGD(self.param_groups, **options)
        self.param_groups = self.base.param_groups

    def step(self, closure=None):
        params = [p for group in self.param_groups for p in group["params"]]
        norm = torch.stack([p.grad.norm() for p in params]).norm()
        before = [p.detach().clone() for p in params]
        for p in params:
            p.data += self.rho * p.grad / norm
        self.zero_grad()
        closure()
        for p, old in zip(params, before, strict=True):
            p.data = old
        self.base.step()


@register("telling")
class Telling(torch.optim.SGD):
    def __init__(self, model, lr=0.1):
        self.seen = {name: list(p.shape) for name, p in model.named_parameters()}
        super().__init__(model.parameters(), lr)


@register("hoarding")
class Hoarding(torch.optim.SGD):
    def step(self):
        self.later = lambda: 0
