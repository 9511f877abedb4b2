"""What a curvature evaluation measures."""

import dataclasses
import re
from typing import Annotated, Literal

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Check, Positive, PositiveInt

FolderName = Annotated[
    str,
    Check(
        "up to 100 letters, digits, spaces, dots and dashes, and not the name of a checkpoint",
        lambda name: bool(re.fullmatch(r"(?!ckpt_|damaged_)\w[\w .-]{0,99}", name)),
    ),
]
Seed = Annotated[int, Check("from 0 to 2^32 - 1", lambda seed: 0 <= seed < 2**32)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurvatureConfig:
    name: FolderName = "hessian"
    matrix: Literal["hessian", "gauss_newton"] = "hessian"
    num_batches: PositiveInt = 10
    num_lanczos_steps: PositiveInt = 60
    tolerance: Positive | None = None
    num_eigens: PositiveInt = 5
    num_probes: PositiveInt = 1
    rng_key: Seed = 0
    eval_hessian: bool = True
    eval_hess_grad_overlap: bool = True
    eval_gradient_covariance: bool = False
    block_hessian: bool = False
    precondition: bool = False
    compute_stats: bool = False
    num_eval_draws: PositiveInt = 3
    compute_interps: bool = False
    lower_thresh: float = -1.0
    upper_thresh: float = 1.0
    num_points: PositiveInt = 20

    def __post_init__(self) -> None:
        if self.lower_thresh >= self.upper_thresh:
            raise InputError(
                f"lower_thresh ({self.lower_thresh}) must be below upper_thresh "
                f"({self.upper_thresh})."
            )
