"""Warnings that a comparison may be unfair: unequal budgets, narrow ranges, shared hardware."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping

from benchharness.analysis.formatting import join_counted, join_some, join_with_and
from benchharness.analysis.results.ledger import Ledger, read_ledger, steps_trained
from benchharness.analysis.results.manifest import Manifest
from benchharness.analysis.results.records import CRASH_FILE, ENDED, read_placement
from benchharness.analysis.results.study_results import Entry, Results, Run, WorkloadResults
from benchharness.analysis.statistics import rate_transfer
from benchharness.analysis.statistics.edges import edges_of
from benchharness.analysis.statistics.plateaus import stuck_repeats
from benchharness.analysis.statistics.step_costs import about_bridges, about_passes

_MAX_ALIKE = 3
"""More algorithms than this share one warning."""


def warnings_about(results: Results, ledger: Ledger | None = None) -> list[str]:
    manifest, ledger = results.manifest, ledger or read_ledger(results)
    places = collections.defaultdict(list)
    for workload in results.workloads:
        for warning in (
            *_about_dropped_trials(workload, manifest, ledger),
            *_about_entries(workload),
            *_about_budgets(workload.entries, manifest.trials_of(workload.plan)),
            *_about_patience(workload),
            *_about_evaluated_examples(workload),
            *_about_measurements(workload),
        ):
            places[warning].append(workload.plan.name)
    for (name, key), family in rate_transfer.families(results).items():
        for warning in itertools.islice(rate_transfer.about_resolution(key, family), _MAX_ALIKE):
            places[warning].append(name)
    found = [_exploratory(manifest)] if manifest.exploratory else []
    found += [f"{join_with_and(names)}: {warning}" for warning, names in places.items()]
    found += _about_test_splits(results.workloads)
    if left := sum(run.status not in ENDED for run in results.runs):
        found.append(
            f"{left} of the trials have not finished. Means leave them out, and hits and scores "
            "count them as misses. Run the sweep again to finish them."
        )
    if _shared_hardware(list(results.runs)):
        found.append("Trials ran side by side on one machine, so their times are not comparable.")
    return found


def _exploratory(manifest: Manifest) -> str:
    # The first release recorded no edits, and marked only this one.
    edits = join_counted(manifest.edits, 6) or "its retest seeds changed"
    return (
        f"This study is exploratory: after a report, {edits}. That makes a false winner likelier "
        "than 5%. Run the sweep with --confirm to retest on seeds never used."
    )


def _about_test_splits(workloads: list[WorkloadResults]) -> Iterator[str]:
    without = [
        workload
        for workload in workloads
        if workload.plan.target.objective == "final" and workload.metric.startswith("valid/")
        if any(run.status == "done" for run in workload.runs)
    ]
    if without:
        metrics = join_with_and(list(dict.fromkeys(workload.metric for workload in without)))
        yield (
            f"{join_with_and([workload.plan.name for workload in without])}: there is no test "
            f"split, so the verdict rests on {metrics}, which also selected the hparams."
        )


def _about_dropped_trials(
    workload: WorkloadResults, manifest: Manifest, ledger: Ledger
) -> Iterator[str]:
    spent = {entry.name: ledger[workload.plan.name, entry.name] for entry in workload.entries}
    if manifest.prune:
        # A search that prunes may end up to one trial short of its steps.
        longest = max((run.point.num_train_steps for run in workload.runs), default=1)
        steps = [own.dropped_steps for own in spent.values()]
        is_unequal = max(steps) - min(steps) >= longest * len(manifest.retest_seeds)
        unit, totals = "steps", {name: own.steps for name, own in spent.items()}
    else:
        is_unequal = len({own.dropped_trials for own in spent.values()}) > 1
        unit, totals = "trials", {name: own.trials for name, own in spent.items()}
    if is_unequal and len(set(totals.values())) > 1:
        yield (
            f"tuning was unequal. Counting earlier versions of the study, the {unit} spent "
            f"are {_for_each(totals)}."
        )


def _about_budgets(entries: list[Entry], allowed: int) -> Iterator[str]:
    def trials(entry: Entry) -> int:
        """A search that prunes fits more trials into the same budget. An open one will use it."""
        return sum(
            allowed if number in entry.search.open_repeats else min(len(points), allowed)
            for number, points in enumerate(entry.search.repeats)
        )

    budgets = {
        "tuning trials": trials,
        "steps": lambda entry: max(run.point.num_train_steps for run in entry.tuning),
        "training examples": lambda entry: max(
            run.point.num_train_steps * run.point.examples_per_step for run in entry.tuning
        ),
    }
    for unit, budget in budgets.items():
        amounts = {entry.name: budget(entry) for entry in entries if entry.tuning}
        if len(set(amounts.values())) > 1:
            yield f"the budgets differ in {unit}: {_for_each(amounts)}."


def _for_each(amounts: Mapping[str, int]) -> str:
    """`9 for a and 3 for b`, or `9 for a; 3 for b and c`"""
    names = collections.defaultdict(list)
    for name, amount in amounts.items():
        names[amount].append(name)
    parts = [f"{amount:,} for {join_some(alike)}" for amount, alike in names.items()]
    return join_with_and(parts) if len(names) == len(amounts) else "; ".join(parts)


def _about_patience(workload: WorkloadResults) -> Iterator[str]:
    done = [run for run in workload.runs if run.status == "done"]
    if stopped := [run for run in done if run.record.metadata.get("stop_reason") == "patience"]:
        yield (
            f"early_stopping_patience ended {len(stopped)} of the trials, the shortest after "
            f"{min(map(steps_trained, stopped)):,} of {stopped[0].point.num_train_steps:,} steps. "
            "Runs of unequal length are compared, and those cut short miss the end of their "
            "schedule. See global_step in trials.csv."
        )


def _about_evaluated_examples(workload: WorkloadResults) -> Iterator[str]:
    """`eval_num_batches` counts batches, whose size is by default each trial's own."""
    done = [run.record for run in workload.runs if run.status == "done"]
    for metric in dict.fromkeys((workload.metric, workload.plan.target.metric)):
        split = metric.partition("/")[0]
        counts = [record.last(f"{split}/num_examples") for record in done]
        if len(known := {count for count in counts if not math.isnan(count)}) > 1:
            yield (
                f"trials were evaluated on different samples of {split}, of {min(known):,.0f} to "
                f"{max(known):,.0f} examples, so their results are not comparable. With "
                "eval_num_batches, set eval_batch_size too."
            )
            return


def _about_measurements(workload: WorkloadResults) -> Iterator[str]:
    target, entries = workload.plan.target, workload.entries
    done = [run for run in workload.runs if run.status == "done"]
    if target.objective != "time":
        # A search over `sam_rho`, say, is judged at the cost of the point that it selected.
        yield from about_passes({e.name: [r.record for r in e.retests or e.runs] for e in entries})
    yield from about_bridges({e.name: [run.record for run in e.runs] for e in entries})
    is_scored_by_time = target.value is not None and target.objective != "steps"
    if is_scored_by_time and any("pack" in run.record.metadata for run in done):
        yield (
            "tuning trials ran in packs, so their times, and `score`, are only shares of a "
            "pack's. The retest ran alone: use `retest_score`."
        )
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


def _about_entries(workload: WorkloadResults) -> Iterator[str]:
    entries = workload.entries
    edges = _transfer if workload.plan.tuned_at else _edges
    for about in (_crashes, _divergence, functools.partial(_plateau, workload), edges):
        found = {entry.name: warning for entry in entries if (warning := about(entry))}
        if len(found) <= _MAX_ALIKE:
            yield from found.values()
        else:
            first, *others = found
            yield f"{found[first]} Likewise for {join_with_and(others)}."


def _crashes(entry: Entry) -> str | None:
    if not (crashed := [run for run in entry.runs if run.status == "crashed"]):
        return None
    cause = crashed[0].record.path / CRASH_FILE
    return f"{len(crashed)} of the trials of {entry.name} crashed. See {cause}."


def _divergence(entry: Entry) -> str | None:
    diverged = sum(run.status == "diverged" for run in entry.tuning)
    if 2 * diverged <= len(entry.tuning):
        return None
    return (
        f"{diverged} of the {len(entry.tuning)} tuning trials of {entry.name} diverged, so "
        "little of its budget was of use. Lower its range of rates."
    )


def _plateau(workload: WorkloadResults, entry: Entry) -> str | None:
    if not (count := stuck_repeats(workload, entry)):
        return None
    return (
        f"in {count} of {len(entry.repeats)} repeats, {entry.name} did equally badly at very "
        "different rates, as when nothing is learned. Its search may have missed the rates that "
        "work: move its range, or raise num_trials."
    )


def _edges(entry: Entry) -> str | None:
    if not (edges := edges_of(entry)):
        return None
    return (
        f"the best point of {entry.name} lies at the edge of those tried "
        f"({'; '.join(map(str, edges))}). A wider range might suit it better."
    )


def _transfer(entry: Entry) -> str | None:
    if not (edges := edges_of(entry)):
        return None
    which = "higher" if edges[0].side > 0 else "lower"
    return (
        f"the best rate of {entry.name} lies at the edge of those checked, {which} than the "
        "transferred one. It may be undertuned here: remove tune_at to search every scale."
    )


def _shared_hardware(runs: list[Run]) -> bool:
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
