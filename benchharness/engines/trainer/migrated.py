"""The setting of a search that format 1 or 2 stored, if the study's file still asks for it.

Those formats kept no hash of the file, so it is compared with the plan and with the trials.
"""

from collections.abc import Sequence
from pathlib import Path

from benchharness.engines.auto.draft import COOLDOWN, MASK, SCHEDULE
from benchharness.engines.trainer.contender import Contender
from benchharness.engines.trainer.overrides import join
from benchharness.engines.trainer.presets import problem_of, written_space
from benchharness.errors import InputError
from benchharness.hyperparameters.building import chosen_hparams, read_recipe
from benchharness.hyperparameters.merging import flatten
from benchharness.plan.dimension import Dimension
from benchharness.plan.entries import Algorithm, Workload
from benchharness.plan.manifest import Search
from benchharness.plan.spaces import Auto, Hparams, Space
from benchharness.storage.migrations.study import hparams_of_preset, hparams_of_started
from benchharness.storage.migrations.trial import migrate_hparams
from benchharness.storage.trial import TrialDirectory

_REPLACED_BY_AUTO = ("optimizer", "opt_hparams", "lr_hparams", "l2_decay_factor", "grad_clip", MASK)
_DECAY = "opt_hparams.weight_decay"


def as_stored(
    workload: Workload, algorithm: Algorithm, search: Search, folders: Sequence[Path]
) -> Contender | None:
    written, recipe = written_space(workload, algorithm), workload.hparam_file
    if not _is_same_space(algorithm, written, search):
        return None
    space = Space(search.first_space, written.listed)
    given, fixed = (
        join(recipe, workload.hparams, algorithm.hparams),
        hparams_of_started(folders[:16]),
    )
    if not fixed or {"optimizer", "model", "dataset", SCHEDULE} & space.keys:
        implied = _with_former_defaults(workload, algorithm, given, space.keys)
        return Contender.pinned(workload, algorithm, implied, space)
    fixed = {k: v for k, v in fixed.items() if k not in {"rng_seed", *space.keys} and v != {}}
    if _DECAY in space.keys and fixed.get("l2_decay_factor"):
        del fixed["l2_decay_factor"]  # Suggested, and dropped at the points with a decay.
    in_recipe = flatten(read_recipe(recipe)) if recipe else {}
    asked = {k: v for k, v in in_recipe.items() if not k.startswith(_REPLACED_BY_AUTO)} | given
    kept, now = (Contender.pinned(workload, algorithm, f, space) for f in (fixed, fixed | asked))
    return kept if kept.ends == now.ends else None


def check_inherited(workload: Workload, algorithm: Algorithm, folders: Sequence[Path]) -> None:
    """In format 1, an algorithm with another optimizer or schedule lost the workload's hparams."""
    begun = next((trial for trial in map(TrialDirectory, folders) if trial.is_used()), None)
    if begun is None or begun.read_metadata()["format_version"] != 1:
        return
    given = join(workload.hparam_file, workload.hparams, algorithm.hparams)
    stored, own = flatten(begun.read_hparams()), written_space(workload, algorithm).keys
    for key, prefix in (("optimizer", "opt_hparams."), (SCHEDULE, "lr_hparams.")):
        if isinstance(algorithm.space, Auto) or workload.hparams.get(
            key, given.get(key)
        ) == given.get(key):
            continue
        inherited = given.keys() - algorithm.hparams.keys() - own
        if lost := [k for k in inherited if k.startswith(prefix) and stored.get(k) != given[k]]:
            raise InputError(
                f"it ran under a fault that is now corrected: it did not inherit the workload's "
                f"{min(lost)}. Its results still open, but it cannot go on. Use another directory."
            )


def _with_former_defaults(
    workload: Workload, algorithm: Algorithm, given: Hparams, searched: set[str]
) -> Hparams:
    recipe, preset = workload.hparam_file, algorithm.space
    if isinstance(preset, Auto):
        is_text = problem_of(workload, given).dataset.spec.input_kind == "tokens"
        implied = hparams_of_preset(preset.name, chosen_hparams(recipe, given), is_text)
        unset = {*preset.dropped, *([COOLDOWN] if SCHEDULE in {*given, *searched} else [])}
        unset |= set() if _DECAY in searched else {MASK}
        given = {key: value for key, value in implied.items() if key not in unset} | given
    if "optimizer" in searched:
        return given
    former = flatten(migrate_hparams(chosen_hparams(recipe, given)))
    return {key: value for key, value in former.items() if key.startswith("opt_hparams.")} | given


def _is_same_space(algorithm: Algorithm, written: Space, search: Search) -> bool:
    preset, stored = algorithm.space, search.first_space
    if not all(
        key in stored and _grew_from(own, stored[key]) for key, own in written.dimensions.items()
    ):
        return False
    rest = {key: dimension for key, dimension in stored.items() if key not in written.dimensions}
    if not isinstance(preset, Auto):
        return not rest
    # Every range of `auto` could widen, and none of `default`.
    is_alike = {dimension.widen for dimension in rest.values()} <= {preset.name == "auto"}
    return (
        is_alike
        and bool(rest or preset.dropped)
        and not rest.keys() & {*preset.dropped, *algorithm.hparams}
    )


def _grew_from(first: Dimension, stored: Dimension) -> bool:
    return stored == first.covering([end for end in (stored.min, stored.max) if end is not None])
