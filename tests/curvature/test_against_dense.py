"""A network of 310 parameters on real digits, against dense matrices in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.flatten_util import ravel_pytree

import benchharness as bh
from benchharness.datasets.core.batch_order import training_indices
from benchharness.datasets.core.dataset import Location
from tests.support import hparams, run

L2, STEPS = 0.01, 8
TRAIN = bh.registry.datasets.get("digits")(Location()).splits["train"].part(0, 100)
EVERYTHING = {
    "num_lanczos_steps": 100,
    "eval_gradient_covariance": True,
    "block_hessian": True,
    "compute_stats": True,
    "compute_interps": True,
    "num_eigens": 2,
    "num_eval_draws": 2,
    "num_points": 3,
}


def train(trial, **overrides):
    """Batches of 40, 40 and 20 cover the data."""
    network = {"hid_sizes": [4], "activation_function": "tanh", "l2_decay_factor": L2}
    hps = hparams(**network, train_size=100, batch_size=40, **overrides)
    run(hps, trial, num_train_steps=STEPS, eval_steps=[STEPS], checkpoint_steps=range(STEPS + 1))


def measure(trial, **config):
    (row,) = bh.eval_checkpoints(trial, config, min_global_step=STEPS).to_dict("records")
    with np.load(trial / "checkpoints" / config.get("name", "hessian") / "step_8.npz") as arrays:
        return row, dict(arrays)


def in_float64(method):
    @functools.wraps(method)
    def wrapped(*arguments):
        with jax.enable_x64(True):
            return np.asarray(method(*arguments))

    return wrapped


def logits(w, x):
    """`w` is flat, in the order of the paths: each layer's bias, then its kernel."""
    hidden = jnp.tanh(x.reshape(-1, 64) @ w[4:260].reshape(64, 4) + w[:4])
    return hidden @ w[270:].reshape(4, 10) + w[260:270]


def objective(w, indices):
    batch = TRAIN.read(np.arange(100), None)
    x, y = jnp.asarray(batch["inputs"], float)[indices], jnp.asarray(batch["targets"])[indices]
    log_p = jax.nn.log_softmax(logits(w, x))
    return -log_p[jnp.arange(len(y)), y].mean() + L2 / 2 * (w[4:260] @ w[4:260] + w[270:] @ w[270:])


ALL = np.arange(100)
loss = in_float64(jax.jit(objective))
gradient = in_float64(jax.jit(jax.grad(objective)))
hessian = in_float64(jax.jit(jax.hessian(objective)))
jacobian = in_float64(jax.jit(jax.jacfwd(logits)))


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0], np.float64)


def weights(trial, step=STEPS):
    return flat(bh.load_checkpoint(trial, step)["params"])


def largest(matrix):
    return np.linalg.eigvalsh(matrix)[-1]


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    path = tmp_path_factory.mktemp("sgd")
    train(path, optimizer="sgd", lr_hparams={"base_lr": 0.5})
    return path


@pytest.fixture(scope="module")
def measured(trial):
    return measure(trial, **EVERYTHING)


@pytest.mark.exhaustive
def test_the_hessian_is_that_of_the_loss_over_all_examples(trial, measured):
    (row, arrays), dense = measured, hessian(weights(trial), ALL)
    values, vectors = np.linalg.eigh(dense)
    expected = {
        "max_eig_hess": values[-1],
        "min_eig_hess": values[0],
        "max_eig_hess_ratio": values[-1] / values[-2],
        "pos_neg_ratio": values[0] / values[-1],
        "max_eig_block/Dense_0": largest(dense[:260, :260]),
        "max_eig_block/Dense_1": largest(dense[260:, 260:]),
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert row["max_eig_hess_residual"] < 1e-4
    np.testing.assert_allclose(arrays["top_eigs_hess"], values[:-3:-1], rtol=1e-4)
    shares = [part.sum() for part in np.split(vectors[:, -1] ** 2, [4, 260, 270])]
    np.testing.assert_allclose(arrays["max_evec_decomp"], shares, atol=1e-4)
    assert arrays["param_paths"][1] == "/Dense_0/kernel"


def test_the_overlap_run_starts_from_the_gradient(trial, measured):
    dense, g = hessian(weights(trial), ALL), gradient(weights(trial), ALL)
    for power in (1, 2, 3):
        moment = np.linalg.matrix_power(measured[1]["tridiag_hess_grad_overlap"], power)[0, 0]
        exact = g @ np.linalg.matrix_power(dense, power) @ g / (g @ g)
        assert moment == pytest.approx(exact, rel=1e-4)


def test_the_covariance_is_that_of_the_batch_gradients(trial, measured):
    batches = np.split(training_indices(0, 0, 100, 100), [40, 80])
    gradients = np.array([gradient(weights(trial), batch) for batch in batches])
    dense = np.cov(gradients.T, aweights=[40, 40, 20], bias=True)
    assert measured[0]["max_eig_cov"] == pytest.approx(largest(dense), rel=1e-4)


def test_statistics_and_interpolations_follow_gradients_updates_and_eigenvectors(trial, measured):
    (row, arrays), w = measured, weights(trial)
    dense, mean = hessian(w, ALL), gradient(w, ALL)
    top = np.linalg.eigh(dense).eigenvectors[:, :-3:-1]
    g = gradient(w, training_indices(0, 40, 40, 100))
    for kind, d in (("grad", g), ("update", -0.5 * g)):
        got = [row[f"{kind}1_{name}"] for name in ("norm_squared", "overlap", "quadratic_form")]
        assert got == pytest.approx([d @ d, d @ mean, d @ dense @ d], rel=1e-4)
        unit = d / np.linalg.norm(d)
        np.testing.assert_allclose(abs(arrays[f"{kind}_cosines"][1]), abs(unit @ top), atol=1e-4)
        along = [loss(w + t * unit, ALL) for t in (-1, 0, 1)]
        np.testing.assert_allclose(arrays[f"interp_{kind}"][1], along, rtol=1e-5)
    along = [loss(w + t * top[:, 0], ALL) for t in (-1, 0, 1)]
    np.testing.assert_allclose(sorted(arrays["interp_evec"][0]), sorted(along), rtol=1e-4)
    assert (trial / "checkpoints" / "hessian" / "interpolations_8.png").stat().st_size


def test_the_gauss_newton_matrix(trial):
    w, x = weights(trial), TRAIN.arrays["inputs"].astype(np.float64)
    j, p = jacobian(w, x), scipy.special.softmax(in_float64(logits)(w, x), axis=1)
    curvature = np.einsum("nk,kl->nkl", p, np.eye(10)) - np.einsum("nk,nl->nkl", p, p)
    dense = np.einsum("nki,nkl,nlj->ij", j, curvature, j, optimize=True) / 100
    dense += L2 * np.diag(np.repeat([0, 1, 0, 1], [4, 256, 10, 40]))
    row, _ = measure(trial, name="gn", matrix="gauss_newton", num_lanczos_steps=200)
    values = np.linalg.eigvalsh(dense)
    assert row["max_eig_hess"] == pytest.approx(values[-1], rel=1e-4)
    assert row["min_eig_hess"] == pytest.approx(values[0], abs=1e-4 * values[-1])


def test_a_single_batch_gives_the_hessian_of_its_examples(trial):
    row, _ = measure(trial, name="single", num_batches=1, eval_hess_grad_overlap=False)
    dense = hessian(weights(trial), training_indices(0, 0, 40, 100))
    assert row["max_eig_hess"] == pytest.approx(largest(dense), rel=1e-4)


def test_the_trace_and_the_densitys_moments_lie_within_their_errors(trial):
    row, arrays = measure(trial, name="density", num_probes=100, num_lanczos_steps=4)
    values = np.linalg.eigvalsh(hessian(weights(trial), ALL))
    assert abs(row["trace_hess"] - values.sum()) < 3 * row["trace_hess_stderr"]
    assert row["trace_hess_stderr"] == pytest.approx((2 * 310 * values.var() / 100) ** 0.5, rel=0.3)
    for power in range(5):
        moment = arrays["density_weights"] @ arrays["density_nodes"] ** power
        error = (2 * (values**power).var() / 310 / 100) ** 0.5  # Of uniform unit probes.
        assert abs(moment - (values**power).mean()) <= 3 * error + 1e-9


def adam_inverse(trial):
    second_moment = flat(bh.load_checkpoint(trial)["optimizer_state"]["0"]["nu"])
    return np.diag(1 / (np.sqrt(second_moment / (1 - 0.999**STEPS)) + 1e-4))


def shampoo_inverse(trial):
    """Rebuilt from the gradients of the run alone."""
    batches = training_indices(0, 0, 40 * STEPS, 100).reshape(STEPS, 40)
    gradients = np.array([gradient(weights(trial, t), batches[t]) for t in range(STEPS)])
    blocks = []
    parts = np.split(gradients, [4, 260, 270], axis=1)
    for part, shape in zip(parts, [(4,), (64, 4), (10,), (4, 10)], strict=True):
        roots = []
        for axis, size in enumerate(shape):
            g = np.moveaxis(part.reshape(STEPS, *shape), axis + 1, 0).reshape(size, -1)
            values, vectors = np.linalg.eigh(1e-3 * np.eye(size) + g @ g.T)
            roots.append(
                (vectors * (values + 1e-3 * values[-1]) ** (-0.5 / len(shape))) @ vectors.T
            )
        inverse = functools.reduce(np.kron, roots)
        blocks.append(inverse * np.linalg.norm(part[-1]) / np.linalg.norm(inverse @ part[-1]))
    return scipy.linalg.block_diag(*blocks)


def soap_inverse(trial):
    state = bh.load_checkpoint(trial)["optimizer_state"]["0"]
    q = {name: stack.astype(np.float64) for name, stack in state["bases"].items()}
    basis = scipy.linalg.block_diag(
        q["size4_rank1"][0],
        np.kron(q["size64_rank2"][0], q["size4_rank2"][0]),
        q["size10_rank1"][0],
        np.kron(q["size4_rank2"][1], q["size10_rank2"][0]),
    )
    return basis / (np.sqrt(flat(state["nu"]) / (1 - 0.95**STEPS)) + 1e-4) @ basis.T


UNMERGED = {"best_effort_shape_interpretation": False}


@pytest.mark.parametrize(
    ("optimizer", "opt_hparams", "inverse_of"),
    [
        ("adam", {"epsilon": 1e-4}, adam_inverse),
        ("distributed_shampoo", {"beta2": 1, "matrix_epsilon": 1e-3} | UNMERGED, shampoo_inverse),
        (
            "soap",
            {"variant": "blocked", "epsilon": 1e-4, "precondition_frequency": 3} | UNMERGED,
            soap_inverse,
        ),
    ],
)
@pytest.mark.sampled("adam-opt_hparams0-adam_inverse")
def test_the_preconditioned_sharpness(tmp_path, optimizer, opt_hparams, inverse_of):
    train(tmp_path, optimizer=optimizer, opt_hparams=opt_hparams, lr_hparams={"base_lr": 0.03})
    row, _ = measure(tmp_path, precondition=True, eval_hess_grad_overlap=False)
    expected = np.linalg.eigvals(inverse_of(tmp_path) @ hessian(weights(tmp_path), ALL)).real.max()
    assert row["max_eig_precond"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.exhaustive
def test_a_flat_objective_gives_no_nan(tmp_path):
    hps = hparams(dataset="fake", hid_sizes=[], loss="mean_absolute_error", l2_decay_factor=0)
    run(hps, tmp_path, num_train_steps=0)
    table = bh.eval_checkpoints(tmp_path, EVERYTHING | {"num_probes": 2})
    assert table["max_eig_hess"].item() == table["min_eig_hess"].item() == 0
    assert np.isfinite(table.to_numpy()).all()
