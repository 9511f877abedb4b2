"""How a tensor compares with its counterpart in the base model."""

import dataclasses

from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.params.roles import TensorRole


@dataclasses.dataclass(frozen=True)
class Ratios:
    """`depth` is the ratio of the numbers of residual branches, for a tensor inside one."""

    tensor: TensorRole
    base: TensorRole
    depth: float = 1.0

    @property
    def fan_in(self) -> float:
        # A lookup takes one row, however many there are.
        return 1.0 if self.tensor.role == "embedding" else self.tensor.fan_in / self.base.fan_in

    @property
    def fan_out(self) -> float:
        return self.tensor.fan_out / self.base.fan_out

    @property
    def initial_std(self) -> float:
        """Of the initial entries, over that of the base model's."""
        return self.fan_in ** (-1 if self.tensor.role == "head" else -0.5)

    @property
    def sgd_rate(self) -> float:
        return self.depth * self.fan_out / self.fan_in

    def shrinkage(self, training: TrainingHparams) -> float:
        """The factor of the product of the learning rate and the weight decay."""
        width = self.fan_out if self.fan_in == 1 else self.fan_in
        return 1 / width if training.mup_weight_decay == "inverse_width" else 1.0
