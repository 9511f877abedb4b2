"""The reasons to give no verdict and no speed-up, since the runs cannot be compared fairly."""

import collections
import itertools
import math
from collections.abc import Sequence

from benchharness.analysis.statistics.inference import MIN_REPEATS
from benchharness.results.ledger import steps_trained
from benchharness.results.records import read_placement
from benchharness.results.study_results import Entry, Run, WorkloadResults

_STOPPED_BY = {
    "max_train_secs": "max_train_secs",
    "patience": "early_stopping_patience",
    "target": "early_stopping_target_value",
}


def why_unjudged(entry: Entry) -> str:
    """Why an algorithm can be compared with no other. Empty if it can."""
    if reason := entry.why_unfinished:
        return reason
    # Where seeds are the unit, one failed search would count as many independent failures.
    if entry.failed_searches and len(entry.repeats) < MIN_REPEATS:
        return f"a search for {entry.name} diverged in every trial"
    if ignores_its_seed(entry):
        return (
            f"the command gave {entry.name} the same results with different seeds, so their noise "
            "is unknown (pass it {seed})"
        )
    if cut := [run for run in (*entry.selected, *entry.retests) if _is_cut_short(run)]:
        first = min(cut, key=steps_trained)
        return (
            f"{_STOPPED_BY[first.record.metadata['stop_reason']]} cut the schedule of {entry.name} "
            f"short, as early as step {steps_trained(first):,} of {first.point.num_train_steps:,}"
        )
    return ""


def why_incomparable(workload: WorkloadResults, entries: Sequence[Entry]) -> str:
    """Why these algorithms cannot be compared with one another. Empty if they can."""
    if reason := next(filter(None, map(why_unjudged, entries)), ""):
        return reason
    runs = [run for entry in entries for run in entry.retests if run.status == "done"]
    target = workload.plan.target
    metric = workload.metric if target.objective == "final" else target.metric
    if reason := _why_samples_differ(runs, metric.partition("/")[0]):
        return reason
    if target.objective == "time" and (reason := why_times_differ(runs)):
        return f"the retests {reason}"
    return ""


def why_times_differ(runs: Sequence[Run]) -> str:
    """A predicate, such as `ran on different hardware`. Empty if their times are comparable."""
    side_by_side = "ran side by side on one machine"
    return why_hardware_differs(runs) or (side_by_side if _overlap(runs) else "")


def why_hardware_differs(runs: Sequence[Run]) -> str:
    done = [run.record.metadata for run in runs if run.status == "done"]
    if len({str(metadata.get("devices")) for metadata in done}) > 1:
        return "ran on different hardware"
    if len({metadata.get("cores") for metadata in done} - {None}) > 1:
        return "ran on different numbers of cores"
    return ""


def ignores_its_seed(entry: Entry) -> bool:
    """Whether a command's runs of each point, of which some had several seeds, all agree."""
    curves: dict[str, dict[int, tuple[float, ...]]] = collections.defaultdict(dict)
    for run in (*entry.selected, *entry.retests):
        if run.status == "done" and "command_code" in run.record.metadata:
            curves[run.point.id][run.seed] = tuple(run.record.reports[run.workload.target.metric])
    repeated = [set(own.values()) for own in curves.values() if len(own) > 1]
    return bool(repeated) and all(len(distinct) == 1 for distinct in repeated)


def _is_cut_short(run: Run) -> bool:
    """A final value from the middle of a schedule says little, since rankings flip in its decay."""
    return (
        run.workload.target.objective == "final"
        and run.status == "done"
        and run.record.metadata.get("stop_reason") in _STOPPED_BY
        and steps_trained(run) < run.point.num_train_steps
    )


def _why_samples_differ(runs: Sequence[Run], split: str) -> str:
    """`eval_num_batches` counts batches, whose size is by default each trial's own."""
    by_seed = collections.defaultdict(set)
    for run in runs:
        if not math.isnan(count := run.record.last(f"{split}/num_examples")):
            by_seed[run.seed].add(count)
    for counts in by_seed.values():
        if len(counts) > 1:
            return (
                f"the retests were evaluated on different samples of {split}, of "
                f"{min(counts):,.0f} to {max(counts):,.0f} examples (set eval_batch_size)"
            )
    return ""


def _overlap(runs: Sequence[Run]) -> bool:
    spans = collections.defaultdict(list)
    for run in runs:
        place = read_placement(run.record.path)
        if place and "pack" not in run.record.metadata:
            for gpu in set(place["gpus"].split(",")):
                spans[place["host"], gpu].append((place["began"], place["ended"]))
    return any(
        began < ended
        for ordered in map(sorted, spans.values())
        for (_, ended), (began, _) in itertools.pairwise(ordered)
    )
