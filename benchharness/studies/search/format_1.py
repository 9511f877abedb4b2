"""How a study of format 1 joined its hparams. It goes on so, to keep one rule for all trials."""

from benchharness import legacy
from benchharness.studies.spec.spaces import Hparams

_KEPT = ("lr_hparams.base_lr", "lr_hparams.scale_by_batch_size")


def join(earlier: Hparams, later: Hparams, corrected: Hparams) -> Hparams:
    """Discards the hparams of an optimizer or schedule, but only if `earlier` names it."""
    for key, prefix in (("optimizer", "opt_hparams."), ("lr_hparams.schedule", "lr_hparams.")):
        if key in earlier and later.get(key, earlier[key]) != earlier[key]:
            earlier = {k: v for k, v in earlier.items() if k in _KEPT or not k.startswith(prefix)}
    joined = earlier | later
    if lost := sorted(corrected.keys() - joined.keys()):
        legacy.warn(
            f"an algorithm with another optimizer or schedule does not inherit {', '.join(lost)}"
        )
    return joined
