"""The trainer's `adam` and `muon` in PyTorch, with the same hparams and the same steps."""

from typing import Any

import torch

from ..standalone.recipe import Recipe

_QUINTIC = (3.4445, -4.7750, 2.0315)


def adamw(
    is_fused: bool,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> Recipe:
    hparams = _of_adamw(is_fused, beta1, beta2, epsilon, weight_decay)
    return Recipe(torch.optim.AdamW, "adamw", hparams)


def muon(
    is_fused: bool,
    *,
    momentum: float = 0.95,
    nesterov: bool = True,
    newton_schulz_steps: int = 5,
    adam_lr_ratio: float = 0.1,
    beta1: float = 0.9,
    beta2: float = 0.95,
    epsilon: float = 1e-10,
    weight_decay: float = 0.0,
    adam_weight_decay: float | None = None,
) -> Recipe:
    own = {"momentum": momentum, "nesterov": nesterov, "steps": newton_schulz_steps}
    decay = weight_decay if adam_weight_decay is None else adam_weight_decay
    return Recipe(
        _Muon,
        "muon",
        own | {"weight_decay": weight_decay},
        only_roles=("input", "hidden"),
        rest_lr_ratio=adam_lr_ratio,
        rest_hparams=_of_adamw(is_fused, beta1, beta2, epsilon, decay),
    )


def _of_adamw(
    is_fused: bool, beta1: float, beta2: float, epsilon: float, decay: float
) -> dict[str, Any]:
    fused = is_fused or None
    return {"betas": (beta1, beta2), "eps": epsilon, "weight_decay": decay, "fused": fused}


class _Muon(torch.optim.Optimizer):
    """Unlike `torch.optim.Muon`, it takes convolutions' kernels, and computes in float32."""

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float,
        nesterov: bool,
        steps: int,
        weight_decay: float,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be from 0 to below 1, not {momentum}")
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self._momentum, self._nesterov, self._steps = momentum, nesterov, steps

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in (each for each in group["params"] if each.grad is not None):
                grad, state = param.grad.flatten(1).float(), self.state[param]
                if not state:
                    state["mean"] = torch.zeros_like(grad)
                mean = state["mean"].lerp_(grad, 1 - self._momentum)
                direction = grad.lerp(mean, self._momentum) if self._nesterov else mean
                aspect = max(1, grad.shape[0] / grad.shape[1]) ** 0.5
                step = self._orthogonalized(direction).reshape(param.shape)
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.add_(step, alpha=-group["lr"] * aspect)

    def _orthogonalized(self, matrix: torch.Tensor) -> torch.Tensor:
        if matrix.shape[0] > matrix.shape[1]:
            return self._orthogonalized(matrix.T).T
        (a, b, c), matrix = _QUINTIC, matrix / (matrix.norm() + 1e-7)
        for _ in range(self._steps):
            gram = matrix @ matrix.T
            matrix = matrix.addmm(gram.addmm(gram, gram, beta=b, alpha=c), matrix, beta=a)
        return matrix
