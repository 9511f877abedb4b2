"""The problem that a trial solves: its model, data and loss, checked against each other."""

import dataclasses
import functools
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchharness.datasets.core import batch_order
from benchharness.datasets.core.dataset import Dataset
from benchharness.datasets.core.splits import Batch, Split, count_examples
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice, Config
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.params.paths import Tree
from benchharness.params.roles import Roles
from benchharness.runtime import compiler, devices
from benchharness.runtime.jaxprs import uses
from benchharness.runtime.layout import Layout
from benchharness.training.workload.network import Network
from benchharness.training.workload.roles import ModelRoles, find_roles, with_paths_for_roles
from benchharness.training.workload.scaling import MupScaling, find_scaling
from benchharness.training.workload.teacher import Teacher
from benchharness.training.workload.traced_hparams import static_training


@dataclasses.dataclass(frozen=True)
class AbstractModel:
    """What tracing the model shows, without running it."""

    params: Tree
    model_state: Tree
    has_convolution: bool
    has_tree_outputs: bool


@dataclasses.dataclass(frozen=True)
class Workload(compiler.Keyed):
    """Equal workloads share compiled programs, so it holds no seed, rate or traced hparam.

    Attributes:
        contents: Identifies the data and the teacher's weights, which the hparams alone do not.
    """

    model: Choice
    dataset_choice: Choice
    loss: Choice
    training: TrainingHparams
    has_cpu_layers: bool
    contents: Hashable
    layout: Layout
    dataset: Dataset = dataclasses.field(compare=False)

    @classmethod
    def of(cls, config: Config, dataset: Dataset, has_cpu_layers: bool = True) -> "Workload":
        if dataset.spec.target_kind == "values" and config.loss.name == "cross_entropy":
            raise InputError(
                f"cross_entropy needs classes, but the dataset {config.dataset.name} has real "
                "values. Pass --loss=mean_squared_error --metrics=regression_metrics."
            )
        # A teacher's weights are compiled in, and its path may hold others by the next trial.
        teacher = object() if config.training.teacher_checkpoint else None
        contents = dataset.spec, dataset.fingerprint, teacher
        choices = config.model, config.dataset, config.loss
        training, layout = static_training(config), Layout.of(config.training.param_shards)
        return cls(*choices, training, has_cpu_layers, contents, layout, dataset)

    @functools.cached_property
    def module(self) -> nn.Module:
        module = self.model(self.dataset.spec)
        if not isinstance(module, nn.Module):
            raise InputError(
                f"the model {self.model.name} returned a {type(module).__name__}. It must return "
                "a Linen module; wrap an NNX one with flax.nnx.bridge.to_linen."
            )
        return module

    @functools.cached_property
    def model_roles(self) -> ModelRoles:
        return compiler.cached(_find_roles, self)

    @property
    def roles(self) -> Roles:
        return self.model_roles.traced

    @functools.cached_property
    def network(self) -> Network:
        training = with_paths_for_roles(self.training, lambda: self.roles)
        return Network(self.module, training, self.has_cpu_layers, self.scaling.multipliers)

    @functools.cached_property
    def scaling(self) -> MupScaling:
        if self.training.parameterization == "standard":
            return MupScaling()
        scaling = compiler.cached(_find_scaling, self)
        for doubt in scaling.doubts:
            warnings.warn(doubt)
        return scaling

    @functools.cached_property
    def abstract_model(self) -> AbstractModel:
        return compiler.cached(_trace_model, self)

    @functools.cached_property
    def teacher(self) -> Teacher | None:
        """Read on first use, so that a student can be evaluated without it."""
        if (path := self.training.teacher_checkpoint) is None:
            return None
        if not self.has_aligned_targets:
            raise InputError(
                "teacher_checkpoint needs one array of outputs with a target for each, but here "
                "they are dicts or sequences."
            )
        return Teacher.load(path, self.dataset.spec, self.abstract_inputs)

    @property
    def train_split(self) -> Split:
        if "train" not in self.dataset.splits:
            raise InputError(
                f"the dataset {self.dataset_choice.name} has no training split here. "
                "With --num_train_steps=0 it can still be evaluated."
            )
        return self.dataset.splits["train"]

    @functools.cached_property
    def example(self) -> Batch:
        """A stored batch of one example, for its shapes: those of training, if there is any."""
        return self.examples(1)

    def examples(self, count: int) -> Batch:
        name, split = next(iter(self.dataset.splits.items()))
        seeds = batch_order.example_seeds(0, 0, count) if name == "train" else None
        return split.read(np.zeros(count, np.int64), seeds)

    @property
    def abstract_inputs(self) -> Tree:
        return jax.eval_shape(self.prepare, self.example)["inputs"]

    @functools.cached_property
    def has_aligned_targets(self) -> bool:
        """Whether the targets can be replaced by an array in the shape of the outputs."""
        if self.dataset.spec.target_kind == "sequences" or self.abstract_model.has_tree_outputs:
            return False
        return not isinstance(jax.eval_shape(self.prepare, self.example)["targets"], Mapping)

    @property
    def loops_are_slow(self) -> bool:
        """On CPU, XLA takes a far slower path for a convolution's gradient inside a loop."""
        return self.abstract_model.has_convolution and devices.platform() == "cpu"

    @property
    def compiler_options(self) -> dict[str, Any]:
        has_batch_norm = "batch_stats" in self.abstract_model.model_state
        return devices.compiler_options(self.training.deterministic, has_batch_norm)

    def prepare(self, stored: Batch) -> Batch:
        """A stored batch as the model sees it in evaluation."""
        batch = self.dataset.prepare(stored) if self.dataset.prepare else stored
        weights = batch.get("weights", jnp.ones(count_examples(batch)))
        return batch | {"weights": weights.astype(jnp.float32)}


def _find_roles(workload: Workload) -> ModelRoles:
    return find_roles(workload.module, workload.abstract_inputs, workload.training.param_roles)


def _find_scaling(workload: Workload) -> MupScaling:
    # With one example and one head, `@` drops the batch axes by which attention is recognized.
    inputs = jax.eval_shape(workload.prepare, workload.examples(2))["inputs"]
    return find_scaling(workload.model, workload.training, workload.dataset.spec, inputs)


def _trace_model(workload: Workload) -> AbstractModel:
    network, inputs, spec = workload.network, workload.abstract_inputs, workload.dataset.spec
    params, model_state = jax.eval_shape(lambda x: network.init(jax.random.key(0), x), inputs)
    traced, outputs = jax.make_jaxpr(
        lambda p, state, x: network.apply(p, state, x, 0)[0], return_shape=True
    )(params, model_state, inputs)
    is_tree = not isinstance(outputs, jax.ShapeDtypeStruct)
    if not is_tree and outputs.shape[-1:] != (spec.num_outputs,):
        raise InputError(
            f"the model {workload.model.name} gives outputs of shape {outputs.shape[1:]}, "
            f"but {workload.dataset_choice.name} needs {spec.output_shape}."
        )
    return AbstractModel(params, model_state, uses(traced.jaxpr, "conv_general_dilated"), is_tree)
