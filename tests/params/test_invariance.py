"""Neither the names of layers nor `nn.scan` changes what optimizers and initializers do."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import benchharness as bh
from benchharness.hyperparameters.config import read_config
from benchharness.optimizers.core.assembly import assemble
from benchharness.params.paths import by_path
from benchharness.training.initial_state import initialize
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from benchharness.training.step.batches import read_batch
from benchharness.training.step.objective import Objective
from tests.support import built_in_names, hparams

DEPTH, WIDTH = 3, 16
NAMES = {
    "usual": {"first": "Dense_0", "proj": "query", "back": "out", "last": "head"},
    "other": {"first": "head", "proj": "q_proj", "back": "embed", "last": "lm_head"},
}


class Layer(nn.Module):
    names: str

    @nn.compact
    def __call__(self, x, _):
        names, bias = NAMES[self.names], nn.initializers.normal(0.1)
        heads = nn.DenseGeneral((2, WIDTH), name=names["proj"], bias_init=bias)(nn.LayerNorm()(x))
        return x + nn.DenseGeneral(WIDTH, (-2, -1), name=names["back"])(nn.relu(heads)), None


class Deep(nn.Module):
    names: str
    scanned: bool

    @nn.compact
    def __call__(self, x, train):
        names = NAMES[self.names]
        x = nn.Dense(WIDTH, name=names["first"])(x.reshape(len(x), -1))
        if self.scanned:
            layers = nn.scan(
                nn.remat(Layer),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=DEPTH,
            )
            x, _ = layers(self.names, name="layers")(x, None)
        for index in range(0 if self.scanned else DEPTH):
            x, _ = Layer(self.names, name=f"layer{index}")(x, None)
        return nn.Dense(10, name=names["last"])(x)


@pytest.fixture(scope="module", autouse=True)
def registered():
    @bh.registry.models.register("deep")
    def deep(data, *, names: str = "usual", scanned: bool = False):
        return Deep(names, scanned)


def both(**overrides):
    """The plain model, and the same one renamed and scanned."""
    return [
        TrialSetup.for_training(
            read_config(hparams(model="deep", **form, **overrides)), RunOptions()
        )
        for form in ({}, {"names": "other", "scanned": True})
    ]


def as_scanned(tree):
    """A tree of the plain model in the form of the other."""
    usual, other = NAMES.values()
    layers = jax.tree.map(lambda *w: np.stack(w), *(tree[f"layer{i}"] for i in range(DEPTH)))
    renamed = {usual[key]: other[key] for key in usual}
    return {
        "layers": {renamed.get(name, name): layer for name, layer in layers.items()},
        **{other[key]: tree[usual[key]] for key in ("first", "last")},
    }


def random_like(tree, rng):
    """Each tensor at a scale of its own, so that pooling the layers would show."""
    return jax.tree.map(lambda w: np.float32(rng.normal(size=w.shape) * rng.uniform(0.1, 1)), tree)


SETTINGS = {
    "adafactor": {"min_dim_size_to_factor": 8},
    "ademamix": {"alpha_warmup_steps": 3, "beta3_warmup_steps": 3},
    "distributed_shampoo": {
        "start_preconditioning_step": 1,
        "merge_small_dims_block_size": 8,
        "matrix_epsilon": 0.01,
    },
    # Bases for blocks of 2, which the first gradient determines.
    "soap": {"variant": "blocked", "block_size": 2, "best_effort_shape_interpretation": False},
    # Only the short sides of the layers, whose bases the first gradient determines.
    "kl_shampoo": {"max_precond_dim": WIDTH},
    "kitchen_sink": {
        "transforms": [
            {"name": "scale_by_trust_ratio", "include": ["role:hidden"]},
            {"name": "clip_by_block_rms"},
            {"name": "centralize", "exclude": ["role:head"]},
        ]
    },
}
MAIN = ("muon", "lamb")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in MAIN else pytest.mark.exhaustive)
        for name in built_in_names(bh.registry.optimizers)
    ],
)
@pytest.mark.sampled("muon")
def test_an_optimizer_takes_the_same_steps(name):
    plain, scanned = both(
        optimizer=name,
        opt_hparams={"weight_decay": 0.1, **SETTINGS.get(name, {})},
        weight_decay_exclude=["role:bias", "role:scale"],
        adaptive_grad_clip=0.9,
    )
    rng = np.random.default_rng(0)
    params, *gradients = (random_like(plain.workload.abstract_model.params, rng) for _ in range(4))

    def total_step(setup, arrange):
        config = setup.config
        optimizer = assemble(config.optimizer, 0.1, config.training, setup.workload.roles)
        start = arrange(params)
        point, state, update = start, jax.jit(optimizer.init)(start), jax.jit(optimizer.update)
        total = jax.tree.map(np.zeros_like, start)
        for gradient in gradients:
            step, state = update(arrange(gradient), state, point)
            point, total = (jax.tree.map(np.add, tree, step) for tree in (point, total))
        return total

    expected = by_path(as_scanned(total_step(plain, lambda tree: tree)))
    for path, step in by_path(total_step(scanned, as_scanned)).items():
        error = np.linalg.norm(step - expected[path]) / np.linalg.norm(expected[path])
        assert error < 1e-3, path


@pytest.mark.parametrize("name", ["noop", "orthogonal", "sparse_init", "variance_scaling"])
@pytest.mark.exhaustive
def test_an_initializer_gives_every_layer_the_same_statistics(name):
    more = {"sparse_init": {"non_zero_connection_weights": 3}}
    plain, scanned = both(initializer=name, **more.get(name, {}))
    expected, found = by_path(as_scanned(initialize(plain)[0])), by_path(initialize(scanned)[0])
    for path, role in scanned.workload.roles.items():
        if not role.is_kernel:
            continue
        for ours, theirs in zip(
            *(np.asarray(role.to_matrices(w[path])) for w in (found, expected)), strict=True
        ):
            assert ours.std() == pytest.approx(theirs.std(), rel=0.2)
            assert (ours == 0).mean() == pytest.approx((theirs == 0).mean(), abs=0.05)
            if name == "orthogonal":
                np.testing.assert_allclose(np.linalg.svd(ours, compute_uv=False), 1, atol=1e-4)
            if name == "variance_scaling":
                assert ours.var() == pytest.approx(2 / len(ours), rel=0.25)


def test_lsuv_brings_each_scanned_layer_to_unit_variance():
    _, scanned = both(initializer="lsuv")
    params, _, rows = initialize(scanned)
    assert sum("variance_after" in row for row in rows) == 2 * DEPTH + 2

    x = read_batch(scanned.workload, 0, 0)["inputs"].reshape(128, -1)
    x = nn.Dense(WIDTH).apply(
        {"params": params["head"]}, scanned.workload.prepare({"inputs": x, "targets": x})["inputs"]
    )
    for index in range(DEPTH):
        own = jax.tree.map(lambda w, index=index: w[index], params["layers"])
        y, _ = Layer("other").apply({"params": own}, x, None)
        assert float(jnp.var(y - x)) == pytest.approx(1, abs=0.02)
        x = y


@pytest.mark.exhaustive
def test_meta_init_changes_the_norm_of_each_scanned_layer_by_its_own_step():
    before, after = (
        initialize(both(initializer="meta_init", meta_steps=n)[1])[0]["layers"] for n in (0, 1)
    )
    for name in ("q_proj", "embed"):
        old, new = (
            np.linalg.norm(t[name]["kernel"].reshape(DEPTH, -1), axis=1) for t in (before, after)
        )
        np.testing.assert_allclose(abs(new - old), 0.1, atol=1e-4)


@pytest.mark.parametrize(
    ("patterns", "decayed"),
    [((), ("kernel", "query/bias")), (["role:input", "role:hidden", "role:head"], ("kernel",))],
)
def test_l2_goes_by_the_rank_of_one_layer_or_by_role(patterns, decayed):
    plain, scanned = both(l2_decay_factor=2.0, l2_decay_params=patterns)
    params = random_like(plain.workload.abstract_model.params, np.random.default_rng(0))
    expected = sum(np.sum(w**2) for path, w in by_path(params).items() if path.endswith(decayed))
    for setup, tree in ((plain, params), (scanned, as_scanned(params))):
        penalty = jax.jit(Objective(setup.workload, setup.config.training).penalty)(tree)
        assert penalty == pytest.approx(expected, rel=1e-5)
