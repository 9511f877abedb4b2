"""The hparams under `quantization`."""

import dataclasses
import fnmatch
import warnings
from typing import Annotated

from benchharness.hyperparameters.bounds import Check, Positive, Steps

Bits = Annotated[int, Check("from 2 to 8, or null for off", lambda bits: 2 <= bits <= 8)]
Frequency = Annotated[int, Check("above 0, or -1 for once", lambda steps: steps > 0 or steps == -1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerBits:
    """The precision of the layers whose path, such as `/head`, matches the pattern `layers`."""

    layers: str
    weight_bits: Bits | None
    activation_bits: Bits | None

    @property
    def is_on(self) -> bool:
        return bool(self.weight_bits or self.activation_bits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantization:
    weight_bits: Bits | None = None
    activation_bits: Bits | None = None
    exceptions: tuple[LayerBits, ...] = ()
    unsigned: tuple[str, ...] = ()
    weight_quant_start_step: Steps = 0
    activation_bound: Positive | None = None
    activation_bound_start_step: Steps = 100
    activation_bound_update_freq: Frequency = 100

    def __post_init__(self) -> None:
        # Not an error: a float baseline is often a quantized recipe with its bits set to null.
        if self.unsigned and not any(rule.activation_bits for rule in self._rules):
            warnings.warn(
                "quantization.unsigned has no effect, since no layer has activation_bits."
            )

    @property
    def is_on(self) -> bool:
        return any(rule.is_on for rule in self._rules)

    def bits(self, layer: str) -> LayerBits:
        """The precision of `layer`: the last exception that matches it, or else the default."""
        return [rule for rule in self._rules if fnmatch.fnmatchcase(layer, rule.layers)][-1]

    def is_unsigned(self, layer: str) -> bool:
        return any(fnmatch.fnmatchcase(layer, pattern) for pattern in self.unsigned)

    @property
    def _rules(self) -> tuple[LayerBits, ...]:
        bits = {"weight_bits": self.weight_bits, "activation_bits": self.activation_bits}
        return LayerBits(layers="*", **bits), *self.exceptions
