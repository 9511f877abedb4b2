"""The conversion of click logs, and memory and start-up on token shards.

    python benchmarks/text_and_clicks.py [clicks] [shards]

The logs are generated, in the format and with about the line length of Criteo's. Times are those of
loading the dataset, without imports. Needs Linux.
"""

import argparse
import gzip
import statistics
import tempfile
from pathlib import Path

import numpy as np
from measuring import run, show

ROWS, REPEATS = 500_000, 3
SHARD_TOKENS = 1_000_000

LOAD = """
import json, pathlib, sys, time
import numpy as np, pandas, psutil
from benchharness import registry
from benchharness.datasets.core.dataset import Location

load, process = registry.datasets.get(sys.argv[1]), psutil.Process()
began, read_before = time.perf_counter(), process.io_counters().read_chars
cpu_before = time.process_time()
dataset = load(Location(pathlib.Path(sys.argv[2])))
result = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - cpu_before}
result["bytes_read"] = process.io_counters().read_chars - read_before
if sys.argv[1] == "text":
    train, rng = dataset.splits["train"], np.random.default_rng(0)
    for _ in range(2000):
        train.read(rng.integers(len(train), size=64), None)
# Unlike ru_maxrss, this does not start at the size of the parent.
peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(json.dumps(result | {"open_files": process.num_fds(), "peak": int(peak) / 1024}))
"""


def click_log() -> bytes:
    rng = np.random.default_rng(0)
    columns = [rng.choice(["0", "1"], ROWS, p=[0.97, 0.03])]
    columns += [(rng.lognormal(n / 2, 2, ROWS).astype(int) - 1).astype(str) for n in range(13)]
    for size in np.geomspace(3, ROWS, 26).astype(int):
        names = np.array([f"{name:08x}" for name in rng.integers(2**32, size=size)])
        columns.append(rng.choice(names, ROWS))
    columns[1:] = [np.where(rng.random(ROWS) < 0.12, "", column) for column in columns[1:]]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return "".join("\t".join(row) + "\n" for row in rows).encode()


def clicks(folder: Path) -> None:
    log = click_log()
    for name, content in {"day_0": log, "day_0.gz": gzip.compress(log, 6)}.items():
        (folder / name).write_bytes(content)
        runs = [run("-c", LOAD, "criteo1tb", folder / name).result for _ in range(REPEATS)]
        for key, unit in {"seconds": "second", "cpu_seconds": "CPU second"}.items():
            print(f"{name}: {ROWS / statistics.median(r[key] for r in runs):,.0f} rows a {unit}")


def shards(folder: Path) -> None:
    header = np.pad([20240520, 1, SHARD_TOKENS], (0, 253)).astype("<i4").tobytes()
    rng, peaks = np.random.default_rng(0), []
    for count in (100, 1000):
        for number in range(len(list(folder.glob("*.bin"))), count):
            tokens = rng.integers(50_257, size=SHARD_TOKENS, dtype="<u2")
            (folder / f"train_{number:06}.bin").write_bytes(header + tokens.tobytes())
        cache = folder / f"cache_{count}"
        starts = [run("-c", LOAD, "text", folder, cache=cache).result for _ in range(2)]
        for name, start in zip(("first", "later"), starts, strict=True):
            print(
                f"{count} shards of 2 MB, {name} start: {start['seconds']:.2f} s, "
                f"{start['bytes_read'] / 1e6:.1f} MB read; after 128,000 windows, "
                f"{start['open_files']} open files, peak {start['peak']:.0f} MB"
            )
        peaks.append(max(start["peak"] for start in starts))
    show("peak MB at 1,000 shards, against 100", [(peaks[1], peaks[0])])


if __name__ == "__main__":
    measures = {"clicks": clicks, "shards": shards}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(measures), help="clicks, shards or both")
    flags = parser.parse_args()
    for name in flags.names:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](Path(scratch))
