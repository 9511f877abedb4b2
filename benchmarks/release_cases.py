"""The trials and studies that `release_check.py` has the release store.

To add a trial, call `add_trial`. Its `write` gets an empty folder, the trial's `data_dir`. With
`plugin=NAME`, the module `NAME.py` is imported from there; each case needs its own names. Under
`--keep`, a case is stored again when its hparams or options change, but not when its `write` does.
"""

import dataclasses
import gzip
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from tests.datasets import written_data as data
from tests.datasets.written_workloads import SAVED_AS, as_text, click_rows, molecule_rows

Writer = Callable[[Path], object]


@dataclasses.dataclass(frozen=True)
class Case:
    spec: dict[str, Any]
    write_data: Writer = lambda folder: None


CASES: dict[str, Case] = {}


def add_trial(
    name: str,
    hparams: dict[str, Any],
    write: Writer | None = None,
    *,
    has_checkpoint: bool = True,
    **options: Any,
) -> None:
    """A trial that stops at step 6 of 12. `options` are the keywords of `bh.train`.

    Without a checkpoint it is as if killed before its first save, and starts again from step 0.
    """
    overrides = {"batch_size": 8, "rng_seed": 1, "lr_hparams.base_lr": 0.01} | hparams
    build = {key: overrides.pop(key) for key in COMPONENTS if key in overrides}
    defaults = {"num_train_steps": 12, "eval_frequency": 6, "eval_batch_size": 64}
    spec = {
        "build": build | {"hparam_overrides": overrides},
        "options": defaults | ({"data_dir": "data"} if write else {}) | options,
        "has_checkpoint": has_checkpoint,
        "study": None,
    }
    CASES[name.replace(" ", "_")] = Case(spec, write or Case.write_data)


def add_file(name: str, hparams: dict[str, Any], file: str, content: bytes) -> None:
    add_trial(name, hparams, lambda to: data.write(to / file, content), data_dir=f"data/{file}")


COMPONENTS = ("model", "dataset", "initializer", "loss", "metrics")
MLP = {"model": "fully_connected", "hid_sizes": [8]}
DIGITS = MLP | {"dataset": "digits"}
PIXELS = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
LABELS = (np.arange(60) % 10).astype(np.uint8)
PARTS = {"train": slice(50), "test": slice(50, 60)}

# Optimizers, initializers, synthetic data and plugins

OPTIMIZERS = """adabelief adafactor adagrad adam ademamix distributed_shampoo fromage kitchen_sink
lamb lars lion momentum muon nadamw nesterov prodigy rmsprop schedule_free_adamw schedule_free_sgd
sgd soap"""
for name in OPTIMIZERS.split():
    # Two hidden layers, since Muon leaves the head to AdamW.
    add_trial(f"optimizer-{name}", DIGITS | {"optimizer": name, "hid_sizes": [8, 8]})

for name, hparams in {
    "lsuv": {},
    "meta_init": {"meta_steps": 3},
    "noop": {},
    "orthogonal": {},
    "sparse_init": {"non_zero_connection_weights": 3},
    "variance_scaling": {},
}.items():
    chosen = DIGITS | {"initializer": name} | hparams
    add_trial(f"initializer-{name}", chosen)
    add_trial(f"initializer-{name}-from_step_0", chosen, has_checkpoint=False)

add_trial("synthetic-fake", MLP | {"dataset": "fake", "input_shape": [4, 4, 1]})
add_trial("synthetic-nqm_noise", {"model": "nqm", "dataset": "nqm_noise"})

PLUGIN = b"""
import flax.linen as nn
import benchharness as bh

@bh.registry.models.register("own_linear")
def own_linear(spec):
    return Linear(spec.num_outputs)

class Linear(nn.Module):
    width: int

    @nn.compact
    def __call__(self, inputs, train):
        return nn.Dense(self.width)(inputs.reshape(len(inputs), -1))
"""
add_trial(
    "plugin-model",
    {"model": "own_linear"},
    lambda folder: data.write(folder / "own_linear.py", PLUGIN),
    plugin="own_linear",
)

MISJUDGED = b"""
import flax.linen as nn
import benchharness as bh

class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.DenseGeneral((2, 8), name="q_proj")(x)).sum(-2), None

class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(8, name="patch_embed")(x.reshape(len(x), -1))
        layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return nn.Dense(10, name="lm_head")(layers(name="layers")(x, None)[0])

@bh.registry.models.register("NAME")
def scanned(spec):
    return Scanned()
"""
# A model whose tensors the release misjudged by their names.
for name, hparams in {
    "muon": {"optimizer": "muon", "adaptive_grad_clip": 0.01},
    "lamb": {"optimizer": "lamb", "l2_decay_factor": 0.01},
    "orthogonal": {"initializer": "orthogonal"},
    "sparse_init": {"initializer": "sparse_init", "non_zero_connection_weights": 2},
}.items():
    module = f"misjudged_{name}"
    source = MISJUDGED.replace(b"NAME", module.encode())
    add_trial(
        f"roles-{name}",
        {"model": module} | hparams,
        lambda to, module=module, source=source: data.write(to / f"{module}.py", source),
        has_checkpoint="initializer" not in hparams,
        plugin=module,
    )
add_trial("precision-bfloat16", DIGITS | {"model_dtype": "bfloat16", "batch_size": 512})


def write_importing_plugin(folder: Path) -> None:
    head, _, layers = PLUGIN.replace(b"own_linear", b"own_parts").partition(b"class Linear")
    data.write(folder / "own_parts.py", head + b"from own_layers import Linear\n")
    data.write(folder / "own_layers.py", b"import flax.linen as nn\nclass Linear" + layers)


add_trial("plugin-importing", {"model": "own_parts"}, write_importing_plugin, plugin="own_parts")

# Small images


def write_idx(folder: Path, gzipped: bool) -> None:
    parts = {split: (PIXELS[part, :28, :28, 0], LABELS[part]) for split, part in PARTS.items()}
    data.write_idx_folder(folder, **parts, gzipped=gzipped)


def write_cifar(folder: Path, name: str) -> None:
    labels = [LABELS] if name == "cifar10" else [LABELS // 5, LABELS]
    records = np.column_stack([*labels, PIXELS.transpose(0, 3, 1, 2).reshape(60, -1)])
    files = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    parts = dict(zip(files, np.split(records, 6), strict=True))
    if name == "cifar100":
        parts = {split: records[part] for split, part in PARTS.items()}
    for file, part in parts.items():
        data.write(folder / f"{file}.bin", part.tobytes())


def write_catalog_set(folder: Path, name: str, file_format: str) -> None:
    images = PIXELS if "cifar" in name else PIXELS[:, :28, :28, :1]
    more = {"cifar10": {"id": "x"}, "cifar100": {"id": "x", "coarse_label": 0}}.get(name, {})
    examples = [{"image": x, "label": int(y)} | more for x, y in zip(images, LABELS, strict=True)]
    splits = {split: examples[part] for split, part in PARTS.items()}
    data.prepare_from_catalog(name, folder, splits, file_format=file_format)


def write_own_set(folder: Path, inputs: str, file_format: str) -> None:
    features = data.offline_tfds().features
    if inputs == "tensors":
        kind = features.Tensor(shape=(2, 2), dtype=np.float32, encoding="zlib")
        values = list(np.float32(PIXELS[:, :2, :2, 0] / 255))
    elif inputs == "images":
        kind, values = features.Image(shape=(6, 4, 3)), list(PIXELS[:, :6, :4])
    else:
        kind, values = features.Image(), [io.BytesIO(photograph(n)) for n in range(30)]
    examples = [{"x": x, "y": n % 3} for n, x in enumerate(values)]
    kinds = {"x": kind, "y": features.ClassLabel(num_classes=3)}
    data.prepare_own(folder, kinds, {"train": examples}, file_format=file_format)


add_trial("mnist-idx", MLP | {"dataset": "mnist"}, partial(write_idx, gzipped=False))
add_trial(
    "fashion_mnist-idx_gz", MLP | {"dataset": "fashion_mnist"}, partial(write_idx, gzipped=True)
)
add_trial(
    "mnist_autoencoder-idx",
    {"model": "autoencoder", "dataset": "mnist_autoencoder", "hid_sizes": [4]},
    partial(write_idx, gzipped=False),
)
for name in ("cifar10", "cifar100"):
    chosen = MLP | {"dataset": name, "use_mixup": name == "cifar100"}
    add_trial(f"{name}-binary", chosen, partial(write_cifar, name=name))
for name, file_format in {
    "mnist": "tfrecord",
    "fashion_mnist": "array_record",
    "cifar10": "tfrecord",
    "cifar100": "array_record",
}.items():
    write = partial(write_catalog_set, name=name, file_format=file_format)
    add_trial(f"{name}-{file_format}", MLP | {"dataset": name}, write)
for inputs, file_format, hparams in [
    ("tensors", "array_record", {}),
    ("images", "tfrecord", {}),
    ("photographs", "tfrecord", {"image_size": 16}),
]:
    write = partial(write_own_set, inputs=inputs, file_format=file_format)
    add_trial(f"tfds-{inputs}", MLP | {"dataset": "tfds", "tfds_name": "own"} | hparams, write)

# Photographs

SYNSETS = ["n01440764", "n01443537", "n01484850"]


def photograph(number: int, kind: str = "JPEG", mode: str = "RGB") -> bytes:
    return data.encode(data.photograph(number, 48 + 5 * number, 40 + number).convert(mode), kind)


def write_class_folders(folder: Path, kinds: list[tuple[str, str]]) -> None:
    for n in range(30):
        kind, mode = kinds[n % len(kinds)]
        split = "train" if n < 21 else "val"
        data.write(folder / split / SYNSETS[n % 3] / f"{n}.{kind}", photograph(n, kind, mode))


def write_classic_records(folder: Path) -> None:
    for split in ("train", "validation"):
        data.write_classic_shards(folder, split, [(photograph(n), 1 + n % 3) for n in range(20)])


def write_imagenet_tfds(folder: Path) -> None:
    splits = {
        split: [
            {"image": io.BytesIO(photograph(n)), "label": SYNSETS[n % 3], "file_name": f"{n}.JPEG"}
            for n in range(20)
        ]
        for split in ("train", "validation")
    }
    data.prepare_from_catalog("imagenet2012", folder, splits)


IMAGENET = MLP | {"dataset": "imagenet", "image_size": 16}
add_trial("imagenet-folders", IMAGENET, partial(write_class_folders, kinds=[("JPEG", "RGB")]))
add_trial("imagenet-classic_records", IMAGENET, write_classic_records)
add_trial("imagenet-tfds", IMAGENET, write_imagenet_tfds)
KINDS = [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "P")]
KINDS += [("BMP", "RGB"), ("WEBP", "RGB")]
for name, hparams in {
    "bicubic": {},
    "bilinear": {"interpolation": "bilinear", "eval_crop": "resize_crop"},
    "augmented": {"randaug_num_layers": 2, "use_mixup": True, "use_cutmix": True},
}.items():
    chosen = MLP | {"dataset": "image_folder", "image_size": 16} | hparams
    add_trial(f"image_folder-{name}", chosen, partial(write_class_folders, kinds=KINDS))

# Text

TEXT = {"model": "transformer", "dataset": "text", "max_target_length": 8, "num_layers": 1}
TEXT |= {"emb_dim": 8, "num_heads": 1, "qkv_dim": 8, "mlp_dim": 8}
PROSE = "".join(f"Café {n} coûte {n * n} €.\r\n" for n in range(40))


def write_texts(folder: Path) -> None:
    data.write(folder / "a.txt", PROSE.encode("utf-8-sig"))
    data.write(folder / "b.txt.gz", gzip.compress(PROSE.upper().encode()))
    data.write(folder / "valid.txt", PROSE[:200].encode("utf-16"))
    data.write(folder / "test.txt", PROSE[200:400].encode("cp1252"))


def write_tokens(folder: Path) -> None:
    for split, pixels in {"train": PIXELS[0], "val": PIXELS[1, :2]}.items():
        data.write(folder / f"{split}.bin", pixels.astype("<u2").tobytes())


add_file("text-file", TEXT, "prose.txt", PROSE.encode())
add_trial("text-folder", TEXT, write_texts)
add_trial("text-tokens", TEXT, write_tokens)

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


# Data that the release misread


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

# Studies

WORKLOAD = {
    "hparam_overrides": {"hid_sizes": [8]},
    "num_train_steps": 20,
    "eval_frequency": 10,
    "target": {"metric": "valid/ce_loss", "mode": "below"},
}
ALGORITHMS = {
    name: {"hparam_overrides": {"optimizer": name}, "search_space": "default"}
    for name in ("adam", "momentum")
}
STUDY = {"num_trials": 3, "num_seeds": 3, "workloads": {"w": WORKLOAD}, "algorithms": ALGORITHMS}
CASES["study"] = Case({"study": STUDY})
CASES["study-half_finished"] = Case({"study": STUDY, "phase": "tune"})

# The release gives adam no weight decay here, since the workload names an optimizer.
DECAYED = {"hid_sizes": [8], "optimizer": "momentum", "opt_hparams.weight_decay": 0.1}
UNEQUAL = STUDY | {
    "workloads": {"w": WORKLOAD | {"hparam_overrides": DECAYED}},
    "algorithms": {name: {"hparam_overrides": {"optimizer": name}} for name in ALGORITHMS},
}
CASES["study-weight_decay"] = Case({"study": UNEQUAL, "phase": "tune"})
