"""`benchharness sweep` runs or resumes a study."""

import sys
from pathlib import Path

from benchharness.cli import shared_flags
from benchharness.cli.flags import Flags, expect_arguments
from benchharness.registry.signature import read_schema
from benchharness.storage.files import to_json

USAGE = "sweep STUDY [FLAGS]"


def define_flags(flags: Flags) -> None:
    flags.add("experiment_dir", "The study's directory. Default: runs/ and its name.", Path)
    flags.add("dry_run", "Check the study and list its tuning trials, one JSON object each.", bool)
    flags.add("executor", "local (the default) runs trials in this process; ray, on Ray.")
    flags.add("ray_address", "HOST:PORT of a Ray cluster, or auto. Default: start one here.")
    flags.add("cpus_per_trial", "On Ray. Default: 1.", float)
    flags.add("gpus_per_trial", "On Ray. Default: 1 if the cluster has GPUs.", float)
    flags.add("phase", "Run only tune, or only retest.")
    flags.add("shard", "I/N, with I from 0: run one of N shares of the phase's trials.")
    flags.add("allow_code_change", "Keep earlier trials although a plugin has changed.", bool)
    flags.add("confirm", "Search and retest again, on seeds never used.", bool)
    shared_flags.define_tracker_flag(flags)


def run(flags: Flags, arguments: list[str]) -> int:
    expect_arguments(arguments, USAGE, 1, 1)
    from benchharness.cli.study_progress import StudyProgress
    from benchharness.plan.fields import read_fields
    from benchharness.studies.sweep import SweepOptions, check_study, describe_job, sweep

    options = read_fields(SweepOptions, flags.given(*read_schema(SweepOptions)), "")
    directory = flags["experiment_dir"] or Path("runs", Path(arguments[0]).stem)
    if flags["dry_run"]:
        plan = check_study(arguments[0], directory, options)
        for job in plan.jobs("tune"):
            print(to_json(describe_job(job), indent=None))
        if plan.has_rounds_left:
            print("Later rounds depend on the results of these trials.", file=sys.stderr)
        return 0
    with StudyProgress() as monitor:
        outcome = sweep(arguments[0], directory, options, monitor)
    if outcome.report:
        print(outcome.report.text)
    elif outcome.has_rounds_left and options.shard:
        print(
            "When every shard has ended, run them all again: rounds may be left.", file=sys.stderr
        )
    elif options.phase == "retest":
        print(f"When every shard has ended: benchharness report {directory}", file=sys.stderr)
    if outcome.crashed:
        print(f"error: {outcome.crash_message}", file=sys.stderr)
    return 1 if outcome.crashed else 0
