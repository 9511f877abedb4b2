"""`search_space: default`: the same breadth of search for each main optimizer.

Stored studies find their trials by these values, so they must never change.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from benchharness import registry
from benchharness.analysis.results.dimension import Dimension
from benchharness.errors import InputError
from benchharness.hyperparameters.config import select
from benchharness.studies.spec.spaces import Hparams, Space

_RATE, _DECAY = "lr_hparams.base_lr", "opt_hparams.weight_decay"
_SCHEDULE, _WARM_UP = "lr_hparams.schedule", "lr_hparams.warmup_steps"


@dataclasses.dataclass(frozen=True)
class _DefaultSpace:
    """Learning rates and weight decays each span three decades, up to the maximum given."""

    max_rate: float
    max_decay: float
    momentum_key: str | None
    schedule: str = "cosine_warmup"
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)


# The default limit would turn a 64 x 64 kernel into one vector, which is slower and trains worse.
KEEP_MATRICES = {"merge_small_dims_block_size": 128}
STRONG_SHAMPOO = KEEP_MATRICES | {
    "graft_type": "RMSPROP",
    "decoupled_weight_decay": True,
    "moving_average_for_momentum": True,
    "preconditioning_compute_steps": 10,
    "start_preconditioning_step": 10,
}

DEFAULTS = {
    "sgd": _DefaultSpace(10, 1e-2, None),
    "momentum": _DefaultSpace(3, 1e-2, "momentum"),
    "nesterov": _DefaultSpace(3, 1e-2, "momentum"),
    "adam": _DefaultSpace(0.3, 1, "beta1"),
    "nadamw": _DefaultSpace(0.3, 1, "beta1"),
    "adabelief": _DefaultSpace(0.3, 1, "beta1"),
    "ademamix": _DefaultSpace(0.3, 1, "beta1"),
    "rmsprop": _DefaultSpace(0.1, 1, None),
    "adagrad": _DefaultSpace(10, 1e-2, None),
    "lamb": _DefaultSpace(1, 1, "beta1"),
    "lion": _DefaultSpace(0.03, 10, "beta1"),
    "muon": _DefaultSpace(1, 1, "momentum"),
    "normuon": _DefaultSpace(1, 1, "momentum"),
    "scion": _DefaultSpace(0.01, 10, "momentum"),
    "mars": _DefaultSpace(0.3, 1, "beta1"),
    "kl_shampoo": _DefaultSpace(0.3, 1, "beta1"),
    "kron": _DefaultSpace(0.1, 1, "beta1"),
    "soap": _DefaultSpace(0.3, 1, "beta1", settings=KEEP_MATRICES),
    "distributed_shampoo": _DefaultSpace(0.1, 1, "beta1", settings=STRONG_SHAMPOO),
    "schedule_free_adamw": _DefaultSpace(0.3, 1, "beta1", "constant_warmup"),
    "schedule_free_sgd": _DefaultSpace(30, 1e-2, "beta1", "constant_warmup"),
}


def default_space(optimizer: str, given: Hparams, held: Collection[str]) -> tuple[Hparams, Space]:
    """Returns the fixed hparams and the search space.

    The hparams in `given` override the fixed ones. The keys in `held` are not searched.
    """
    if optimizer not in DEFAULTS:
        raise InputError(
            f"search_space is `default`, but {optimizer} has none. Use `auto`, or write one out. "
            f"Those with a default are {', '.join(DEFAULTS)}."
        )
    default = DEFAULTS[optimizer]
    own = {f"opt_hparams.{key}": value for key, value in default.settings.items()}
    settings = {_SCHEDULE: default.schedule, "l2_decay_factor": None, **own} | given
    dimensions = {
        _RATE: _three_decades(default.max_rate),
        _DECAY: _three_decades(default.max_decay),
        _WARM_UP: Dimension(feasible_points=("2%", "5%", "10%")),
    }
    if default.momentum_key:
        momenta = Dimension(min=0.5, max=0.99, scaling="one_minus_log")
        dimensions[f"opt_hparams.{default.momentum_key}"] = momenta
    schedule = select(registry.schedules, settings[_SCHEDULE], _SCHEDULE)
    unused = {key for key in (_RATE, _WARM_UP) if key.split(".")[1] not in schedule.schema}
    unused |= {*held, _DECAY} if settings["l2_decay_factor"] else set(held)
    return settings, Space({key: dimensions[key] for key in dimensions if key not in unused})


def _three_decades(top: float) -> Dimension:
    return Dimension(min=float(f"{top / 1000:g}"), max=float(top), scaling="log")
