"""A split is examples that can be read in any order: arrays in memory, or a stream."""

import abc
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from benchharness.datasets.core.batch_order import fixed_shuffle
from benchharness.datasets.core.copies import has_copies, row_hashes, split_with_copies
from benchharness.errors import InputError
from benchharness.params.paths import Tree

Batch = dict[str, Any]
"""`inputs` and `targets` (arrays, or dicts of them) and `weights`, with examples on the first axis.

`weights` has the leading axes of the loss: one for each example, token or label. In evaluation
there may be `amounts`, a dict of arrays in the shape of `weights`, such as the `bytes` of each
token. A metric can depend on their means: see `metrics.protocol.OfMeans`.
"""


def count_examples(batch: Batch) -> int:
    return len(jax.tree.leaves(batch["targets"])[0])


def as_arrays(value: Any) -> Tree:
    """Only a dict is a tree here: a list is one array."""
    if isinstance(value, Mapping):
        return {key: as_arrays(inner) for key, inner in value.items()}
    return np.asarray(value)


class Split(abc.ABC):
    """Without `training_arrays` it is streamed: threads call `read` ahead of the step."""

    @property
    def training_arrays(self) -> Batch | None:
        """All examples as training reads them, if they are to be kept on the device."""
        return None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        """The examples at `indices`, in NumPy; without `weights`, each weighs 1.

        In training, `np.random.default_rng(seeds[i])` is all the randomness that example `i` may
        use. In evaluation, `seeds` is None. Shapes may depend only on `len(indices)` and on
        whether `seeds` is None.
        """

    def fingerprint(self) -> str:
        """Changes when the data does, but not when it moves. By default, from a sample."""
        sample = np.unique(np.linspace(0, len(self) - 1, 16).astype(np.int64))
        return f"{len(self)}:{checksum(self.read(sample, None))}"

    def part(self, start: int, stop: int) -> "Split":
        """Positions `start` to `stop` of a fixed shuffle, so that sorted data is sampled evenly."""
        return _Part(self, start, stop)

    def take(self, indices: np.ndarray) -> "Split":
        return _Taken(self, indices)

    def example_hashes(self) -> np.ndarray | None:
        """Equal for equal examples. None if that would mean reading all of a stream."""
        return None


class Arrays(Split):
    """Examples that fit in memory. The whole training split is kept on the device."""

    def __init__(self, inputs: Tree, targets: Tree, weights: np.ndarray | None = None):
        self.arrays: Batch = {"inputs": inputs, "targets": targets}
        if weights is not None:
            self.arrays["weights"] = weights
        lengths = sorted({len(array) for array in jax.tree.leaves(self.arrays)})
        if len(lengths) > 1:
            raise InputError(f"inputs and targets differ in their number of examples: {lengths}.")

    @property
    def training_arrays(self) -> Batch:
        return self.arrays

    def __len__(self) -> int:
        return count_examples(self.arrays)

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        return jax.tree.map(lambda array: array[indices], self.arrays)

    def fingerprint(self) -> str:
        return f"{len(self)}:{checksum(self.arrays)}"

    def part(self, start: int, stop: int) -> "Arrays":
        return self.take(fixed_shuffle(np.arange(start, stop), len(self)))

    def take(self, indices: np.ndarray) -> "Arrays":
        return Arrays(**self.read(indices, None))

    def example_hashes(self) -> np.ndarray:
        return row_hashes(jax.tree.leaves([self.arrays["inputs"], self.arrays["targets"]]))


class Source(Protocol):
    """Anything with random access, as in Grain and PyTorch."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Transform = Callable[[Any, np.random.Generator | None], tuple[Any, ...]]
"""Turns a record into (inputs, target) and perhaps weights. The generator is None in evaluation."""


class Records(Split):
    """Streams a source one record at a time. With `num_classes`, it checks each label."""

    def __init__(
        self,
        source: Source,
        transform: Transform | None = None,
        num_classes: int | None = None,
        name: str = "the source",
    ) -> None:
        self.source = source
        self.transform = transform
        self._num_classes, self._name = num_classes, name

    def __len__(self) -> int:
        return len(self.source)

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        examples = []
        for position, index in enumerate(indices.tolist()):
            record = self.source[index]
            if self.transform:
                rng = None if seeds is None else np.random.default_rng(seeds[position])
                record = self.transform(record, rng)
            examples.append(self._example(record, index))
        try:
            batch = jax.tree.map(lambda *arrays: np.stack(arrays), *examples)
        except ValueError:
            shapes = {str(jax.tree.map(np.shape, example)) for example in examples}
            two = " and ".join(sorted(shapes)[:2])
            raise InputError(
                f"the examples of {self._name} differ in shape: {two}. Pad them to one size."
            ) from None
        if self._num_classes:
            check_weighted_labels(batch, self._num_classes, self._name, indices)
        return batch

    def _example(self, record: Any, index: int) -> Batch:
        inputs, target, *weights = record
        if len(weights) > 1:
            raise InputError(
                f"example {index} of {self._name} has {len(weights) + 2} parts. It must be "
                "(inputs, target) or (inputs, target, weights)."
            )
        example = {"inputs": inputs, "targets": as_arrays(target)}
        if weights:
            example["weights"] = checked_weights(weights[0], f"example {index} of {self._name}")
        return example


def checked_weights(given: Any, where: str) -> np.ndarray:
    weights = np.asarray(given)
    if weights.dtype.kind not in "iubf" or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"the weights of {where} must be finite numbers of at least 0.")
    return weights.astype(np.float32)


class _Part(Split):
    def __init__(self, whole: Split, start: int, stop: int) -> None:
        self.whole, self._start, self._stop = whole, start, stop

    def __len__(self) -> int:
        return self._stop - self._start

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        return self.whole.read(fixed_shuffle(indices + self._start, len(self.whole)), seeds)

    def fingerprint(self) -> str:
        return f"{self.whole.fingerprint()}[{self._start}:{self._stop}]"

    def example_hashes(self) -> np.ndarray | None:
        if (hashes := self.whole.example_hashes()) is None:
            return None
        return hashes[fixed_shuffle(np.arange(self._start, self._stop), len(self.whole))]


class _Taken(Split):
    def __init__(self, whole: Split, indices: np.ndarray) -> None:
        self.whole, self._indices = whole, indices

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        return self.whole.read(self._indices[indices], seeds)

    def fingerprint(self) -> str:
        return f"{self.whole.fingerprint()}[{checksum(self._indices)}]"


def whole_of(split: Split) -> Split:
    """The streamed split that `split` is a part of, or else `split` itself."""
    return whole_of(split.whole) if isinstance(split, _Part | _Taken) else split


def hold_out_tenths(splits: dict[str, Split]) -> dict[str, Split]:
    """Takes a fixed tenth of `train` for each of `valid` and `test` that is missing.

    Equal examples stay together, if the split can tell them.
    """
    missing = [name for name in ("valid", "test") if name not in splits]
    if not missing or "train" not in splits:
        return splits
    whole = splits["train"]
    if (hashes := whole.example_hashes()) is not None and has_copies(hashes):
        rows = split_with_copies(hashes, functools.partial(random_tenths, held_out=missing))
        return splits | {name: whole.take(indices) for name, indices in rows.items()}
    return splits | {name: whole.part(*ends) for name, ends in _tenths(len(whole), missing).items()}


def random_tenths(
    indices: np.ndarray, held_out: Sequence[str] = ("valid", "test")
) -> dict[str, np.ndarray]:
    """Divides `indices` as `hold_out_tenths` divides examples."""
    order = indices[fixed_shuffle(np.arange(len(indices)), len(indices))]
    return {name: order[slice(*ends)] for name, ends in _tenths(len(order), held_out).items()}


def _tenths(count: int, held_out: Sequence[str]) -> dict[str, tuple[int, int]]:
    tenth = max(count // 10, 1)
    end = count - tenth * len(held_out)
    if end < 1:
        raise InputError(f"{count} examples are too few to hold out {' and '.join(held_out)}.")
    ends = {name: (end + i * tenth, end + (i + 1) * tenth) for i, name in enumerate(held_out)}
    return {"train": (0, end)} | ends


def stratified_tenths(indices: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Each split's rows. A class of three or more gives a tenth, at least one, to each held out."""
    order = indices[fixed_shuffle(np.arange(len(indices)), len(indices))]
    split_of = np.zeros(len(order), np.int8)
    for label in np.unique(labels):
        positions = np.flatnonzero(labels[order] == label)
        tenth = max(round(len(positions) / 10), 1) if len(positions) >= 3 else 0
        split_of[positions[:tenth]], split_of[positions[tenth : 2 * tenth]] = 1, 2
    if not split_of.any():
        raise InputError("stratify needs a class with three examples or more.")
    return {name: order[split_of == n] for n, name in enumerate(("train", "valid", "test"))}


def check_weighted_labels(
    batch: Batch, num_classes: int, where: str, indices: np.ndarray | None = None
) -> None:
    """Padding, which has the weight 0, may have any label. Only its own loss can judge a dict."""
    if isinstance(targets := batch["targets"], Mapping):
        return
    weights = batch.get("weights")
    if weights is not None and weights.shape == targets.shape[: weights.ndim]:
        targets = (targets.T * (weights.T > 0)).T
    check_labels(targets, num_classes, where, indices)


def check_labels(
    targets: np.ndarray, num_classes: int, where: str, indices: np.ndarray | None = None
) -> None:
    """Refuses labels that name no class. Rows of probabilities, and one output, are not labels."""
    is_float = targets.dtype.kind == "f"
    if targets.dtype.kind not in "iuf" or num_classes == 1 or (is_float and targets.ndim > 1):
        return
    is_class = (targets >= 0) & (targets < num_classes)
    if is_float:
        is_class &= targets == np.floor(targets)
    if is_class.all():
        return
    place = tuple(np.argwhere(~is_class)[0])
    raise InputError(
        f"example {place[0] if indices is None else indices[place[0]]} of {where} has the label "
        f"{targets[place]}, but {num_classes} classes count from 0 to {num_classes - 1}. Renumber "
        "the labels, or correct num_classes."
    )


def checksum(tree: Tree) -> str:
    """A CRC of the shapes and bytes of the arrays in `tree`."""
    crc = 0
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(leaf)
        crc = zlib.crc32(
            array.reshape(-1).view(np.uint8).data, zlib.crc32(b"%a" % (array.shape,), crc)
        )
    return f"{crc:08x}"
