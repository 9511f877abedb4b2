"""The folder in which `benchharness hessian` keeps the results of one named evaluation."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchharness.curvature import plots
from benchharness.curvature.config import CurvatureConfig
from benchharness.curvature.evaluator import Results, scalars_of
from benchharness.errors import InputError
from benchharness.formats.documents import load_document
from benchharness.hyperparameters.values import build, to_plain
from benchharness.storage.files import write_atomically, write_json
from benchharness.storage.measurements import MeasurementFile, whole_lines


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
            figure = plots.interpolations(step, results)
            write_atomically(self.folder / f"interpolations_{step}.png", plots.as_png(figure))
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
            figure = plots.spectra(densities, self._config.matrix)
            write_atomically(self._plot_file, plots.as_png(figure))
