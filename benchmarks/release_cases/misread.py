"""Data that the release misread."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from release_cases.adding import MLP, PIXELS, add_file, add_trial
from release_cases.images import photograph
from release_cases.text_and_tables import CLICKS, PROSE, REGRESSION, TABLE, TEXT
from tests.datasets import written_data as data
from tests.datasets.written_workloads import as_text, click_rows


def add_fault(name: str, hparams: dict[str, Any], files: dict[str, bytes], **options: Any) -> None:
    def write(folder: Path) -> None:
        for file, content in files.items():
            data.write(folder / file, content)

    add_trial(f"misread-{name}", hparams, write, **options)


def add_table_fault(name: str, rows: list[list[Any]], **hparams: Any) -> None:
    add_file(f"misread-{name}", TABLE | hparams, "table.csv", as_text(rows).encode())


TOKENS = PIXELS[0].ravel()
HEADER = np.pad([20240520, 1, len(TOKENS)], (0, 253)).astype("<i4").tobytes()
add_fault("eval_text", TEXT, {"train.txt": PROSE.encode(), "eval.txt": PROSE.upper().encode()})
add_fault("llm_c_header", TEXT, {"train.bin": HEADER + TOKENS.astype("<u2").tobytes()})
add_fault("int32_tokens", TEXT, {"train.bin": (TOKENS % 9).astype("<i4").tobytes()})
add_fault("uint8_tokens", TEXT, {"train.bin": (TOKENS % 9).tobytes()})
LOG = as_text(click_rows(), "\t").encode()
add_fault("part_of_a_day", CLICKS, {"day_0": LOG, "day_1_00": LOG})

FOLDER = MLP | {"dataset": "image_folder", "image_size": 16}
for name, splits in {"seg": ("seg_train", "seg_test"), "eval": ("train", "eval")}.items():
    files = {f"{s}/{n % 2}/{n}.jpg": photograph(n) for s in splits for n in range(12)}
    add_fault(f"{name}_folders", FOLDER, files)
IMAGES = [np.float32(PIXELS[0, ..., 0] / 255), np.int32(PIXELS[1, ..., 0])]
IMAGES += [np.uint16(PIXELS[2, ..., 0]) * 16, PIXELS[3, ..., :2], np.dstack(PIXELS[4:6])[..., :4]]
files = {f"{n % 2}/{n}.tif": data.encode(Image.fromarray(IMAGES[n % 5]), "TIFF") for n in range(20)}
add_fault("pixels", FOLDER, files)

PAIRS = [[n * n % 17, n % 2] for n in range(40)]
rows = [
    ["sizes", "width"],
    *(["1,2" if n == 3 else "ab"[n % 2], f"1.{n + 100}"] for n in range(40)),
]
add_table_fault("list_in_a_cell", rows, **REGRESSION, optimizer="adam")
add_table_fault("no_header", [[5, 1], *PAIRS], target_column="1")
add_table_fault("case", [["x", "label"], *([x, ["AA", "Aa", "BB"][x % 3]] for x, _ in PAIRS)])
add_table_fault("units", [["x", "label"], *([f"{x} kg", y] for x, y in PAIRS)])
add_table_fault("dates", [["x", "label"], *([f"2024-01-{x + 10}", y] for x, y in PAIRS)])
add_table_fault("total", [["x", "width"], *PAIRS, np.sum(PAIRS, 0).tolist()], **REGRESSION)
rows = [["x", "label"], *([n, int(n == 0)] for n in range(40))]
add_table_fault("one_class", rows, metrics="binary_classification_metrics")

SOURCE = b"""
import numpy as np
import benchharness as bh

@bh.registry.datasets.register("from_one")
def from_one(location):
    records = [(np.float32([n % 3, n / 40]), 1 + n % 3) for n in range(40)]
    return bh.Dataset.from_source(records, num_classes=3)
"""
add_fault("labels", MLP | {"dataset": "from_one"}, {"from_one.py": SOURCE}, plugin="from_one")
