"""Approximates the nearest semi-orthogonal matrix with matrix products alone."""

from collections.abc import Sequence

import jax

from benchharness.errors import InputError
from benchharness.optimizers.core.matrices import norms

Quintic = tuple[float, float, float]
"""(a, b, c) maps each singular value s to a s + b s^3 + c s^5."""

STANDARD: Quintic = (3.4445, -4.7750, 2.0315)

# Amsel et al. 2025, solved for five steps and for a matrix of norm 1 / _SAFETY_FACTOR.
_POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
_SAFETY_FACTOR = 1.02


def polar_express(steps: int) -> tuple[Quintic, ...]:
    """One quintic for each step. The first includes the division by the safety factor."""
    if steps > len(_POLAR_EXPRESS):
        raise InputError(
            f"the coefficients polar_express are for at most {len(_POLAR_EXPRESS)} steps, but "
            f"newton_schulz_steps is {steps}."
        )
    (a, b, c), *later = _POLAR_EXPRESS[:steps]
    return (a / _SAFETY_FACTOR, b / _SAFETY_FACTOR**3, c / _SAFETY_FACTOR**5), *later


def orthogonalized(stack: jax.Array, quintics: Sequence[Quintic]) -> jax.Array:
    """Scales each matrix to norm 1, and applies each quintic in turn to its singular values."""
    if stack.shape[-2] > stack.shape[-1]:
        return orthogonalized(stack.mT, quintics).mT
    stack /= norms(stack) + 1e-7
    for a, b, c in quintics:
        gram = stack @ stack.mT
        stack = a * stack + (b * gram + c * gram @ gram) @ stack
    return stack
