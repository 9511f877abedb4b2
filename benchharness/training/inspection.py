"""The cost and the parameters of a config's model, found by tracing it."""

import jax
import jax.numpy as jnp
import pandas as pd

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS
from benchharness.datasets.synthetic import fake
from benchharness.hyperparameters.config import Config
from benchharness.optimizers.assembly import group_names
from benchharness.quantization.cost import products_in, summarize
from benchharness.training.workload.dataset_loading import load_dataset
from benchharness.training.workload.description import Workload
from benchharness.training.workload.roles import warn_of_doubts


def model_cost(config: Config, location: Location) -> dict[str, int | float]:
    """The cost of one example in evaluation mode. Published datasets need not be on the disk."""
    dataset = _stand_in(config) or load_dataset(config, location)
    # The CPU's faster layers skip some multiplications and add others.
    workload = Workload.of(config, dataset, has_cpu_layers=False)
    params, model_state = workload.abstract_model.params, workload.abstract_model.model_state
    inputs = workload.abstract_inputs
    traced = jax.make_jaxpr(workload.network.apply)(params, model_state, inputs, jnp.int32(0))
    return summarize(
        list(products_in(traced.jaxpr)), params, workload.network.training.quantization
    )


def parameter_table(config: Config, location: Location) -> pd.DataFrame:
    """The table of roles, with the group in which the config's optimizer trains each tensor."""
    workload = Workload.of(config, _stand_in(config) or load_dataset(config, location))
    warn_of_doubts(workload.model_roles, config)
    params = workload.abstract_model.params
    groups = group_names(config.optimizer, config.training, workload.roles, params)
    rows = [
        (path, row.shape, row.role, row.fan_in, row.fan_out, row.stack, groups[path])
        for path, row in workload.roles.items()
    ]
    return pd.DataFrame(
        rows, columns=["path", "shape", "role", "fan_in", "fan_out", "stack", "group"]
    )


def _stand_in(config: Config) -> Dataset | None:
    if config.dataset.name not in KNOWN_SPECS:
        return None
    spec = KNOWN_SPECS[config.dataset.name](**config.dataset.hparams)
    constant = fake(Location(), input_shape=spec.input_shape)
    return Dataset(spec, constant.splits, constant.prepare)
