"""Prints the figures of docs/results/performance.md. Run nothing else meanwhile.

    pip install torch pyhessian optuna grain
    pip install --no-deps precondition-opt chex toolz
    python benchmarks/all.py [JPEG_DIR]

Needs Fashion-MNIST's IDX files. JPEG_DIR is the DATA_DIR of `input_pipeline.py`.
"""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = [
    ["training_speed.py"],
    ["start_up.py"],
    ["scaling.py"],
    ["shampoo.py", "eigh", "google"],
    ["torch_bridge.py"],
    ["torch_threads.py"],
    ["commands.py"],
    ["text_and_clicks.py"],
    ["tables.py"],
    ["status.py"],
    ["busy_workers.py"],
    ["curvature_speed.py"],
    *(["packs.py", name] for name in ("tuning", "memory")),
    ["release_check.py"],
    *(["studies.py", name] for name in ("search", "processes", "memory", "report")),
    *(["input_pipeline.py", folder] for folder in sys.argv[1:2]),
]

if __name__ == "__main__":
    if any(argument.startswith("-") for argument in sys.argv):
        sys.exit(__doc__)
    codes = []
    for script, *arguments in BENCHMARKS:
        print("\n##", script, *arguments, flush=True)
        codes.append(
            subprocess.call([sys.executable, Path(__file__).with_name(script), *arguments])
        )
    sys.exit(any(codes))
