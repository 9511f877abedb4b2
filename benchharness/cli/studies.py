"""The commands that run studies and judge results."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchharness.cli import shared_flags
from benchharness.cli.flags import Flag, Flags, command
from benchharness.errors import InputError
from benchharness.formats.locations import PathOrBucket, is_in_bucket
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.hyperparameters.values import convert
from benchharness.storage.buckets import folders
from benchharness.storage.files import to_json

if TYPE_CHECKING:
    from benchharness.studies.course import Course
    from benchharness.studies.sweep import Outcome

SWEEP_OPTIONS = (
    Flag("precision", "Add repeats until a speed-up is known to this share, such as 0.1.", float),
    Flag(
        "sensitivity",
        "Retest at 1/4 to 4 times each selected learning rate; or with =KEY, that hparam.",
        tuple[str, ...],
        alone="lr_hparams.base_lr",
    ),
    Flag("tuning_curve", "Retest what the searches would have selected with fewer trials.", bool),
    Flag(
        "reuse",
        "A study, or a folder of studies, whose finished trials are not run again. Repeatable.",
        tuple[str, ...],
    ),
    Flag("executor", "Where trials run: local (the default), ray or slurm."),
    Flag("ray_address", "HOST:PORT of a Ray cluster, or auto. Default: start one here."),
    Flag("slurm_partition", "Default: the cluster's."),
    Flag("slurm_time", "Each job's limit, as sbatch takes it. Default: up to 4:00:00."),
    Flag("slurm_max_jobs", "The most jobs in the queue at once. Default: 8.", int),
    Flag("slurm_option", "Another option of sbatch, as mem=50G. Repeatable.", tuple[str, ...]),
    Flag("cpus_per_trial", "On a cluster, or for a command. Default: 1, or Slurm's.", float),
    Flag("gpus_per_trial", "On a cluster, or for a command. Default: 1 if there are GPUs.", float),
    Flag("phase", "Run only tune, or only retest."),
    Flag("shard", "I/N, with I from 0: run one of N shares of the phase's trials."),
    Flag("allow_code_change", "Keep earlier tuning trials although a plugin has changed.", bool),
    Flag("confirm", "Search and retest again, on seeds never used.", bool),
    shared_flags.TRACKER,
)


@command(
    "sweep STUDY [FLAGS]",
    "Run or resume a study, and report its verdict",
    Flag("experiment_dir", "The study's directory. Default: runs/ and its name.", PathOrBucket),
    Flag("dry_run", "Check the study and print its cost, from a few timed steps.", bool),
    Flag("list_trials", "Check it and list the tuning trials planned so far, as JSON.", bool),
    *SWEEP_OPTIONS,
)
def run_sweep(flags: Flags, study: str) -> int:
    from benchharness.cli.study_progress import StudyProgress
    from benchharness.studies.directory import study_directory
    from benchharness.studies.options import read_options
    from benchharness.studies.sweep import checked_course, sweep

    options = read_options(flags.given(*(flag.name for flag in SWEEP_OPTIONS)))
    directory = flags["experiment_dir"] or Path("runs", Path(study).stem)
    is_dry = bool(flags["list_trials"] or flags["dry_run"])
    directory = flags.resources.enter_context(study_directory(directory, options, dry_run=is_dry))
    if is_dry:
        with StudyProgress() as shown, checked_course(study, directory, options, shown) as course:
            (_list_trials if flags["list_trials"] else _show_cost)(course)
        return 0
    with StudyProgress() as monitor:
        outcome = sweep(study, directory, options, monitor)
    if outcome.report:
        print(outcome.report.text)
    elif options.phase == "retest" and not outcome.advice:
        print(f"When every shard has ended: benchharness report {directory}", file=sys.stderr)
    return exit_code(outcome)


def _list_trials(course: "Course") -> None:
    from benchharness.studies.sweep import describe_job

    plan = course.plan()
    for job in plan.jobs("tune"):
        print(to_json(describe_job(job), indent=None))
    if plan.has_rounds_left:
        print("Later rounds depend on the results of these trials.", file=sys.stderr)


def _show_cost(course: "Course") -> None:
    from benchharness.comparing import text
    from benchharness.studies.cost import estimate, table

    for tensors in course.tensors():
        print(text.roles(tensors))
    print(table.as_text(estimate.cost_of(course.plan(), course.library, course.executor)))


def exit_code(outcome: "Outcome") -> int:
    """It also says what is left to do."""
    if outcome.advice:
        print(outcome.advice, file=sys.stderr)
    if outcome.crashed:
        print(f"error: {outcome.crash_message}", file=sys.stderr)
    return 1 if outcome.crashed else 0


@command("status STUDY_DIR", "Show how far a study has come, and the time left")
def status(flags: Flags, study_dir: str) -> None:
    from benchharness.studies.status.glance import glance_at
    from benchharness.studies.status.standing import as_text, status_of

    with folders.reading(convert(study_dir, PathOrBucket, "STUDY_DIR")) as directory:
        print(as_text(status_of(glance_at(directory))))


@command(
    "report DIR... [FLAGS]",
    "Write the report of a study, or of plain trials",
    Flag("output_dir", "Where the report goes. Default: the first DIR.", PathOrBucket),
    Flag("style", "paper, or a .mplstyle file: figures for one column of a paper, in paper.tex."),
)
def report(flags: Flags, *arguments: str) -> None:
    from benchharness.analysis.report.writing import write_report

    given = [convert(argument, PathOrBucket, "DIR") for argument in arguments]
    directories = flags.resources.enter_context(folders.reading_all(given))
    output = flags["output_dir"]
    if not output and is_in_bucket(given[0]) and directories[0].is_file():
        raise InputError("the report of a single file in a bucket needs --output_dir.")
    if output in given:
        output = directories[given.index(output)]
    elif output:
        output = flags.resources.enter_context(folders.reading(output, may_be_new=True))
    print(write_report(directories, output, style=flags["style"]).text)


@command(
    "explain STUDY_DIR [FLAGS]",
    "Replay a study's selected runs, and report how they differ",
    Flag(
        "workload",
        "Replay only this workload, or those that match a pattern with *. May be repeated.",
        tuple[str, ...],
    ),
    Flag("num_repeats", "Replay only this many of each search's repeats.", PositiveInt),
    Flag("data_dir", "Where the data is now, if it has moved.", Path),
    shared_flags.PLUGIN,
    Flag("allow_code_change", "Replay although a plugin's source has changed.", bool),
)
def explain(flags: Flags, study_dir: str) -> None:
    given = convert(study_dir, PathOrBucket, "STUDY_DIR")
    directory = flags.resources.enter_context(folders.writing(given, only="explain"))
    from benchharness.analysis.report.writing import write_report
    from benchharness.explanation.study import explain_study

    shared_flags.prepare_to_measure(flags)
    explain_study(
        directory,
        flags["data_dir"],
        bool(flags["allow_code_change"]),
        _show_replay,
        flags["workload"] or (),
        flags["num_repeats"],
    )
    print(write_report([directory]).text)


def _show_replay(run: Any, number: int, count: int) -> None:
    print(f"replay {number}/{count}  {run.algorithm} on {run.workload.name}", file=sys.stderr)


@command(
    "export STUDY_DIR [FLAGS]",
    "Write a study as one archive, without checkpoints",
    Flag(
        "output",
        "The ZIP file to write. Default: STUDY_DIR.zip, or for a bucket, NAME.zip here.",
        PathOrBucket,
    ),
)
def export(flags: Flags, study_dir: str) -> None:
    from benchharness.studies.provenance.archive import export_study

    given = convert(study_dir, PathOrBucket, "STUDY_DIR")
    directory, output = flags.resources.enter_context(folders.reading(given)), flags["output"]
    if is_in_bucket(given):
        output = output or Path(f"{given.name}.zip")
    if output:
        output = flags.resources.enter_context(folders.reading(output, may_be_new=True))
    archive = export_study(directory, output)
    folders.flush(archive)
    print(archive)


@command("score TIMES_CSV", "Print AlgoPerf scores for a CSV file of times to target")
def score(flags: Flags, times_csv: str) -> None:
    from benchharness.analysis.statistics.scoring import read_times, scores
    from benchharness.formats.sheets import to_csv

    table = scores(read_times(convert(times_csv, Path, "TIMES_CSV")))
    print(to_csv(table.rename_axis("submission").reset_index()), end="")


@command(
    "speedup LOSSES_CSV --baseline=NAME",
    "Print speed-ups over a baseline for a CSV file of final losses",
    Flag("baseline", "The algorithm whose losses the others are measured against."),
)
def speedup(flags: Flags, losses_csv: str) -> None:
    from benchharness.analysis.statistics.scaling.losses_file import read_losses, speedups_of
    from benchharness.formats.sheets import to_csv

    losses = read_losses(convert(losses_csv, Path, "LOSSES_CSV"))
    print(to_csv(speedups_of(losses, flags["baseline"])), end="")
