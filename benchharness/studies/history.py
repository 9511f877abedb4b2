"""What has happened to a study since its first report: edits, and confirmations."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import pandas as pd

from benchharness.analysis.report.writing import was_reported
from benchharness.errors import InputError
from benchharness.plan.manifest import Manifest, Search, WorkloadPlan
from benchharness.results.formatting import join_with_and
from benchharness.studies.executors.jobs import Plan
from benchharness.studies.superseded import has_ended


@dataclasses.dataclass(frozen=True)
class History:
    """The fields of the manifest that the study file does not determine."""

    exploratory: bool = False
    edits: tuple[str, ...] = ()
    earlier_num_trials: tuple[int, ...] = ()

    @classmethod
    def of(cls, plan: Plan, before: Manifest | None) -> Self:
        now = plan.manifest
        if before is None:
            return cls()
        edits: tuple[str, ...] = ()
        lengths = before.earlier_num_trials
        if was_reported(plan.directory):
            edits = (*_edits(before, now), *_deletions(before, plan.directory))
            lengths += _raised_from(before, now)
        exploratory = before.exploratory or bool(edits)
        return cls(exploratory, before.edits + edits, lengths)

    def is_confirming(self, plan: Plan) -> bool:
        """Whether a confirmation has begun and not ended, so that asking again goes on with it."""
        if not plan.manifest.confirmations or self.exploratory:
            return False
        return not has_ended(self.recorded_in(plan))

    def with_edit(self, edit: str) -> Self:
        return dataclasses.replace(self, exploratory=True, edits=(*self.edits, edit))

    def confirmed(self) -> Self:
        return dataclasses.replace(self, exploratory=False)

    def recorded_in(self, plan: Plan) -> Plan:
        return dataclasses.replace(plan, manifest=dataclasses.replace(plan.manifest, **vars(self)))


def check_is_same_study(before: Manifest | None, plan: Plan) -> None:
    """Refuses to replace the plan and the report of a study that shares no search with this one."""
    has_trials = any((plan.directory / "trials").glob("*/*/*"))
    if before and has_trials and not _marks(before) & _marks(plan.manifest):
        raise InputError(
            f"{plan.directory} holds another study, {before.name}, which has none of this one's "
            "algorithms on any of its workloads. Use another directory."
        )


def _marks(manifest: Manifest) -> set[tuple[str, ...]]:
    """A search is known by any two of its workload, its algorithm and its settings."""
    marks: set[tuple[str, ...]] = set()
    for workload in manifest.workloads:
        names = [workload.name, *(of.workload for of in (workload.cell, workload.variation) if of)]
        for search in workload.searches:
            marks |= {(name, search.algorithm) for name in names}
            if search.written:
                marks |= {(name, search.written) for name in (*names, search.algorithm)}
    return marks


def _raised_from(before: Manifest, now: Manifest) -> tuple[int, ...]:
    """The number of trials that was reported on, if the file now allows more."""
    reached = max(before.budget, *(workload.num_trials or 0 for workload in before.workloads))
    was_at_limit = reached == (before.max_trials or before.budget)
    may_go_on = was_at_limit and (now.max_trials or 0) > reached
    return (reached,) if now.budget > reached or may_go_on else ()


def _edits(before: Manifest, now: Manifest) -> Iterator[str]:
    """The changes that someone could have chosen because of what the report said."""
    if now.retest_seeds[: now.first_repeats] != before.retest_seeds[: before.first_repeats]:
        yield "the retest's seeds changed"
    if len(now.retest_seeds) < len(before.retest_seeds) and now.precision != before.precision:
        yield "the precision changed, and repeats were dropped"
    if now.selection != before.selection:
        yield "the selection changed"
    if now.candidates != before.candidates:
        yield "the candidate changed"
    if before.baseline and now.baseline != before.baseline:
        yield "the baseline changed"
    if now.prune != before.prune:
        yield f"pruning was turned {'on' if now.prune else 'off'}"
    yield from (f"{a} was added" for a in now.algorithms if a not in before.algorithms)
    yield from (f"{a} was removed" for a in before.algorithms if a not in now.algorithms)
    workloads = {workload.name: workload for workload in now.workloads}
    for old in before.workloads:
        if old.name in workloads:
            yield from _workload_edits(old, workloads[old.name])
        elif (
            not old.is_automatic
        ):  # A new workload is a new question, and leaves the others as they were.
            yield f"the workload {old.name} was removed"


def _deletions(before: Manifest, directory: Path) -> Iterator[str]:
    """An optimizer whose code has changed runs again under the same plan."""
    for workload in before.workloads:
        for search in workload.searches:
            folder = Path("trials", workload.folder, search.folder)
            if not (directory / folder).exists() and _had_results(directory, workload, search):
                yield f"the trials of {search.algorithm} on {workload.name} were deleted"


def _had_results(directory: Path, workload: WorkloadPlan, search: Search) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # The user may have changed it.
        trials = pd.read_csv(directory / "trials.csv", dtype=str, keep_default_na=False)
        is_its = (trials.workload == workload.name) & (trials.algorithm == search.algorithm)
        return bool((trials.status[is_its] == "done").any())
    return False


def _workload_edits(before: WorkloadPlan, now: WorkloadPlan) -> Iterator[str]:
    for key, value in vars(before.target).items():
        if vars(now.target)[key] != value:
            yield f"target.{key} of {now.name} changed"
    if now.tuned_at != before.tuned_at:
        yield f"tune_at changed for {now.name}"
        return
    old = {search.algorithm: search for search in before.searches}
    kinds = {s.algorithm: _change(old[s.algorithm], s) for s in now.searches if s.algorithm in old}
    if changed := [name for name, kind in kinds.items() if kind == "changed"]:
        yield f"the search for {join_with_and(changed)} on {now.name} changed"
    longer = [name for name, kind in kinds.items() if kind == "longer"]
    if longer and "same" in kinds.values():
        yield f"only {join_with_and(longer)} got more tuning trials on {now.name}"


def _change(before: Search, now: Search) -> str:
    """`same`, `longer`, `changed`, or `unfinished` if either plan may just lack its last rounds."""
    kinds = set()
    for repeat, pair in enumerate(zip(before.repeats, now.repeats, strict=False)):
        old, new = ([point.id for point in points] for points in pair)
        was_open, is_open = repeat in before.open_repeats, repeat in now.open_repeats
        if old[: len(new)] != new[: len(old)] or (len(new) < len(old) and not is_open):
            return "changed"
        if was_open or len(new) < len(old):
            kinds.add("unfinished")
        else:
            kinds.add("longer" if len(new) > len(old) else "same")
    return next(kind for kind in ("longer", "unfinished", "same") if kind in kinds)
