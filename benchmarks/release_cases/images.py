"""Small images and photographs."""

import io
from functools import partial
from pathlib import Path

import numpy as np

from release_cases.adding import LABELS, MLP, PARTS, PIXELS, add_trial
from tests.datasets import written_data as data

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
