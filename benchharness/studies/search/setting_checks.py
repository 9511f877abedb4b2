"""Finds the ways in which a study file would make one algorithm's search unfair or misnamed."""

import warnings

from benchharness import legacy, registry
from benchharness.errors import InputError
from benchharness.hyperparameters.building import read_recipe
from benchharness.hyperparameters.merging import flatten
from benchharness.studies.spec.spaces import Hparams, Preset, Space
from benchharness.studies.spec.study_file import Algorithm, Study, StudyWorkload

_DECAY = "opt_hparams.weight_decay"


def check_setting(
    study: Study,
    workload: StudyWorkload,
    algorithm: Algorithm,
    space: Space,
    given: Hparams,
    built: Hparams,
) -> None:
    """`given` are the overrides of one of the search's points, and `built` all its hparams."""
    _warn_if_not_inherited(workload, algorithm, given, built)
    if "optimizer" not in {*algorithm.hparams, *space.keys}:
        _check_name(algorithm, built["optimizer"])
    presets = [rival.space.name for rival in study.algorithms if isinstance(rival.space, Preset)]
    is_chosen = "l2_decay_factor" in {*given, *space.keys}
    if presets and not is_chosen and (factor := built["l2_decay_factor"]):
        warnings.warn(
            f"on {workload.key}, {algorithm.key} inherits an l2_decay_factor of {factor}, which "
            f"`search_space: {presets[0]}` turns off for others. Set it for the workload, or for "
            "this algorithm.",
            stacklevel=1,
        )
    if getattr(algorithm.space, "name", None) == "default" and "auto" in presets:
        warnings.warn(
            f"{algorithm.key} has `search_space: default`, which tunes less well than the `auto` "
            "of its rivals. Give all the same, to keep the comparison fair.",
            stacklevel=1,
        )
    if len(space.listed) > study.num_trials and not study.prune:
        warnings.warn(
            f"{algorithm.key}.search_space lists {len(space.listed)} points, and only the "
            f"first {study.num_trials} (num_trials) are tried.",
            stacklevel=1,
        )


def _warn_if_not_inherited(
    workload: StudyWorkload, algorithm: Algorithm, given: Hparams, built: Hparams
) -> None:
    """An algorithm must not silently lose the weight decay that its rivals have, or a `vary`."""
    if legacy.is_active():
        return
    recipe = flatten(read_recipe(workload.hparam_file)) if workload.hparam_file else {}
    is_regularized = flatten(built).get(_DECAY) or given.get("l2_decay_factor")
    wanted = {_DECAY} if (recipe | workload.hparams).get(_DECAY) and not is_regularized else set()
    if workload.variation:
        wanted |= {workload.variation.key} & workload.hparams.keys()
    for key in sorted(wanted - given.keys()):
        warnings.warn(
            f"{algorithm.key} runs without the {key} of {workload.key}, since it has another "
            "optimizer or schedule. Set or search its own, to keep the comparison fair.",
            stacklevel=1,
        )


def _check_name(algorithm: Algorithm, optimizer: str) -> None:
    """Keeps the report from giving one optimizer's results under another's name."""
    name = algorithm.name.split(" + ")[0].lower()
    if name != optimizer and name in registry.optimizers.names():
        raise InputError(
            f"a name chooses no optimizer, so this would run {optimizer}. Add hparam_overrides: "
            f"{{optimizer: {name}}}."
        )
