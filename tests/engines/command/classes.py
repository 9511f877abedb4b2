"""Optimizers for the tests of the swap."""

import json

import torch


class Spy(torch.optim.Optimizer):
    """It moves nothing, and prints the loss and the rate and decay of each tensor."""

    def __init__(self, params, lr=1.0, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure=None):
        loss = closure().item()
        seen = {
            n: [g["lr"], g["weight_decay"]] for g in self.param_groups for n in g["param_names"]
        }
        print("spy", json.dumps([loss, seen]))
        for group in self.param_groups:
            for param in group["params"]:
                param.data -= 1e-30 if param.shape != (2, 2) else group["lr"]


class Noisy(torch.optim.SGD):
    def step(self):
        for param in (param for group in self.param_groups for param in group["params"]):
            param.grad += 0.01 * torch.randn_like(param)
        super().step()


class Extragradient(torch.optim.SGD):
    def step(self, closure):
        params = [param for group in self.param_groups for param in group["params"]]
        before = [param.data.clone() for param in params]
        super().step()
        closure()
        for param, old in zip(params, before, strict=True):
            param.data.copy_(old)
        super().step()


class EvaluatedAtZero(torch.optim.SGD):
    def train(self):
        pass

    def eval(self):
        for param in (param for group in self.param_groups for param in group["params"]):
            param.data.zero_()


class HalfDriven(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.curvature = 0

    def update_hessian(self):
        self.curvature += 1
