"""The commands that run or measure one trial."""

import contextlib
import datetime
import secrets
import sys
from pathlib import Path

from benchharness.cli import shared_flags
from benchharness.cli.flags import JSON, Flag, Flags, command
from benchharness.cli.terminal import TerminalMonitor
from benchharness.errors import InputError
from benchharness.formats.locations import PathOrBucket, as_url, beside
from benchharness.hyperparameters.bounds import Count, PositiveInt
from benchharness.hyperparameters.values import convert
from benchharness.registry.signature import read_schema
from benchharness.runtime.monitor import Preempted
from benchharness.storage.buckets import folders
from benchharness.storage.files import check_writable, to_json, write_atomically
from benchharness.storage.trial import TrialDirectory
from benchharness.training.options import EVALUATION, RunOptions, read_options


@command(
    "train [FLAGS]",
    "Run or resume one trial",
    *shared_flags.HPARAMS,
    Flag("dry_run", "Print the merged hparams as JSON, and do nothing else.", bool),
    Flag(
        "experiment_dir", "Holds the trial's folder. Default: a new one under runs/.", PathOrBucket
    ),
    Flag("worker_id", "The name of the trial's folder. Default: 1.", Count),
    Flag("num_train_steps", "0 only evaluates. Default: from num_epochs, else 1000.", int),
    Flag("eval_frequency", "Steps between reports. Default: a tenth of the run.", int),
    Flag("eval_steps", "Steps to report at, with commas between."),
    *shared_flags.EVALUATION,
    Flag("checkpoint_steps", "Steps whose checkpoints are kept, with commas between."),
    Flag("checkpoint_frequency_secs", "0 saves at every report. Default: 60.", float),
    Flag(
        "external_checkpoint_path",
        "A checkpoint, or a file of weights, to start from.",
        PathOrBucket,
    ),
    Flag("early_stopping_target_name", "The column to watch, such as valid/error_rate."),
    Flag("early_stopping_target_value", "Stop at the first report that meets it.", float),
    Flag("early_stopping_mode", "Which way is better: above (greater) or below (less)."),
    Flag("early_stopping_patience", "Stop after this many reports without a new best.", int),
    Flag("max_train_secs", "Stop when train_time reaches this.", float),
    Flag("callback_configs", "A JSON list of objects, each with a callback_name.", JSON),
    Flag(
        "training_metrics_config",
        "JSON that turns on enable_gradient_norms, enable_update_norms or enable_param_norms.",
        JSON,
    ),
    Flag("tensorboard", "Also write the reports for TensorBoard.", bool),
    shared_flags.TRACKER,
    Flag("profile_steps", "START,STOP: the steps to trace with JAX's profiler."),
    shared_flags.DATA_DIR,
    Flag("download", "Allow fetching the dataset from the network.", bool),
    Flag("num_tf_data_map_parallel_calls", "Threads that read streamed data.", int),
    Flag("num_tf_data_prefetches", "Streamed batches to read ahead.", int),
    Flag("num_device_prefetches", "Streamed batches to put on the device ahead.", int),
    shared_flags.PLUGIN,
    Flag("allow_code_change", "Resume although a plugin's source has changed.", bool),
    Flag("coordinator_address", "HOST:PORT of process 0, for several processes."),
    Flag("num_processes", "How many processes train this trial.", int),
    Flag("process_id", "This process's number, from 0.", int),
    Flag("distributed", "Let JAX find the processes of a Slurm, MPI or cloud job.", bool),
)
def train(flags: Flags) -> None:
    options = read_options(flags.given(*read_schema(RunOptions)))
    with TerminalMonitor() as monitor:
        shared_flags.load_plugins_from(flags)
        hparams = shared_flags.hparams_from(flags)
        if flags["dry_run"]:
            print(to_json(hparams.to_dict()))
            return
        from benchharness.runtime import process_settings, processes
        from benchharness.training.trainer import run_trial

        process_settings.tune()
        worker_id = 1 if flags["worker_id"] is None else flags["worker_id"]
        folder = flags["experiment_dir"] or _new_folder(options)
        _check_is_no_trial(folder)
        monitor.directory = folder / str(worker_id)
        last = None
        try:
            # A compiled step can print too, with jax.debug.print.
            with processes.ending_if_a_peer_is_lost(), contextlib.redirect_stdout(sys.stderr):
                for last in run_trial(hparams, monitor.directory, options, monitor):
                    monitor.show(last)
        except Preempted as stop:
            if flags["experiment_dir"] is None:  # The same command would make another folder.
                stop.advice = f"to resume, run the same command with --experiment_dir={folder}"
            raise
    if not monitor.has_started:
        print(f"{monitor.directory} has already finished.", file=sys.stderr)
    elif last and processes.is_first():
        print(to_json(last | {"trial_dir": str(monitor.directory)}, indent=None))


def _check_is_no_trial(folder: Path) -> None:
    """Otherwise, a command meant to resume a trial would start a new one inside it."""
    if folders.exists(TrialDirectory(folder).metadata_file):
        above = beside(Path.cwd(), folder).parent
        raise InputError(
            f"{as_url(folder)} is a trial's own directory. A trial lies in "
            f"EXPERIMENT_DIR/WORKER_ID, so give --experiment_dir the folder above it, "
            f"{as_url(above)}."
        )


def _new_folder(options: RunOptions) -> Path:
    if options.distributed or (options.num_processes or 1) > 1:
        raise InputError("several processes need --experiment_dir, on a file system they share.")
    return Path("runs", f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


@command(
    "coord_check --vary=HPARAM --values=64,128,256,512 [FLAGS OF train]",
    "Test whether activations keep their size as a model grows",
    Flag("vary", "The model's hparam that sets its size, such as width or num_layers."),
    Flag(
        "values",
        "The sizes, with commas between. Each is trained for num_train_steps, by default 10 here. "
        "The flags of evaluation, checkpoints and stopping have no effect.",
    ),
    *train.flags,
)
def coord_check(flags: Flags) -> int:
    unusable = "external_checkpoint_path", "coordinator_address", "num_processes", "distributed"
    if refused := [name for name in unusable if flags[name]]:
        raise InputError(f"coord_check starts new models in one process: leave out --{refused[0]}.")
    key, listed = flags["vary"], flags["values"].strip("[] ").replace(",", " ").split()
    values = convert(listed, tuple[PositiveInt, ...], "--values")
    options = read_options(flags.given("num_train_steps", "data_dir", "download"))
    config, _ = shared_flags.config_and_location_from(flags)
    if flags["dry_run"]:
        print(to_json(config.to_dict()))
        return 0
    folder = flags["experiment_dir"] or Path(
        "runs", f"coord_check-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    )
    folder = flags.resources.enter_context(folders.reading(folder, may_be_new=True))
    check_writable(folder)
    from benchharness.formats.sheets import to_csv
    from benchharness.mup.slopes import MAX_SLOPE, as_png, slopes_of
    from benchharness.runtime import process_settings
    from benchharness.training.coordinates import DEFAULT_STEPS, measure_coordinates

    process_settings.tune()
    sizes = measure_coordinates(config, key, values, options)
    slopes, steps = slopes_of(sizes), options.num_train_steps or DEFAULT_STEPS
    title = f"{config.model.name}, {config.optimizer.name}, {config.training.parameterization}"
    write_atomically(folder / "coord_check.csv", to_csv(sizes))
    write_atomically(folder / "coord_check.png", as_png(sizes, key, steps, title))
    folders.flush(folder)
    print(slopes.to_string(index=False, float_format="{:+.2f}".format, na_rep="-"))
    growing = int((slopes.trend == "grows").sum())
    print(
        f"\n{growing} of {len(slopes)} layers grow with {key}, by a slope above {MAX_SLOPE}. "
        f"The plot is {folder / 'coord_check.png'}.",
        file=sys.stderr,
    )
    return int(growing > 0)


@command(
    "eval TRIAL_DIR [FLAGS]",
    "Evaluate a checkpoint",
    Flag("step", "Default: the newest checkpoint. Flags left out are as in training.", Count),
    *shared_flags.EVALUATION,
    shared_flags.DATA_DIR,
    shared_flags.PLUGIN,
)
def evaluate(flags: Flags, trial_dir: str) -> None:
    trial = convert(trial_dir, PathOrBucket, "TRIAL_DIR")
    from benchharness.training.saved_trial import evaluate_checkpoint

    shared_flags.prepare_to_measure(flags)
    options = flags.given("data_dir", *EVALUATION)
    print(to_json(evaluate_checkpoint(trial, flags["step"], **options)))


@command(
    "hessian --checkpoint_dir=DIR [FLAGS]",
    "Measure the curvature at a trial's checkpoints",
    Flag("checkpoint_dir", "A trial's directory, or its checkpoints/.", PathOrBucket),
    Flag("hessian_eval_config", "JSON; `benchharness list callbacks hessian` has the keys.", JSON),
    Flag("min_global_step", "The first step to measure.", int),
    Flag("max_global_step", "Measure only steps below this.", int),
    shared_flags.DATA_DIR,
    shared_flags.PLUGIN,
)
def hessian(flags: Flags) -> None:
    from benchharness.curvature.checkpoints import measure_checkpoints

    shared_flags.prepare_to_measure(flags)
    steps = flags["min_global_step"], flags["max_global_step"]
    table = measure_checkpoints(
        flags["checkpoint_dir"],
        flags["hessian_eval_config"],
        steps,
        flags["data_dir"],
        _show_curvature,
    )
    print(table.to_csv(index=False), end="")


def _show_curvature(row: dict[str, float]) -> None:
    columns = [key for key in ("max_eig_hess", "min_eig_hess", "max_eig_precond") if key in row]
    values = "".join(f"  {key} {row[key]:.4g}" for key in columns)
    print(f"step {row['step']}{values}", file=sys.stderr, flush=True)
