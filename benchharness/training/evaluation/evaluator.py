"""Exact metrics over whole splits: each example counts once, at any batch size."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core import batch_order
from benchharness.datasets.core.splits import Arrays, Batch, Split
from benchharness.hyperparameters.config import Choice
from benchharness.losses import weighted_sum
from benchharness.metrics import WholeSplit
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.runtime.prefetch import prefetched
from benchharness.training.evaluation.batch_statistics import with_statistics
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from benchharness.training.step.objective import check_per_example
from benchharness.training.step.state import TrainState
from benchharness.training.steppers.protocol import Stepper
from benchharness.training.workload.description import Workload


@flax.struct.dataclass
class _Measured:
    """One batch's sums: of each metric in `means`, then of the weights.

    `rows` has the outputs, targets and weights if a metric needs those of the whole split.
    """

    sums: jax.Array
    rows: Tree
    means: tuple[str, ...] = flax.struct.field(pytree_node=False)
    whole_split: tuple[tuple[str, WholeSplit], ...] = flax.struct.field(pytree_node=False)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.means, *dict(self.whole_split), "num_examples"]))


class Evaluator:
    """Compiles when it is built, so that no report's time includes that."""

    def __init__(self, setup: TrialSetup) -> None:
        self._setup, workload, training = setup, setup.workload, setup.config.training
        requested = setup.options.eval_batch_size or training.batch_size
        self._indices = _chosen_examples(workload, setup.options, requested)
        needed = min(requested, max(map(len, workload.dataset.splits.values())))
        self._batch_size = -(-needed // devices.mesh().size) * devices.mesh().size
        self._on_device: dict[str, list[Tree]] = {}
        self._prefixes = [""] if training.ema_decay is None else ["", "ema_"]
        program = compiler.Program(
            _measure, workload, setup.config.metrics, compiler_options=workload.compiler_options
        )
        model = workload.abstract_model.params, workload.abstract_model.model_state, np.int32(0)
        self.executables = {
            split: program.compile(
                *compiler.abstract(model, devices.replicated()),
                *compiler.cached(_batch_shapes, workload, split, self._batch_size),
            )
            for split in self._indices
        }

    @property
    def examples(self) -> dict[str, np.ndarray]:
        """The indices that each split is evaluated on."""
        return self._indices

    @functools.cached_property
    def columns(self) -> list[str]:
        return [
            f"{split}/{prefix}{name}"
            for split in self._indices
            for prefix in self._prefixes
            for name in self.executables[split].out_info.names
            if not (prefix and name == "num_examples")
        ]

    def __call__(
        self,
        state: TrainState,
        stepper: Stepper,
        between_batches: Callable[[], None] = lambda: None,
    ) -> dict[str, float]:
        if not self._indices:
            return {}
        models = [(state.params, state.model_state)]
        if (params := stepper.eval_params(state)) is not None and int(state.step):
            models = [with_statistics(self._setup, state, params)]
        if state.average is not None:
            models.append((state.average.params, state.average.model_state))
        values: dict[str, float] = {}
        for split, indices in self._indices.items():
            results: list[list[Tree]] = [[] for _ in models]
            with self._batches(split) as batches:
                for batch in batches:
                    between_batches()
                    for model, collected in zip(models, results, strict=True):
                        collected.append(self.executables[split](*model, state.step, *batch))
                    jax.block_until_ready(results[0][-2:-1])  # Limits the batches in flight.
            for prefix, collected in zip(self._prefixes, results, strict=True):
                metrics = _combine(jax.device_get(collected), len(indices))
                values |= {f"{split}/{prefix}{name}": value for name, value in metrics.items()}
        return {column: values[column] for column in self.columns}

    @contextlib.contextmanager
    def _batches(self, split: str) -> Iterator[Iterable[Tree]]:
        examples = self._setup.dataset.splits[split]
        read = functools.partial(_read, examples, self._indices[split], self._batch_size)
        numbers = range(-(-len(self._indices[split]) // self._batch_size))
        if isinstance(examples, Arrays):
            if split not in self._on_device:
                self._on_device[split] = devices.from_own_rows([read(n) for n in numbers])
            yield self._on_device[split]
            return
        stream = prefetched(read, devices.from_own_rows, numbers, *self._setup.options.prefetching)
        with contextlib.closing(stream):
            yield stream


def _read(split: Split, indices: np.ndarray, size: int, number: int) -> tuple[Batch, np.ndarray]:
    """A batch and which of its rows count: the last is padded with repeats."""
    positions = np.arange(number * size, (number + 1) * size)[devices.own_rows(size)]
    return split.read(indices[positions % len(indices)], None), positions < len(indices)


def _batch_shapes(workload: Workload, split: str, size: int) -> Tree:
    batch = _read(workload.dataset.splits[split], np.zeros(1, np.int64), size, 0)
    return compiler.abstract(devices.from_own_rows(batch), devices.sharded())


def _measure(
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
    outputs, _ = workload.network.apply(params, model_state, batch["inputs"], step)
    sums, whole_split = {}, []
    for name, values in metrics(outputs, batch["targets"]).items():
        if callable(values):
            whole_split.append((name, values))
        else:
            check_per_example(values, weights, f"the metric {name}")
            sums[name] = weighted_sum(values, weights)
    rows = (outputs, batch["targets"], weights) if whole_split else ()
    return _Measured(jnp.stack([*sums.values(), weights.sum()]), rows, (*sums,), (*whole_split,))


def _combine(batches: list[_Measured], count: int) -> dict[str, float]:
    *sums, weight = np.array([batch.sums for batch in batches], np.float64).sum(0).tolist()
    means = [total / weight if weight else math.nan for total in sums]
    metrics = dict(zip(batches[0].means, means, strict=True))
    metrics["num_examples"] = int(weight) if weight.is_integer() else weight
    parts = zip(*(batch.rows for batch in batches), strict=True)
    rows = [np.concatenate(part)[:count] for part in parts]
    return metrics | {name: np.asarray(f(*rows)).item() for name, f in batches[0].whole_split}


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
