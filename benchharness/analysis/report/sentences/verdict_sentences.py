"""Puts a workload's verdicts into words. `statistics/verdicts.py` decides them."""

import math
from collections.abc import Collection, Iterator, Sequence

from benchharness.analysis.report.sentences.tuning_sentences import limit_of_scope
from benchharness.analysis.statistics.inference import ALPHA
from benchharness.analysis.statistics.pairing import objective_sign
from benchharness.analysis.statistics.ranking import ranked
from benchharness.analysis.statistics.sample_size import MAX_SIZE
from benchharness.analysis.statistics.verdicts import Comparison
from benchharness.plan.manifest import UNDECIDED
from benchharness.results.formatting import (
    counted,
    format_interval,
    format_value,
    join_some,
    join_with_and,
)
from benchharness.results.study_results import Entry, WorkloadResults

_MAX_RIVALS = 3
"""Of more rivals with one outcome, only the strongest is named."""
_UNITS = {"final": "", "steps": " steps", "time": " seconds"}


def describe_verdicts(
    workload: WorkloadResults, comparisons: Sequence[Comparison], candidates: Collection[str]
) -> str:
    """The text is about the candidates, or else about the best-ranked one that has a win."""
    tested = [row for row in comparisons if not row.withheld]
    reasons = list(dict.fromkeys(row.withheld for row in comparisons if row.withheld))
    if not comparisons:
        return f"There is only {workload.entries[0].name}, and nothing to compare it with."
    if not tested:
        return f"No verdict, because {join_some(reasons)}."
    winners = {row.verdict for row in tested} - {UNDECIDED}
    order = [entry.name for entry in ranked(workload)]
    subjects = candidates or [next((name for name in order if name in winners), order[0])]
    sentences: list[str] = []
    for name in subjects:
        if about := list(_about(workload, name, tested, order)):
            opening = "Further," if sentences else f"Judged by {measure_in_words(workload)},"
            sentences += [opening, *about]
    if not winners:
        sentences.insert(0, "Equivalent." if all(r.equivalent for r in tested) else "Undecided.")
    alike = [
        f"{row.algorithm_a} is equivalent to {row.algorithm_b}"
        for row in tested
        if row.equivalent and not {row.algorithm_a, row.algorithm_b} & {*subjects}
    ]
    if alike:
        sentences.append(f"Among the others, {join_some(alike, _MAX_RIVALS)}.")
    judged = {name for row in tested for name in (row.algorithm_a, row.algorithm_b)}
    entries = [entry for entry in workload.entries if entry.name in judged]
    sentences += filter(None, [_divergences(entries), limit_of_scope(entries)])
    if reasons:
        sentences.append(f"Some pairs have no verdict, because {join_some(reasons)}.")
    return " ".join(sentences)


def measure_in_words(workload: WorkloadResults) -> str:
    target = workload.plan.target
    if target.objective == "final":
        return f"final {workload.metric}"
    return f"the {target.objective} to reach a {target.metric} of {target.value:g}"


def more_needed(row: Comparison) -> str:
    """`12 more seeds`, or empty if no number would help."""
    count = _num_more(row)
    noun = "seed" if math.isnan(row.more_repeats) else "repeat"
    if math.isnan(count):
        return ""
    if math.isinf(count):
        return f"over {MAX_SIZE:,} {noun}s"
    return counted(int(count), f"more {noun}")


def what_would_decide(comparisons: Sequence[Comparison]) -> list[str]:
    """A note on the undecided pairs that more seeds or repeats could settle, cheapest first."""
    decidable = [row for row in comparisons if math.isfinite(_num_more(row))]
    each = [
        f"{more_needed(row)} to "
        + ("show {} and {} equivalent" if _is_within(row) else "decide {} against {}").format(
            row.algorithm_a, row.algorithm_b
        )
        + f" on {row.workload}"
        for row in sorted(decidable, key=_num_more)
    ]
    return [f"It would take about {join_with_and(each[:_MAX_RIVALS])}."] if each else []


def _num_more(row: Comparison) -> float:
    return row.more_seeds if math.isnan(row.more_repeats) else row.more_repeats


def _is_within(row: Comparison) -> bool:
    return abs(row.difference) <= row.margin


def _divergences(entries: Sequence[Entry]) -> str:
    each = [
        f"{entry.num_diverged} of {len(entry.retests)} retest runs of {entry.name}"
        for entry in entries
        if entry.num_diverged
    ]
    each += [
        f"every trial in {entry.failed_searches} of {len(entry.repeats)} repeats of {entry.name}"
        for entry in entries
        if entry.failed_searches
    ]
    if not each:
        return ""
    return f"Note that {join_some(each, _MAX_RIVALS)} diverged, which counts as the worst result."


def _about(
    workload: WorkloadResults, name: str, tested: Sequence[Comparison], order: list[str]
) -> Iterator[str]:
    """Sentences of which the first may follow a comma."""
    rows = [row for row in tested if name in (row.algorithm_a, row.algorithm_b)]
    rows.sort(key=lambda row: order.index(row.rival_of(name)))
    subject = name
    for predicate in _predicates(workload, name, rows):
        yield f"{subject} {predicate}."
        subject = "It"
    fragile = [row for row in rows if row.fragile]
    if len(fragile) > _MAX_RIVALS:
        yield f"Fragile in {len(fragile)} pairs: for example, {fragile[0].why_fragile}."
    elif fragile:
        yield f"Fragile: {'; '.join(dict.fromkeys(row.why_fragile for row in fragile))}."


def _predicates(workload: WorkloadResults, name: str, rows: list[Comparison]) -> Iterator[str]:
    won = [row for row in rows if row.verdict == name]
    lost = [row for row in rows if row.verdict not in (name, UNDECIDED)]
    for verb, decided in (("beats", won), ("loses to", lost)):
        each = [(row.rival_of(name), _by_how_much(workload, row)) for row in decided]
        if len(each) > _MAX_RIVALS:
            yield f"{verb} {len(each)} algorithms, and the best of those, {', '.join(each[0])}"
        elif each:
            yield f"{verb} {join_with_and([' '.join(words) for words in each])}"
    equivalent = [row for row in rows if row.equivalent]
    undecided = [row for row in rows if row.verdict == UNDECIDED and not row.equivalent]
    for verb, alike in (("is equivalent to", equivalent), ("cannot be told apart from", undecided)):
        if len(alike) > 1 and len(rows) > _MAX_RIVALS:
            rivals = [row.rival_of(name) for row in alike]
            size = _without_winner(workload, name, alike[0])
            yield f"{verb} {join_some(rivals)}. Against {rivals[0]}, {size}"
        else:
            for row in alike:
                yield f"{verb} {row.rival_of(name)}: {_without_winner(workload, name, row)}"


def _by_how_much(workload: WorkloadResults, row: Comparison) -> str:
    if math.isnan(row.difference):
        return "outright"
    return f"by {_lead(workload, row.verdict, row)}"


def _without_winner(workload: WorkloadResults, name: str, row: Comparison) -> str:
    if math.isnan(row.difference):
        return "one of them always diverged, but there are too few runs to rule out chance"
    text = _standing(workload, name, row)
    if row.equivalent:
        return f"{text}, within the margin of {format_value(row.margin)}"
    if _is_within(row) and row.p_value < ALPHA:  # Significant, so say why it does not win.
        return f"{text}, which is less than the margin of {format_value(row.margin)}"
    if not more_needed(row):
        return f"{text}, but runs {_mishap(workload, row)}, which may hide more"
    if row.unadjusted_p_value < ALPHA <= row.p_value:  # Its interval excludes 0.
        return f"{text}, which could be chance among several pairs"
    return text


def _mishap(workload: WorkloadResults, row: Comparison) -> str:
    pair = (entry for entry in workload.entries if entry.name in (row.algorithm_a, row.algorithm_b))
    return "diverged" if any(e.num_diverged or e.num_lost for e in pair) else "missed the target"


def _standing(workload: WorkloadResults, name: str, row: Comparison) -> str:
    if not row.difference:
        return f"the difference is {_lead(workload, name, row)}"
    if _direction(workload, name, row) * row.difference > 0:
        return f"it is ahead by {_lead(workload, name, row)}"
    return f"it is behind by {_lead(workload, row.rival_of(name), row)}"


def _direction(workload: WorkloadResults, name: str, row: Comparison) -> int:
    """The sign of the differences that favour `name`."""
    return objective_sign(workload) * (-1 if name == row.algorithm_a else 1)


def _lead(workload: WorkloadResults, name: str, row: Comparison) -> str:
    sign = _direction(workload, name, row)
    # Adding 0 turns -0 into 0.
    mean, *ends = (sign * value + 0.0 for value in (row.difference, row.ci_low, row.ci_high))
    return format_interval(mean, min(ends), max(ends), _UNITS[workload.plan.target.objective])
