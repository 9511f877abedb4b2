"""Finds the hparams that a search would spend trials on, though they change no step."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchharness.hyperparameters.config import Choice, Config
from benchharness.hyperparameters.values import convert_all
from benchharness.training.optimizer_check.quadratic import SMALL_RATE, Failure, Problem

Searched = Mapping[str, Sequence[Any]]
"""By its name under `opt_hparams`: the value at which an hparam's search starts, then its ends."""

_RUNS = (
    (SMALL_RATE, 1.0, 24),
    (0.1, 1.0, 200),
    (SMALL_RATE, 1e-3, 200),
    (SMALL_RATE, 1e3, 200),
    (SMALL_RATE, 1.0, 3000),
)
"""Each has a rate, a scale of the gradient and a number of steps. The first shows most effects."""


def check_effects(
    problem_of: Callable[[Config], Problem], config: Config, searched: Searched
) -> str:
    start = with_values(config.optimizer, {name: values[0] for name, values in searched.items()})

    def problem(changes: Mapping[str, Any]) -> Problem:
        return problem_of(dataclasses.replace(config, optimizer=with_values(start, changes)))

    base, outcomes = problem({}), dict[Any, bytes]()

    def differs(other: Problem, rate_factor: float = 1.0) -> bool:
        for run in _RUNS:
            if run not in outcomes:
                outcomes[run] = base.outcome(*run)
            if other.outcome(run[0] * rate_factor, *run[1:]) != outcomes[run]:
                return True
        return False

    inert = [
        name
        for name, (first, *ends) in searched.items()
        if not any(differs(problem({name: end})) for end in ends if end != first)
    ]
    if not differs(base, 3.0):
        raise Failure("the learning rate changes none of its steps")
    if inert:
        raise Failure(
            f"`auto` would search {', '.join(inert)}, but no step changes with "
            f"{'it' if len(inert) == 1 else 'them'}. Is a part of the optimizer switched off? If "
            "that is meant, give a fixed value, or name those that matter in register(..., search=)"
        )
    return ", ".join(["the rate", *searched])


def with_values(optimizer: Choice, values: Mapping[str, Any]) -> Choice:
    """A name may lead into a list or a mapping, as `betas.0` and `group_hparams.rank` do."""
    hparams, schema = dict(optimizer.hparams), optimizer.component.schema
    for name, value in values.items():
        hparams = _replaced(hparams, name.split("."), value)
    changed = {key: schema[key] for key in values if key in schema}
    typed = convert_all({key: hparams[key] for key in changed}, changed, optimizer.name)
    return Choice(optimizer.component, hparams | typed)


def _replaced(whole: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    if isinstance(whole, tuple | list):
        at = int(path[0])
        return (*whole[:at], _replaced(whole[at], path[1:], value), *whole[at + 1 :])
    whole = dict(whole or {})
    return whole | {path[0]: _replaced(whole.get(path[0]), path[1:], value)}
