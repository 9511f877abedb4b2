"""Exact metrics over whole splits: each example counts once, at any batch size."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core import batch_order
from benchharness.datasets.core.splits import Arrays, Batch, Split
from benchharness.hyperparameters.config import Choice
from benchharness.losses import weighted_sum
from benchharness.metrics.protocol import CorpusMetric, OfMeans, WholeSplit
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.runtime.prefetch import prefetched
from benchharness.training.evaluation.batch_statistics import with_statistics
from benchharness.training.evaluation.bundle_call import bundle_of
from benchharness.training.evaluation.corpus import CorpusScorer
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from benchharness.training.step.objective import check_per_example
from benchharness.training.step.state import TrainState, with_shardings
from benchharness.training.steppers.protocol import Stepper
from benchharness.training.workload.dataset_loading import reused
from benchharness.training.workload.description import Workload


@flax.struct.dataclass
class _Measured:
    """One batch's sums: of each metric in `means`, of the batch's `amounts`, and of the weights.

    In `rows`, `whole` has the outputs, targets and weights if a metric needs those of the whole
    split. `corpus` has the rows of each corpus metric and which of them count, until the host
    replaces them by their sums.
    """

    sums: jax.Array
    rows: Tree
    means: tuple[str, ...] = flax.struct.field(pytree_node=False)
    amounts: tuple[str, ...] = flax.struct.field(pytree_node=False)
    of_means: tuple[tuple[str, OfMeans], ...] = flax.struct.field(pytree_node=False)
    whole_split: tuple[tuple[str, WholeSplit], ...] = flax.struct.field(pytree_node=False)
    corpus: tuple[CorpusScorer, ...] = flax.struct.field(pytree_node=False)

    @property
    def names(self) -> list[str]:
        computed = [*dict(self.of_means), *dict(self.whole_split), *(c.name for c in self.corpus)]
        return list(dict.fromkeys([*self.means, *computed, "num_examples"]))


Launched = list[list[tuple[Any, Tree]]]
"""For each split and each model, every batch's sums and rows."""


class Evaluator:
    """Compiles when it is built, so that no report's time includes that."""

    def __init__(self, setup: TrialSetup) -> None:
        workload, training = setup.workload, setup.config.training
        self._splits, self._prefetching = setup.dataset.splits, setup.options.prefetching
        requested = setup.options.eval_batch_size or training.batch_size
        self.examples = _chosen_examples(workload, setup.options, requested)
        """The indices that each split is evaluated on."""
        needed = min(requested, max(map(len, workload.dataset.splits.values())))
        self._batch_size = -(-needed // devices.mesh().size) * devices.mesh().size
        self._on_device: dict[str, list[Tree]] = {}
        self._prefixes = [""] if training.ema_decay is None else ["", "ema_"]
        program = compiler.Program(
            measure_batch,
            workload,
            setup.config.metrics,
            compiler_options=workload.compiler_options,
        )
        model = workload.abstract_model.params, workload.abstract_model.model_state, np.int32(0)
        self.batch_shapes = {
            split: compiler.cached(_batch_shapes, workload, split, self._batch_size)
            for split in self.examples
        }
        self.executables = {
            split: program.compile(*with_shardings(model, workload.layout), *shapes)
            for split, shapes in self.batch_shapes.items()
        }
        self._layouts: dict[str, _Measured] = {
            split: executable.out_info for split, executable in self.executables.items()
        }

    @classmethod
    def of(cls, setup: TrialSetup) -> "Evaluator":
        """Consecutive trials of a study share one, with its batches on the device."""
        key = setup.workload, setup.config.metrics, setup.options
        return reused("evaluator", key, lambda: cls(setup))

    @functools.cached_property
    def columns(self) -> list[str]:
        return [
            f"{split}/{prefix}{name}"
            for split in self.examples
            for prefix in self._prefixes
            for name in self._layouts[split].names
            if not (prefix and name == "num_examples")
        ]

    def __call__(self, state: TrainState, stepper: Stepper) -> dict[str, float]:
        return self.combine(jax.device_get(self.launch_on(state, stepper)))

    def launch_on(
        self,
        state: TrainState,
        stepper: Stepper,
        between_batches: Callable[[], None] = lambda: None,
    ) -> Launched:
        def measure(split: str, model: Tree, batch: Tree) -> Tree:
            measured = self.executables[split](*model, state.step, *batch)
            return measured.sums, measured.rows

        models = models_of(state)
        params = stepper.eval_params(state) if self.examples else None
        if params is not None and int(state.step):
            models[0] = with_statistics(stepper.setup, state, params)
        return self.launch(models, measure, between_batches)

    def launch(
        self,
        models: list[Tree],
        measure: Callable[[str, Tree, Tree], Tree],
        between_batches: Callable[[], None],
    ) -> Launched:
        """Calls `measure(split, model, batch)` for all, and leaves the means on the device."""
        launched = []
        for split in self.examples:
            results: Launched = [[] for _ in models]
            with self._batches(split) as batches:
                for batch in batches:
                    between_batches()
                    for model, collected in zip(models, results, strict=True):
                        collected.append(measure(split, model, batch))
                    for sums, _ in results[0][-2:-1]:  # Limits the batches in flight.
                        sums.block_until_ready()
                        self._count(split, results, -2)  # While the device has the next batch.
            self._count(split, results, -1)
            launched += results
        return launched

    def _count(self, split: str, results: Launched, number: int) -> None:
        """Replaces the corpus metrics' rows in batch `number` by their sums."""
        if not (scorers := self._layouts[split].corpus):
            return
        for collected in results:
            sums, rows = collected[number]
            own, counts = jax.device_get(rows["corpus"])
            counted = [scorer.of_batch(own[scorer.name], counts) for scorer in scorers]
            collected[number] = sums, rows | {"corpus": counted}

    def combine(self, fetched: Launched) -> dict[str, float]:
        values: dict[str, float] = {}
        for (split, prefix), batches in zip(
            itertools.product(self.examples, self._prefixes), fetched, strict=True
        ):
            metrics = _combine(self._layouts[split], batches, len(self.examples[split]))
            values |= {f"{split}/{prefix}{name}": value for name, value in metrics.items()}
        return {column: values[column] for column in self.columns}

    @contextlib.contextmanager
    def _batches(self, split: str) -> Iterator[Iterable[Tree]]:
        examples = self._splits[split]
        read = functools.partial(_read, examples, self.examples[split], self._batch_size)
        numbers = range(-(-len(self.examples[split]) // self._batch_size))
        if isinstance(examples, Arrays):
            if split not in self._on_device:
                self._on_device[split] = devices.from_own_rows([read(n) for n in numbers])
            yield self._on_device[split]
            return
        stream = prefetched(read, devices.from_own_rows, numbers, *self._prefetching)
        with contextlib.closing(stream):
            yield stream


def models_of(state: TrainState) -> list[tuple[Tree, Tree]]:
    """The parameters and model state of the trained model, and of its average if there is one."""
    parts = (state,) if state.average is None else (state, state.average)
    return [(part.params, part.model_state) for part in parts]


def _read(split: Split, indices: np.ndarray, size: int, number: int) -> tuple[Batch, np.ndarray]:
    """A batch and which of its rows count: the last is padded with repeats."""
    positions = np.arange(number * size, (number + 1) * size)[devices.own_rows(size)]
    return split.read(indices[positions % len(indices)], None), positions < len(indices)


def _batch_shapes(workload: Workload, split: str, size: int) -> Tree:
    batch = _read(workload.dataset.splits[split], np.zeros(1, np.int64), size, 0)
    return compiler.abstract(devices.from_own_rows(batch), devices.sharded())


def measure_batch(
    workload: Workload,
    metrics: Choice,
    params: Tree,
    model_state: Tree,
    step: jax.Array,
    stored: Batch,
    counts: jax.Array,
) -> _Measured:
    batch = workload.prepare(stored)
    weights = (batch["weights"].T * counts).T
    bundle, outputs = bundle_of(workload, metrics, params, model_state, batch, step)
    sums, of_means, whole_split, corpus = {}, [], [], {}
    for name, values in bundle.items():
        if isinstance(values, OfMeans):
            of_means.append((name, values))
        elif isinstance(values, CorpusMetric):
            corpus[name] = values
        elif callable(values):
            whole_split.append((name, values))
        else:
            check_per_example(values, weights, f"the metric {name}")
            sums[name] = weighted_sum(values, weights)
    rows: dict[str, Tree] = {}
    if whole_split:
        rows["whole"] = outputs, batch["targets"], weights
    scorers = [CorpusScorer.of(name, metric, len(counts)) for name, metric in corpus.items()]
    if corpus:
        rows["corpus"] = {name: metric.rows for name, metric in corpus.items()}, counts
    amounts = batch.get("amounts", {}) if of_means else {}
    of_means = [(name, metric) for name, metric in of_means if {*metric.names} <= {*sums, *amounts}]
    totals = [*sums.values(), *(weighted_sum(a, weights) for a in amounts.values()), weights.sum()]
    kinds = (*sums,), (*amounts,), (*of_means,), (*whole_split,), (*scorers,)
    return _Measured(jnp.stack(totals), rows, *kinds)


def _combine(layout: _Measured, batches: list[tuple[Any, Tree]], count: int) -> dict[str, float]:
    *sums, weight = np.array([sums for sums, _ in batches], np.float64).sum(0).tolist()
    means = [total / weight if weight else math.nan for total in sums]
    metrics = dict(zip(layout.means + layout.amounts, means, strict=True))
    with np.errstate(all="ignore"):  # The perplexity of a diverging model overflows.
        for name, metric in layout.of_means:
            metrics[name] = float(metric.function(*(np.float64(metrics[n]) for n in metric.names)))
    metrics["num_examples"] = int(weight) if weight.is_integer() else weight
    for index, scorer in enumerate(layout.corpus):
        metrics[scorer.name] = scorer.of_split(rows["corpus"][index] for _, rows in batches)
    parts = [rows.get("whole", ()) for _, rows in batches]
    whole = jax.tree.map(lambda *arrays: np.concatenate(arrays)[:count], *parts)
    return metrics | {name: np.asarray(f(*whole)).item() for name, f in layout.whole_split}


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
    if options.test_num_batches is not None:
        counts["test"] = count("test", options.test_num_batches)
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
