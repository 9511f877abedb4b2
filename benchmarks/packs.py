"""What small trials cost: against a bare JAX script, and Optuna with PyTorch.

    pip install torch optuna
    python benchmarks/packs.py tuning [RUNS]      the tuning phase of 128 trials of Adam
    python benchmarks/packs.py memory [TRIALS]    2000: resident memory as packed trials go by

Each figure is the time of a whole process. `tuning` first warms each side's compilation cache
with two trials.
"""

import json
import sys
import tempfile
from pathlib import Path

import psutil
from measuring import run, show

ROOT = Path(__file__).resolve().parent.parent
NUM_TRIALS = 128
PACKED = {"pack": "auto", "keep_checkpoints": "selected"}
WORKLOAD = {
    "hparam_overrides": {"hid_sizes": [64, 64], "batch_size": 64},
    "num_train_steps": 200,
    "eval_frequency": 4,
    "eval_batch_size": 300,
    "target": {"metric": "valid/error_rate", "value": 0.03, "mode": "below", "objective": "steps"},
}


def study_file(folder: Path, num_trials: int, keys: dict, **changes: int) -> Path:
    space = {
        "lr_hparams.base_lr": {"min": 3e-4, "max": 0.3, "scaling": "log"},
        "lr_hparams.warmup_steps": {"feasible_points": ["2%", "5%", "10%"]},
        "opt_hparams.weight_decay": {"min": 1e-3, "max": 1, "scaling": "log"},
        "opt_hparams.beta1": {"min": 0.5, "max": 0.99, "scaling": "one_minus_log"},
    }
    adam = {"hparam_overrides": {"lr_hparams.schedule": "cosine_warmup"}, "search_space": space}
    study = {"workloads": {"mlp": WORKLOAD | changes}, "algorithms": {"adam": adam}}
    study |= {"search": "halton", "num_studies": 1}
    (path := folder / "study.json").write_text(
        json.dumps(study | keys | {"num_trials": num_trials})
    )
    return path


def tuning(folder: Path, runs: int = 3) -> None:
    script = ROOT / "benchmarks" / "plain_search.py"

    def ours(count: int, keys: dict = PACKED) -> float:
        file = study_file(folder, count, keys)
        return run(
            "-m", "benchharness", "sweep", file, "--phase=tune", cache=folder / "cache"
        ).seconds

    def plain(count: int, kind: str) -> float:
        return run(script, kind, count, folder / "jax", cache=folder / "cache").seconds

    others = {
        "neither key": lambda count: ours(count, keys={}),
        "bare JAX": lambda count: plain(count, "jax"),
        "Optuna with PyTorch": lambda count: plain(count, "torch"),
    }
    for side in (ours, *others.values()):
        side(2)
    seconds = [[side(NUM_TRIALS) for side in (ours, *others.values())] for _ in range(runs)]
    for index, name in enumerate(others, 1):
        show(f"Seconds of {name}, against packs", [(row[index], row[0]) for row in seconds])


def memory(folder: Path, count: int = 2000) -> None:
    from benchharness.studies.sweep import StudyMonitor, SweepOptions, sweep

    sizes = []

    class Watcher(StudyMonitor):
        def trial_ended(self, label: str, status: str) -> None:
            sizes.append(psutil.Process().memory_info().rss / 1e6)

    study = study_file(folder, count, PACKED, num_train_steps=20)
    sweep(study, folder / "out", SweepOptions(phase="tune"), Watcher())
    for ended in (1, *range(count // 5, count + 1, count // 5)):
        print(f"after {ended:4} trials: {sizes[ended - 1]:.1f} MB")


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (tuning, memory)}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[sys.argv[1]](Path(scratch), *map(int, sys.argv[2:]))
