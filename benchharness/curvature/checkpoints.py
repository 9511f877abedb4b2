"""Curvature at each checkpoint of a stored trial."""

import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchharness.curvature import plots
from benchharness.curvature.config import CurvatureConfig
from benchharness.curvature.evaluator import CurvatureEvaluator, Results, scalars_of
from benchharness.documents import PathLike, load_document, parse_json
from benchharness.errors import InputError
from benchharness.hyperparameters.values import build, convert, to_plain
from benchharness.registry.plugins import load_plugins
from benchharness.storage.checkpoints import read_checkpoint
from benchharness.storage.files import write_atomically, write_json
from benchharness.storage.lock import writer_lock
from benchharness.storage.measurements import MeasurementFile
from benchharness.storage.trial import TrialDirectory, checkpoint_step, checkpoints_in
from benchharness.training.options import read_options
from benchharness.training.saved_trial import SavedTrial


def eval_checkpoints(
    checkpoint_dir: PathLike,
    hessian_eval_config: Mapping[str, Any] | str | None = None,
    *,
    min_global_step: int | None = None,
    max_global_step: int | None = None,
    data_dir: PathLike | None = None,
    plugin: PathLike | Sequence[PathLike] = (),
) -> pd.DataFrame:
    """Measures curvature at the kept checkpoints of a trial, or at its latest if it kept none.

    Results go to `checkpoints/NAME/` in the trial. Steps that are already there are skipped.

    Returns:
        A row for each step with `min_global_step` <= step < `max_global_step`.
    """
    load_plugins(read_options({"plugin": plugin}).plugin)
    path = convert(checkpoint_dir, Path, "checkpoint_dir")
    steps = (
        convert(min_global_step, int | None, "min_global_step"),
        convert(max_global_step, int | None, "max_global_step"),
    )
    return measure_checkpoints(path, hessian_eval_config, steps, data_dir, lambda row: None)


def measure_checkpoints(
    path: Path,
    settings: Mapping[str, Any] | str | None,
    steps: tuple[int | None, int | None],
    data_dir: PathLike | None,
    on_row: Callable[[dict[str, float]], None],
) -> pd.DataFrame:
    if isinstance(settings, str):
        settings = parse_json(settings, "hessian_eval_config")
    config = build(CurvatureConfig, {} if settings is None else settings, "hessian_eval_config")
    directory = TrialDirectory.containing(path)
    checkpoints = _chosen_checkpoints(directory, path, *steps)
    output = _Output(directory.kept / config.name, config)
    output.check_same_config()
    if not output.steps() >= checkpoints.keys():
        trial = SavedTrial.open(path, data_dir=data_dir)
        evaluate = CurvatureEvaluator(trial.workload, trial.options, config)
        failures = []
        with writer_lock(output.folder):
            output.claim()
            for step in sorted(checkpoints.keys() - output.steps()):
                try:
                    state = trial.state(read_checkpoint(checkpoints[step]))
                except InputError as error:  # The other checkpoints are still worth having.
                    failures.append(str(error))
                    continue
                on_row(output.add(step, evaluate(state)))
            output.plot_spectra()
        if failures:
            raise InputError(f"{' '.join(failures)} Any other rows are in {output.folder}.")
    elif not output.plot_is_current():
        output.plot_spectra()
    table = pd.read_csv(output.measurements.path)
    return table[table["step"].isin(checkpoints)].reset_index(drop=True)


def _chosen_checkpoints(
    trial: TrialDirectory, path: Path, least: int | None, beyond: int | None
) -> dict[int, Path]:
    if (step := checkpoint_step(path)) is not None:
        found = {step: path}
    else:
        kept = {} if path.resolve() == trial.latest.resolve() else checkpoints_in(trial.kept)
        found = kept or dict(list(checkpoints_in(trial.latest).items())[-1:])
    if not found:
        raise InputError(f"{path} has no checkpoints.")
    chosen = {
        step: checkpoint
        for step, checkpoint in found.items()
        if (least is None or least <= step) and (beyond is None or step < beyond)
    }
    if not chosen:
        raise InputError(
            f"{path} has checkpoints at steps {list(found)}, and none of them is from "
            "min_global_step to below max_global_step."
        )
    return chosen


class _Output:
    """The folder of one named evaluation. A step's row is written last, and marks it finished."""

    def __init__(self, folder: Path, config: CurvatureConfig) -> None:
        self.folder, self._config = folder, config
        self.measurements = MeasurementFile(folder / "measurements.csv")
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

    def claim(self) -> None:
        self.check_same_config()
        write_json(self._config_file, to_plain(self._config))

    def steps(self) -> set[int]:
        return {int(row["step"]) for row in self.measurements.rows()}

    def add(self, step: int, results: Results) -> dict[str, float]:
        content = io.BytesIO()
        np.savez(content, **results)
        write_atomically(self.folder / f"step_{step}.npz", content.getvalue())
        if "interp_distances" in results:
            figure = plots.interpolations(step, results)
            write_atomically(self.folder / f"interpolations_{step}.png", plots.as_png(figure))
        row = {"step": step, **scalars_of(results)}
        rows: list[dict[str, Any]] = [*self.measurements.rows(), row]
        self.measurements.replace(sorted(rows, key=lambda row: int(row["step"])))
        return row

    def plot_is_current(self) -> bool:
        plot, table = self._plot_file, self.measurements.path
        return plot.exists() and plot.stat().st_mtime >= table.stat().st_mtime

    def plot_spectra(self) -> None:
        densities = {}
        for step in sorted(self.steps()):
            if not (file := self.folder / f"step_{step}.npz").exists():
                continue
            with np.load(file) as arrays:
                if "density_nodes" in arrays:
                    densities[step] = arrays["density_nodes"], arrays["density_weights"]
        if densities:
            figure = plots.spectra(densities, self._config.matrix)
            write_atomically(self._plot_file, plots.as_png(figure))
