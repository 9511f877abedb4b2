"""How long a study's remaining trials will take, from the pace of those that have run."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchharness.plan.manifest import WorkloadPlan
from benchharness.results.records import PLACEMENT_FILE, read_placement
from benchharness.results.study_results import Results, Run
from benchharness.studies.cost.left import Left

_SAMPLE = 24
"""The trials of each search and phase that are timed. The latest are, since the first compile."""
_RECENT = 100
_LONGEST_PAUSE = 60
"""Seconds. A longer time without a trial was an interruption, and not the sweep's own work."""


class TimeLeft(NamedTuple):
    seconds: float
    """NaN before any trial has reported."""
    untimed: list[str]
    """The workloads whose pace is only inferred from another's size."""


class _Kind(NamedTuple):
    """Trials are more alike, the more leading fields they share."""

    family: str
    model: str
    algorithm: str
    is_retest: bool


class _Timing(NamedTuple):
    per_step: float
    other_seconds: float
    work_per_step: int


class _Span(NamedTuple):
    began: float
    ended: float
    seconds: float


def time_left(results: Results, left: Sequence[Left]) -> TimeLeft:
    timings, spans = _measured(results)
    if not timings:
        return TimeLeft(math.nan, [])
    seconds, untimed = 0.0, []
    for each in left:
        plan, points = each.workload, each.entry.search.repeats[0]
        kind, work = _kind(plan, each.entry.name, each.stage == "retest"), plan.size.work_per_step
        nearest = max(timings, key=lambda other: _likeness(kind, work, other, timings[other][0]))
        if nearest.model != kind.model:
            untimed.append(kind.model)
        own = timings[nearest]
        per_step = statistics.median(t.per_step for t in own) * work / own[0].work_per_step
        steps = each.budget or plan.size.num_steps or sum(p.num_train_steps for p in points[:1])
        other_seconds = statistics.median(t.other_seconds for t in own)
        seconds += each.num_trials * (other_seconds + steps * per_step)
        if not each.budget and not (each.entry.search.is_retest_only and each.stage != "retest"):
            runs = each.entry.retests if each.stage == "retest" else each.entry.tuning
            begun = (r.record.last("global_step") for r in runs if r.status == "incomplete")
            seconds -= per_step * sum(filter(math.isfinite, begun))
    running = sum(1 / _lanes(run) for run in results.runs if run.status == "incomplete")
    return TimeLeft(max(seconds, 0) / (_workers(spans) or running or 1), [*dict.fromkeys(untimed)])


def _kind(plan: WorkloadPlan, algorithm: str, is_retest: bool) -> _Kind:
    if not (cell := plan.cell):
        family = plan.variation.workload if plan.variation else plan.name
        return _Kind(family, plan.name, algorithm, is_retest)
    model = f"{cell.workload} ({cell.scale})" if cell.scale else cell.workload
    return _Kind(cell.workload, model, algorithm, is_retest)


def _likeness(kind: _Kind, work: int, other: _Kind, timing: _Timing) -> tuple[float, ...]:
    family, model, algorithm, phase = (a == b for a, b in zip(kind, other, strict=True))
    return family, model, -abs(math.log(work / timing.work_per_step)), algorithm, phase


def _lanes(run: Run) -> int:
    return run.record.metadata.get("pack") or 1


def _measured(results: Results) -> tuple[dict[_Kind, list[_Timing]], list[_Span]]:
    begun = (run for run in results.runs if run.record.status in ("done", "incomplete"))
    timings: dict[_Kind, list[_Timing]] = collections.defaultdict(list)
    spans: list[_Span] = []
    for run in sorted(begun, key=_ended_at, reverse=True):
        kind = _kind(run.workload, run.algorithm, run.phase not in ("tune", "pilot"))
        if len(timings.get(kind, ())) >= _SAMPLE and len(spans) >= _RECENT:
            continue
        place = read_placement(run.record.path)
        seconds = (place.get("ended", 0) - place.get("began", 0)) / _lanes(run)
        if seconds and not place.get("reused"):
            spans.append(_Span(place["began"], place["ended"], seconds))
        if len(timings.get(kind, ())) < _SAMPLE and (steps := run.record.last("global_step")) > 0:
            training = run.record.last("train_time")
            training = training if math.isfinite(training) else seconds
            work = run.workload.size.work_per_step
            timings[kind].append(_Timing(training / steps, max(seconds - training, 0), work))
    return timings, spans


def _ended_at(run: Run) -> float:
    try:
        return (run.record.path / PLACEMENT_FILE).stat().st_mtime
    except FileNotFoundError:
        return 0


def _workers(spans: list[_Span]) -> float:
    """How many seconds of trials have lately ended in a second. 0 if none have."""
    recent = sorted(sorted(spans, key=lambda span: span.ended)[-_RECENT:])
    elapsed, reached = 0.0, recent[0].began if recent else 0.0
    for span in recent:
        start = span.began if span.began - reached > _LONGEST_PAUSE else reached
        elapsed, reached = elapsed + max(span.ended - start, 0), max(reached, span.ended)
    return sum(span.seconds for span in recent) / elapsed if elapsed else 0.0
