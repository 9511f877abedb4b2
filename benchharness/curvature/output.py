"""The results and figures that `benchharness hessian` keeps of one named evaluation."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from benchharness.curvature.config import CurvatureConfig
from benchharness.curvature.evaluator import Results, scalars_of
from benchharness.errors import InputError
from benchharness.formats.documents import load_document
from benchharness.hyperparameters.values import build, to_plain
from benchharness.storage.files import write_atomically, write_json
from benchharness.storage.measurements import MeasurementFile, whole_lines

_MATRIX_NAMES = {"hessian": "Hessian", "gauss_newton": "Gauss-Newton"}
_DIRECTIONS = {
    "interp_grad": ("Batch gradients", "batch"),
    "interp_update": ("Optimizer updates", "batch"),
    "interp_evec": ("Top eigenvectors", "vector"),
}
_MAX_CURVES = 6
_KERNEL_WIDTH = 0.008  # As a fraction of the range of the eigenvalues shown.


class Output:
    """A step's CSV row is written after its other files, so the row marks the step as done."""

    def __init__(self, folder: Path, config: CurvatureConfig) -> None:
        self.folder, self._config = folder, config
        self._measurements = MeasurementFile(folder / "measurements.csv")
        self._config_file, self._plot_file = folder / "hconfig.json", folder / "spectrum.png"

    def check_same_config(self) -> None:
        if not self._config_file.exists():
            return
        stored = build(CurvatureConfig, load_document(self._config_file), str(self._config_file))
        for key, value in vars(self._config).items():
            if getattr(stored, key) != value:
                raise InputError(
                    f"{self.folder} was measured with {key} = {getattr(stored, key)!r}, not "
                    f"{value!r}. Give hessian_eval_config another name."
                )

    def prepare(self) -> None:
        self.check_same_config()
        write_json(self._config_file, to_plain(self._config))
        self._measurements.warn_if_torn()

    def steps(self) -> set[int]:
        return {int(row["step"]) for row in self._measurements.rows()}

    def table(self) -> pd.DataFrame:
        return pd.read_csv(io.StringIO(whole_lines(self._measurements.path)))

    def add(self, step: int, results: Results) -> dict[str, float]:
        content = io.BytesIO()
        np.savez(content, **results)
        write_atomically(self.folder / f"step_{step}.npz", content.getvalue())
        if "interp_distances" in results:
            figure = _interpolations(step, results)
            write_atomically(self.folder / f"interpolations_{step}.png", _as_png(figure))
        row = {"step": step, **scalars_of(results)}
        rows: list[dict[str, Any]] = [*self._measurements.rows(), row]
        self._measurements.replace(sorted(rows, key=lambda row: int(row["step"])))
        return row

    def plot_is_current(self) -> bool:
        plot, table = self._plot_file, self._measurements.path
        return plot.exists() and plot.stat().st_mtime >= table.stat().st_mtime

    def plot_spectra(self) -> None:
        densities = {}
        for step in sorted(self.steps()):
            if not (file := self.folder / f"step_{step}.npz").exists():
                continue
            try:
                with np.load(file) as arrays:
                    if "density_nodes" in arrays:
                        densities[step] = arrays["density_nodes"], arrays["density_weights"]
            except (zipfile.BadZipFile, EOFError, ValueError):
                raise InputError(
                    f"{file} is damaged. Delete the row of step {step} in "
                    f"{self._measurements.path} to measure it again."
                ) from None
        if densities:
            figure = _spectra(densities, self._config.matrix)
            write_atomically(self._plot_file, _as_png(figure))


def _spectra(densities: Mapping[int, tuple[np.ndarray, np.ndarray]], matrix: str) -> Figure:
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


def _interpolations(step: int, arrays: Mapping[str, Any]) -> Figure:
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


def _as_png(figure: Figure) -> bytes:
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
