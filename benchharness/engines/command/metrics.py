"""Turns the lines that a command prints into the rows of `measurements.csv`."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from benchharness.hyperparameters.merging import flatten

Row = dict[str, float]
STEP = "global_step"
_NUMBER = re.compile(
    r"(?:\w[\w.]*\(|[\[('\"])*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
    r"|[-+]?(?:nan|inf(?:inity)?))(?!\w|[.,]\d)",
    re.IGNORECASE,
)
_IS_A_LOSS = re.compile(r"(?!.*(best|min|max|scale)).*loss$")
_MAX_COLUMNS, _MAX_ROWS = 200, 20_000


class Reader:
    """`patterns` are the workload's `read`. Without any, it reads lines of JSON."""

    def __init__(self, patterns: Mapping[str, str], target: str) -> None:
        self._patterns = {column: re.compile(pattern) for column, pattern in patterns.items()}
        twins = (target, re.sub("^valid/", "test/", target))
        self._aliases = {name.replace("/", "_"): name for name in twins} | {"step": STEP}
        self.unreadable = ""
        """The last text that a pattern took for a value, and that is no number."""

    def values(self, line: str) -> Iterator[Row]:
        if not self._patterns:
            yield from self._in_json(line.strip())
        found: Row = {}
        for column, pattern in self._patterns.items():
            for match in pattern.finditer(line):
                step = match.groupdict().get("step")
                text = match[2 if pattern.groupindex.get("step") == 1 else 1] or ""
                if (value := _number(text)) is None:
                    self.unreadable = text
                    continue
                found[column] = value
                if step and (number := _number(step)) is not None:
                    found[STEP] = number
        if found:
            yield found

    def _in_json(self, line: str) -> Iterator[Row]:
        while line.startswith("{"):  # Two processes may print into one line.
            try:
                content, end = json.JSONDecoder().raw_decode(line)
                flat = _with_slashes(content)
            except (ValueError, RecursionError):
                return
            line, row = line[end:].lstrip(), {}
            for name, value in flat.items():
                with contextlib.suppress(TypeError, ValueError, OverflowError):
                    row[self._aliases.get(name, name)] = float(value)
            yield row


class Table:
    """There is a row wherever the target's metric was printed. It has the latest of the others."""

    def __init__(self, target: str) -> None:
        self.rows: list[Row] = []
        self.columns: set[str] = set()
        self.has_steps = self._ends_with_step = True
        self._target = target
        self._since: Row = {}
        self._step, self._count, self._stride = -1, 0, 1

    def is_divergence(self, values: Row) -> bool:
        losses = (v for k, v in values.items() if k == self._target or _IS_A_LOSS.match(k))
        return not all(map(math.isfinite, losses))

    def add(self, values: Row, seconds: float) -> None:
        """A step before that of the last row is ignored, since two processes may report it."""
        has_step = 0 <= values.get(STEP, math.nan) < 2**53
        if has_step and self.rows and self.has_steps and values[STEP] < self.rows[-1][STEP]:
            return
        self._step = int(values[STEP]) if has_step else self._step
        for name, value in values.items():
            has_room = name in self.columns or len(self.columns) < _MAX_COLUMNS
            is_own = name in (STEP, "train_time") or not name.isprintable()
            if math.isfinite(value) and not is_own and (has_room or name == self._target):
                self.columns.add(name)
                self._since[name] = value
        if self._target in values:
            self.has_steps = self.has_steps if self.rows else has_step
            self._count, self._ends_with_step = self._count + 1, has_step
            self._begin_row(self._step if self.has_steps else self._count, seconds)
        if self.rows and (self._target in values or self._step == self.rows[-1][STEP]):
            self.rows[-1] |= self._since
            self._since = {}

    def finished(self, num_steps: int) -> list[Row]:
        """Rows without steps are spread evenly over the run, and the last is its end."""
        if not self.rows:
            return []
        last = self.rows[-1]
        last |= {k: v for k, v in self._since.items() if k not in last}  # Such as the test loss.
        if self.has_steps:
            last[STEP] = last[STEP] if self._ends_with_step else max(last[STEP], num_steps)
            return self.rows
        steps = (math.ceil(num_steps * row[STEP] / self._count) for row in self.rows)
        return list({s: row | {STEP: s} for s, row in zip(steps, self.rows, strict=True)}.values())

    def _begin_row(self, step: int, seconds: float) -> None:
        if self.rows and step == self.rows[-1][STEP]:
            return
        if len(self.rows) > 1 and self._count % self._stride:  # A flood is thinned out.
            self.rows.pop()
        if len(self.rows) >= _MAX_ROWS:
            self.rows, self._stride = self.rows[::2], 2 * self._stride
        self.rows.append({STEP: step, "train_time": seconds})


def _number(text: str) -> float | None:
    """Also of `2.5,` and `tensor(2.5)`, but not of `2,5`, which could mean two things."""
    match = _NUMBER.match(text.strip())
    return float(match[1]) if match else None


def _with_slashes(content: dict[str, Any]) -> dict[str, Any]:
    """`{"valid": {"loss": 1}}` has `valid/loss`."""
    flat: dict[str, Any] = {}
    for name, value in content.items():
        flat |= flatten(value, f"{name}/") if isinstance(value, dict) else {name: value}
    return flat
