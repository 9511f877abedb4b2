"""The seconds that `benchharness status` takes on a running study of over 2,000 trials.

python benchmarks/status.py [DIRECTORY]

The trials are copies of one real trial of 100 reports. It times the whole process.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import benchharness as bh
from benchharness.plan.manifest import write_manifest
from benchharness.studies.sweep import SweepOptions, check_study

TARGETS = {"final": {}, "steps": {"objective": "steps", "value": 0.5}}


def running_study(directory: Path, target: dict) -> None:
    workload = {"num_train_steps": 100, "hparam_overrides": {"hid_sizes": [8]}, "target": target}
    study = {"workloads": {"w": workload}, "algorithms": ["adamw", "sgd"], "search": "halton"}
    one = study | {"num_trials": 1, "num_studies": 1}
    bh.run_study(one, directory / "one", phase="tune")
    model = next(directory.glob("one/trials/*/*/*"))
    space = {"search_space": {"lr_hparams.base_lr": {"min": 1e-3, "max": 1, "scaling": "log"}}}
    whole = study | {"num_trials": 220, "algorithms": {"adamw": space, "sgd": space}}
    plan = check_study(whole, directory, SweepOptions())
    write_manifest(directory, plan.manifest)
    for job in list(plan.jobs("tune"))[:2000]:
        shutil.copytree(model, job.path, ignore=shutil.ignore_patterns("checkpoints"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, target in TARGETS.items():
            directory = Path(sys.argv[1] if sys.argv[1:] else folder, name)
            if not directory.exists():
                running_study(directory, target)
            seconds = []
            for _ in range(5):
                began = time.perf_counter()
                command = [sys.executable, "-m", "benchharness", "status", directory]
                text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
                seconds.append(time.perf_counter() - began)
            print(f"{text}objective {name}: {statistics.median(seconds):.2f} s")
