"""Joins what a workload, an algorithm and a point set into one trial's `hparam_overrides`."""

from pathlib import Path

from benchharness import registry
from benchharness.hyperparameters.building import build_hparams, chosen_hparams
from benchharness.hyperparameters.config import select
from benchharness.hyperparameters.merging import flatten
from benchharness.plan.spaces import Hparams, points_into_list, split_at_entry, with_entry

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
    return joined


def build(recipe: Path | None, given: Hparams) -> Hparams:
    return build_hparams(hparam_file=recipe, hparam_overrides=given).to_dict()


def with_point(recipe: Path | None, fixed: Hparams, point: Hparams) -> Hparams:
    """As `join`, where a key such as `opt_hparams.betas.0` replaces one entry of a list."""
    entries = {key: value for key, value in point.items() if points_into_list(key)}
    given = join(recipe, fixed, {key: point[key] for key in point if key not in entries})
    built = flatten(build(recipe, given)) if entries else {}
    for key, value in entries.items():
        name, path = split_at_entry(key)
        if isinstance(built.get(name), tuple | list):
            given[name] = built[name] = with_entry(built[name], path, value, key)
        else:
            given[key] = value  # A mapping may have such a key too.
    return given
