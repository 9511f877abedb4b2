"""NFNet (Brock et al. 2021)."""

from typing import Annotated, Literal

import flax.linen as nn
import jax

from benchharness.datasets.core.dataset import DataSpec
from benchharness.hyperparameters.bounds import BelowOne, Check, PositiveInt
from benchharness.models.vision.normalizer_free import (
    Block,
    positions,
    scaled_gelu,
    standardized_conv,
)
from benchharness.models.vision.residual_parts import classify
from benchharness.registry import models

_F0_DEPTHS = (1, 2, 6, 3)
_GROUPS_PER_STAGE = (1, 2, 6, 6)
_STEM = ((8, 2), (4, 1), (2, 1), (1, 2))  # (divisor of group_width, stride) for each layer.

GroupWidth = Annotated[int, Check("a positive multiple of 8", lambda n: n > 0 and n % 8 == 0)]
StageDepths = Annotated[tuple[PositiveInt, ...], Check("1 to 4 stages", lambda d: 0 < len(d) < 5)]


class NFNet(nn.Module):
    num_classes: int
    stage_depths: tuple[int, ...]
    group_width: int
    dropout_rate: float
    stochastic_depth_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for number, (divisor, stride) in enumerate(_STEM, 1):
            x = scaled_gelu(x) if number > 1 else x
            features = self.group_width // divisor
            x = standardized_conv(features, 3, stride, name=f"stem_conv{number}")(x)
        for at in positions(self.stage_depths, self.stochastic_depth_rate):
            groups = _GROUPS_PER_STAGE[at.stage]
            width = groups * self.group_width
            layers = (
                (width, 1),
                (width, 3, at.stride, groups),
                (width, 3, 1, groups),
                (2 * width, 1),
            )
            block = Block(at, layers, scaled_gelu, se_ratio=0.5, pool_shortcut=True, name=at.name)
            x = block(x, train)
        x = scaled_gelu(standardized_conv(2 * x.shape[-1], 1, name="final_conv")(x))
        return classify(x, self.num_classes, self.dropout_rate, train)


@models.register("nfnet")
def nfnet(
    data: DataSpec,
    *,
    variant: Literal["F0", "F1", "F2", "F3", "F4", "F5", "F6"] = "F0",
    stage_depths: StageDepths | None = None,
    group_width: GroupWidth = 128,
    dropout_rate: BelowOne = 0.0,
    stochastic_depth_rate: BelowOne = 0.0,
) -> nn.Module:
    """NFNet. `stage_depths` replaces the variant's, and every width scales with `group_width`."""
    data.require("nfnet", "images")
    depths = stage_depths or tuple(depth * (int(variant[1]) + 1) for depth in _F0_DEPTHS)
    return NFNet(data.num_outputs, depths, group_width, dropout_rate, stochastic_depth_rate)
