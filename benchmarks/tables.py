"""The time and memory to load a CSV table of a million rows and 10 columns.

    python benchmarks/tables.py [FOLDER]

The tables are generated, and kept if FOLDER is given. Times are those of loading the dataset,
without imports. Memory is the peak of the whole process. Needs Linux.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from measuring import run

ROWS = 1_000_000

LOAD = """
import json, pathlib, sys, time
from benchharness import registry
from benchharness.datasets.core.dataset import Location

load = registry.datasets.get("table")
began, cpu_before = time.perf_counter(), time.process_time()
dataset = load(Location(pathlib.Path(sys.argv[1])), target_column="label")
result = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - cpu_before}
peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(json.dumps(result | {"peak": int(peak) / 1024, "fingerprint": dataset.fingerprint}))
"""


def write_table(path: Path, decimals: int | None, num_text_columns: int) -> None:
    rng = np.random.default_rng(0)
    columns = {"label": rng.integers(3, size=ROWS)}
    for number in range(9):
        if number < num_text_columns:
            column = rng.choice(["north", "south", "east", "west", "centre"], ROWS)
        else:
            column = rng.normal(size=ROWS)
            column = column.round(decimals) if decimals else column
        columns[f"x{number}"] = column
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


if __name__ == "__main__":
    tables = {"6_decimals": (6, 0), "17_digits": (None, 0), "3_columns_of_text": (6, 3)}
    with tempfile.TemporaryDirectory() as scratch:
        for name, form in tables.items():
            path = Path(sys.argv[1] if sys.argv[1:] else scratch).resolve() / f"{name}.csv"
            if not path.exists():
                write_table(path, *form)
            result = run("-c", LOAD, path).result
            print(
                f"{name}, {path.stat().st_size / 1e6:.0f} MB: {result['seconds']:.1f} s, "
                f"{result['cpu_seconds']:.1f} CPU seconds, peak {result['peak']:.0f} MB, "
                f"fingerprint {result['fingerprint']}"
            )
