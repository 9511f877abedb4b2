"""What a study costs beyond its training.

python benchmarks/studies.py search [TRIALS]     64: compilations and seconds outside training
python benchmarks/studies.py processes [TRIALS]  64: `sweep` against one process for each trial
python benchmarks/studies.py memory [TRIALS]     500: resident memory as the trials go by
python benchmarks/studies.py report [TRIALS]     2000: loading and reporting, against a tenth
"""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measuring import TRAIN, run

import benchharness as bh
from benchharness.analysis.report.writing import write_report
from benchharness.plan.manifest import write_manifest
from benchharness.studies.sweep import StudyMonitor, SweepOptions, check_study, sweep

NUM_STEPS, EVAL_FREQUENCY = 500, 5
TUNE = SweepOptions(phase="tune")


def study_file(folder: Path, num_trials: int, num_steps: int = NUM_STEPS) -> Path:
    """A search over rate, momentum and decay. Each trial has a seed of its own."""
    space = {
        "lr_hparams.base_lr": {"min": 1e-3, "max": 0.1, "scaling": "log"},
        "opt_hparams.momentum": {"min": 0.5, "max": 0.95, "scaling": "one_minus_log"},
        "opt_hparams.weight_decay": {"min": 1e-5, "max": 1e-2, "scaling": "log"},
    }
    workload = {
        "hparam_overrides": {"hid_sizes": [64]},
        "num_train_steps": num_steps,
        "eval_frequency": EVAL_FREQUENCY,
        "target": {"metric": "valid/error_rate", "value": 0.05, "mode": "below"},
    }
    study = {"workloads": {"mlp": workload}, "algorithms": {"momentum": {"search_space": space}}}
    (path := folder / f"{num_trials}.json").write_text(
        json.dumps(
            study
            | {"num_trials": num_trials, "search": "halton", "num_studies": 1, "num_seeds": 10}
        )
    )
    return path


def seconds(function, *arguments) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def search(folder: Path, count: int = 64) -> None:
    import jax

    compiled = []

    def listen(event: str, duration: float, **details: str) -> None:
        if event.endswith("backend_compile_duration"):
            compiled.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    total = seconds(sweep, study_file(folder, count), folder / "out", TUNE, StudyMonitor())
    rows = bh.load_measurements(folder / "out")
    useful = rows.groupby("trial_dir").train_time.max().sum() + rows.eval_time.sum()
    print(f"{count} trials in {total:.1f} s, {useful:.1f} s of it training and evaluating")
    print(f"{(total - useful) / count:.3f} s a trial for all else, compilation included")
    print(f"compilations of the step: {sum('_steps' in name for name in compiled)}")


def processes(folder: Path, count: int = 64) -> None:
    study, out = study_file(folder, count), folder / "out"
    flags = f"--experiment_dir={out}", "--phase=tune"
    together = run("-m", "benchharness", "sweep", study, *flags).seconds
    length = f"--num_train_steps={NUM_STEPS}", f"--eval_frequency={EVAL_FREQUENCY}"
    apart = sum(
        run(*TRAIN, *length, f"--hparam_file={file}").seconds for file in out.rglob("hparams.json")
    )
    print(f"{count} trials: {together:.1f} s as a study, {apart:.1f} s in a process each")
    print(f"{apart / together:.1f} times sooner")


def memory(folder: Path, count: int = 500) -> None:
    sizes = []

    class Watcher(StudyMonitor):
        def trial_ended(self, label: str, status: str) -> None:
            sizes.append(psutil.Process().memory_info().rss / 1e6)

    sweep(study_file(folder, count, num_steps=20), folder / "out", TUNE, Watcher())
    for ended in (1, *range(count // 5, count + 1, count // 5)):
        print(f"after {ended:4} trials: {sizes[ended - 1]:.1f} MB")


def report(folder: Path, count: int = 2000) -> None:
    """Every trial is a copy of one real trial of 100 reports."""
    sweep(study_file(folder, 1), folder / "one", TUNE, StudyMonitor())
    real = next((folder / "one").rglob("hparams.json")).parent
    write_report([folder / "one"])  # So that no timing includes imports.
    for size in (count // 10, count):
        plan = check_study(study_file(folder, size), out := folder / str(size), SweepOptions())
        for phase in ("tune", "retest"):
            for job in plan.jobs(phase):
                shutil.copytree(real, job.path, ignore=shutil.ignore_patterns("latest"))
        write_manifest(out, plan.manifest)
        # As many trials at either size: one short load can fall between two garbage collections.
        repeats = count // size
        loading = sum(seconds(bh.load_measurements, out) for _ in range(repeats)) / repeats
        reporting = seconds(write_report, [out])
        print(f"{size:5} trials: load_measurements {loading:.2f} s, report {reporting:.2f} s")


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (search, processes, memory, report)}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[sys.argv[1]](Path(scratch), *map(int, sys.argv[2:]))
