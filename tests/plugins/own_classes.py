"""PyTorch classes under names that say nothing."""

import torch

import benchharness as bh

register = bh.registry.optimizers.register


@register("own_class")
class Copy(torch.optim.AdamW):
    pass


@register("own_with_modes")
class WithModes(torch.optim.AdamW):
    def train(self):
        pass

    def eval(self):
        pass


@register("own_by_name")
class ByName(torch.optim.SGD):
    def __init__(self, named_parameters, lr=0.001, weight_decay=0.0):
        super().__init__([p for _, p in named_parameters], lr=lr, weight_decay=weight_decay)


@register("own_one_rate")
class OneRate(torch.optim.SGD):
    """Like Prodigy, it refuses groups with different rates, and only when it steps."""

    def step(self, closure=None):
        if len({group["lr"] for group in self.param_groups}) > 1:
            raise RuntimeError("all groups must have one rate")
        return super().step(closure)


@register("own_first_rate")
class FirstRate(torch.optim.SGD):
    """It reads the rate of its first group alone."""

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p -= self.param_groups[0]["lr"] * p.grad


@register("own_scaled")
class Scaled(torch.optim.SGD):
    """Its steps are tiny until it has found their size."""

    def __init__(self, params, lr=3.0):
        super().__init__(params, lr=lr)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p -= 1e-6 * group["lr"] * p.grad.sign()


@register("own_evaluated_elsewhere")
class EvaluatedElsewhere(torch.optim.AdamW):
    factor = 1

    def train(self):
        self._scale_to(1)

    def eval(self):
        self._scale_to(0.5)

    def _scale_to(self, factor):
        for group in self.param_groups:
            for tensor in group["params"]:
                tensor.data.mul_(factor / self.factor)
        self.factor = factor
