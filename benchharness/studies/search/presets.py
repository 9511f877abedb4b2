"""An algorithm's fixed hparams and search space, with `auto` or `default` filled in."""

from collections.abc import Callable, Collection
from typing import Any

from benchharness import registry
from benchharness.bridges.algoperf.hparams import key_in_search_space
from benchharness.bridges.algoperf.loading import BRIDGE
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.config import FLAT_TABLES, select
from benchharness.hyperparameters.merging import flatten
from benchharness.studies.search.overrides import build, join, points_into_list
from benchharness.studies.spec.auto_spaces import COOLDOWN, RATE, SCHEDULE, WARM_UP, auto_space
from benchharness.studies.spec.default_spaces import default_space
from benchharness.studies.spec.spaces import Hparams, Preset, Space, as_hparam
from benchharness.studies.spec.study_file import Algorithm
from benchharness.studies.spec.workloads import StudyWorkload
from benchharness.training.setup import TrialSetup

_UNDECAYED_ROLES = ("bias", "scale")
_DEPEND_ON_WORKLOAD = {"grad_clip", "weight_decay_exclude"}


def fixed_and_searched(
    workload: StudyWorkload, algorithm: Algorithm, set_up: Callable[[Hparams], TrialSetup]
) -> tuple[Hparams, Space]:
    """`set_up` loads the data and the model of built hparams."""
    fixed, space = join(workload.hparam_file, workload.hparams, algorithm.hparams), algorithm.space
    variation = workload.variation
    varied = {variation.key} if variation else set()
    varied_leaves = set(flatten({variation.key: variation.value})) if variation else set()
    if isinstance(space, Preset):
        # Stored studies find the trials of `default` by its points, so it does not look inside.
        held = {*algorithm.hparams, *(varied_leaves if space.name == "auto" else varied)}
        fixed, space = _resolve(space, workload, fixed, held, set_up)
    elif "optimizer" in fixed and _is_submission(fixed["optimizer"]):
        space = space.renamed(key_in_search_space)
    if clash := varied & {*algorithm.hparams, *space.keys}:
        raise InputError(f"the algorithm sets {clash.pop()}, which is under vary.")
    if entries := sorted(_entries_of(varied_leaves, space.keys)):
        raise InputError(f"the algorithm searches {entries[0]}, whose list is under vary.")
    scaled, own = workload.cell.hparams if workload.cell else {}, {*algorithm.hparams, *space.keys}
    if lost := sorted(own.intersection(scaled) | _entries_of(scaled, own)):
        raise InputError(
            f"the algorithm sets or searches {lost[0]}, which would override the scale's. Remove "
            "it from either."
        )
    return fixed, space


def _entries_of(lists: Collection[str], keys: Collection[str]) -> set[str]:
    prefixes = tuple(f"{name}." for name in lists)
    return {key for key in keys if key.startswith(prefixes) and points_into_list(key)}


def _is_submission(optimizer: Any) -> bool:
    return select(registry.optimizers, optimizer, "optimizer").bridge == BRIDGE


def _resolve(
    preset: Preset,
    workload: StudyWorkload,
    given: Hparams,
    held: Collection[str],
    set_up: Callable[[Hparams], TrialSetup],
) -> tuple[Hparams, Space]:
    """`given` are the user's hparams, and the keys in `held` are not searched."""
    names = {key: given[key] for key in (*FLAT_TABLES, "optimizer") if key in given}
    usual = build(workload.hparam_file, names)
    optimizer = usual["optimizer"]
    if SCHEDULE in preset.dropped:  # The preset then searches only what this schedule has.
        given = {SCHEDULE: usual["lr_hparams"]["schedule"]} | given
    if preset.name == "default":
        fixed, space = default_space(optimizer, given, held)
    else:
        problem = {
            key: value
            for key, value in (given | Space(preset.added).extremes()[0]).items()
            if not key.startswith(("opt_hparams", "lr_hparams", "optimizer"))
            and not points_into_list(key)
        }
        setup = set_up(build(workload.hparam_file, problem))
        fixed, space = auto_space(optimizer, given, held, _for_workload(setup))
    return _extended(preset, fixed, space, given, held)


def _for_workload(setup: TrialSetup) -> Hparams:
    """Clipping on text, and no decay on biases and norms, unless the workload has its own."""
    training, settings = setup.config.training, dict[str, object]()
    is_clipped = training.grad_clip or training.adaptive_grad_clip
    if setup.dataset.spec.input_kind == "tokens" and not is_clipped:
        settings["grad_clip"] = 1.0
    roles = {tensor.role for tensor in setup.workload.roles.values()}
    if roles.intersection(_UNDECAYED_ROLES) and not training.weight_decay_exclude:
        settings["weight_decay_exclude"] = [f"role:{role}" for role in _UNDECAYED_ROLES]
    return settings


def _extended(
    preset: Preset, fixed: Hparams, space: Space, given: Hparams, held: Collection[str]
) -> tuple[Hparams, Space]:
    known = {*fixed, *space.dimensions, *held, *_DEPEND_ON_WORKLOAD}
    if unknown := sorted(preset.dropped - known):
        raise InputError(
            f"search_space drops {unknown[0]}, which `{preset.name}` neither searches nor sets."
            f"{suggestion(unknown[0], known)}"
        )
    fixed = {k: v for k, v in fixed.items() if k not in preset.dropped or k in given}
    if SCHEDULE in preset.added and COOLDOWN not in given:
        fixed.pop(COOLDOWN, None)
    # These have no default that suits the optimizer, so they stay at their usual values.
    for key in {RATE, WARM_UP} & preset.dropped & space.dimensions.keys() - given.keys():
        dimension = space.dimensions[key]
        middle = dimension.feasible_points[1] if dimension.feasible_points else dimension.at(0.5)
        fixed[key] = as_hparam(dimension, space.starts.get(key, middle))
    gone = {*preset.dropped, *preset.added, *_entries_of(preset.added, space.dimensions)}
    if "l2_decay_factor" in preset.added:
        gone.add("opt_hparams.weight_decay")
    kept = {key: value for key, value in space.dimensions.items() if key not in gone}
    starts = {key: value for key, value in space.starts.items() if key in kept}
    return fixed, Space(kept | dict(preset.added), starts=starts)
