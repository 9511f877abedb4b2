"""Exact metrics over whole splits: each example counts once, at any batch size."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core import batch_order
from benchharness.datasets.core.splits import Arrays, Batch
from benchharness.losses import weighted_sum
from benchharness.metrics import WholeSplit
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.runtime.prefetch import prefetched
from benchharness.training.evaluation.variables import evaluated_variables
from benchharness.training.options import RunOptions
from benchharness.training.step.objective import check_per_example
from benchharness.training.step.state import TrainState
from benchharness.training.workload.description import Workload


@dataclasses.dataclass(frozen=True)
class _Measurer:
    """`run` gives one batch's sums: of each of `means`, then of the weights."""

    run: Any
    means: list[str]
    whole_split: dict[str, WholeSplit]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.means, *self.whole_split, "num_examples"]))

    def combine(self, results: list[Tree], count: int) -> dict[str, float]:
        *sums, weight = np.array([sums for sums, _ in results], np.float64).sum(0).tolist()
        means = [total / weight if weight else math.nan for total in sums]
        metrics = dict(zip(self.means, means, strict=True))
        metrics["num_examples"] = int(weight) if weight.is_integer() else weight
        if self.whole_split:
            parts = zip(*(rows for _, rows in results), strict=True)
            whole = [np.concatenate(part)[:count] for part in parts]
            for name, compute in self.whole_split.items():
                metrics[name] = np.asarray(compute(*whole)).item()
        return metrics


class Evaluator:
    def __init__(self, workload: Workload, options: RunOptions) -> None:
        self._workload, self._options = workload, options
        requested = options.eval_batch_size or workload.config.training.batch_size
        self._indices = _chosen_examples(workload, options, requested)
        needed = min(requested, max(map(len, workload.dataset.splits.values())))
        self._batch_size = -(-needed // devices.mesh().size) * devices.mesh().size
        self._on_device: dict[str, list[Tree]] = {}
        self._prefixes = ["", *["ema_"] * (workload.config.training.ema_decay is not None)]
        self._measurers = {split: self._measurer_for(split) for split in self._indices}

    @property
    def columns(self) -> list[str]:
        return [
            f"{split}/{prefix}{name}"
            for split in self._indices
            for prefix in self._prefixes
            for name in self._measurers[split].names
            if not (prefix and name == "num_examples")
        ]

    def __call__(
        self, state: TrainState, between_batches: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        if not self._indices:
            return {}
        models = [evaluated_variables(self._workload, state)]
        if state.average is not None:
            models.append((state.average.params, state.average.model_state))
        values: dict[str, float] = {}
        for split, indices in self._indices.items():
            measurer = self._measurers[split]
            results: list[list[Tree]] = [[] for _ in models]
            with self._batches(split) as batches:
                for batch in batches:
                    between_batches()
                    for model, collected in zip(models, results, strict=True):
                        collected.append(measurer.run(*model, state.step, *batch))
                    jax.block_until_ready(results[0][-2:-1])  # Bounds the batches in flight.
            for prefix, collected in zip(self._prefixes, results, strict=True):
                metrics = measurer.combine(jax.device_get(collected), len(indices))
                values |= {f"{split}/{prefix}{name}": value for name, value in metrics.items()}
        return {column: values[column] for column in self.columns}

    @contextlib.contextmanager
    def _batches(self, split: str) -> Iterator[Iterable[Tree]]:
        read = functools.partial(self._read, split)
        numbers = range(-(-len(self._indices[split]) // self._batch_size))
        if isinstance(self._workload.dataset.splits[split], Arrays):
            if split not in self._on_device:
                self._on_device[split] = devices.from_own_rows([read(n) for n in numbers])
            yield self._on_device[split]
            return
        stream = prefetched(read, devices.from_own_rows, numbers, self._options)
        with contextlib.closing(stream):
            yield stream

    def _read(self, split: str, number: int) -> tuple[Batch, np.ndarray]:
        """A batch and which of its rows count: the last is filled up with repeats."""
        indices, size = self._indices[split], self._batch_size
        positions = np.arange(number * size, (number + 1) * size)[devices.own_rows(size)]
        stored = self._workload.dataset.splits[split].read(indices[positions % len(indices)], None)
        return stored, positions < len(indices)

    def _measurer_for(self, split: str) -> _Measurer:
        """Splits share one, unless their examples have different shapes."""
        workload = self._workload
        shapes = compiler.shapes(workload.dataset.splits[split].read(np.zeros(1, np.int64), None))
        key = "evaluation", compiler.identity(workload.config.metrics), self._batch_size, shapes
        return workload.shared(key, lambda: self._compile(split))

    def _compile(self, split: str) -> _Measurer:
        workload = self._workload
        means: list[str] = []
        whole_split: dict[str, WholeSplit] = {}

        def measure(
            params: Tree, model_state: Tree, step: jax.Array, stored: Batch, counts: jax.Array
        ) -> Tree:
            batch = workload.prepare(stored)
            weights = (batch["weights"].T * counts).T
            outputs, _ = workload.network.apply(params, model_state, batch["inputs"], step)
            sums = []
            for name, values in workload.config.metrics(outputs, batch["targets"]).items():
                if callable(values):
                    whole_split[name] = values
                    continue
                check_per_example(values, weights, f"the metric {name}")
                means.append(name)
                sums.append(weighted_sum(values, weights))
            rows = (outputs, batch["targets"], weights) if whole_split else ()
            return jnp.stack([*sums, weights.sum()]), rows

        variables = workload.outline.params, workload.outline.model_state, np.int32(0)
        batch = devices.from_own_rows(self._read(split, 0))
        run = workload.compile(measure, *compiler.abstract(variables, devices.replicated()), *batch)
        return _Measurer(run, means, whole_split)


def _chosen_examples(
    workload: Workload, options: RunOptions, batch_size: int
) -> dict[str, np.ndarray]:
    """Which examples each split is evaluated on: all, or a fixed sample."""
    sizes = {name: len(split) for name, split in workload.dataset.splits.items()}

    def count(split: str, num_batches: int | None) -> int:
        size = sizes.get(split, 0)
        return size if num_batches is None else min(num_batches * batch_size, size)

    counts = {"train": count("train", options.eval_train_num_batches)}
    counts |= {split: count(split, options.eval_num_batches) for split in ("valid", "test")}
    if options.eval_train_num_batches is None:
        held_out = counts["valid"] if "valid" in sizes else count("train", options.eval_num_batches)
        counts["train"] = min(counts["train"], held_out)
    return {
        split: np.arange(n)
        if n == sizes[split]
        else batch_order.fixed_shuffle(np.arange(n), sizes[split])
        for split, n in counts.items()
        if n
    }
