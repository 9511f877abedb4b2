"""An ablation: an algorithm with some hparams changed, and tuned by the same rules."""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from typing import Any

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.merging import flatten
from benchharness.plan.dimension import Dimension
from benchharness.plan.entries import Algorithm, Setting
from benchharness.plan.manifest import digest
from benchharness.plan.spaces import Auto, Hparams, Space, entries_of, points_into_list, value_of
from benchharness.studies.planning.searching import Searcher
from benchharness.studies.spec.algorithms import variant_name


def variant_of(parent: Searcher, name: str) -> Algorithm:
    """A searched hparam stays in the space with its one value, so both draw the same points."""
    algorithm, changes = parent.algorithm, parent.algorithm.ablations[name]
    searched, space = parent.setting.space.keys, algorithm.space
    held = {key: own for key, own in changes.items() if key in searched or points_into_list(key)}
    single = {key: Dimension(feasible_points=(value,)) for key, value in held.items()}

    def kept(keys: Mapping[str, Any]) -> dict[str, Any]:
        return {key: keys[key] for key in keys if key not in entries_of(changes, keys)}

    if isinstance(space, Auto):
        space = Auto(space.name, kept(space.added) | single, space.dropped - changes.keys())
    elif space.dimensions:
        space = Space(kept(space.dimensions) | single)
    else:
        points = (kept(point) | held for point in space.listed)
        space = Space(listed=tuple({digest(point): point for point in points}.values()))
    # Its name no longer says which optimizer it runs.
    optimizer = {key: own for key, own in parent.setting.fixed.items() if key == "optimizer"}
    return dataclasses.replace(
        algorithm,
        name=variant_name(algorithm.name, name),
        key=f"{algorithm.key}.ablations.{name}",
        hparams=optimizer | algorithm.hparams | {k: v for k, v in changes.items() if k not in held},
        space=space,
        ablations={},
    )


def setting_of(parent: Searcher, name: str, algorithms: Sequence[Algorithm]) -> Setting:
    """`auto` places its ranges anew, since a part that is removed may have set the step's size.

    Unless the ablation brings another component, all else is searched or fixed as for its parent.
    """
    variant, changes = variant_of(parent, name), parent.algorithm.ablations[name]
    [setting], before = parent.engine.settings([variant], algorithms), parent.setting
    if not changes.keys() & {"optimizer", "initializer"}:
        space, searched = setting.space, {*before.space.dimensions, *changes}
        ranges = {key: own for key, own in space.dimensions.items() if key in searched}
        starts = {key: start for key, start in space.starts.items() if key in ranges}
        alike = {*setting.fixed, *space.dimensions} - {*ranges, *changes}
        fixed = setting.fixed | {key: own for key, own in before.fixed.items() if key in alike}
        setting = Setting(fixed, Space(ranges, space.listed, starts))
    built = parent.engine.complete(setting.fixed, setting.space.extremes()[0])
    if ignored := [key for key in changes if parent.engine.ignores(key, built)]:
        raise InputError(
            f"{variant.key} sets {ignored[0]}, which {parent.algorithm.name} ignores. Its own "
            "hparams are under opt_hparams."
        )
    of_parent = parent.hparams_at(before.space.extremes()[0])
    if "optimizer" not in changes:
        _refuse_new_names(variant.key, built, of_parent)
    if not _changes_anything(before.space.keys, of_parent, built, changes):
        raise InputError(
            f"{variant.key} on {parent.workload.key} changes nothing: {parent.algorithm.name} "
            "has those values already."
        )
    return setting


def _refuse_new_names(key: str, after: Hparams, before: Hparams) -> None:
    """Under an optimizer that takes any name, a misspelt one would pass for an idle part."""
    known = before.get("opt_hparams", {})
    for name in after.get("opt_hparams", {}):
        if name not in known:
            raise InputError(
                f"{key} sets opt_hparams.{name}, which its algorithm lacks."
                f"{suggestion(name, known)} If the name is right, give the algorithm its usual "
                "value, in hparam_overrides or with --fix."
            )


def _changes_anything(
    searched: Set[str], before: Hparams, after: Hparams, changes: Hparams
) -> bool:
    if searched & changes.keys() or entries_of(changes, searched):
        return True
    is_new = changes.keys() & flatten(after).keys() - flatten(before).keys()
    return bool(is_new) or any(value_of(key, before) != value_of(key, after) for key in changes)
