"""Small stand-ins for what the manual takes its reader to have."""

import json
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np

from tests.datasets.written_data import encode, photograph, write, write_idx_folder
from tests.datasets.written_pairs import write_aligned
from tests.datasets.written_recordings import write_fastmri, write_librispeech
from tests.datasets.written_workloads import as_text, molecule_rows
from tests.manual.blocks import blocks_of
from tests.support import PLUGINS, ROOT


def _optimizer(path):
    [source] = (block.text for block in blocks_of(ROOT / "README.md") if block.file == "mine.py")
    path.write_text(source)


def _text(folder):
    write(folder / "train.txt", Path(sysconfig.get_path("stdlib"), "argparse.py").read_bytes())


def _photographs(folder):
    for n in range(20):
        write(folder / ("cat", "dog")[n % 2] / f"{n}.jpg", encode(photograph(n)))


def _clothes(folder):
    rng = np.random.default_rng(0)
    train, test = (
        (rng.integers(0, 256, (count, 28, 28), np.uint8), rng.integers(0, 10, count, np.uint8))
        for count in (60_000, 10_000)
    )
    write_idx_folder(folder, train, test)


def _flowers(path):
    rows = (f"{1 + n % 2 + n / 1000},{('rose', 'iris')[n % 2]}\n" for n in range(200))
    path.write_text("petal,species\n" + "".join(rows))


def _submission(folder):
    write(folder / "submission.py", (PLUGINS / "adamw_submission.py").read_bytes())
    space = {"learning_rate": {"min": 1e-3, "max": 1e-2, "scaling": "log"}}
    (folder / "tuning_search_space.json").write_text(json.dumps(space))


def _program(path):
    path.write_text(f"#!{sys.executable}\nimport random\nprint('val loss', random.random())\n")
    path.chmod(0o755)


_WRITERS = {
    "mine.py": _optimizer,
    "my_text": _text,
    "data/novels": _text,
    "data/fashion-mnist": _clothes,
    "data/tox21.csv": lambda path: write(path, as_text(molecule_rows(400)).encode()),
    "photos": _photographs,
    "flowers.csv": _flowers,
    "multi30k": write_aligned,
    "clips": write_librispeech,
    "volumes": write_fastmri,
    "entry": _submission,
    "./train": _program,
    "examples": lambda path: shutil.copytree(ROOT / "examples", path),
}


def write_inputs(text, folder):
    """Those that `text` names, unless the page has written them itself."""
    for name, writer in _WRITERS.items():
        if re.search(rf"(?<![\w/]){re.escape(name)}\b", text) and not (folder / name).exists():
            writer(folder / name)
