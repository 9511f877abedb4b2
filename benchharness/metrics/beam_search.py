"""Beam search on the device, with the length penalty of Wu et al. (2016)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchharness.params.paths import Tree

Step = Callable[[Tree, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Tree]]
"""`(cache, previous_BxK, position, visible_BxKxLxK) -> (logits_BxKxV, cache)`.

`visible[b, k, p, j]` says whether beam j at position p is hypothesis k or one of its ancestors.
The model attends by that mask, so its cache need not be copied when the beams change places.
"""


class _Search(NamedTuple):
    position: jax.Array
    cache: Tree
    tokens_BxKxL: jax.Array
    ancestors_BxKxL: jax.Array
    log_probs_BxK: jax.Array
    best_BxL: jax.Array
    best_score_B: jax.Array


def beam_search(
    step: Step, cache: Tree, end_B: jax.Array, beam_size: int, length: int, alpha: float
) -> jax.Array:
    """For each example, the ended hypothesis with the best log p / ((5 + n)/6)^alpha.

    Its n tokens include the end token, which also fills the rest of the row. If none has ended
    within `length` tokens, it is the most likely of those that go on.
    """
    batch, beams, places = len(end_B), jnp.arange(beam_size), jnp.arange(length)

    def penalty(num_tokens: jax.Array | int) -> jax.Array | float:
        return ((5 + num_tokens) / 6) ** alpha

    def can_improve(search: _Search) -> jax.Array:
        bound = search.log_probs_BxK[:, 0] / penalty(length)
        return (search.position < length) & (bound > search.best_score_B).any()

    def extend(search: _Search) -> _Search:
        position = search.position
        ancestors = search.ancestors_BxKxL.at[:, :, position].set(beams)
        visible = (ancestors[..., None] == beams) & (places <= position)[:, None]
        previous = search.tokens_BxKxL[:, :, jnp.maximum(position - 1, 0)]
        logits, cache = step(search.cache, previous, position, visible)
        totals = search.log_probs_BxK[..., None] + jax.nn.log_softmax(logits.astype(jnp.float32))
        # Each beam has one way to end, so of twice as many candidates, enough go on.
        log_probs, choices = jax.lax.top_k(totals.reshape(batch, -1), 2 * beam_size)
        parents, new = jnp.divmod(choices, logits.shape[-1])
        tokens = _rows(search.tokens_BxKxL, parents).at[:, :, position].set(new)
        has_ended = new == end_B[:, None]

        scores = jnp.where(has_ended, log_probs / penalty(position + 1), -jnp.inf)
        ended = _rows(tokens, scores.argmax(1, keepdims=True))[:, 0]
        best = jnp.where((scores.max(1) > search.best_score_B)[:, None], ended, search.best_BxL)
        log_probs, kept = jax.lax.top_k(jnp.where(has_ended, -jnp.inf, log_probs), beam_size)
        ancestors = _rows(_rows(ancestors, parents), kept)
        best_score = jnp.maximum(search.best_score_B, scores.max(1))
        return _Search(
            position + 1, cache, _rows(tokens, kept), ancestors, log_probs, best, best_score
        )

    tokens = jnp.broadcast_to(end_B[:, None, None], (batch, beam_size, length)).astype(jnp.int32)
    # All beams begin alike, so only the first is alive.
    log_probs = jnp.broadcast_to(jnp.where(beams == 0, 0, -jnp.inf), (batch, beam_size))
    no_score = jnp.full(batch, -jnp.inf, jnp.float32)
    start = _Search(jnp.int32(0), cache, tokens, 0 * tokens, log_probs, tokens[:, 0], no_score)
    found = jax.lax.while_loop(can_improve, extend, start)
    has_ended = found.best_score_B > -jnp.inf
    return jnp.where(has_ended[:, None], found.best_BxL, found.tokens_BxKxL[:, 0])


def _rows(array_BxKxL: jax.Array, indices_BxN: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array_BxKxL, indices_BxN[..., None], axis=1)
