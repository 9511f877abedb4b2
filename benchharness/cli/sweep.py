"""`benchharness sweep`"""

import sys
from pathlib import Path

from benchharness.cli.flags import Flags, expect_arguments
from benchharness.cli.terminal import TerminalMonitor
from benchharness.registry.signature import read_schema
from benchharness.storage.files import to_json
from benchharness.studies.monitor import StudyMonitor
from benchharness.training.trial.monitor import Preempted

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


def run(flags: Flags, arguments: list[str]) -> int:
    expect_arguments(arguments, USAGE, 1, 1)
    from benchharness.studies.spec.fields import read_fields
    from benchharness.studies.sweep import SweepOptions, dry_run, sweep

    options = read_fields(SweepOptions, flags.given(*read_schema(SweepOptions)), "")
    directory = flags["experiment_dir"] or Path("runs", Path(arguments[0]).stem)
    if flags["dry_run"]:
        for job in dry_run(arguments[0], directory, options).jobs("tune"):
            about = {"workload": job.workload, "algorithm": job.algorithm, "hparams": job.hparams}
            print(to_json(about | {"trial_dir": str(job.path)}, indent=None))
        return 0
    with _Progress() as monitor:
        if options.executor == "local":
            from benchharness.runtime import process_settings

            process_settings.tune()
        outcome = sweep(arguments[0], directory, options, monitor)
    if outcome.report:
        print(outcome.report.text)
    elif options.phase == "retest":
        print(f"When every shard has ended: benchharness report {directory}", file=sys.stderr)
    if outcome.crashed:
        print(f"error: {outcome.complaint}", file=sys.stderr)
    return 1 if outcome.crashed else 0


class _Progress(TerminalMonitor, StudyMonitor):
    """One line a trial; on a terminal, a bar instead of the lines of those that went well."""

    def started(self, step: int, end: int) -> None:
        self.has_started = True

    def advanced(self, step: int) -> None:
        pass

    def phase_began(self, phase: str, finished: int, total: int) -> None:
        self._phase, self._finished, self._end = phase, finished, total
        print(f"{phase}: {total - finished} of {total} trials to run", file=sys.stderr)
        if sys.stderr.isatty() and finished < total:
            self.start_bar(finished, total)

    def trial_ended(self, label: str, status: str) -> None:
        self.has_started = False  # Until the next trial starts, a signal has nothing to save.
        self._finished += 1
        super().advanced(self._finished)
        if self._bar is None or status != "done":
            count = f"{self._finished:>{len(str(self._end))}}/{self._end}"
            print(f"{self._phase} {count}  {label}: {status}", file=sys.stderr, flush=True)
        if self._bar is not None and self._finished == self._end:
            self._bar.stop()
        if self.signal_number:
            raise Preempted(self.signal_number)
