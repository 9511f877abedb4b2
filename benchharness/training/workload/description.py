"""The model, data and objective that a config describes, checked against each other."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core import batch_order
from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.splits import Batch, Split
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Config
from benchharness.params.paths import Tree
from benchharness.runtime import compiler, devices
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.objective import Objective
from benchharness.training.workload.network import Network
from benchharness.training.workload.teacher import Teacher

T = TypeVar("T")

_reusable_datasets: list[dict[Hashable, Dataset]] = []


@contextlib.contextmanager
def reusing_datasets() -> Iterator[None]:
    """Inside, trials in a row that have the same data load it once."""
    _reusable_datasets.append({})
    try:
        yield
    finally:
        _reusable_datasets.pop()


def load_dataset(config: Config, location: Location) -> Dataset:
    last = _reusable_datasets[-1] if _reusable_datasets else {}
    key = compiler.identity(config.dataset), config.sizes, location
    if key not in last:
        last.clear()
        dataset = config.dataset(location)
        if not isinstance(dataset, Dataset):
            raise InputError(
                f"the dataset {config.dataset.name} returned a {type(dataset).__name__}. It must "
                "return a Dataset: see Dataset.from_arrays."
            )
        last[key] = dataset.limited_to(config.sizes)
    return last[key]


@dataclasses.dataclass(frozen=True)
class Outline:
    """What tracing the model shows, without running it."""

    params: Tree
    model_state: Tree
    has_convolution: bool


class Workload:
    def __init__(self, config: Config, dataset: Dataset, has_cpu_layers: bool = True) -> None:
        self.config = config
        self.dataset = dataset
        self.seed = np.uint32(config.training.rng_seed)
        module = config.model(dataset.spec)
        if not isinstance(module, nn.Module):
            raise InputError(
                f"the model {config.model.name} returned a {type(module).__name__}. It must return "
                "a Linen module; wrap an NNX one with flax.nnx.bridge.to_linen."
            )
        if dataset.spec.target_kind == "values" and config.loss.name == "cross_entropy":
            raise InputError(
                f"cross_entropy needs classes, but the dataset {config.dataset.name} has real "
                "values. Pass --loss=mean_squared_error --metrics=regression_metrics."
            )
        self.network = Network(module, config.training, has_cpu_layers)
        static = compiler.static_part(config)
        choices = map(compiler.identity, (config.model, config.dataset, config.loss))
        # A teacher is compiled in, and its path may hold another by the next trial.
        unshared = config.training.teacher_checkpoint and object()
        data = dataset.spec, dataset.fingerprint
        self._key = *choices, repr(static.training), data, unshared, has_cpu_layers
        self.optimizer_key = compiler.identity(static.optimizer)
        self.floats = compiler.floats_of(config)
        self.outline = self.shared("outline", self._trace_outline)

    def objective(self, floats: compiler.Floats | None = None) -> Objective:
        """Inside a shared executable, pass the traced `floats`: the next trial has others."""
        config = compiler.with_floats(self.config, floats) if floats else self.config
        spec = self.dataset.spec
        return Objective(self.network, config.loss, spec, config.training, self.teacher)

    @functools.cached_property
    def teacher(self) -> Teacher | None:
        """Read on first use, so that a student can be evaluated without it."""
        if (path := self.config.training.teacher_checkpoint) is None:
            return None
        inputs = jax.eval_shape(self.prepare, self.example)["inputs"]
        return Teacher.load(path, self.dataset.spec, inputs)

    @property
    def loops_are_slow(self) -> bool:
        """On CPU, XLA takes a far slower path for a convolution's gradient inside a loop."""
        return self.outline.has_convolution and jax.default_backend() == "cpu"

    @property
    def train_split(self) -> Split:
        if "train" not in self.dataset.splits:
            raise InputError(
                f"the dataset {self.config.dataset.name} has no training split here. "
                "With --num_train_steps=0 it can still be evaluated."
            )
        return self.dataset.splits["train"]

    def read_training_batch(self, number: int, rows: slice = slice(None)) -> Batch:
        """`rows` of the trial's `number`th batch, as stored. A step may take several batches."""
        seed, size = int(self.seed), self.config.training.batch_size
        indices = batch_order.training_indices(seed, number * size, size, len(self.train_split))
        seeds = batch_order.example_seeds(seed, number * size, size)
        return self.train_split.read(indices[rows], seeds[rows])

    def prepare(self, stored: Batch) -> Batch:
        """A batch as the model sees it in evaluation."""
        batch = self.dataset.prepare(stored) if self.dataset.prepare else stored
        weights = batch.get("weights", jnp.ones(len(batch["targets"])))
        return batch | {"weights": weights.astype(jnp.float32)}

    def prepare_for_training(self, stored: Batch, seed: Tree, step: Tree, part: Tree = 0) -> Batch:
        """Batch `part` of `step`, as the model sees it."""
        batch = self.prepare(stored)
        if self.dataset.augment is None:
            return batch
        return self.dataset.augment(batch, key_for(Purpose.AUGMENTATION, seed, step, part))

    def shared(self, depends_on: Hashable, build: Callable[[], T]) -> T:
        """`build()`, once for all trials with this workload and the same `depends_on`."""
        return compiler.shared((self._key, depends_on), build)

    def compile(self, function: Callable[..., Any], *arguments: Any, **jit_options: Any) -> Any:
        """An executable for the mesh, for arguments of these shapes and shardings."""
        jit_options["compiler_options"] = devices.compiler_options(
            self.config.training.deterministic, "batch_stats" in self.outline.model_state
        )
        jit_options.setdefault("out_shardings", devices.replicated())
        with jax.set_mesh(devices.mesh()):
            return jax.jit(function, **jit_options).lower(*arguments).compile()

    def run_shared(
        self, depends_on: Hashable, function: Callable[..., T], *arguments: Any, **jit_options: Any
    ) -> T:
        """Calls `function` compiled. All that differs between trials must be in `arguments`."""
        key = depends_on, compiler.shapes(arguments)
        return self.shared(key, lambda: self.compile(function, *arguments, **jit_options))(
            *arguments
        )

    @functools.cached_property
    def example(self) -> Batch:
        """One stored example, as a batch, for its shapes: those of training, if there is any."""
        name, split = next(iter(self.dataset.splits.items()))
        seeds = batch_order.example_seeds(0, 0, 1) if name == "train" else None
        return split.read(np.zeros(1, np.int64), seeds)

    def init(self, seed: Tree, stored: Batch) -> tuple[Tree, Tree]:
        return self.network.init(key_for(Purpose.PARAMETERS, seed), self.prepare(stored)["inputs"])

    def _trace_outline(self) -> Outline:
        def forward(params: Tree, model_state: Tree, stored: Batch) -> jax.Array:
            return self.network.apply(params, model_state, self.prepare(stored)["inputs"], 0)[0]

        variables = jax.eval_shape(self.init, self.seed, self.example)
        traced, outputs = jax.make_jaxpr(forward, return_shape=True)(*variables, self.example)
        if outputs.shape[-1:] != (self.dataset.spec.num_outputs,):
            raise InputError(
                f"the model {self.config.model.name} gives outputs of shape {outputs.shape[1:]}, "
                f"but {self.config.dataset.name} needs {self.dataset.spec.output_shape}."
            )
        return Outline(variables[0], variables[1], _has_convolution(traced.jaxpr))


def _has_convolution(jaxpr: jax.extend.core.Jaxpr) -> bool:
    return any(
        equation.primitive.name == "conv_general_dilated"
        or any(map(_has_convolution, jax.extend.core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
