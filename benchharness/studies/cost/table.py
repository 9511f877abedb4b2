"""A study's cost as a short table."""

import math

import pandas as pd

from benchharness.results.formatting import format_duration
from benchharness.studies.cost.estimate import Cost, Item

_STAGES = ("tuning", "pilot", "retest", "ablation", "sensitivity", "tuning curve")


def as_frame(cost: Cost) -> pd.DataFrame:
    """A row for each stage. The last has the sums, and the `bytes` and `hours` too."""
    stages = {stage: [item for item in cost.items if item.stage == stage] for stage in _STAGES}
    rows = [_sums(stage, items) for stage, items in stages.items() if items]
    rows.append(
        _sums("in all", cost.items) | {"bytes": cost.num_bytes, "hours": cost.seconds / 3600}
    )
    frame = pd.DataFrame(rows)
    return frame if frame["tokens"].any() else frame.drop(columns="tokens")


def as_text(cost: Cost) -> str:
    if not cost.items:
        return "No trial is left to train."
    counts = as_frame(cost).drop(columns=["bytes", "hours"]).set_index("stage")
    if "tokens" in counts or counts["examples"].equals(counts["steps"]):  # A command may not say.
        counts = counts.drop(columns="examples")
    table = counts.rename_axis(None).map("{:,}".format).to_string(col_space=12)
    if math.isnan(cost.seconds):
        time = "The time and the disk space are unknown, since no steps could be timed here."
    else:
        disk = cost.num_bytes / 1e6
        size = f"{disk:,.0f} MB" if disk < 10_000 else f"{disk / 1000:,.0f} GB"
        time = f"About {format_duration(cost.seconds)} on one worker, and {size} of disk."
    return "\n".join(["Still to train:", table, " ".join([time, *cost.assumptions])])


def _sums(stage: str, items: list[Item]) -> dict[str, object]:
    steps = [(item.count * item.num_steps, item.model.spec) for item in items]
    return {
        "stage": stage,
        "trials": sum(item.count for item in items),
        "steps": sum(count for count, _ in steps),
        "examples": sum(count * spec.examples_per_step for count, spec in steps),
        "tokens": sum(
            count * spec.examples_per_step * spec.tokens_per_example for count, spec in steps
        ),
    }
