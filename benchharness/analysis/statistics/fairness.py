"""Warnings that a comparison may be unfair: unequal budgets, narrow ranges, shared hardware."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchharness.analysis.statistics import rate_transfer
from benchharness.analysis.statistics.edges import edges_of, open_edges
from benchharness.analysis.statistics.plateaus import stuck_repeats
from benchharness.analysis.statistics.step_costs import about_bridges, about_passes
from benchharness.analysis.statistics.withholding import why_times_differ
from benchharness.plan.manifest import AS_IT_IS, Manifest
from benchharness.results.formatting import join_counted, join_some, join_with_and
from benchharness.results.ledger import Ledger, read_ledger
from benchharness.results.records import CRASH_FILE, ENDED
from benchharness.results.study_results import Entry, Results, Run, WorkloadResults

_MAX_ALIKE = 3
"""More algorithms than this share one warning."""


def warnings_about(results: Results, ledger: Ledger | None = None) -> list[str]:
    manifest, ledger = results.manifest, ledger or read_ledger(results)
    places = collections.defaultdict(list)
    for workload in results.workloads:
        for warning in (
            *_about_dropped_trials(workload, manifest, ledger),
            *_about_entries(workload),
            *_about_budgets([each for each in workload.entries if each.name != AS_IT_IS]),
            *_about_costs(workload),
            *_about_the_target(workload),
        ):
            places[warning].append(workload.plan.name)
    for (name, key), family in rate_transfer.families(results).items():
        for warning in itertools.islice(rate_transfer.about_resolution(key, family), _MAX_ALIKE):
            places[warning].append(name)
    found = [_exploratory(manifest)] if manifest.exploratory else []
    found += manifest.setup_warnings
    found += [f"{join_with_and(names)}: {warning}" for warning, names in places.items()]
    if left := sum(run.status not in ENDED for run in results.runs):
        found.append(
            f"{left} of the trials have not finished. Means leave them out, and hits and scores "
            "count them as misses. Run the sweep again to finish them."
        )
    return found


def _exploratory(manifest: Manifest) -> str:
    # A plan of format 1 lists no edits, and was marked only for this one.
    edits = join_counted(manifest.edits, 6) or "its retest seeds changed"
    return (
        f"This study is exploratory: after a report, {edits}. That makes a false winner likelier "
        "than 5%. Run the sweep with --confirm to search and retest on seeds never used."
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


def _about_budgets(entries: list[Entry]) -> Iterator[str]:
    budgets = {
        "tuning trials": {entry.name: sum(entry.trials_given) for entry in entries if entry.tuning},
        "training examples": {
            entry.name: max(r.point.num_train_steps * r.point.examples_per_step for r in runs)
            for entry in entries
            if (runs := entry.tuning)
        },
    }
    for unit, amounts in budgets.items():
        if len(set(amounts.values())) > 1:
            yield f"the budgets differ in {unit}: {_for_each(amounts)}."


def _for_each(amounts: Mapping[str, int]) -> str:
    """`9 for a and 3 for b`, or `9 for a; 3 for b and c`"""
    names = collections.defaultdict(list)
    for name, amount in amounts.items():
        names[amount].append(name)
    parts = [f"{amount:,} for {join_some(alike)}" for amount, alike in names.items()]
    return join_with_and(parts) if len(names) == len(amounts) else "; ".join(parts)


def _about_costs(workload: WorkloadResults) -> Iterator[str]:
    target, entries, cell = workload.plan.target, workload.entries, workload.plan.cell
    if target.objective != "time":
        # A search over `sam_rho`, say, is judged at the cost of the point that it selected.
        yield from about_passes({e.name: [r.record for r in e.retests or e.runs] for e in entries})
    is_scored_by_time = target.value is not None and target.objective != "steps"
    if is_scored_by_time or (cell and cell.budget):
        yield from about_bridges({e.name: [run.record for run in e.runs] for e in entries})
    if is_scored_by_time and any("pack" in run.record.metadata for run in workload.runs):
        yield (
            "tuning trials ran in packs, so their times, and `score`, are only shares of a "
            "pack's. The retest ran alone: use `retest_score`."
        )
    if reason := why_times_differ(workload.runs):
        yield f"the trials {reason}, so their times are not comparable."


def _about_the_target(workload: WorkloadResults) -> Iterator[str]:
    target, done = workload.plan.target, [run for run in workload.runs if run.status == "done"]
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
    cause = Path(*crashed[0].record.path.parts[-4:], CRASH_FILE)  # Within the study.
    return f"{len(crashed)} of the trials of {entry.name} crashed. See {cause}."


def _divergence(entry: Entry) -> str | None:
    diverged = sum(run.status == "diverged" for run in entry.tuning)
    if 2 * diverged <= len(entry.tuning) or (entry.has_settled and not entry.failed_searches):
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
    if not (edges := open_edges(entry)):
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
