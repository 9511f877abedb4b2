"""Budgets, in steps or in data: `400`, `2ep`, `3e6 tokens` or `5e4 examples`."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.hyperparameters.values import convert
from benchharness.plan.fields import refuse_repeated
from benchharness.plan.identity import DataSizes
from benchharness.plan.manifest import Cell

SizesOf = Callable[[Cell], DataSizes | None]
"""None while no engine can be asked."""

_AMOUNT = re.compile(
    r"\s*(?P<number>(\d{1,20}\.?\d{0,20}|\.\d{1,20})(e\+?\d{1,2})?)\s*(?P<prefix>[kmbt]?)\s*"
    r"(?P<unit>ep|(epoch|token|example|step)s?)\s*",
    re.IGNORECASE | re.ASCII,
)
_MAX_STEPS = 2**31 - 1
_STAND_IN = 2**20
_NEEDS = {
    "epoch": "the length of an epoch (a command says it with steps_per_epoch)",
    "token": "data that is tokens, and a workload of the trainer",
    "example": "a batch size (a command says it with the hparam batch_size)",
}


class Amount(NamedTuple):
    number: Fraction
    unit: str

    def __str__(self) -> str:
        return f"{float(self.number):,.15g} {self.unit}{'s' * (self.number != 1)}"


Budget = int | Amount


def read_budgets(settings: Mapping[str, Any], key: str, kind: str) -> tuple[Budget, ...]:
    if kind == "baseline_budgets" and isinstance(settings.get(kind), str):
        raise InputError(f"{key}.{kind} must be `auto`, or a list of budgets.")
    given = convert(settings.get(kind, ()), tuple[Any, ...], f"{key}.{kind}")
    budgets = tuple(_read(each, f"{key}.{kind}[{index}]") for index, each in enumerate(given))
    if kind == "budgets" and kind in settings and not budgets:
        raise InputError(f"{key}.budgets must list one or more numbers of steps.")
    refuse_repeated(budgets, f"{key}.{kind}")
    return budgets


def _read(given: Any, key: str) -> Budget:
    match = _AMOUNT.fullmatch(given) if isinstance(given, str) else None
    try:
        if not match:
            return convert(given, PositiveInt, key)
    except InputError as error:
        hint = " A budget in data is as `2ep`, `3e6 tokens` or `5e4 examples`."
        raise InputError(f"{error}{hint * isinstance(given, str)}") from None
    number = Fraction(match["number"]) * 1000 ** " kmbt".index(match["prefix"].lower() or " ")
    unit = match["unit"].lower().removesuffix("s")
    if unit == "step":
        return convert(float(number), PositiveInt, key)
    return Amount(number, "epoch" if unit == "ep" else unit)


def at_budgets(
    outline: Cell, shared: Sequence[Budget], extra: Sequence[Budget], sizes_of: SizesOf
) -> list[Cell]:
    """The cells of one scale, shortest first. `extra` are the baseline's alone."""
    budgets = [*shared, *extra]
    sizes = sizes_of(outline) if any(isinstance(each, Amount) for each in budgets) else None
    cells: dict[int, Cell] = {}
    for index, budget in enumerate(budgets):
        cell = dataclasses.replace(outline, is_baseline_only=index >= len(shared))
        if isinstance(budget, Amount):
            steps = _in_steps(budget, sizes) if sizes else _STAND_IN + index
            examples, tokens, _ = sizes or DataSizes(0)
            cell = dataclasses.replace(
                cell,
                data=str(budget),
                examples_per_step=examples,
                tokens_per_example=tokens * (budget.unit == "token"),
            )
        else:
            steps = budget
        if steps in cells:
            raise InputError(f"the budgets {cells[steps].length} and {budget} are equally long.")
        cells[steps] = dataclasses.replace(cell, budget=steps)
    return [cells[steps] for steps in sorted(cells)]


def _in_steps(amount: Amount, sizes: DataSizes) -> int:
    """It rounds down, as `num_epochs` does."""
    sizes_of_a_step: dict[str, Fraction | int] = {
        "epoch": sizes.steps_per_epoch and 1 / sizes.steps_per_epoch,
        "token": sizes.examples_per_step * sizes.tokens_per_example,
        "example": sizes.examples_per_step,
    }
    if not (per_step := sizes_of_a_step[amount.unit]):
        raise InputError(f"a budget of {amount} needs {_NEEDS[amount.unit]}.")
    if not 1 <= (steps := amount.number // per_step) <= _MAX_STEPS:
        raise InputError(
            f"a budget of {amount} is {steps:,} steps, and must be from 1 to {_MAX_STEPS:,}."
        )
    return steps
