"""Warnings that a comparison may be unfair: unequal budgets, narrow ranges, shared hardware."""

import collections
import itertools
import math
from collections.abc import Iterator

from benchharness.analysis.formatting import format_value, join_with_and
from benchharness.analysis.results.dimension import Dimension
from benchharness.analysis.results.records import CRASH_FILE, ENDED, PLACEMENT_FILE, read_json
from benchharness.analysis.results.study_results import Entry, Results, Run, WorkloadResults
from benchharness.analysis.statistics.step_costs import about_bridges, about_passes

_EDGE = 0.05
"""The fraction at each end of a range, on the range's own scale, that counts as its edge."""


def warnings_about(results: Results) -> list[str]:
    found = [
        f"{workload.plan.name}: {warning}"
        for workload in results.workloads
        for warning in _about_workload(workload)
    ]
    if left := sum(run.status not in ENDED for run in results.runs):
        found.append(
            f"{left} of the trials have not finished. Means leave them out, and hits and scores "
            "count them as misses. Run the sweep again to finish them."
        )
    if results.manifest.exploratory:
        found.append(
            "This study is exploratory: its retest seeds changed after a report, which makes a "
            "false winner likelier than 5%. Confirm it with another seed, in a new directory."
        )
    if _shared_hardware(list(results.runs)):
        found.append("Trials ran side by side on one machine, so their times are not comparable.")
    return found


def _about_workload(workload: WorkloadResults) -> Iterator[str]:
    target, entries = workload.plan.target, workload.entries
    done = [run for run in workload.runs if run.status == "done"]
    if done and target.objective == "final" and workload.metric.startswith("valid/"):
        yield (
            f"there is no test split, so the verdict rests on {workload.metric}, which also "
            "selected the hparams."
        )
    for entry in entries:
        yield from _about_entry(entry)
    budgets = {
        "tuning trials": lambda entry: len(entry.tuning),
        "steps": lambda entry: max(run.point.num_train_steps for run in entry.tuning),
        "training examples": lambda entry: max(
            run.point.num_train_steps * run.point.examples_per_step for run in entry.tuning
        ),
    }
    for unit, budget in budgets.items():
        if len(set(map(budget, entries))) > 1:
            each = [f"{budget(entry):,} for {entry.name}" for entry in entries]
            yield f"the budgets differ in {unit}: {join_with_and(each)}."
    if target.objective != "time":
        # A search over `sam_rho`, say, is judged at the cost of the point that it selected.
        yield from about_passes({e.name: [r.record for r in e.retests or e.runs] for e in entries})
    yield from about_bridges({e.name: [run.record for run in e.runs] for e in entries})
    if len({str(run.record.metadata.get("devices")) for run in done}) > 1:
        yield "the trials ran on different hardware, so their times are not comparable."
    elif len({run.record.metadata.get("cores") for run in done} - {None}) > 1:
        yield "the trials ran on different numbers of cores, so their times are not comparable."
    if done and target.value is not None and all(math.isinf(r.to_target("steps")) for r in done):
        yield f"no trial reached the target of {target.value:g}. Ease it, or train for longer."
    if done and all(run.to_target("steps") == _first_step(run) for run in done):
        yield (
            f"every trial met the target of {target.value:g} at its first report, so steps and "
            "times to it say nothing. Check its value and mode, or lower eval_frequency."
        )


def _first_step(run: Run) -> int:
    return int(run.record.reports["global_step"].iat[0])


def _about_entry(entry: Entry) -> Iterator[str]:
    if crashed := [run for run in entry.runs if run.status == "crashed"]:
        cause = crashed[0].record.path / CRASH_FILE
        yield f"{len(crashed)} of the trials of {entry.name} crashed. See {cause}."
    diverged = sum(run.status == "diverged" for run in entry.tuning)
    if 2 * diverged > len(entry.tuning):
        yield (
            f"{diverged} of the {len(entry.tuning)} tuning trials of {entry.name} diverged, so "
            "little of its budget was of use. Lower its range of rates."
        )
    edges = [
        f"{key} = {format_value(values[0])}"
        for key, dimension in entry.search.space.items()
        for chosen in [[run.point.hparams[key] for run in entry.selected]]
        if 2 * len(values := [v for v in chosen if _is_at_edge(v, dimension)]) > len(chosen)
    ]
    if edges:
        yield (
            f"the best point of {entry.name} lies at the edge of its range "
            f"({join_with_and(edges)}). A wider one might suit it better."
        )


def _is_at_edge(value: float, dimension: Dimension) -> bool:
    low, high = dimension.min, dimension.max
    if low is None or high is None:
        # The ends of a grid of three or more numbers count as edges.
        grid = dimension.feasible_points
        is_grid = len(grid) > 2 and all(type(point) in (int, float) for point in grid)
        return is_grid and value in (min(grid), max(grid))
    scale = {"linear": float, "log": math.log, "one_minus_log": lambda x: math.log(1 - x)}
    low, value, high = map(scale[dimension.scaling], (low, value, high))  # type: ignore[call-overload]
    return not _EDGE < (value - low) / (high - low) < 1 - _EDGE


def _shared_hardware(runs: list[Run]) -> bool:
    spans = collections.defaultdict(list)
    for run in runs:
        if place := read_json(run.record.path / PLACEMENT_FILE):
            for gpu in set(place["gpus"].split(",")):
                spans[place["host"], gpu].append((place["began"], place["ended"]))
    return any(
        began < ended
        for ordered in map(sorted, spans.values())
        for (_, ended), (began, _) in itertools.pairwise(ordered)
    )
