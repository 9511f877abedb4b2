"""Joins what a workload, an algorithm and a point set into one trial's `hparam_overrides`."""

from pathlib import Path

from benchharness import legacy, registry
from benchharness.hyperparameters.building import chosen_hparams
from benchharness.hyperparameters.config import select
from benchharness.hyperparameters.merging import flatten
from benchharness.studies.search import format_1
from benchharness.studies.spec.spaces import Hparams

_OWNERS = (
    ("optimizer", "opt_hparams.", registry.optimizers),
    ("lr_hparams.schedule", "lr_hparams.", registry.schedules),
)


def join(recipe: Path | None, earlier: Hparams, later: Hparams) -> Hparams:
    """`later` wins. If it changes the optimizer or schedule, the new one inherits what it can."""
    joined = earlier | later
    for key, prefix, table in _OWNERS:
        if key in later and any(name.startswith(prefix) for name in earlier):
            before = flatten(chosen_hparams(recipe, earlier))[key]
            old, new = (select(table, name, key).schema for name in (before, later[key]))
            # A key that neither has stays, and is refused as a mistake.
            unusable = {prefix + name for name in old.keys() - new.keys()} - later.keys()
            joined = {name: value for name, value in joined.items() if name not in unusable}
    return format_1.join(earlier, later, joined) if legacy.is_active() else joined
