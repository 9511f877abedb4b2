"""Says which hparams each algorithm tried and which it kept fixed, from its trials' own files."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchharness.analysis.statistics.edges import as_number
from benchharness.plan.dimension import Dimension
from benchharness.results.formatting import join_with_and
from benchharness.results.study_results import Entry, Results

_SCALINGS = {"linear": "", "log": ", log scale", "one_minus_log": ", log scale in 1 - x"}
_SCHEDULE, _MASK = "lr_hparams.schedule", "weight_decay_exclude"
_CLIPPING = ("grad_clip", "adaptive_grad_clip")
_ALWAYS = ("optimizer", _SCHEDULE, _MASK, *_CLIPPING)
"""These have a clause of their own."""
_IF_SET = (
    *("l2_decay_factor", "l2_decay_params", "adaptive_grad_clip_exclude", "frozen_params"),
    *("lr_multipliers", "embedding_lr_ratio", "head_lr_ratio", "sam_rho", "cautious"),
    *("cautious_weight_decay", "hyperball", "ema_decay", "label_smoothing"),
)
_UNLESS = {"initializer": "noop", "parameterization": "standard"}

Fixed = Mapping[str, Mapping[str, Sequence[Any]]]
"""For each hparam and workload, its distinct values."""


def about_hparams(results: Results) -> Iterator[str]:
    for name in results.manifest.algorithms:
        entries = [
            (workload.family, entry)
            for workload in results.workloads
            for entry in workload.entries
            if entry.name == name
        ]
        if tried := _tried([entry for _, entry in entries]):
            yield f"For {name} we tried {join_with_and(tried)}."
        fixed = _fixed(entries)
        if "optimizer" in fixed or _SCHEDULE in fixed:
            yield f"{'It' if tried else f'The algorithm {name}'} used {_recipe(fixed)}."
        if rest := [f"{key} = {_values(fixed, key)}" for key in fixed if _is_listed(fixed, key)]:
            yield f"Fixed for {name} were {join_with_and(rest)}."


def _searched(entry: Entry) -> dict[str, list[Any]]:
    """The values of each hparam that varied, in the trials that have started."""
    started = [run for run in entry.tuning if run.status != "pending"]
    keys = dict.fromkeys(key for run in started for key in run.point.hparams)
    # A listed point may leave a key out, and then has the trial's own value.
    points = [{**run.record.hparams, **run.point.hparams} for run in started]
    values = {key: [point.get(key) for point in points] for key in keys}
    return {key: own for key, own in values.items() if len(set(map(str, own))) > 1}


def _tried(entries: Sequence[Entry]) -> list[str]:
    values: dict[str, list[Any]] = collections.defaultdict(list)
    ranges: dict[str, Dimension] = {}
    for entry in entries:
        for key, own in _searched(entry).items():
            values[key] += own
            if (dimension := entry.search.space.get(key)) and not dimension.feasible_points:
                ranges[key] = dimension
    return [f"{key} ({_span(own, ranges.get(key))})" for key, own in values.items()]


def _span(values: Sequence[Any], dimension: Dimension | None) -> str:
    """The ends of what a range gave, or all the values of a list."""
    numbers = [as_number(value) for value in values]
    is_alike = len({isinstance(value, str) for value in values}) == 1  # Steps or percent.
    if dimension is None or not is_alike or any(map(math.isnan, numbers)):
        return ", ".join(dict.fromkeys(map(_written, values)))
    unit = "%" if isinstance(values[0], str) else ""
    # A beta of 0.9996 is not 1.
    digits = 5 if dimension.scaling == "one_minus_log" and max(numbers) > 0.999 else 3
    low, high = (f"{end:.{digits}g}{unit}" for end in (min(numbers), max(numbers)))
    return f"{low} to {high}{_SCALINGS[dimension.scaling]}"


def _fixed(entries: Sequence[tuple[str, Entry]]) -> Fixed:
    found: dict[str, dict[str, list[Any]]] = collections.defaultdict(dict)
    for workload, entry in entries:
        searched = _searched(entry)
        for run in entry.tuning:
            for key, value in _unsearched({**run.point.hparams, **run.record.hparams}, searched):
                if value not in (known := found[key].setdefault(workload, [])):
                    known.append(value)
    return dict(found)


def _unsearched(hparams: Mapping[str, Any], searched: Mapping) -> Iterator[tuple[str, Any]]:
    for key, value in hparams.items():
        if not any(name.startswith(f"{key}.") for name in searched):
            yield from [] if key in searched else [(key, value)]
        elif isinstance(value, tuple | list):  # Some of its entries were searched.
            entries = {f"{key}.{index}": entry for index, entry in enumerate(value)}
            yield from _unsearched(entries, searched)


def _recipe(fixed: Fixed) -> str:
    """A part that was searched is left out, since it is among those tried."""
    names = {"optimizer": "the optimizer", _SCHEDULE: "the schedule"}
    parts = [f"{name} {_values(fixed, key)}" for key, name in names.items() if key in fixed]
    if clipping := [f"{key} = {_values(fixed, key)}" for key in _CLIPPING if _is_set(fixed, key)]:
        parts.append(f"gradient clipping ({', '.join(clipping)})")
    elif all(key in fixed for key in _CLIPPING):
        parts.append("no gradient clipping")
    if _is_set(fixed, _MASK):
        parts.append(f"a weight decay mask that excludes {_values(fixed, _MASK)}")
    elif _MASK in fixed:
        parts.append("no weight decay mask")
    return join_with_and(parts)


def _is_listed(fixed: Fixed, key: str) -> bool:
    values = [value for own in fixed[key].values() for value in own]
    if key in _UNLESS:
        return any(value != _UNLESS[key] for value in values)
    if key.startswith(("opt_hparams.", "lr_hparams.")) and key not in _ALWAYS:
        return any(value not in (None, (), []) for value in values)
    return key.partition(".")[0] in _IF_SET and _is_set(fixed, key)


def _is_set(fixed: Fixed, key: str) -> bool:
    return any(any(values) for values in fixed.get(key, {}).values())


def _values(fixed: Fixed, key: str) -> str:
    """`1`, or `1 on lm, none on mlp`"""
    texts = {name: " or ".join(map(_written, own)) for name, own in fixed[key].items()}
    if len(set(texts.values())) == 1:
        return next(iter(texts.values()))
    return f"({', '.join(f'{text} on {name}' for name, text in texts.items())})"


def _written(value: Any) -> str:
    """With the digits that someone needs to set it again."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_written, value))}]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
