"""What `compare` prints before it trains, and after."""

import math
import textwrap
from collections.abc import Iterator

import pandas as pd

from benchharness.analysis.report.sections.speedup_section import speedup_in_words
from benchharness.engines.protocol import Tensors
from benchharness.plan.dimension import Dimension
from benchharness.plan.manifest import AS_IT_IS, Manifest
from benchharness.plan.spaces import entries_of
from benchharness.results.formatting import counted, format_value, join_some

_OF_THE_ALGORITHM = ("opt_hparams.", "lr_hparams.", "grad_clip", "weight_decay_exclude")


def roles(tensors: Tensors) -> str:
    (model, rows), by_role = tensors, dict[str, list[str]]()
    for path, role, _ in rows:
        by_role.setdefault(role, []).append(path)
    title = f"{model}, with {counted(sum(size for *_, size in rows), 'parameter')}:"
    return "\n".join([title, *(_row(role, join_some(paths, 3)) for role, paths in by_role.items())])


def hparams(manifest: Manifest) -> Iterator[str]:
    for search in next(w for w in manifest.workloads if not w.is_baseline_only).searches:
        if search.algorithm == AS_IT_IS:
            continue
        searched = [f"{_short(key)} {_range(own)}" for key, own in search.first_space.items()]
        listed = counted(len(search.listed), "listed point") if any(search.listed) else "nothing"
        fixed = [
            f"{_short(key)}={format_value(value)}"
            for key, value in search.fixed.items()
            if key.startswith(_OF_THE_ALGORITHM) and value not in (None, (), [])
            if key not in search.first_space and not entries_of([key], search.first_space)
        ]
        title = f"{search.algorithm}{', the baseline' * (search.algorithm == manifest.baseline)}:"
        rows = _row("searched", ", ".join(searched) or listed), _row("fixed", ", ".join(fixed))
        yield "\n".join([title, *rows])


def verdicts(speedups: pd.DataFrame, baseline: str) -> Iterator[str]:
    for row in speedups.to_dict("records"):
        start = f"Speed-up of {row['algorithm']} over {baseline}:"
        if row["withheld"]:
            yield f"{start} none, because {row['withheld']}."
            continue
        in_data = speedup_in_words(
            row["speedup"], row["ci_low"], row["ci_high"], row["extrapolated"], " in data"
        )
        step_ratio = row["speedup_by_time"] / row["speedup"] if row["speedup"] else math.nan
        in_time = row["speedup_by_time"], math.nan, math.nan
        if row["extrapolated"] and math.isfinite(step_ratio):
            in_time = in_time[0], row["ci_low"] * step_ratio, row["ci_high"] * step_ratio
        time = "unknown in time"
        if math.isfinite(step_ratio):
            time = speedup_in_words(*in_time, row["extrapolated"], " in time")
        yield f"{start} {in_data}, and {time}."


def gain_from_tuning(summary: pd.DataFrame, baseline: str) -> Iterator[str]:
    for row in summary[summary["algorithm"] == AS_IT_IS].to_dict("records"):
        own = summary[summary["workload"] == row["workload"]].set_index("algorithm")["mean"]
        values = format_value(float(own[AS_IT_IS])), format_value(float(own[baseline]))
        yield f"The {AS_IT_IS} ends at {values[0]}, and with {baseline} tuned at {values[1]}."


def _row(name: str, text: str) -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=f"  {name:<11}",
        subsequent_indent=" " * 13,
        break_long_words=False,
    )


def _short(key: str) -> str:
    return key.removeprefix("opt_hparams.").removeprefix("lr_hparams.")


def _range(dimension: Dimension) -> str:
    if dimension.feasible_points:
        return f"in {format_value(dimension.feasible_points)}"
    return f"{dimension.min:g} to {dimension.max:g}{'%' * dimension.is_percent}"
