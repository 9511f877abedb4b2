"""Finds the ways in which a study file would make one algorithm's search unfair or misnamed."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from benchharness import registry
from benchharness.analysis.formatting import join_with_and
from benchharness.bridges.algoperf.loading import BRIDGE
from benchharness.errors import InputError
from benchharness.hyperparameters.building import read_recipe
from benchharness.hyperparameters.config import select
from benchharness.hyperparameters.merging import flatten
from benchharness.studies.spec.auto_spaces import SCHEDULE
from benchharness.studies.spec.spaces import Hparams, Preset, Space
from benchharness.studies.spec.study_file import Algorithm, Study
from benchharness.studies.spec.workloads import StudyWorkload

_MAX_RATE_LEFT = 0.25
_DECAY = "opt_hparams.weight_decay"
_REGULARIZES = re.compile(r"weight_?decay(?!_exclude)|l2_decay_factor|\bwd\b")
_SECOND_RATES = {"opt_hparams.adam_lr_ratio", "opt_hparams.rest_lr_ratio"}


@dataclasses.dataclass(frozen=True)
class Setting:
    """`given` are the overrides of one of the search's points, and `built` all its hparams."""

    algorithm: Algorithm
    space: Space
    given: Hparams
    built: Hparams

    @property
    def is_auto(self) -> bool:
        return isinstance(self.algorithm.space, Preset) and self.algorithm.space.name == "auto"


def check_setting(study: Study, workload: StudyWorkload, setting: Setting) -> None:
    algorithm, space, given, built = setting.algorithm, setting.space, setting.given, setting.built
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


def check_rivals(
    workload: StudyWorkload, settings: Sequence[Setting], reads_tokens: Callable[[Hparams], bool]
) -> None:
    """What `auto` gives to some algorithms, another must not lack unless the user chose so."""
    if workload.cell and workload.cell.tuned_at:
        _check_transfer_alike(workload, settings)
    if not (autos := [setting for setting in settings if setting.is_auto]):
        return
    _check_embedding_rates(workload, settings, reads_tokens)
    for setting in settings:
        for what, remedy in _lacking(workload, setting, autos):
            warnings.warn(
                f"on {workload.key}, {setting.algorithm.key} runs without the {what} that "
                f"`search_space: auto` gives to others. To keep the comparison fair, {remedy}.",
                stacklevel=1,
            )


def _check_embedding_rates(
    workload: StudyWorkload, settings: Sequence[Setting], reads_tokens: Callable[[Hparams], bool]
) -> None:
    """Muon's second rate also tunes the embedding's apart, which any optimizer may gain from."""
    favoured = [setting for setting in settings if _SECOND_RATES.intersection(setting.space.keys)]
    lacking = [
        setting.algorithm.key
        for setting in settings
        if setting not in favoured and not _is_submission(setting)
        if not any(key.startswith("lr_multipliers") for key in _chosen_keys(workload, setting))
    ]
    if favoured and lacking and reads_tokens(favoured[0].built):
        warnings.warn(
            f"on {workload.key}, {favoured[0].algorithm.key} tunes a second learning rate, which "
            f"covers the embedding, unlike {join_with_and(lacking)}. To keep the comparison fair, "
            'set lr_multipliers: [["role:embedding", 1]] for the workload, and add '
            "`lr_multipliers.0: {feasible_points: [1, 4, 16]}` to each space with `extends`.",
            stacklevel=1,
        )


def _is_submission(setting: Setting) -> bool:
    return select(registry.optimizers, setting.built["optimizer"], "optimizer").bridge == BRIDGE


def _chosen_keys(workload: StudyWorkload, setting: Setting) -> set[str]:
    return {*workload.hparams, *setting.algorithm.hparams, *setting.space.keys}


def _check_transfer_alike(workload: StudyWorkload, settings: Sequence[Setting]) -> None:
    names = {setting.built["parameterization"]: setting.algorithm.key for setting in settings}
    if "standard" in names and (others := [key for key in names if key != "standard"]):
        warnings.warn(
            f"on {workload.key}, {names[others[0]]} takes its tuned rate over under {others[0]}, "
            f"and {names['standard']} without it, which may leave the latter undertuned. To keep "
            "the comparison fair, set parameterization for the workload, or remove tune_at.",
            stacklevel=1,
        )


def check_schedule_ends(workload: StudyWorkload, name: str, rates: Sequence[np.ndarray]) -> None:
    """Under `budgets`, a decay of a fixed length would be cut short in the shorter runs.

    Args:
        rates: Evenly spread over the run, for the shortest budget and a longer one.
    """
    short, long = (run[-1] / run.max() if run.max() else 0.0 for run in rates)
    if short > long + _MAX_RATE_LEFT:
        warnings.warn(
            f"on {workload.key}, the rate of {name} ends at {short:.0%} of its peak in the "
            f"shortest budget and at {long:.0%} in a longer one, which handicaps the short runs. "
            "Give the schedule's lengths as percentages.",
            stacklevel=1,
        )


def _lacking(
    workload: StudyWorkload, setting: Setting, autos: Sequence[Setting]
) -> Iterator[tuple[str, str]]:
    algorithm, built = setting.algorithm, setting.built
    if _is_submission(setting):
        return  # A submission has its own schedule, clipping and decay.
    chosen = _chosen_keys(workload, setting)
    if isinstance(algorithm.space, Preset):
        chosen |= algorithm.space.dropped
    elif SCHEDULE not in chosen and built["lr_hparams"]["schedule"] == "constant":
        yield "learning rate schedule", f"set its {SCHEDULE}"
    is_clipped = "grad_clip" in chosen or built["grad_clip"] or built["adaptive_grad_clip"]
    if not is_clipped and any(
        auto.given.get("grad_clip")
        and "grad_clip" not in {*auto.algorithm.hparams, *auto.space.keys}
        for auto in autos
    ):
        yield "gradient clipping", "set its grad_clip"
    is_regularized = any(map(_REGULARIZES.search, chosen))
    if setting.is_auto and not is_regularized and any(_DECAY in auto.space.keys for auto in autos):
        yield "tuned weight decay", "add its own decay or l2_decay_factor with `extends`"


def _warn_if_not_inherited(
    workload: StudyWorkload, algorithm: Algorithm, given: Hparams, built: Hparams
) -> None:
    """An algorithm must not silently lose the weight decay that its rivals have, or a `vary`."""
    recipe = flatten(read_recipe(workload.hparam_file)) if workload.hparam_file else {}
    is_regularized = flatten(built).get(_DECAY) or given.get("l2_decay_factor")
    wanted = {_DECAY} if (recipe | workload.hparams).get(_DECAY) and not is_regularized else set()
    if workload.variation:
        wanted |= {workload.variation.key} & workload.hparams.keys()
    if workload.cell:
        wanted |= workload.cell.hparams.keys()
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
