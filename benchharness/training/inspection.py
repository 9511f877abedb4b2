"""The cost and the parameters of a config's model, found by tracing it."""

from typing import Any

import jax
import jax.numpy as jnp
import pandas as pd

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.known_specs import stand_in
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Config
from benchharness.models.parts.dot_product import unfused
from benchharness.mup.ratios import Ratios
from benchharness.mup.rules import optimizer_factors
from benchharness.optimizers.core.assembly import group_names
from benchharness.optimizers.core.factors import Factors
from benchharness.quantization.cost import products_in, summarize
from benchharness.runtime import devices, gpu_memory
from benchharness.runtime.absent_devices import absent_devices, find_gpu
from benchharness.training.initial_state import state_template
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from benchharness.training.steppers.compiled import compile_step
from benchharness.training.trial.memory import bytes_of, needed_by
from benchharness.training.workload.dataset_loading import load_dataset
from benchharness.training.workload.description import Workload
from benchharness.training.workload.roles import warn_of_doubts


def model_cost(config: Config, location: Location) -> dict[str, int | float]:
    """The cost of one example in evaluation mode. Published datasets need not be on the disk."""
    dataset = _dataset(config, location)
    config = config.with_training(param_shards=1, remat="none")
    # The CPU's faster layers skip some multiplications and add others.
    workload = Workload.of(config, dataset, has_cpu_layers=False)
    params, model_state = workload.abstract_model.params, workload.abstract_model.model_state
    inputs = workload.abstract_inputs
    with unfused():
        traced = jax.make_jaxpr(workload.network.apply)(params, model_state, inputs, jnp.int32(0))
    return summarize(
        list(products_in(traced.jaxpr)), params, workload.network.training.quantization
    )


def device_cost(config: Config, location: Location, device: str, count: int) -> dict[str, Any]:
    """The memory of a training step on `count` absent devices, by the compiler's own account."""
    gpu = find_gpu(device)
    # From JAX 0.12 on, compiling cuDNN's attention needs a GPU.
    with devices.using(absent_devices(gpu, count)), unfused():
        setup = setup_for_compiling(config, location)
        needed = needed_by(compile_step(setup))
        return {
            "bytes_per_device": needed,
            "state_bytes_per_device": bytes_of(state_template(setup)),
            "fits": needed <= gpu.memory_bytes * gpu_memory.fraction(),
        }


def setup_for_compiling(config: Config, location: Location) -> TrialSetup:
    if bridge := config.optimizer.component.bridge:
        raise InputError(
            f"the update of {config.optimizer.name}, which is written for {bridge}, is not part "
            "of the compiled step, so its memory cannot be counted. Try an optax optimizer."
        )
    devices.check_batch_size(config.training.batch_size)
    return TrialSetup(config, _dataset(config, location), RunOptions(num_train_steps=1))


def parameter_table(config: Config, location: Location) -> pd.DataFrame:
    """The table of roles, with the group in which the config's optimizer trains each tensor."""
    workload = Workload.of(config.with_training(param_shards=1), _dataset(config, location))
    warn_of_doubts(workload.model_roles, config)
    params = workload.abstract_model.params
    groups = group_names(config.optimizer, config.training, workload.roles, params)
    rows = [
        (path, row.shape, row.role, row.fan_in, row.fan_out, row.stack, groups[path])
        for path, row in workload.roles.items()
    ]
    table = pd.DataFrame(
        rows, columns=["path", "shape", "role", "fan_in", "fan_out", "stack", "group"]
    )
    ratios = workload.scaling.ratios
    factors = optimizer_factors(config.optimizer, config.training, ratios)
    scaled = {path: _scaling_columns(ratios[path], own) for path, own in factors.items()}
    return (
        table.join(pd.DataFrame.from_dict(scaled, orient="index"), on="path") if scaled else table
    )


def _scaling_columns(ratios: Ratios, factors: Factors) -> dict[str, float]:
    columns = {
        "fan_in_ratio": ratios.fan_in,
        "fan_out_ratio": ratios.fan_out,
        "depth_ratio": ratios.depth,
        "init_std_factor": ratios.initial_std,
        "lr_factor": factors.rate,
        "epsilon_factor": factors.epsilon,
        "weight_decay_factor": factors.weight_decay,
    }
    return {name: float(f"{value:.6g}") for name, value in columns.items()}


def _dataset(config: Config, location: Location) -> Dataset:
    return stand_in(config.dataset.name, config.dataset.hparams) or load_dataset(config, location)
