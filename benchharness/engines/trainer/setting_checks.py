"""Finds the ways in which a study file would make one algorithm's search unfair or misnamed."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from benchharness import registry
from benchharness.bridges.algoperf.loading import BRIDGE
from benchharness.engines.trainer.contender import Contender
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.building import chosen_hparams
from benchharness.hyperparameters.config import read_config, select
from benchharness.hyperparameters.merging import flatten
from benchharness.plan.entries import Algorithm, Workload
from benchharness.plan.spaces import Auto, Hparams
from benchharness.results.formatting import join_with_and
from benchharness.training.optimizer_check.traits import takes_decay_mask
from benchharness.training.setup import TrialSetup
from benchharness.training.step.rates import Rates
from benchharness.training.trial.checks import check_trial
from benchharness.training.trial.memory import TooLargeError

_MAX_RATE_LEFT = 0.25
_DECAY = "opt_hparams.weight_decay"
_REGULARIZES = re.compile(r"weight_?decay(?!_exclude)|l2_decay_factor|\bwd\b")
_EMBEDDING_RATE = re.compile(r"embedding_lr_ratio|lr_multipliers|(adam|rest)_lr_ratio")
_ALIASES = {"adamw": "adam", "shampoo": "distributed_shampoo"}


def optimizer_called(label: str) -> str | None:
    if label.startswith(tuple(f"{prefix}." for prefix in registry.optimizers.libraries())):
        return label
    known = {name.casefold(): name for name in registry.optimizers.names()}
    return (_ALIASES | known).get(label.casefold())


def with_named_optimizer(workload: Workload, algorithm: Algorithm) -> Algorithm:
    """An algorithm that is called after an optimizer runs it, unless it chooses another."""
    space, label = algorithm.space, algorithm.label
    if "optimizer" in {*algorithm.hparams, *algorithm.written_space.keys}:
        return algorithm
    inherited = chosen_hparams(workload.hparam_file, workload.hparams)["optimizer"]
    known = {name.casefold(): name for name in registry.optimizers.names()}
    named = optimizer_called(label)
    if inherited.rpartition(".")[2].casefold() == label.casefold() or named == inherited:
        return algorithm
    if named:
        return dataclasses.replace(algorithm, hparams=algorithm.hparams | {"optimizer": named})
    words = re.split(r"[\W_]+", label.casefold())
    hints = (suggestion(word, known.values()) for word in words if word in _ALIASES | known)
    hint = suggestion(label, known.values()) or next(hints, "")
    # Its name may be about what it sets, or about the optimizer that the workload chose.
    sets_nothing = algorithm.hparams.keys() <= (
        {"initializer"} if algorithm.name != label else set()
    )
    is_doubtful = hint and sets_nothing and isinstance(space, Auto) and inherited not in words
    if algorithm.is_listed or is_doubtful:
        raise InputError(
            f"no optimizer has that name, so this would run {inherited}.{hint} If a file registers "
            "it, add that to `plugins`. Otherwise choose one with hparam_overrides: "
            "{optimizer: NAME}."
        )
    return algorithm


def check_comparable(workload: Workload, settings: Sequence[Contender]) -> None:
    options = workload.options
    sizes = {end["batch_size"] for setting in settings for end in setting.ends}
    is_sampled = options.eval_num_batches or options.test_num_batches
    if is_sampled and len(sizes) > 1 and not options.eval_batch_size:
        raise InputError(
            "its trials differ in batch_size, so eval_num_batches would judge them on different "
            "examples. Set eval_batch_size too."
        )
    for setting in settings:
        if any(map(_runs_as_two_copies, setting.ends)):
            raise InputError(
                f"weight_decay_exclude would run {setting.algorithm.key} as two separate "
                "optimizers, since it takes no mask. Give its function a parameter "
                "`decay_mask=None`, or set weight_decay_exclude: [] for the workload."
            )


def _runs_as_two_copies(hparams: Hparams) -> bool:
    if not (hparams["weight_decay_exclude"] and hparams["opt_hparams"].get("weight_decay")):
        return False
    optimizer = read_config(hparams).optimizer
    return not (optimizer.component.bridge or takes_decay_mask(optimizer))


def check_cell(contender: Contender) -> None:
    """Refuses a scale that is too large, and a decay that shorter budgets would cut off."""
    workload, cell = contender.workload, contender.workload.cell
    setups = [TrialSetup.for_training(read_config(end), workload.options) for end in contender.ends]
    for setup in setups:  # One trial may be too large, but not a whole scale.
        try:
            check_trial(setup)
            break
        except TooLargeError:
            if setup is setups[-1]:
                raise
    if not (cell and cell.budget and workload.shortest_budget < cell.budget):
        return
    setup, shortest = setups[0], workload.shortest_budget
    own = Rates(setup.config, shortest, setup.dataset.spec.train_size)
    runs = own.sample(shortest), setup.rates.sample(cell.budget)
    short, long = (rates[-1] / rates.max() if rates.max() else 0.0 for rates in runs)
    if short > long + _MAX_RATE_LEFT:
        raise InputError(
            f"the rate ends at {short:.0%} of its peak in the shortest budget and at {long:.0%} in "
            "a longer one, which handicaps the short runs. Give the schedule's lengths as "
            "percentages, and no budget of only a few steps."
        )


def unequal_choices(
    workload: Workload, settings: Sequence[Contender], has_embedding: bool
) -> Iterator[str]:
    """What the file asks for that may be unfair, and that only its author can judge."""
    for setting in settings:
        key = setting.algorithm.key
        lost = {*(workload.cell.hparams if workload.cell else ())}
        if workload.variation:
            lost |= {workload.variation.key} & workload.hparams.keys()
        for name in sorted(lost - setting.fixed.keys() - setting.space.keys):
            yield f"{key} runs without the {name} of {workload.key}, which it does not have."
    ours = [setting for setting in settings if not is_submission(setting.ends[0])]
    yield from _lacking(workload, ours, _REGULARIZES, "its weight decay")
    yield from _without_decay(workload, ours)
    if has_embedding:
        yield from _lacking(workload, ours, _EMBEDDING_RATE, "the rate of its embedding")
    if workload.cell and workload.cell.tuned_at:
        names = {setting.ends[0]["parameterization"]: setting.algorithm.key for setting in settings}
        if "standard" in names and (others := [key for key in names if key != "standard"]):
            yield (
                f"on {workload.key}, {names[others[0]]} takes its tuned rate over under "
                f"{others[0]}, and {names['standard']} without it, which may leave it undertuned."
            )


def _lacking(
    workload: Workload, settings: Sequence[Contender], keys: re.Pattern[str], what: str
) -> Iterator[str]:
    """Names those that neither search nor set what a rival searches."""

    def is_chosen(setting: Contender) -> bool:
        space = setting.algorithm.space
        dropped = space.dropped if isinstance(space, Auto) else ()
        shared = workload.hparams.keys() - {"lr_multipliers"}  # A rival may search on top of those.
        return any(map(keys.search, (*shared, *setting.algorithm.hparams, *dropped)))

    favoured = [setting for setting in settings if any(map(keys.search, setting.space.keys))]
    lacking = [s.algorithm.key for s in settings if s not in favoured and not is_chosen(s)]
    if favoured and lacking:
        yield (
            f"on {workload.key}, {favoured[0].algorithm.key} tunes {what}, unlike "
            f"{join_with_and(lacking)}."
        )


def _without_decay(workload: Workload, settings: Sequence[Contender]) -> Iterator[str]:
    """Another optimizer does not inherit the weight decay of a recipe, or one that it lacks."""
    wanted = flatten(chosen_hparams(workload.hparam_file, workload.hparams)).get(_DECAY)
    for setting in settings if wanted else ():
        own = (*setting.algorithm.hparams, *setting.space.keys)
        is_regularized = setting.fixed.get(_DECAY) or workload.hparams.get("l2_decay_factor")
        if not (is_regularized or any(map(_REGULARIZES.search, own))):
            yield (
                f"{setting.algorithm.key} runs without the {_DECAY} of {workload.key}, since it "
                "has another optimizer."
            )


def is_submission(hparams: Hparams) -> bool:
    return select(registry.optimizers, hparams["optimizer"], "optimizer").bridge == BRIDGE
