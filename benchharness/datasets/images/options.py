"""The hparams that every dataset of photographs has."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Literal, TypeVar

from benchharness.hyperparameters.bounds import Count, Fraction, NonNegative, Positive, PositiveInt

Function = TypeVar("Function", bound=Callable[..., object])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageOptions:
    image_size: PositiveInt = 224
    eval_image_size: PositiveInt | None = None
    eval_crop: Literal["center_crop", "resize_crop"] = "center_crop"
    eval_crop_padding: Count = 32
    min_crop_area: Fraction = 0.08
    flip_probability: Fraction = 0.5
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    pixel_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    pixel_std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    randaug_num_layers: Count = 0
    randaug_magnitude: NonNegative = 10.0
    use_mixup: bool = False
    alpha: Positive = 0.2
    use_cutmix: bool = False


def takes_image_options(function: Function) -> Function:
    """Declares the fields of `ImageOptions` as the hparams that `**options` stands for."""
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    shared = inspect.signature(ImageOptions).parameters.values()
    function.__dict__["__signature__"] = signature.replace(parameters=[*own, *shared])
    return function
