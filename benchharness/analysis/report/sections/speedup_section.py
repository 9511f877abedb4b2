"""What a study's page says of its speed-ups: the headlines, the tables and the plots' captions."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import pandas as pd

from benchharness.analysis.report.labels import hparam_label, metric_label
from benchharness.analysis.report.page import PageTable, Plot, Section
from benchharness.analysis.report.plots import charts, speedup_plots
from benchharness.analysis.report.sentences.tuning_sentences import limit_of_scope
from benchharness.analysis.statistics.inference import ALPHA
from benchharness.analysis.statistics.scaling.study_speedups import CellResult, Scale, Scaling
from benchharness.analysis.statistics.scaling.trend import Trend
from benchharness.analysis.statistics.verdicts import scope_of
from benchharness.plan.manifest import folder_name
from benchharness.results.formatting import NO_VALUE, format_value, join_with_and

_MAX_HEADLINES = 4
EXTRAPOLATED = "\N{DAGGER}"


def csv_tables(scalings: Sequence[Scaling]) -> dict[str, pd.DataFrame]:
    speedups = [
        {
            "workload": scaling.name,
            "scale": m.cell.scale,
            "budget": m.budget,
            "algorithm": m.algorithm,
            "speedup": m.speedup.value,
            "ci_low": m.speedup.ci_low,
            "ci_high": m.speedup.ci_high,
            "speedup_by_time": m.speedup_by_time,
            "extrapolated": m.speedup.extrapolated,
            "scope": scope_of(scaling.entries_of(m.algorithm)),
            "withheld": m.withheld,
            "examples": m.losses.data if m.losses else math.nan,
        }
        for scaling in scalings
        for m in scaling.measurements
    ]
    trends = [
        {"workload": scaling.name, "algorithm": name}
        | vars(trend)
        | {"scope": scope_of(scaling.entries_of(name))}
        for scaling in scalings
        for name, trend in scaling.trends().items()
    ]
    tables = {"speedups": speedups, "trends": trends}
    return {name: pd.DataFrame(rows) for name, rows in tables.items() if rows}


def headlines(scaling: Scaling, candidates: Sequence[str]) -> dict[str, str]:
    """For the leading algorithms, the speed-up at the largest budget, and its trend."""
    budget, trends, found = scaling.longest, scaling.trends(), {}
    for name in _leading(scaling, candidates, _MAX_HEADLINES):
        measurements = [scale.at(name, budget) for scale in scaling.scales]
        if all(m.withheld for m in measurements):
            text = f"None, because {measurements[0].withheld}."
        else:
            text = f"{join_with_and(list(map(_in_words, measurements)))}, after {budget}."
            if len(measurements) == 1 and not measurements[0].speedup.extrapolated:
                by_time = measurements[0].speedup_by_time
                text += f" In time, {format_factor(by_time)}." * math.isfinite(by_time)
            if name in trends:
                text += f" {_describe_trend(scaling, trends[name])}"
            text = f"{text} {limit_of_scope(scaling.entries_of(name))}".strip()
        found[f"Speed-up of {name} over {scaling.baseline} on {scaling.name}"] = text
    return found


def section(scaling: Scaling, candidates: Sequence[str], unit: str) -> Section:
    """`unit` is what the intervals are over."""
    blocks: list[Plot | PageTable] = []
    folder, shown = folder_name(scaling.name), _leading(scaling, candidates, charts.MAX_LINES - 1)
    names = [name for name in scaling.algorithms if name in (*shown, scaling.baseline)]
    which = f" Only {len(shown)} leading rivals are drawn." if shown != scaling.rivals else ""
    limit = limit_of_scope([m.entry for m in scaling.measurements])
    if any(not m.withheld and m.algorithm in shown for m in scaling.measurements):
        caption = (
            f"The data that {scaling.baseline} needs to reach the same final "
            f"{metric_label(scaling.metric)}, over the data that the algorithm used, with 95% "
            f"intervals over {unit}. A hollow mark is extrapolated, and an arrowhead means that "
            "the interval goes on."
        )
        has_several = len(shown) * len(scaling.scales) * len(scaling.budgets) > 1
        draw = partial(speedup_plots.speedups, scaling=scaling, names=names)
        blocks.append(
            Plot(f"{folder}-speedup", "Speed-up", caption + which, draw, limit, has_several)
        )
    if scaling.rivals:
        blocks.append(_table(scaling, limit))
    if any(m.losses for m in scaling.measurements):
        caption = (
            f"Each mark is the mean of whole runs, with its 95% interval over {unit}. The line is "
            f"the curve of {scaling.baseline}, dotted where it is extrapolated. A mark's speed-up "
            "is its horizontal distance from that curve."
        )
        draw = partial(speedup_plots.losses, scaling=scaling, names=names)
        plot = Plot(f"{folder}-budgets", "What more data buys", caption + which, draw, limit)
        # With one speed-up for each rival, this shows more than they do, and so leads the page.
        blocks.insert(0 if len(scaling.scales) * len(scaling.budgets) == 1 else len(blocks), plot)
    return Section(f"Speed-up on {scaling.name}", blocks)


def varied_families(scalings: Sequence[Scaling]) -> dict[str, list[Scaling]]:
    """Those that one `vary` made, by the name that the file has for their workload."""
    found = collections.defaultdict(list)
    for scaling in scalings:
        if scaling.variation:
            found[scaling.name.rpartition(f" ({scaling.variation.key}=")[0]].append(scaling)
    return {name: own for name, own in found.items() if len(own) > 1 and own[0].rivals}


def varied_headlines(
    name: str, family: Sequence[Scaling], candidates: Sequence[str]
) -> dict[str, str]:
    """At the largest scale and budget."""
    first, found = family[0], {}
    for rival in _leading(first, candidates, _MAX_HEADLINES):
        each = [
            f"{_in_words(s.scales[-1].at(rival, first.longest))} with {s.variation.key} "
            f"{format_value(s.variation.value)}"
            for s in family
            if s.variation
        ]
        text = f"{join_with_and(each)}, after {first.longest}. "
        text += limit_of_scope([entry for s in family for entry in s.entries_of(rival)])
        found[f"Speed-up of {rival} over {first.baseline} on {name}"] = text.strip()
    return found


def varied_section(
    name: str, family: Sequence[Scaling], candidates: Sequence[str], unit: str
) -> Section:
    first, shown = family[0], _leading(family[0], candidates, charts.MAX_LINES - 1)
    assert first.variation
    names = [each for each in first.algorithms if each in (*shown, first.baseline)]
    varied = hparam_label(first.variation.key)
    caption = (
        f"The speed-up in data over {first.baseline} after {first.longest}, with 95% intervals "
        f"over {unit}. Every algorithm was tuned anew at each {varied}."
    )
    draw = partial(speedup_plots.against_varied, family=family, names=names)
    limit = limit_of_scope([m.entry for scaling in family for m in scaling.measurements])
    plot = Plot(f"{folder_name(name)}-speedup-vary", f"Speed-up by {varied}", caption, draw, limit)
    rows = [
        {first.variation.key: format_value(s.variation.value)} | row
        for s in family
        if s.variation
        for row in _table(s, limit).rows
    ]
    table = dataclasses.replace(_table(first, limit), title=f"Every {varied}", rows=rows)
    return Section(f"Speed-up on {name}", [plot, table])


def format_factor(value: float, low: float = math.nan, high: float = math.nan) -> str:
    """`1.40 (1.31 to 1.52)`"""

    def write(number: float) -> str:
        text = f"{number:.2f}" if 0.1 <= number < 100 else format_value(number)
        return text.replace("inf", "\N{INFINITY}")

    return write(value) + ("" if math.isnan(low) else f" ({write(low)} to {write(high)})")


def speedup_in_words(
    value: float, low: float, high: float, is_extrapolated: bool, measure: str = ""
) -> str:
    """Beyond the baseline's budgets, the closed end of an open interval is all that is known."""
    if is_extrapolated and low > 0 and math.isinf(high):
        return f"more than {format_factor(low)}{measure}"
    if is_extrapolated and low == 0 and math.isfinite(high):
        return f"less than {format_factor(high)}{measure}"
    return format_factor(value, low, high) + measure + " by extrapolation" * is_extrapolated


def format_speedup(measurement: CellResult) -> str:
    speedup = measurement.speedup
    text = format_factor(speedup.value, speedup.ci_low, speedup.ci_high)
    return text + EXTRAPOLATED if speedup.extrapolated else text


def describe_curve(scale: Scale) -> str:
    if not scale.baseline.curves:
        return NO_VALUE
    if scale.baseline.is_bracketed:
        return "fitted near the crossing"
    exponent = scale.baseline.curves[0].exponent
    return "interpolated" if math.isnan(exponent) else f"power law, B = {exponent:.2f}"


def _leading(scaling: Scaling, candidates: Sequence[str], count: int) -> list[str]:
    """Any candidates and the fastest at the largest scale and budget, in the study's order."""

    def rank(name: str) -> tuple[bool, float]:
        measurement = scaling.scales[-1].at(name, scaling.longest)
        return name not in candidates, 1 if measurement.withheld else -measurement.speedup.value

    kept = sorted(scaling.rivals, key=rank)[:count]
    return [name for name in scaling.rivals if name in kept]


def _in_words(measurement: CellResult) -> str:
    own = measurement.speedup
    text = speedup_in_words(own.value, own.ci_low, own.ci_high, own.extrapolated)
    text = "none" if measurement.withheld else text
    return f"{text} at {measurement.cell.scale}" if measurement.cell.scale else text


def _describe_trend(scaling: Scaling, trend: Trend) -> str:
    if not trend.budgets:
        return "The trend is not tested: no budget is within the baseline's range at every scale."
    if math.isnan(trend.p_value):
        return "The trend is not tested: that needs two or more seeds."
    size = (
        f"from {scaling.scales[0].name} to {scaling.scales[-1].name} it changes by a factor of "
        f"{format_factor(trend.factor, trend.ci_low, trend.ci_high)}, p = {trend.p_value:.2g}"
    )
    finding = f"It {'grows' if trend.factor > 1 else 'shrinks'} with scale"
    text = f"{finding if trend.p_value < ALPHA else 'No trend with scale is shown'}: {size}."
    if list(trend.budgets) == [max(scaling.budgets)]:
        return text
    which = "the mean of those" if len(trend.budgets) > 1 else "that"
    lengths = [scaling.budgets[budget] for budget in trend.budgets]
    lengths[:-1] = [length.removesuffix(" steps") for length in lengths[:-1]]
    return f"{text} The trend is {which} after {join_with_and(lengths)}."


def _table(scaling: Scaling, limit: str) -> PageTable:
    rows = [
        ({"Scale": scale.name} if scale.name else {})
        | {
            "Steps": f"{m.budget:,}",
            "Algorithm": m.algorithm,
            "Speed-up": f"withheld: {m.withheld}" if m.withheld else format_speedup(m),
            "By time": format_factor(m.speedup_by_time),
            "Baseline's curve": describe_curve(scale),
        }
        for scale in scaling.scales
        for m in scale.measurements
        if m.algorithm != scaling.baseline
    ]
    caption = (
        f"Above 1, the algorithm needs less than {scaling.baseline}. By time also counts what a "
        "step costs on this hardware."
    )
    if any(m.speedup.extrapolated for m in scaling.measurements):
        caption += (
            f" {EXTRAPOLATED} marks a result outside the baseline's range: it is extrapolated."
        )
    return PageTable("Every scale and budget", caption, rows, limit)
