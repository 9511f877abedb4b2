import numpy as np
import optax
import pytest

from tests.optimizers.support import (
    assert_close,
    dense_preconditioner,
    plain,
    random_gradients,
    random_tree,
    run,
)

# Square blocks have statistics of full rank from the first step, so their bases are unique.
SHAPES = {"w": (8, 4)}
HPARAMS = {"block_size": 4, "best_effort_shape_interpretation": False, "precondition_frequency": 3}


def soap_in_float64(w, gradients, rate=0.1, beta=0.95, epsilon=1e-8, decay=0.0):
    """For one block. Returns it, with P^(-1/2) of the last step."""
    left = right = m = v = 0
    for t, g in enumerate(np.float64(gradients)):
        if t == 0:
            q_left, q_right = (np.linalg.eigh(s)[1][:, ::-1] for s in (g @ g.T, g.T @ g))
        elif t % 3 == 0:
            rows = np.argsort(-np.diag(q_left.T @ left @ q_left))
            columns = np.argsort(-np.diag(q_right.T @ right @ q_right))
            q_left = np.linalg.qr(left @ q_left[:, rows])[0]
            q_right = np.linalg.qr(right @ q_right[:, columns])[0]
            v = v[rows][:, columns]
        left, right = beta * left + (1 - beta) * g @ g.T, beta * right + (1 - beta) * g.T @ g
        m = beta * m + (1 - beta) * g
        v = beta * v + (1 - beta) * (q_left.T @ g @ q_right) ** 2
        correction = 1 - beta ** (t + 1)
        diagonal = np.sqrt(v / correction) + epsilon
        step = q_left @ (q_left.T @ m @ q_right / correction / diagonal) @ q_right.T
        w = w - rate * ((step if t else g / (abs(g) + epsilon)) + decay * w)
    q = np.kron(q_left, q_right)
    return w, q @ np.diag(diagonal.ravel() ** -0.5) @ q.T


def test_steps_and_preconditioner_match_float64():
    params, gradients = random_tree(0, SHAPES), random_gradients(14, SHAPES)
    optimizer = plain("soap", variant="blocked", weight_decay=0.1, **HPARAMS)
    final, state = run(optimizer, params, gradients)
    preconditioner = dense_preconditioner(optimizer, state, params)
    for first in (0, 4):
        rows, entries = slice(first, first + 4), slice(4 * first, 4 * first + 16)
        own = [grads["w"][rows] for grads in gradients]
        w, half = soap_in_float64(np.float64(params["w"][rows]), own, decay=0.1)
        assert_close(final["w"][rows], w, 1e-4)
        assert_close(preconditioner[entries, entries], half, 1e-4)


@pytest.mark.parametrize("identity", [{"block_size": 1}, {"skip_preconditioning_dim_size_gt": 0}])
def test_with_the_identity_as_basis_it_is_adamw(identity):
    params, gradients = random_tree(0, SHAPES), random_gradients(12, SHAPES)
    expected, _ = run(optax.adamw(0.1, 0.95, 0.95, weight_decay=0.1), params, gradients)
    assert_close(
        run(plain("soap", variant="blocked", weight_decay=0.1, **identity), params, gradients)[0],
        expected,
    )
