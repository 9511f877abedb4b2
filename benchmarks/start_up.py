"""What it costs to start: `--help`, a first run, the same command again, and a late resume.

python benchmarks/start_up.py
"""

import statistics
import tempfile
from pathlib import Path

from measuring import TRAIN, Run, run, show

REPEATS = 3


def compilations(result: Run) -> int:
    """JAX logs each program that it needs, and each that it finds in the cache."""
    needed = result.stderr.count("Finished XLA compilation")
    return needed - result.stderr.count("Persistent compilation cache hit")


def first_and_second(scratch: Path) -> None:
    helps = [run(*TRAIN, "--help").seconds for _ in range(REPEATS)]
    print(f"--help: {statistics.median(helps):.2f} s")
    pairs = [
        [run(*TRAIN, cache=scratch / str(repeat), JAX_LOG_COMPILES="1") for _ in range(2)]
        for repeat in range(REPEATS)
    ]
    show("digits, a second run against a first (s)", [(b.seconds, a.seconds) for a, b in pairs])
    first, second = pairs[0]
    print(f"digits, programs compiled: {compilations(first)}, then {compilations(second)}")
    print(f"digits, peak memory: {first.peak_megabytes:.0f} MB")


def resume(scratch: Path) -> None:
    """Both trials really train to their step; then each is continued by one step, repeatedly."""

    def train(trial: int, steps: int) -> float:
        flags = f"--experiment_dir={scratch}", f"--worker_id={trial}", "--eval_frequency=9999999"
        tiny = '--hparam_overrides={"hid_sizes": [], "batch_size": 8}'
        return run(*TRAIN, *flags, tiny, f"--num_train_steps={steps}").seconds

    starts = 1_000_000, 10
    seconds = [tuple(train(start, start + i) for start in starts) for i in range(REPEATS + 1)]
    show("resuming at step 1,000,000 against step 10 (s)", seconds[1:])


if __name__ == "__main__":
    for benchmark in (first_and_second, resume):
        with tempfile.TemporaryDirectory() as folder:
            benchmark(Path(folder))
