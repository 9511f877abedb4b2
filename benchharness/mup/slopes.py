"""How the sizes of a coordinate check grow with the model, as a table and a figure."""

import io
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

MAX_SLOPE = 0.2
"""Between the 0 of a right rule and the 1/2 of the mildest wrong ones."""

OUTPUTS = "outputs"
"""Stands among the layers for the model's own outputs."""

_TITLES = {"output": "Output after {steps} steps", "change": "Its change since step 0"}
_STYLES = {"flat": "#0072b2", "grows": "#d55e00", "shrinks": "#8c8c8c"}


def sizes_table(measured: Mapping[int, pd.DataFrame]) -> pd.DataFrame:
    """The RMS of `output` and `change` by `layer` and `value`, from each size's mean squares.

    Layers whose number varies with the size are pooled under one name, with a star for the index.
    """
    names = [set(frame.layer) for frame in measured.values()]
    shared = set.intersection(*({p for name in own for p in _prefixes(name)} for own in names))
    varying = {
        _starred(next(prefix for prefix in _prefixes(name) if prefix not in shared))
        for name in set.union(*names) - shared
    }

    def pooled(name: str) -> str:
        prefix = next((p for p in _prefixes(name) if _starred(p) in varying), "")
        return _starred(prefix) + name.removeprefix(prefix)

    rows = pd.concat(frame.assign(value=value) for value, frame in measured.items())
    rows = rows.assign(layer=rows.layer.map(pooled)).fillna(np.inf)
    return (rows.groupby(["layer", "value"], sort=False).mean() ** 0.5).reset_index()


def slopes_of(sizes: pd.DataFrame) -> pd.DataFrame:
    """For each layer, the least-squares slopes on logarithmic axes, and the `trend` of both."""
    slopes = pd.DataFrame(
        {"layer": layer} | {kind: _slope(rows.value, rows[kind]) for kind in _TITLES}
        for layer, rows in sizes.groupby("layer", sort=False)
    )
    # An output may shrink by design, as the logits do. A change that shrinks is learning less.
    steepest = slopes[list(_TITLES)].max(axis=1)
    cases = [steepest > MAX_SLOPE, slopes.change < -MAX_SLOPE]
    return slopes.assign(trend=np.select(cases, ["grows", "shrinks"], "flat"))


def draw(figure: Figure, sizes: pd.DataFrame, key: str, steps: int) -> None:
    """A line for each layer, coloured by its slope. `figure` may be a subfigure."""
    values, shown = sorted(set(sizes.value)), set()
    for panel, (kind, title) in zip(figure.subplots(1, 2), _TITLES.items(), strict=True):
        for layer, rows in sizes[sizes[kind].between(0, np.inf, "neither")].groupby("layer"):
            slope = _slope(rows.value, rows[kind])
            trend = "grows" if slope > MAX_SLOPE else "shrinks" if slope < -MAX_SLOPE else "flat"
            style = {"lw": 2.2, "ls": "--"} if layer == OUTPUTS else {"lw": 1.0, "alpha": 0.7}
            panel.plot(rows.value, rows[kind], marker="o", ms=3, color=_STYLES[trend], **style)
            shown.add(trend)
        panel.set(xscale="log", yscale="log", xlabel=key, ylabel="RMS")
        panel.set_title(title.format(steps=steps), fontsize="medium")
        panel.set_xticks(values, map(str, values))
        panel.set_xticks([], minor=True)
        low, high = panel.get_ylim()
        margin = max(1, (12 * low / high) ** 0.5)  # A decade or more, so that flat looks flat.
        panel.set_ylim(low / margin, high * margin)
        panel.spines[["top", "right"]].set_visible(False)
    lines = [Line2D([], [], color=c, label=trend) for trend, c in _STYLES.items() if trend in shown]
    lines.append(Line2D([], [], color="k", lw=2.2, ls="--", label="model's\noutputs"))
    panel.legend(handles=lines, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def as_png(sizes: pd.DataFrame, key: str, steps: int, title: str) -> bytes:
    figure, content = Figure(figsize=(8.5, 3.4), layout="constrained"), io.BytesIO()
    draw(figure, sizes, key, steps)
    figure.suptitle(title, parse_math=False)
    figure.savefig(content, format="png", dpi=200)
    return content.getvalue()


def _slope(values: pd.Series, sizes: pd.Series) -> float:
    """Infinite after an overflow, and NaN for a layer that stays at 0."""
    if np.isinf(sizes).any():
        return np.inf
    kept = sizes > 0
    return np.polyfit(np.log(values[kept]), np.log(sizes[kept]), 1)[0] if sum(kept) > 1 else np.nan


def _prefixes(name: str) -> list[str]:
    return [name[: match.end()] for match in re.finditer(r"[^/.]+", name)]


def _starred(prefix: str) -> str:
    return re.sub(r"\d+$", "*", prefix)
