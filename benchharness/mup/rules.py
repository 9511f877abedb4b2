"""Each family of optimizers' rule for the rate and epsilon (Yang et al. 2022, Qiu et al. 2025)."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.mup.families import family_of
from benchharness.mup.ratios import Ratios
from benchharness.optimizers.core.factors import Factors
from benchharness.optimizers.core.matrices import is_matrix
from benchharness.optimizers.orthogonal.muon import ADAM_ROLES, shape_factor
from benchharness.optimizers.shampoo.blocking import merged_shape
from benchharness.optimizers.shampoo.whole_soap import longest_rotated_side
from benchharness.params.roles import Roles, TensorRole

Hparams = Mapping[str, Any]


def optimizer_factors(
    optimizer: Choice, training: TrainingHparams, ratios: Mapping[str, Ratios]
) -> dict[str, Factors]:
    """By path. Empty under `standard`."""
    if training.parameterization == "standard":
        return {}
    if training.hyperball:
        raise InputError(
            f"hyperball sets the size of its steps itself, and {training.parameterization} has no "
            "rule for it. Turn off one of them."
        )
    rule, with_adam = _RULES[family_of(optimizer, training.parameterization)], ()
    if optimizer.component.bridge:
        with_adam = optimizer(1.0).group_names(Roles((p, r.tensor) for p, r in ratios.items()))
    factors = {}
    for path, own in ratios.items():
        found = (_adam if path in with_adam else rule)(own, optimizer.hparams)
        factors[path] = found._replace(weight_decay=own.shrinkage(training) / found.rate)
    if rule is _soap:
        _warn_of_growing_blocks(optimizer, factors, ratios)
    return factors


def _warn_of_growing_blocks(
    optimizer: Choice, factors: Mapping[str, Factors], ratios: Mapping[str, Ratios]
) -> None:
    """How much a larger block weakens SOAP's step depends on the spectrum of the gradient."""
    gains = {path: factors[path].rate * own.fan_in for path, own in ratios.items()}
    if changed := [path for path, gain in gains.items() if not 0.5 <= gain**2 <= 2]:
        warnings.warn(
            f"{optimizer.name} rotates {changed[0]} in blocks of another size than in the base "
            "model. muP's rule is then only approximate, and the best rate may drift. For an exact "
            "one, give soap the variant blocked, a best_effort_shape_interpretation of false and a "
            "block_size of at most the smaller width. (benchharness coord_check)"
        )


def _sgd(ratios: Ratios, hparams: Hparams) -> Factors:
    return Factors(rate=ratios.sgd_rate)


def _adam(ratios: Ratios, hparams: Hparams) -> Factors:
    return Factors(rate=1 / ratios.fan_in, epsilon=1 / (ratios.fan_out * ratios.depth))


def _muon(ratios: Ratios, hparams: Hparams) -> Factors:
    adam_roles = () if hparams.get("only_roles") else hparams.get("adam_roles", ADAM_ROLES)
    if not is_matrix(ratios.tensor) or ratios.tensor.role in adam_roles:
        return _adam(ratios, hparams)
    is_rms = hparams.get("scaling") == "rms" or hparams.get("adjust_lr_fn") == "match_rms_adamw"
    scaling = "rms" if is_rms else "aspect"
    already = shape_factor(ratios.tensor, scaling) / shape_factor(ratios.base, scaling)
    aspect = math.sqrt(ratios.fan_out / ratios.fan_in)
    return Factors(rate=aspect / already, epsilon=1 / (aspect * ratios.depth))


def _soap(ratios: Ratios, hparams: Hparams) -> Factors:
    """Whitening a block of n entries weakens its step, against Adam's, by the fourth root of n.

    Qiu et al. have the square root, which is the limit of blocks far larger than a batch's rank.
    At real sizes it makes the activations' changes grow with the root of the width.
    """
    is_blocked = hparams.get("variant") == "blocked"
    size = _block_size if is_blocked else _rotated_size
    gain = (size(ratios.tensor, hparams) / size(ratios.base, hparams)) ** 0.25
    adam = _adam(ratios, hparams)
    first_step = 1 / gain if is_blocked else 1  # The blocked variant begins with plain Adam.
    return Factors(gain * adam.rate, gain**2 * adam.epsilon, first_step=first_step)


def _rotated_size(tensor: TensorRole, hparams: Hparams) -> float:
    limit = longest_rotated_side(tensor, hparams.get("max_precond_dim", math.inf))
    return math.prod(side for side in (tensor.fan_in, tensor.fan_out) if side <= limit)


def _block_size(tensor: TensorRole, hparams: Hparams) -> float:
    """The mean number of entries in a block."""
    shape = tensor.layer_shape
    limit = hparams["skip_preconditioning_dim_size_gt"]
    if limit is not None and max(shape, default=1) > limit:
        return 1
    if hparams["best_effort_shape_interpretation"]:
        shape = merged_shape(shape, hparams["merge_small_dims_block_size"])
    return math.prod(side / math.ceil(side / hparams["block_size"]) for side in shape)


_RULES: dict[str, Callable[[Ratios, Hparams], Factors]] = {
    "sgd": _sgd,
    "adam": _adam,
    "muon": _muon,
    "soap": _soap,
}
