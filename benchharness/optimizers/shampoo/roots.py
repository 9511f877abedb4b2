"""Two methods for the inverse root (S + epsilon lambda_max I)^(-1/p). Both return (root, error)."""

import jax
import jax.numpy as jnp
import numpy as np

_MIN_EIGENVALUE = 1e-25
"""A floor for lambda_max: the statistics of a block without gradients decay to 0."""

_POWER_STEPS = 100
_MAX_NEWTON_STEPS = 100
_NEWTON_TOLERANCE = 1e-5


def root_by_eigh(matrix: jax.Array, p: int, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """Uses an eigendecomposition. The error is its largest residual, relative to lambda_max."""
    values, vectors = jnp.linalg.eigh(matrix)
    largest = jnp.maximum(values[-1], _MIN_EIGENVALUE)
    error = jnp.abs(matrix @ vectors - vectors * values).max() / largest
    # Rounding can make the eigenvalues of a singular matrix slightly negative.
    ridged = jnp.maximum(values, 0) + epsilon * largest
    return (vectors * ridged ** (-1 / p)) @ vectors.T, error


def root_by_newton(matrix: jax.Array, p: int, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """The coupled iteration of Guo and Higham (2006), which needs only matrix products.

    Its invariant is M = root^p (S + ridge). The error is the largest entry of |M - I|.
    """
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    largest = jnp.maximum(_largest_eigenvalue(matrix), _MIN_EIGENVALUE)
    ridged = matrix / largest + epsilon * identity
    # It converges if the eigenvalues of the first M lie between 0 and p + 1.
    start = (p + 1) / (2 * jnp.linalg.norm(ridged))

    def error(m: jax.Array) -> jax.Array:
        return jnp.abs(m - identity).max()

    def is_unfinished(carry: tuple[jax.Array, ...]) -> jax.Array:
        steps, m, _ = carry
        return (steps < _MAX_NEWTON_STEPS) & (error(m) > _NEWTON_TOLERANCE)

    def improve(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        steps, m, root = carry
        correction = identity + (identity - m) / p
        return steps + 1, jnp.linalg.matrix_power(correction, p) @ m, root @ correction

    first: tuple[jax.Array, ...] = jnp.int32(0), start * ridged, start ** (1 / p) * identity
    _, m, root = jax.lax.while_loop(is_unfinished, improve, first)
    return root * largest ** (-1 / p), error(m)


def square_root(matrix: jax.Array) -> jax.Array:
    """The symmetric square root of a positive semi-definite matrix."""
    values, vectors = jnp.linalg.eigh(matrix)
    return jnp.matmul(vectors * jnp.sqrt(jnp.maximum(values, 0)), vectors.T, precision="highest")


def _largest_eigenvalue(matrix: jax.Array) -> jax.Array:
    # With entries near 1, the squares in a norm neither overflow nor underflow.
    scale = jnp.maximum(matrix.diagonal().max(), _MIN_EIGENVALUE)
    unit = matrix / scale

    def iterate(_: int, vector: jax.Array) -> jax.Array:
        image = unit @ vector
        return image / jnp.maximum(jnp.linalg.norm(image), _MIN_EIGENVALUE)

    start = jnp.asarray(np.random.RandomState(0).normal(size=len(matrix)), matrix.dtype)
    vector = jax.lax.fori_loop(0, _POWER_STEPS, iterate, start)
    return scale * (vector @ unit @ vector)


ROOT_METHODS = {"eigh": root_by_eigh, "newton": root_by_newton}
