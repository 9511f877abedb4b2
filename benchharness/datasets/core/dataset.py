"""What a dataset component receives and returns."""

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from benchharness.datasets.core.splits import (
    Arrays,
    Batch,
    Records,
    Source,
    Split,
    Transform,
    as_arrays,
    check_labels,
    check_weighted_labels,
    checked_weights,
    hold_out_tenths,
)
from benchharness.errors import InputError
from benchharness.hyperparameters.schema import SplitSizes

SPLITS = ("train", "valid", "test")
_SAMPLED_RECORDS = 16

InputKind = Literal["features", "tokens", "clicks", "graphs", "audio", "token_pairs"]
TargetKind = Literal["classes", "binary", "values", "sequences"]


@dataclasses.dataclass(frozen=True)
class Location:
    """The user's `--data_dir`, and whether missing data may be downloaded.

    Attributes:
        kept_files: For a stored trial, the `files` of the dataset that it began with.
    """

    data_dir: Path | None = None
    download: bool = False
    kept_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, hash=False)

    def existing(self, dataset: str, expected: str) -> Path:
        """`data_dir`, or an error that says what `dataset` expects to find there."""
        if self.data_dir is None:
            raise InputError(f"the dataset {dataset} needs --data_dir: {expected}.")
        if not self.data_dir.exists():
            raise InputError(
                f"data_dir {self.data_dir} does not exist. For {dataset} it is {expected}."
            )
        return self.data_dir


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSpec:
    """What a model needs to know about the data. Shapes leave out the batch axis.

    Attributes:
        input_shape: The shape of one example. For images, (height, width, channels).
        output_shape: The shape of the model's output. Its last axis has the classes, tasks or
            values.
        input_kind: Dense `features`, `tokens`, `clicks`, `graphs`, `audio` or `token_pairs`.
        target_kind: One of several `classes`, independent `binary` labels, real `values`, or
            `sequences` that are not aligned with the outputs.
        vocab_sizes: How many values each categorical input can take.
        train_size: The number of training examples. `Dataset` fills in the three sizes.
        valid_size: The number of validation examples.
        test_size: The number of test examples.

    Example:
        >>> import benchharness as bh
        >>> bh.DataSpec(input_shape=(28, 28, 1), output_shape=(10,)).num_outputs
        10
    """

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    input_kind: InputKind = "features"
    target_kind: TargetKind = "classes"
    vocab_sizes: tuple[int, ...] = ()
    train_size: int = 0
    valid_size: int = 0
    test_size: int = 0

    @property
    def num_outputs(self) -> int:
        return self.output_shape[-1]

    def require(self, model: str, kind: InputKind | Literal["images"]) -> None:
        """Raises `InputError` unless the data is of the kind that a model takes.

        Args:
            model: The model's name, for the error message.
            kind: An `input_kind`, or `images` for features with three axes.

        Example:
            >>> import benchharness as bh
            >>> bh.DataSpec(input_shape=(8, 8, 1), output_shape=(10,)).require("my_cnn", "images")
        """
        is_image = self.input_kind == "features" and len(self.input_shape) == 3
        if kind != self.input_kind and not (kind == "images" and is_image):
            raise InputError(
                f"the model {model} takes {kind}, but this dataset has "
                f"{'images' if is_image else self.input_kind} of shape {self.input_shape}."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Splits of examples. Make one with `from_arrays` or `from_source`.

    Attributes:
        spec: The shapes and kinds of the data. Its sizes are filled in from `splits`.
        splits: Any of `train`, `valid` and `test`.
        prepare: Runs on the device for every batch, for example to turn bytes into floats.
        augment: Runs on the device after `prepare` for training batches, with a random key.
        origin: Which files went into which split. `benchharness train` prints it at the start.
        files: Contents by file name, such as a trained tokenizer, to keep in the trial's directory.
            When the trial is resumed or evaluated, they are the location's `kept_files`.
        to_text: Turns one example's tokens, a NumPy vector, into text for metrics such as BLEU.

    Example:
        >>> import benchharness as bh
        >>> import numpy as np
        >>> dataset = bh.Dataset.from_arrays((np.ones((50, 4)), np.arange(50) % 2))
        >>> {name: len(split) for name, split in dataset.splits.items()}
        {'train': 40, 'valid': 5, 'test': 5}
    """

    spec: DataSpec
    splits: Mapping[str, Split]
    prepare: Callable[[Batch], Batch] | None = None
    augment: Callable[[Batch, jax.Array], Batch] | None = None
    origin: str = ""
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    to_text: Callable[[np.ndarray], str] | None = None

    def __post_init__(self) -> None:
        splits = {name: self.splits[name] for name in SPLITS if len(self.splits.get(name, ()))}
        if not splits:
            raise InputError("the dataset has no examples.")
        for name, content in self.files.items():
            if not (re.fullmatch(r"\w[\w.-]*", name) and isinstance(content, bytes)):
                raise InputError(f"a dataset's files map plain file names to bytes: see {name!r}.")
        if self.spec.target_kind == "classes" and self.prepare is None:
            for name, split in splits.items():
                if isinstance(split, Arrays) and "weights" not in split.arrays:
                    check_labels(np.asarray(split.arrays["targets"]), self.spec.num_outputs, name)
        sizes: dict[str, Any] = {f"{name}_size": len(splits.get(name, ())) for name in SPLITS}
        object.__setattr__(self, "splits", splits)
        object.__setattr__(self, "spec", dataclasses.replace(self.spec, **sizes))

    @classmethod
    def from_arrays(
        cls,
        train: tuple[Any, ...],
        valid: tuple[Any, ...] | None = None,
        test: tuple[Any, ...] | None = None,
        *,
        augment: Callable[[Batch, jax.Array], Batch] | None = None,
        spec: DataSpec | None = None,
        to_text: Callable[[np.ndarray], str] | None = None,
    ) -> "Dataset":
        """A dataset of (inputs, targets) pairs. A missing split is a held-out tenth of `train`.

        Integer targets, one for each example, are classes from 0. Any others are real values.

        Args:
            train: Inputs, targets and perhaps weights, with examples on the first axis.
            valid: The validation split, in the same form.
            test: The test split, in the same form.
            augment: Takes a training batch and a JAX key, and returns the batch to train on. It
                runs on the device.
            spec: Describes the data, in place of a guess. Inputs and targets then keep their
                types, and may be dicts of arrays.
            to_text: Turns one example's tokens into text, for metrics.

        Example:
            >>> import benchharness as bh
            >>> import numpy as np
            >>> spec = bh.Dataset.from_arrays((np.ones((50, 4)), np.arange(50) % 3)).spec
            >>> spec.input_shape, spec.target_kind, spec.num_outputs
            ((4,), 'classes', 3)
        """
        pairs = {"train": train, "valid": valid, "test": test}
        read = _arrays if spec is None else _described_arrays
        splits = {name: read(name, *pair) for name, pair in pairs.items() if pair is not None}
        if spec is None:
            targets = np.concatenate([split.arrays["targets"] for split in splits.values()])
            num_classes = int(targets.max(initial=0)) + 1 if targets.dtype == np.int32 else None
            spec = _spec(splits["train"].arrays, num_classes)
        elif spec.target_kind == "classes":
            for name, split in splits.items():
                check_weighted_labels(split.arrays, spec.num_outputs, f"the {name} arrays")
        return cls(spec, hold_out_tenths(dict(splits)), augment=augment, to_text=to_text)

    @classmethod
    def from_source(
        cls,
        train: Source,
        valid: Source | None = None,
        test: Source | None = None,
        *,
        num_classes: int | None = None,
        transform: Transform | None = None,
        spec: DataSpec | None = None,
        to_text: Callable[[np.ndarray], str] | None = None,
    ) -> "Dataset":
        """A dataset streamed from objects with `__len__` and a thread-safe `__getitem__`.

        Args:
            train: The training records. Without `transform`, each is (inputs, target) or
                (inputs, target, weights).
            valid: The validation records. By default, a held-out tenth of `train`.
            test: The test records. By default, another held-out tenth of `train`.
            num_classes: Required if the targets are classes. Without it, they are real values.
                Labels count from 0, and each is checked when it is read.
            transform: Called as `transform(record, rng)`, and returns (inputs, target). `rng` is
                a NumPy generator in training, and None in evaluation.
            spec: Describes the data, in place of a guess. Inputs and targets may then be dicts.
            to_text: Turns one example's tokens into text, for metrics.

        Example:
            >>> import benchharness as bh
            >>> import numpy as np
            >>> records = [(np.full(4, i, np.float32), i % 2) for i in range(20)]
            >>> spec = bh.Dataset.from_source(records, num_classes=2).spec
            >>> spec.input_shape, spec.train_size
            ((4,), 16)
        """
        if spec is not None and spec.target_kind == "classes":
            num_classes = num_classes or spec.num_outputs
        sources = {"train": train, "valid": valid, "test": test}
        splits: dict[str, Split] = {}
        for name, source in sources.items():
            if source is not None:
                _check_has_random_access(source, name)
                splits[name] = Records(source, transform, num_classes, f"the {name} source")
        for name, split in splits.items():
            if not (num_classes and len(split)):
                continue
            # Finds wrong labels early: all of those in memory, and a sample of others.
            source = sources[name]
            if transform is None and isinstance(source, list | tuple) and _are_pairs(source):
                labels = np.array([target for _, target in source])
                check_labels(labels, num_classes, f"the {name} source")
            else:
                split.read(
                    np.unique(np.linspace(0, len(split) - 1, _SAMPLED_RECORDS, dtype=int)), None
                )
        splits = hold_out_tenths(splits)
        first = splits["train"].read(np.zeros(1, np.int64), None)
        if spec is None:
            _refuse_dicts(first["inputs"], first["targets"])
            if num_classes is None and first["targets"].dtype.kind in "iub":
                raise InputError("from_source needs num_classes, since the targets are integers.")
            spec = _spec(first, num_classes)
        return cls(spec, splits, to_text=to_text)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Internal: a hash that tells a resumed trial whether its data has changed."""
        parts = [f"{name}={split.fingerprint()}" for name, split in self.splits.items()]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]

    def limited_to(self, sizes: SplitSizes) -> "Dataset":
        """Internal: a copy whose splits are cut to fixed subsets of the given sizes."""
        splits = dict(self.splits)
        for name in SPLITS:
            wanted, available = getattr(sizes, f"{name}_size"), len(splits.get(name, ()))
            if wanted is None or wanted == available:
                continue
            if wanted > available:
                raise InputError(f"{name}_size is {wanted}, but there are {available} examples.")
            splits[name] = splits[name].part(0, wanted)
        return dataclasses.replace(self, splits=splits)


def _check_has_random_access(source: Any, split: str) -> None:
    if all(hasattr(source, method) for method in ("__len__", "__getitem__")):
        return
    is_loader = hasattr(source, "dataset")
    raise InputError(
        f"the {split} source is a {type(source).__name__}, but from_source needs __len__ and "
        f"__getitem__. {'Pass its `dataset`' if is_loader else 'Make a list of its examples'}: "
        "the harness shuffles and batches them itself."
    )


def _are_pairs(records: Sequence[Any]) -> bool:
    """Whether all have targets of one shape, and no weights."""
    return all(len(r) == 2 for r in records) and len({np.shape(r[1]) for r in records}) == 1


def _refuse_dicts(inputs: Any, targets: Any) -> None:
    if isinstance(inputs, Mapping) or isinstance(targets, Mapping):
        raise InputError("a dataset of dicts needs the argument spec: see DataSpec.")


def _described_arrays(split: str, inputs: Any, targets: Any, weights: Any = None) -> Arrays:
    trees = as_arrays(inputs), as_arrays(targets)
    for array in jax.tree.leaves(trees):
        if array.dtype.kind not in "iubf" or not array.ndim or not np.isfinite(array).all():
            raise InputError(
                f"the {split} arrays must hold finite numbers, with examples on the first axis."
            )
    return Arrays(*trees, None if weights is None else checked_weights(weights, split))


def _arrays(split: str, inputs: Any, targets: Any, weights: Any = None) -> Arrays:
    _refuse_dicts(inputs, targets)
    inputs, targets = np.asarray(inputs, np.float32), np.asarray(targets)
    if targets.dtype.kind not in "iubf":
        raise InputError(f"the {split} targets must be numbers, not {targets.dtype}.")
    are_classes = targets.ndim == 1 and targets.dtype.kind != "f"
    if are_classes and targets.min(initial=0) < 0:
        raise InputError(f"classes count from 0, but the {split} targets have {targets.min()}.")
    if not (np.isfinite(inputs).all() and np.isfinite(targets).all()):
        raise InputError(f"the {split} arrays hold NaN or infinity.")
    targets = targets.astype(np.int32 if are_classes else np.float32)
    return Arrays(inputs, targets, None if weights is None else checked_weights(weights, split))


def _spec(batch: Batch, num_classes: int | None) -> DataSpec:
    return DataSpec(
        input_shape=batch["inputs"].shape[1:],
        output_shape=(num_classes or math.prod(batch["targets"].shape[1:]),),
        target_kind="classes" if num_classes else "values",
    )
