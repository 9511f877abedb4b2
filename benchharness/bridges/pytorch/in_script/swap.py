"""What a script's `optimizer.step()` does instead: a step of the replacement."""

import array
from collections.abc import Callable
from typing import Any

import torch

from ..standalone.failures import Refusal
from .answering import Answers
from .channel import RATES, Channel
from .choosing import choose
from .replacement import Replacement, trained_of
from .roles import models_of, tensors_of


class Swap:
    """`own` is the script's optimizer. In the mode `survey`, nothing is built or trained."""

    def __init__(self, channel: Channel, own: Any, loss: torch.Tensor | None) -> None:
        self._channel, self._own = channel, own
        self._instructions, self._hparams = channel.instructions, channel.instructions["hparams"]
        if any(group.get("maximize") for group in own.param_groups):
            raise Refusal(
                "the script's optimizer has maximize=True, and the replacement would descend. "
                "Negate the objective instead."
            )
        self._num_groups = len(own.param_groups)
        self.losses: list[torch.Tensor | None] = []
        """Those of this step's backward passes."""
        rates = [
            *own.built_rates,
            *(float(g["lr"]) for g in own.param_groups[len(own.built_rates) :]),
        ]
        peaks = [g.get("max_lr") or rate for g, rate in zip(own.param_groups, rates, strict=True)]
        self._leader = next((i for i, peak in enumerate(peaks) if peak), 0)
        self._peak = peaks[self._leader]
        peak_of = {p: k for g, k in zip(own.param_groups, peaks, strict=True) for p in g["params"]}
        self._frozen = [param for param in peak_of if not param.requires_grad]
        # A rate of 0 freezes a group too.
        params = [p for p, peak in peak_of.items() if p.requires_grad and (peak or not self._peak)]
        self._models = models_of(params)
        _refuse_shards(params, self._models)
        self._tensors = tensors_of(params, self._models, loss, self._hparams.get("param_roles", ()))
        self._replacement: Replacement | None = None
        self.follows_script = self._hparams.get("lr_hparams", {}).get("schedule") == "script"
        if self._instructions["mode"] == "swap":
            shares = {p: peak / (self._peak or 1) for p, peak in peak_of.items()}
            self._replacement = self._build(shares if self.follows_script else {})

    @property
    def optimizers(self) -> list[Any]:
        return self._replacement.driver.optimizers if self._replacement else []

    def note(self, loss: torch.Tensor | None) -> None:
        is_needed = self._replacement and not self._replacement.is_plain
        self.losses.append(loss.detach() if loss is not None and is_needed else None)

    def step(
        self, number: int, closure: Callable[[], Any] | None, scaler: Any, clips: bool
    ) -> bool:
        """Whether it was taken."""
        if not (replacement := self._replacement):
            Answers(self._channel, self._tensors, self._models, clips).serve()
        losses, self.losses = self.losses, []
        if len(self._own.param_groups) != self._num_groups or any(
            param.requires_grad for param in self._frozen
        ):
            raise Refusal(
                "the script adds or unfreezes parameters as it trains, and the replacement cannot "
                "follow that. Let it train the same ones from its first step."
            )
        if number >= self._instructions["most_steps"] or not self._unscale(replacement):
            return False
        is_scaled = scaler is not None and scaler.is_enabled()

        def backward(kind: str) -> torch.Tensor:
            if kind == "same":
                return self._loss(losses, scaler if is_scaled else None)
            if kind == "fresh" and closure and len(losses) == 1 and not is_scaled:
                self._own.zero_grad()
                with torch.enable_grad():
                    return self._loss([closure().detach()], None)
            needs = "the gradient again within a step" if kind == "fresh" else "sampled labels"
            raise Refusal(
                f"{replacement.driver.recipe.name} needs {needs}. A script can give a gradient "
                "only as optimizer.step(closure), without accumulation or a GradScaler."
            )

        replacement.step(number, self._rate(number), backward)
        return True

    def fault_at_the_end(self) -> str:
        replacement = self._replacement
        if not replacement or replacement.was_evaluated:
            return ""
        return (
            f"{replacement.driver.recipe.name} is evaluated at other parameters than it trains, "
            "but the script did not call its model under eval() or no_grad() after its steps."
        )

    def _build(self, shares: dict[torch.nn.Parameter, float]) -> Replacement:
        if self.follows_script and not self._peak:
            raise Refusal(
                "the script builds its optimizer with lr=0, so `schedule: script` has no peak."
            )
        self._rates = array.array("d", (self._channel.folder / RATES).read_bytes())
        self._base = self._hparams["lr_hparams"].get("base_lr") or self._peak
        replacement = Replacement(
            choose(**self._instructions["optimizer"]),
            self._hparams,
            trained_of(self._tensors, self._hparams, shares),
            self._models,
            max(self._rates, default=self._base),
            bool(self._own.defaults.get("fused")),
        )
        if not replacement.driver.has_rate and len(set(self._rates)) != 1:
            raise Refusal(
                f"{replacement.driver.recipe.name} has no `lr` in its groups, so a schedule would "
                "have no effect. Use a constant rate."
            )
        return replacement

    def _rate(self, number: int) -> float:
        if self.follows_script:
            return float(self._own.param_groups[self._leader]["lr"]) * (self._base / self._peak)
        return self._rates[number]

    def _unscale(self, replacement: Replacement) -> bool:
        """A GradScaler leaves that to a fused optimizer. False if the gradient overflowed."""
        if getattr(self._own, "found_inf", 0):
            return False
        if (scale := getattr(self._own, "grad_scale", None)) is not None:
            for param in replacement.params:
                if param.grad is not None:
                    param.grad.div_(scale.to(param.device))
        return True

    def _loss(self, losses: list[torch.Tensor | None], scaler: Any) -> torch.Tensor:
        """That of which the parameters hold the gradient. NaN if the script did not show it."""
        known = [loss for loss in losses if loss is not None]
        if not known:
            return _UNKNOWN
        total = torch.stack([loss.reshape(()) for loss in known]).sum()
        total = total / scaler.get_scale() if scaler else total
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(total)
            total /= torch.distributed.get_world_size()
        return total


_UNKNOWN = torch.tensor(float("nan"))


def _refuse_shards(params: list[torch.nn.Parameter], models: list[torch.nn.Module]) -> None:
    kinds = {kind.__name__ for each in (*params, *models) for kind in type(each).__mro__}
    if kinds & {"DTensor", "FlatParameter", "FullyShardedDataParallel", "FSDPModule"}:
        raise Refusal(
            "the script shards its parameters, with FSDP or DTensor, and an optimizer must see "
            "whole matrices. Run it with DDP."
        )
