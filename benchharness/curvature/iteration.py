"""The Lanczos iteration, fully reorthogonalized."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from benchharness.curvature.basis import Basis, Vector, dot, machine_epsilon, norm
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Positive, PositiveInt
from benchharness.hyperparameters.values import convert
from benchharness.params.paths import Tree

Operator = Callable[[Vector], Vector]

_BREAKDOWN_EPSILONS = 64
"""Lanczos stops at a remainder below this many machine epsilons times the operator's norm."""


class NotFiniteError(InputError):
    """The operator gave NaN or infinity."""


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """The result of Lanczos, in float64.

    Attributes:
        eigenvalues: The Ritz values, ascending. The extreme ones converge first.
        weights: The share of the start vector's squared norm at each; they sum to 1.
        tridiag: The tridiagonal matrix, with a row for each step taken.
        residuals: For each Ritz value, a distance within which a true eigenvalue lies.
    """

    eigenvalues: np.ndarray
    weights: np.ndarray
    tridiag: np.ndarray
    residuals: np.ndarray


def lanczos(
    matvec: Callable[[Tree], Tree], start: Tree, num_steps: int, *, tolerance: float | None = None
) -> Spectrum:
    """Estimates the spectrum of the symmetric operator `matvec`.

    It ends before `num_steps` when no new direction is left.

    Args:
        matvec: Multiplies a vector, in the form of `start`, by the matrix.
        start: An array of any shape, or a tree of arrays. With a NumPy array, the arithmetic stays
            in NumPy and in its precision.
        num_steps: The largest number of products.
        tolerance: Stop once the largest Ritz value's residual, relative to it, is below this.

    Examples:
        >>> import numpy as np
        >>> import benchharness as bh
        >>> matrix = np.diag([1.0, 2.0, 5.0])
        >>> bh.lanczos(lambda v: matrix @ v, np.ones(3), 3).eigenvalues.round(6).tolist()
        [1.0, 2.0, 5.0]
    """
    num_steps = convert(num_steps, PositiveInt, "num_steps")
    tolerance = convert(tolerance, Positive | None, "tolerance")
    if not callable(matvec):
        raise InputError("matvec must be a function, such as lambda vector: matrix @ vector.")
    if isinstance(start, list | tuple) and all(isinstance(x, int | float) for x in start):
        start = np.array(start)
    if isinstance(start, np.ndarray):
        flat: Vector = start.ravel()

        def operator(vector: Vector) -> Vector:
            return np.ravel(np.asarray(matvec(vector.reshape(start.shape))))
    else:
        flat, unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf * 1.0, start))

        def operator(vector: Vector) -> Vector:
            return ravel_pytree(matvec(unravel(vector)))[0]

    return iterate(operator, flat * 1.0, num_steps, tolerance)[0]


def iterate(
    operator: Operator, start: Vector, num_steps: int, tolerance: float | None, num_vectors: int = 0
) -> tuple[Spectrum, list[Vector]]:
    """Lanczos on flat vectors. Returns the spectrum, and the top `num_vectors` Ritz vectors."""
    num_steps = min(num_steps, start.size)
    basis = Basis(num_steps, start)
    remainder, length = start, norm(start)
    if not 0 < length < math.inf:
        raise InputError("the start vector of Lanczos must be finite and not zero.")
    diagonal: list[float] = []
    off_diagonal: list[float] = []
    converged_steps = 0
    for _ in range(num_steps):
        direction = remainder / length
        basis.append(direction)
        product = operator(direction)
        if product.shape != direction.shape:
            raise InputError(f"matvec turned {direction.size} numbers into {product.size}.")
        diagonal.append(dot(product, direction))
        remainder, length = _orthogonalize(product, basis)
        off_diagonal.append(length)
        if not math.isfinite(length):
            raise NotFiniteError("a matrix-vector product is not finite.")
        scale = max(*map(abs, diagonal), *off_diagonal)
        if length <= _BREAKDOWN_EPSILONS * machine_epsilon(product) * scale:
            break
        if tolerance is not None:
            # Twice in a row: a start nearly orthogonal to the top eigenvector can look converged.
            spectrum, _ = _ritz_pairs(diagonal, off_diagonal)
            converged = spectrum.residuals[-1] <= tolerance * abs(spectrum.eigenvalues[-1])
            converged_steps = converged_steps + 1 if converged else 0
            if converged_steps == 2:
                break
    spectrum, coordinates = _ritz_pairs(diagonal, off_diagonal)
    return spectrum, [basis.combine(column) for column in coordinates.T[::-1][:num_vectors]]


def _orthogonalize(product: Vector, basis: Basis) -> tuple[Vector, float]:
    # Exact arithmetic would need only the last two vectors. A full pass removes the rounding error,
    # and is repeated if it shrinks the remainder by more than about sqrt(2).
    remainder = basis.project_out(product, last=2)
    length = norm(remainder)
    for _ in range(2):
        remainder, before = basis.project_out(remainder), length
        if (length := norm(remainder)) > 0.7 * before:
            break
    return remainder, length


def _ritz_pairs(diagonal: list[float], off_diagonal: list[float]) -> tuple[Spectrum, np.ndarray]:
    tridiag = np.diag(diagonal) + np.diag(off_diagonal[:-1], 1) + np.diag(off_diagonal[:-1], -1)
    values, coordinates = np.linalg.eigh(tridiag)
    residuals = off_diagonal[-1] * np.abs(coordinates[-1])
    return Spectrum(values, coordinates[0] ** 2, tridiag, residuals), coordinates
