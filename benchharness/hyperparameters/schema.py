"""The hparams that the trainer itself reads, whatever the model."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from benchharness.errors import InputError
from benchharness.formats.locations import PathOrBucket
from benchharness.hyperparameters.bounds import (
    BelowOne,
    Check,
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveInt,
)
from benchharness.hyperparameters.quantization import Quantization

Seed = Annotated[int, Check("below 2^32", lambda seed: seed < 2**32)]
Role = Literal["embedding", "input", "hidden", "head", "bias", "scale", "other"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingHparams:
    batch_size: PositiveInt = 128
    total_accumulated_batch_size: PositiveInt | None = None
    rng_seed: Seed = 0
    num_epochs: Positive | None = None
    l2_decay_factor: NonNegative | None = None
    l2_decay_rank_threshold: Count = 2
    l2_decay_params: tuple[str, ...] = ()
    label_smoothing: Fraction | None = None
    grad_clip: Positive | None = None
    adaptive_grad_clip: Positive | None = None
    adaptive_grad_clip_exclude: tuple[str, ...] = ()
    weight_decay_exclude: tuple[str, ...] = ()
    frozen_params: tuple[str, ...] = ()
    lr_multipliers: tuple[tuple[str, NonNegative], ...] = ()
    embedding_lr_ratio: Positive = 1.0
    head_lr_ratio: Positive | None = None
    param_roles: tuple[tuple[str, Role], ...] = ()
    sam_rho: NonNegative = 0.0
    cautious: bool = False
    cautious_weight_decay: bool = False
    hyperball: bool = False
    model_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    ema_decay: BelowOne | None = None
    ema_warmup: bool = False
    layer_rescale_factors: Mapping[str, float] = dataclasses.field(default_factory=dict)
    quantization: Quantization = dataclasses.field(default_factory=Quantization)
    teacher_checkpoint: PathOrBucket | None = None
    deterministic: bool = True
    param_shards: PositiveInt | Literal["all"] = 1
    remat: Literal["none", "layer"] = "none"
    matmul_precision: Literal["default", "high", "highest"] = "default"
    parameterization: Literal["standard", "mup", "completep"] = "standard"
    base_hparams: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    mup_weight_decay: Literal["constant", "inverse_width"] = "constant"

    def __post_init__(self) -> None:
        if self.examples_per_step % self.batch_size:
            raise InputError(
                f"total_accumulated_batch_size ({self.examples_per_step}) must be a multiple of "
                f"batch_size ({self.batch_size})."
            )

    @property
    def examples_per_step(self) -> int:
        return self.total_accumulated_batch_size or self.batch_size

    @property
    def batches_per_step(self) -> int:
        return self.examples_per_step // self.batch_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitSizes:
    """Hparams that every dataset accepts. A synthetic dataset may redeclare them with defaults."""

    train_size: PositiveInt | None = None
    valid_size: Count | None = None
    test_size: Count | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RateScaling:
    """Hparams that every schedule accepts."""

    scale_by_batch_size: PositiveInt | None = None


RATE_RATIOS = {"embedding": "embedding_lr_ratio", "head": "head_lr_ratio"}
"""By role, the hparam that multiplies the learning rate of its tensors."""

TOKENIZER_FILE = "tokenizer.json"
"""In a folder that the hparam `tokenizer` names."""

LAYOUT = ("param_shards", "remat")
"""They change only rounding, so a trial may be resumed with others, on other devices."""

RENAMED = {
    "gradient_clipping": "Use grad_clip.",
    "use_shallue_label_smoothing": "Use label_smoothing, which gives (1-a) y + a/K.",
    "decode": "Leave it out: the metrics that need decoding, such as bleu, do it themselves.",
    "parametrization": "Use parameterization.",
    "learning_rate": "Use lr_hparams.base_lr.",
    "lr": "Use lr_hparams.base_lr.",
    "initial_value": "Use lr_hparams.base_lr.",
    "output_shape": "The dataset decides it.",
    "input_shape": "The dataset decides it.",
}
"""Keys that people bring from init2winit and elsewhere, and what to do instead."""
