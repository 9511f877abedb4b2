"""Figures of the spectrum and of the loss along directions."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_MATRIX_NAMES = {"hessian": "Hessian", "gauss_newton": "Gauss-Newton"}
_DIRECTIONS = {
    "interp_grad": ("Batch gradients", "batch"),
    "interp_update": ("Optimizer updates", "batch"),
    "interp_evec": ("Top eigenvectors", "vector"),
}
_MAX_CURVES = 6
_KERNEL_WIDTH = 0.008  # As a fraction of the range of the eigenvalues shown.


def spectra(densities: Mapping[int, tuple[np.ndarray, np.ndarray]], matrix: str) -> Figure:
    """The spectral density at up to six steps, and the extreme eigenvalues at all."""
    figure, (left, right) = _panels(2, width_ratios=[3, 2])
    steps = list(densities)
    shown = [steps[i] for i in np.unique(np.linspace(0, len(steps) - 1, _MAX_CURVES).astype(int))]
    nodes = np.concatenate([densities[step][0] for step in shown])
    width = _KERNEL_WIDTH * (np.ptp(nodes) or abs(nodes[0]) or 1.0)
    grid = np.linspace(nodes.min() - 6 * width, nodes.max() + 6 * width, 1200)
    peaks = []
    for step, colour in zip(shown, _colours(len(shown)), strict=True):
        values, weights = densities[step]
        distances = (grid[:, None] - values) / width
        bumps = np.exp(-0.5 * distances**2) / (width * (2 * np.pi) ** 0.5)
        left.plot(grid, bumps @ weights + 1e-300, color=colour, lw=1.3, label=f"step {step:,}")
        peaks += [
            max(weights[values.argmax()], 1e-12) * bumps.max(),
            (bumps @ weights).max(),
        ]
    left.set(yscale="log", ylim=(min(peaks) / 30, max(peaks) * 3), ylabel="Density")
    left.set(xlabel=f"{_MATRIX_NAMES[matrix]} eigenvalue")
    left.legend(frameon=False)

    marker = {"markersize": 4 if len(steps) < 40 else 0}
    largest, smallest = ([pick(densities[step][0]) for step in steps] for pick in (max, min))
    right.axhline(0, color="0.8", lw=0.8)
    right.plot(steps, largest, "o-", color="#0072B2", label="largest", **marker)
    right.plot(steps, smallest, "s--", color="#D55E00", label="smallest", **marker)
    right.set(xlabel="Step", ylabel="Eigenvalue")
    right.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    right.legend(frameon=False)
    return figure


def interpolations(step: int, arrays: Mapping[str, Any]) -> Figure:
    """A panel for each kind of direction, on one scale."""
    kinds = [kind for kind in _DIRECTIONS if len(arrays[kind])]
    figure, panels = _panels(len(kinds), sharey=True)
    for panel, kind in zip(panels, kinds, strict=True):
        title, label = _DIRECTIONS[kind]
        curves = arrays[kind][:_MAX_CURVES]
        for i, (losses, colour) in enumerate(zip(curves, _colours(len(curves)), strict=True)):
            panel.plot(arrays["interp_distances"], losses, color=colour, label=f"{label} {i}")
        panel.axvline(0, color="0.8", lw=0.8, zorder=0)
        panel.set(title=title, xlabel="Distance along the direction")
        panel.legend(frameon=False, fontsize="small")
    panels[0].set_ylabel(f"Training objective at step {step:,}")
    return figure


def as_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=200)
    return content.getvalue()


def _panels(count: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    panels = figure.subplots(1, count, **options)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _colours(count: int) -> np.ndarray:
    return matplotlib.colormaps["viridis"](np.linspace(0, 0.85, count))
