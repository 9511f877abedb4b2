"""A study's trials that are done, running and left, each search's best, and the time left."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence

from benchharness.results.formatting import NO_VALUE, format_duration, format_value, join_some
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Results, Run
from benchharness.storage.trial import TrialDirectory
from benchharness.studies.cost.left import trials_left
from benchharness.studies.status.time_left import TimeLeft, time_left

_QUIET_SECONDS = 600


@dataclasses.dataclass(frozen=True)
class Status:
    summary: str
    rows: list[dict[str, str]]
    """One for each search."""


def status_of(results: Results) -> Status:
    is_going = any(trials_left(results, may_add_budgets=False))
    left = list(trials_left(results, may_add_budgets=is_going))
    runs = list({run.record.path: run for run in results.runs}.values())
    by_search, num_left = collections.defaultdict(list), collections.Counter[tuple[str, str]]()
    for run in runs:
        by_search[run.workload.name, run.algorithm].append(run)
    for each in left:
        num_left[each.workload.name, each.entry.name] += each.num_trials
    total, rows = _counts(runs, num_left.total()), []
    shown = [name for name, count in total.items() if count or name != "crashed"]
    for workload in (*results.workloads, *results.pilots):
        for search in workload.plan.with_tuning:
            key = workload.plan.name, search.algorithm
            counts = _counts(by_search[key], num_left[key])
            rows.append(
                {"Workload": key[0], "Algorithm": key[1]}
                | {name.capitalize(): f"{counts[name]:,}" for name in shown}
                | {"Best in tuning": best_in_words(by_search[key]) or NO_VALUE}
            )
    listed = (f"{total[name]:,} {name}" for name in shown)
    sentences = [f"Trials: {', '.join(listed)}."]
    if left:
        sentences += [_about_time(time_left(results, left)), *_about_silence(runs)]
        if (most := results.manifest.max_trials or 0) > results.manifest.budget:
            sentences.append(f"Searches that still gain go on, to {most:,} trials.")
        if results.manifest.first_repeats == len(results.manifest.retest_seeds):
            sentences.append("More repeats may follow, to reach the precision.")
    else:
        sentences.append("All have finished.")
    return Status(" ".join(sentences), rows)


def as_text(status: Status) -> str:
    table = [list(status.rows[0]), *(list(row.values()) for row in status.rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join([*lines, status.summary])


def best_in_words(runs: Sequence[Run]) -> str:
    """Of the tuning trials among them. Empty before one is done."""
    done = [run for run in runs if run.phase in ("tune", "pilot") and run.status == "done"]
    if not (best := min(done, key=lambda run: run.rank, default=None)):
        return ""
    target = best.workload.target
    if target.objective != "final" and math.isfinite(best.rank.objective):
        unit = "steps" if target.objective == "steps" else "seconds"
        return f"{format_value(best.rank.objective)} {unit} to the target"
    return f"{target.metric} {format_value(best.final(target.metric))}"


def _counts(runs: Sequence[Run], num_unfinished: int) -> dict[str, int]:
    statuses = collections.Counter(run.status for run in runs)
    running, crashed = statuses["incomplete"], statuses["crashed"]
    done, left = sum(statuses[name] for name in FINISHED), num_unfinished - running - crashed
    return {"done": done, "running": running, "left": left, "crashed": crashed}


def _about_time(left: TimeLeft) -> str:
    if math.isnan(left.seconds):
        return "The time left is unknown until a trial has reported."
    text = f"About {format_duration(left.seconds)} left"
    if left.untimed:
        text += f", which for {join_some(left.untimed, 3)} is a guess, since nothing has run there"
    return f"{text}."


def _about_silence(runs: Sequence[Run]) -> list[str]:
    """Only a lock could tell a running trial from a killed one."""
    written = []
    for run in runs:
        if run.record.status != "pending":
            with contextlib.suppress(OSError):
                written.append(TrialDirectory(run.record.path).measurements_file.stat().st_mtime)
    quiet = time.time() - max(written, default=math.inf)
    if quiet < _QUIET_SECONDS:
        return []
    return [f"No trial has reported for {format_duration(quiet)}, so the sweep may have stopped."]
