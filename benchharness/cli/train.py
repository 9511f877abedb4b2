"""`benchharness train` runs or resumes one trial."""

import datetime
import secrets
import sys
from pathlib import Path

from benchharness.cli import shared_flags
from benchharness.cli.flags import Flags, expect_arguments
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Count
from benchharness.registry.signature import read_schema
from benchharness.runtime.monitor import Preempted
from benchharness.storage.files import to_json
from benchharness.storage.trial import TrialDirectory
from benchharness.training.options import RunOptions, read_options

USAGE = "train [FLAGS]"


def define_flags(flags: Flags) -> None:
    shared_flags.define_hparam_flags(flags)
    flags.add("dry_run", "Print the merged hparams as JSON, and do nothing else.", bool)
    flags.add("experiment_dir", "Holds the trial's folder. Default: a new one under runs/.", Path)
    flags.add("worker_id", "The name of the trial's folder. Default: 1.", Count)
    flags.add("num_train_steps", "0 only evaluates. Default: from num_epochs, else 1000.", int)
    flags.add("eval_frequency", "Steps between reports. Default: a tenth of the run.", int)
    flags.add("eval_steps", "Steps to report at, with commas between.")
    shared_flags.define_evaluation_flags(flags)
    flags.add("checkpoint_steps", "Steps whose checkpoints are kept, with commas between.")
    flags.add("checkpoint_frequency_secs", "0 saves at every report. Default: 60.", float)
    flags.add(
        "external_checkpoint_path", "A checkpoint, or a file of weights, to start from.", Path
    )
    flags.add("early_stopping_target_name", "The column to watch, such as valid/error_rate.")
    flags.add("early_stopping_target_value", "Stop at the first report that meets it.", float)
    flags.add("early_stopping_mode", "Which way is better: above (greater) or below (less).")
    flags.add("early_stopping_patience", "Stop after this many reports without a new best.", int)
    flags.add("max_train_secs", "Stop when train_time reaches this.", float)
    flags.add_json("callback_configs", "A JSON list of objects, each with a callback_name.")
    flags.add_json(
        "training_metrics_config",
        "JSON that turns on enable_gradient_norms, enable_update_norms or enable_param_norms.",
    )
    flags.add("tensorboard", "Also write the reports for TensorBoard.", bool)
    shared_flags.define_tracker_flag(flags)
    flags.add("profile_steps", "START,STOP: the steps to trace with JAX's profiler.")
    shared_flags.define_data_flag(flags)
    flags.add("download", "Allow fetching the dataset from the network.", bool)
    flags.add("num_tf_data_map_parallel_calls", "Threads that read streamed data.", int)
    flags.add("num_tf_data_prefetches", "Streamed batches to read ahead.", int)
    flags.add("num_device_prefetches", "Streamed batches to put on the device ahead.", int)
    shared_flags.define_plugin_flag(flags)
    flags.add("allow_code_change", "Resume although a plugin's source has changed.", bool)
    flags.add("coordinator_address", "HOST:PORT of process 0, for several processes.")
    flags.add("num_processes", "How many processes train this trial.", int)
    flags.add("process_id", "This process's number, from 0.", int)
    flags.add("distributed", "Let JAX find the processes of a Slurm, MPI or cloud job.", bool)


def run(flags: Flags, arguments: list[str]) -> None:
    from benchharness.cli.terminal import TerminalMonitor

    expect_arguments(arguments, USAGE, 0, 0)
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
            with processes.ending_if_a_peer_is_lost():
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
    if TrialDirectory(folder).metadata_file.exists():
        raise InputError(
            f"{folder} is a trial's own directory. A trial lies in EXPERIMENT_DIR/WORKER_ID, so "
            f"give --experiment_dir the folder above it, {folder.absolute().parent}."
        )


def _new_folder(options: RunOptions) -> Path:
    if options.distributed or (options.num_processes or 1) > 1:
        raise InputError("several processes need --experiment_dir, on a file system they share.")
    return Path("runs", f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
