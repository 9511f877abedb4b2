"""Gives the hparams of a trial of format 1 or 2 the meaning that they had when it was stored.

The formats have the same files. They differ in what an hparam means that `hparams.json` lacks.
"""

from collections.abc import Mapping
from typing import Any

FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "adagrad": {"initial_accumulator_value": 0.1, "epsilon": 1e-7},
    "ademamix": {"alpha_warmup_steps": 0, "beta3_warmup_steps": 0},
    "kron": {"preconditioner_update_probability": 0.05},
    "muon": {"beta2": 0.999, "epsilon": 1e-8, "bias_correction": True},
    "prodigy": {"bias_correction": True},
    "rmsprop": {"epsilon": 1e-8},
    "soap": {
        "variant": "blocked",
        "merge_small_dims_block_size": 4096,
        "skip_preconditioning_dim_size_gt": 4096,
        "max_precond_dim": 10_000,
    },
}
"""By optimizer, the `opt_hparams` whose defaults were others in formats 1 and 2."""

_IGNORED_BY_WHOLE_SOAP = ("block_size", "best_effort_shape_interpretation")
"""Format 2 accepted these with the variant `paper`, which now refuses them."""


def migrate_hparams(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of a stored `hparams.json`, with the same meaning under the present defaults.

    Those of format 3 keep their meaning, so the caller need not know the format.
    """
    optimizer, own = stored.get("optimizer"), stored.get("opt_hparams")
    if not (isinstance(optimizer, str) and isinstance(own, Mapping)):
        return dict(stored)  # Damaged, which the check of hparams will say.
    own = FORMER_DEFAULTS.get(optimizer, {}) | dict(own)
    if optimizer == "soap" and own["variant"] == "paper":
        own = {key: value for key, value in own.items() if key not in _IGNORED_BY_WHOLE_SOAP}
    return {**stored, "opt_hparams": own}
