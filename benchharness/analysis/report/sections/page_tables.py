"""The tables that a study's page shows for each workload."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from benchharness.analysis.report.page import PageTable
from benchharness.analysis.report.sentences.tuning_sentences import limit_of_scope
from benchharness.analysis.report.sentences.verdict_sentences import measure_in_words, more_needed
from benchharness.analysis.statistics.edges import open_edges
from benchharness.analysis.statistics.pairing import objective_sign
from benchharness.analysis.statistics.search_progress import halfway_and_final
from benchharness.analysis.statistics.verdicts import Comparison
from benchharness.results.formatting import NO_VALUE, format_interval, format_value
from benchharness.results.ledger import Ledger
from benchharness.results.study_results import Entry, WorkloadResults

_MAX_HPARAM_COLUMNS = 6


def summary(workload: WorkloadResults, rows: list[dict[str, Any]]) -> PageTable:
    lost = {entry.name: entry.failed_searches for entry in workload.entries}

    def cells(row: dict[str, Any]) -> dict[str, str]:
        failed = lost[row["algorithm"]]
        final = format_interval(row["mean"], row["ci_low"], row["ci_high"])
        if (row["num_diverged"] or failed) and math.isfinite(row["mean"]):
            final += ", survivors only"
        to_target = {
            "Reached target": f"{row['num_hits']} of {row['num_runs']}",
            "Steps to target": format_value(row["steps_to_target"]).replace("inf", "missed"),
            "Seconds to target": format_value(row["time_to_target"]).replace("inf", "missed"),
        }
        return {
            "Algorithm": row["algorithm"],
            f"Final {workload.metric}": final,
            **({} if workload.plan.target.value is None else to_target),
            "Diverged": f"{row['num_diverged']} of {row['num_runs']}"
            + (f", and {failed} of the searches" if failed else ""),
            "ms a step": format_value(1000 * row["seconds_per_step"]),
            "Optimizer state, kB": format_value(row["optimizer_state_bytes"] / 1000),
        }

    caption = "Final values are means with their 95% intervals. Steps and times are medians."
    limit = limit_of_scope(workload.entries)
    return PageTable(
        f"Retest on {workload.plan.name}", caption, [cells(row) for row in rows], limit
    )


def with_groups(table: PageTable, groups: Mapping[str, range]) -> PageTable:
    """Adds the letters of each row's groups to a summary that is in the ranking's order."""
    rows = [
        {"Algorithm": row["Algorithm"]}
        | {"Groups": " ".join(k for k, ranks in groups.items() if rank in ranks) or NO_VALUE}
        | row
        for rank, row in enumerate(table.rows)
    ]
    caption = f"Best first. Algorithms that share a group cannot be told apart. {table.caption}"
    return dataclasses.replace(table, caption=caption, rows=rows)


def comparisons(workload: WorkloadResults, pairs: Sequence[Comparison], total: int) -> PageTable:
    def cells(row: Comparison) -> dict[str, str]:
        difference = format_interval(row.difference, row.ci_low, row.ci_high)
        return {
            "A": row.algorithm_a,
            "B": row.algorithm_b,
            "A \N{MINUS SIGN} B": difference,
            "Margin": format_value(row.margin),
            "p": format_value(row.p_value),
            "Better": _outcome(row),
            "Detectable": format_value(row.detectable_difference),
            "To decide": more_needed(row) or NO_VALUE,
        }

    caption = (
        f"Differences in {measure_in_words(workload)}, paired by seed, with 95% intervals. A "
        "winner needs p below 0.05 and a difference beyond the margin; p is corrected for the "
        "number of pairs, and the intervals are not. Equivalent means shown to be within the "
        "margin. Undecided does not: a true difference below the detectable one is often missed."
    )
    if any(row.fragile for row in pairs):
        caption += " More tuning of the loser might overturn a fragile verdict."
    if workload.plan.target.objective != "final":
        caption += " A run that missed the target counts as the budget that both shared."
    elif any(entry.num_diverged or entry.num_lost for entry in workload.entries):
        caption += " A run that diverged counts as worse than any other of the pair."
    if len(pairs) < total:
        caption += f" These are the leader's pairs; comparisons.csv has all {total}."
    rows = _without_empty_columns(list(map(cells, pairs)))
    return PageTable("Comparisons", caption, rows, limit_of_scope(workload.entries))


def _outcome(row: Comparison) -> str:
    if row.withheld:
        return f"withheld: {row.withheld}"
    if row.equivalent:
        return "equivalent"
    return f"{row.verdict} (fragile)" if row.fragile else row.verdict


def tuning(workload: WorkloadResults, ledger: Ledger) -> PageTable:
    def cells(entry: Entry) -> dict[str, str]:
        spending = ledger[workload.plan.name, entry.name]
        statuses = collections.Counter(run.status for run in entry.tuning)
        halfway, final = (
            format_value(objective_sign(workload) * best) if math.isfinite(best) else NO_VALUE
            for best in halfway_and_final(entry)
        )
        return {
            "Algorithm": entry.name,
            "Trials spent": f"{spending.trials:,}",
            "In earlier versions": str(spending.dropped_trials or NO_VALUE),
            "Pruned": str(statuses["pruned"] or NO_VALUE),
            "Diverged": str(statuses["diverged"] or NO_VALUE),
            "Steps spent": f"{spending.steps:,}",
            "Best halfway": halfway,
            "Best": final,
            "At an edge": ", ".join(edge.key for edge in open_edges(entry)) or NO_VALUE,
        }

    target = workload.plan.target
    best = f"final {target.metric}" if target.objective == "final" else measure_in_words(workload)
    caption = (
        "All the tuning ever run in this directory. Best is the best tuning trial's result "
        f"({best}), as a mean over any repeats."
    )
    if not all(entry.has_settled for entry in workload.entries):
        caption += " A search that still gained in its second half might have gained more."
    rows = [cells(entry) for entry in workload.entries]
    return PageTable("What tuning spent", caption, _without_empty_columns(rows))


def selected(workload: WorkloadResults) -> PageTable:
    def values(entry: Entry, key: str) -> str:
        points = (run.point.hparams for run in entry.selected)
        return ", ".join(format_value(point[key]) for point in points if key in point)

    keys = workload.searched_keys
    # Where they do not all fit, the last column takes the room of two.
    fits = len(keys) <= _MAX_HPARAM_COLUMNS
    common = keys if fits else most_searched(workload, _MAX_HPARAM_COLUMNS - 2)
    rows = [
        {"Algorithm": entry.name}
        | {k.replace(".", ".\N{ZERO WIDTH SPACE}"): values(entry, k) or NO_VALUE for k in common}
        | {
            "Others": "; ".join(
                f"{key} = {own}"
                for key in keys
                if key not in common and (own := values(entry, key))
            )
            or NO_VALUE
        }
        for entry in workload.entries
    ]
    caption = "The point that each search selected, which is what the retest ran."
    return PageTable("Selected hparams", caption, _without_empty_columns(rows))


def most_searched(workload: WorkloadResults, count: int) -> list[str]:
    """The keys that the most algorithms search, in alphabetical order."""
    users = collections.Counter(
        key
        for entry in workload.entries
        for key in sorted({key for run in entry.tuning for key in run.point.hparams})
    )
    return sorted(key for key, _ in users.most_common(count))


def _without_empty_columns(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    kept = [name for name in rows[0] if any(row[name] != NO_VALUE for row in rows)]
    return [{name: row[name] for name in kept} for row in rows]
