import json
import sys

import pytest

from tests.datasets.written_data import write
from tests.datasets.written_workloads import as_text, click_rows
from tests.support import python

PEAKS = """
import json, sys, numpy as np, pathlib, benchharness as bh
from benchharness.datasets.core.dataset import Location

for path in sys.argv[2:]:
    train = bh.registry.datasets.get(sys.argv[1])(Location(pathlib.Path(path))).splits["train"]
    for start in range(0, len(train), 256):
        train.read(np.arange(start, min(start + 256, len(train))), None)
    status = pathlib.Path("/proc/self/status").read_text()
    print(json.dumps(int(status.split("VmHWM:")[1].split()[0]) / 1024))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("name", "file", "unit", "repeats"),
    [
        ("text", "train.bin", bytes(range(256)), 16_000),
        # Even the smaller file must have more blocks than the reader holds at once.
        ("criteo1tb", "day_0", as_text(click_rows(), "\t").encode(), 1000),
    ],
    ids=["tokens", "clicks"],
)
@pytest.mark.exhaustive
def test_ten_times_the_data_takes_no_more_memory(tmp_path, name, file, unit, repeats):
    paths = [write(tmp_path / str(n) / file, unit * repeats * n) for n in (1, 10)]
    small, large = map(json.loads, python("-c", PEAKS, name, *paths).stdout.split())
    assert large - small < 0.2 * paths[1].stat().st_size / 2**20
