"""A model that was written for another mesh runs on the harness's."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.registry.plugins import load_plugins
from benchharness.runtime import devices
from benchharness.training.workload.network import Network
from tests.support import PLUGINS, hparams, run


class Partitioned(nn.Module):
    library: str

    @nn.compact
    def __call__(self, x, train):
        ones, names = nn.initializers.ones, ("data", "model")
        if self.library == "linen":
            return nn.Dense(2, kernel_init=nn.with_partitioning(ones, names))(x)
        from flax import nnx

        init = nnx.with_partitioning(ones, names)
        return nnx.bridge.to_linen(nnx.Linear, 3, 2, kernel_init=init)(x)


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_a_kernel_partitioned_over_other_axes_has_its_gradient(library):
    network, x = Network(Partitioned(library), TrainingHparams()), np.float32([[1, 2, 3]])
    params, state = network.init(jax.random.key(0), x)
    with jax.set_mesh(devices.mesh()):
        grads = jax.jit(jax.grad(lambda p: network.apply(p, state, x, 0)[0].sum()))(params)
    _, kernel = jax.tree.leaves(grads)
    np.testing.assert_array_equal(kernel, [[1, 1], [2, 2], [3, 3]])


def test_constraints_for_the_models_own_mesh_change_no_result(tmp_path):
    load_plugins([str(PLUGINS / "own_mesh.py")])

    def loss(axes):
        own = hparams(model="constrained", axes=axes)
        return run(own, tmp_path / str(axes), num_train_steps=2)[-1]["valid/ce_loss"]

    assert [loss([]), loss(["replica", "tensor"])] == pytest.approx([loss(None)] * 2, rel=1e-6)
