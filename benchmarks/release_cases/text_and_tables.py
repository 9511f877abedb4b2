"""Text, tables, clicks and molecules."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from release_cases.adding import LABELS, MLP, PIXELS, add_file, add_trial
from tests.datasets import written_data as data
from tests.datasets.written_workloads import SAVED_AS, as_text, click_rows, molecule_rows

# Text

TEXT = {"model": "transformer", "dataset": "text", "max_target_length": 8, "num_layers": 1}
TEXT |= {"emb_dim": 8, "num_heads": 1, "qkv_dim": 8, "mlp_dim": 8}
PROSE = "".join(f"Café {n} coûte {n * n} €.\r\n" for n in range(40))


def write_texts(folder: Path) -> None:
    data.write(folder / "a.txt", PROSE.encode("utf-8-sig"))
    data.write(folder / "b.txt.gz", gzip.compress(PROSE.upper().encode()))
    data.write(folder / "valid.txt", PROSE[:200].encode("utf-16"))
    data.write(folder / "test.txt", PROSE[200:400].encode("cp1252"))


def write_train_and_eval(folder: Path) -> None:
    data.write(folder / "train.txt", PROSE.encode())
    data.write(folder / "eval.txt", PROSE.upper().encode())


def write_tokens(folder: Path) -> None:
    for split, pixels in {"train": PIXELS[0], "val": PIXELS[1, :2]}.items():
        data.write(folder / f"{split}.bin", pixels.astype("<u2").tobytes())


add_file("text-file", TEXT, "prose.txt", PROSE.encode())
add_trial("text-folder", TEXT, write_texts)
add_trial("text-tokens", TEXT, write_tokens)
add_trial("text-eval", TEXT, write_train_and_eval, faults={"395100f": "held-out files"})

# Tables, clicks and molecules

TABLE = MLP | {"dataset": "table", "target_column": "label"}
FRAME = pd.DataFrame(
    {
        "width": PIXELS[:, 0, 0, 0] / 100 - 1,
        "height": np.where(np.arange(60) % 9 == 8, np.nan, PIXELS[:, 0, 0, 1] / 10),
        "colour": np.array(["red", "green", "blue"])[PIXELS[:, 0, 0, 2] % 3],
        "label": np.array(["cat", "dog", "eel"])[LABELS % 3],
    }
).round(2)
ROWS = [line.split(",") for line in FRAME.to_csv(index=False).splitlines()]

add_file("table-csv", TABLE, "table.csv", as_text(ROWS).encode())
for name, save in SAVED_AS.items():
    add_file(f"table-{name}", TABLE, "table.csv", save(ROWS))
add_file("table-parquet", TABLE, "table.parquet", FRAME.to_parquet())
add_trial(
    "table-npz",
    TABLE,
    lambda folder: np.savez(folder / "table.npz", images=PIXELS[:, :4, :4], label=LABELS),
    data_dir="data/table.npz",
)
REGRESSION = {"task": "regression", "loss": "mean_squared_error", "metrics": "regression_metrics"}
REGRESSION |= {"target_column": "width"}
add_file("table-regression", TABLE | REGRESSION, "table.csv", as_text(ROWS).encode())

CLICKS = {"model": "dlrm", "dataset": "criteo1tb", "vocab_sizes": [16] * 26, "embed_dim": 4}
CLICKS |= {"mlp_bottom_dims": [4], "mlp_top_dims": [4, 1]}
CLICK_HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
add_file("criteo1tb-log", CLICKS, "day_0.gz", gzip.compress(as_text(click_rows(), "\t").encode()))
content = SAVED_AS["columns reversed"]([CLICK_HEADER, *click_rows()])
add_file("criteo1tb-csv", CLICKS, "clicks.csv", content)


def write_molpcba(folder: Path) -> None:
    rng = np.random.default_rng(0)

    def chain(size: int) -> dict[str, Any]:
        return {
            "num_nodes": [size],
            "node_feat": rng.integers(0, 2, (size, 9)).astype(np.float32),
            "num_edges": [size - 1],
            "edge_feat": rng.integers(0, 2, (size - 1, 3)).astype(np.float32),
            "edge_index": np.c_[np.arange(size - 1), np.arange(1, size)],
            "labels": rng.choice([0, 1, np.nan], 128).astype(np.float32),
        }

    splits = {name: [chain(n) for n in range(2, 14)] for name in ("train", "validation", "test")}
    data.prepare_from_catalog("ogbg_molpcba", folder, splits)


GNN = {"model": "gnn", "latent_dim": 4, "hidden_dims": [4], "num_message_passing_steps": 1}
for name in ("title", "tabs in UTF-16"):
    content = SAVED_AS[name](molecule_rows())
    add_file(f"molecules-{name}", GNN | {"dataset": "molecules"}, "molecules.csv", content)
add_trial("ogbg_molpcba-tfds", GNN | {"dataset": "ogbg_molpcba"}, write_molpcba)
