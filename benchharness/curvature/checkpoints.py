"""Curvature at each checkpoint of a stored trial."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from benchharness.curvature.config import CurvatureConfig
from benchharness.curvature.evaluator import CurvatureEvaluator
from benchharness.curvature.output import Output
from benchharness.errors import InputError
from benchharness.formats.documents import PathLike, parse_json
from benchharness.formats.locations import PathOrBucket
from benchharness.hyperparameters.values import build, convert
from benchharness.registry.plugins import load_plugins
from benchharness.storage.buckets import folders
from benchharness.storage.checkpoints import no_checkpoints, read_checkpoint
from benchharness.storage.files import check_writable
from benchharness.storage.lock import writer_lock
from benchharness.storage.trial import TrialDirectory, checkpoint_step, checkpoints_in
from benchharness.training.initial_state import restored_state
from benchharness.training.options import read_options
from benchharness.training.saved_trial import load_setup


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

    Args:
        checkpoint_dir: A trial's directory, its `checkpoints` folder, or one checkpoint.
        hessian_eval_config: What to measure, as a mapping or JSON. The keys are those of
            `benchharness list callbacks hessian`.
        min_global_step: The first step to measure.
        max_global_step: Only steps below this are measured.
        data_dir: Where the data is now, if it has moved since training.
        plugin: Files or modules that register the trial's own components.

    Returns:
        A row for each step.

    Examples:
        >>> import benchharness as bh
        >>> _ = list(bh.train(bh.build_hparams(), "runs/1", num_train_steps=10))
        >>> table = bh.eval_checkpoints("runs/1", {"num_batches": 1, "num_lanczos_steps": 10})
        >>> table["step"].tolist(), bool(table["max_eig_hess"].item() > 0)
        ([10], True)
    """
    load_plugins(read_options({"plugin": plugin}).plugin)
    path = convert(checkpoint_dir, PathOrBucket, "checkpoint_dir")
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
    with folders.writing(path, only=f"checkpoints/{config.name}") as local:
        return _measure(local, config, steps, data_dir, on_row)


def _measure(
    path: Path,
    config: CurvatureConfig,
    steps: tuple[int | None, int | None],
    data_dir: PathLike | None,
    on_row: Callable[[dict[str, float]], None],
) -> pd.DataFrame:
    directory = TrialDirectory.containing(path)
    checkpoints = _chosen_checkpoints(directory, path, *steps)
    output = Output(directory.kept / config.name, config)
    output.check_same_config()
    if not output.steps() >= checkpoints.keys():
        check_writable(output.folder)
        setup = load_setup(path, data_dir=data_dir)
        evaluate = CurvatureEvaluator(setup, config)
        failures = []
        with writer_lock(output.folder):
            output.prepare()
            for step in sorted(checkpoints.keys() - output.steps()):
                try:
                    checkpoint = read_checkpoint(checkpoints[step], setup.workload.layout)
                    state = restored_state(setup, checkpoint)
                except InputError as error:  # The other checkpoints are still worth having.
                    failures.append(str(error))
                    continue
                on_row(output.add(step, evaluate(state)))
            output.plot_spectra()
        if failures:
            raise InputError(f"{' '.join(failures)} Any other rows are in {output.folder}.")
    elif not output.plot_is_current() and os.access(output.folder, os.W_OK):
        output.plot_spectra()
    table = output.table()
    return table[table["step"].isin(checkpoints)].reset_index(drop=True)


def _chosen_checkpoints(
    trial: TrialDirectory, path: Path, start: int | None, stop: int | None
) -> dict[int, Path]:
    if (step := checkpoint_step(path)) is not None:
        found = {step: path}
    else:
        kept = {} if path.resolve() == trial.latest.resolve() else checkpoints_in(trial.kept)
        found = kept or dict(list(checkpoints_in(trial.latest).items())[-1:])
    if not found:
        raise no_checkpoints(path)
    chosen = {
        step: checkpoint
        for step, checkpoint in found.items()
        if (start is None or start <= step) and (stop is None or step < stop)
    }
    if not chosen:
        raise InputError(
            f"{path} has checkpoints at steps {list(found)}, and none of them is from "
            "min_global_step to below max_global_step."
        )
    return chosen
