"""Warnings that steps or seconds do not cost the same for all that are compared."""

import collections
import statistics
from collections.abc import Iterator, Mapping, Sequence

from benchharness.results.formatting import join_some
from benchharness.results.records import Record

Trials = Mapping[str, Sequence[Record]]
"""The trials of each algorithm or configuration, by its name."""


def about_passes(trials: Trials) -> Iterator[str]:
    """For a comparison by steps, or by the final value after a number of steps."""
    by_cost = collections.defaultdict(list)
    for name, records in trials.items():
        if passes := [_passes(record) for record in records if record.status == "done"]:
            by_cost[_describe(passes)].append(name)
    if sum(map(len, by_cost.values())) < 2:
        return
    unknown = by_cost.pop(None, None)
    if len(by_cost) > 1:
        each = "; ".join(f"{cost} for {join_some(names)}" for cost, names in by_cost.items())
        yield f"steps differ in cost, so equal steps are unequal work. A step's passes are {each}."
    if unknown:
        yield (
            f"the number of forward and backward passes in a step of {join_some(unknown)} is "
            "unknown, so equal steps may be unequal work."
        )


def about_bridges(trials: Trials) -> Iterator[str]:
    by_bridge = collections.defaultdict(list)
    for name, records in trials.items():
        for bridge in sorted(filter(None, {record.metadata.get("bridge") for record in records})):
            by_bridge[bridge].append(name)
    for bridge, names in by_bridge.items():
        yield (
            f"{join_some(names)} ran through the {bridge} bridge, outside the compiled loop, so "
            "times include the bridge's cost. Steps and final values do not depend on it."
        )


def _passes(record: Record) -> tuple[float | None, float | None]:
    if recorded := record.metadata.get("passes_per_step"):
        return recorded.get("forward"), recorded.get("backward")
    # In a stored trial that has no count, only SAM could add any.
    return (2, 2) if record.hparams.get("sam_rho") else (1, 1)


def _describe(passes: list[tuple[float | None, float | None]]) -> str | None:
    if any(None in pair for pair in passes):
        return None
    forward, backward = (statistics.fmean(counts) for counts in zip(*passes, strict=True))
    return f"{forward:.3g} forward and {backward:.3g} backward"
