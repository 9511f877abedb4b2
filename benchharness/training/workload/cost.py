"""What the model of a config costs, found by tracing it."""

import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS
from benchharness.datasets.synthetic import fake
from benchharness.hyperparameters.config import Config
from benchharness.quantization.cost import products_in, summarize
from benchharness.training.workload.dataset_loading import load_dataset
from benchharness.training.workload.description import Workload


def model_cost(config: Config, location: Location) -> dict[str, int | float]:
    """The cost of one example in evaluation mode. Published datasets need not be on the disk."""
    dataset = _stand_in(config) or load_dataset(config, location)
    # The CPU's faster layers skip some multiplications and add others.
    workload = Workload.of(config, dataset, has_cpu_layers=False)
    params, model_state = workload.abstract_model.params, workload.abstract_model.model_state
    inputs = workload.abstract_inputs
    traced = jax.make_jaxpr(workload.network.apply)(params, model_state, inputs, jnp.int32(0))
    return summarize(list(products_in(traced.jaxpr)), params, config.training.quantization)


def _stand_in(config: Config) -> Dataset | None:
    if config.dataset.name not in KNOWN_SPECS:
        return None
    spec = KNOWN_SPECS[config.dataset.name](**config.dataset.hparams)
    constant = fake(Location(), input_shape=spec.input_shape)
    return Dataset(spec, constant.splits, constant.prepare)
