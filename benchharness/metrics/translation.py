"""BLEU of the translations that beam search finds, with the length penalty of Wu et al. (2016)."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.errors import InputError, import_extra
from benchharness.hyperparameters.bounds import NonNegative, PositiveInt
from benchharness.metrics.protocol import Bundle, CorpusMetric, Evaluation
from benchharness.metrics.standard import language_model_metrics
from benchharness.params.paths import Tree
from benchharness.registry import metrics

Step = Callable[[Tree, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Tree]]
"""`(cache, previous_BxK, position, visible_BxKxLxK) -> (logits_BxKxV, cache)`.

`visible[b, k, p, j]` says whether beam j at position p is hypothesis k or one of its ancestors.
The model attends by that mask, so its cache need not be copied when the beams change places.
"""


@metrics.register("translation_metrics")
def translation_metrics(
    outputs: jax.Array,
    targets: jax.Array,
    evaluation: Evaluation,
    *,
    beam_size: PositiveInt = 4,
    length_penalty: NonNegative = 0.6,
) -> Bundle:
    """`bleu` by beam search, and each token's `error_rate`, `ce_loss` and `perplexity`.

    Args:
        beam_size: The hypotheses that are kept at each position.
        length_penalty: A hypothesis of n tokens scores log p / ((5 + n)/6)^length_penalty.
    """
    inputs = evaluation.inputs
    if not (isinstance(inputs, Mapping) and "end_token" in inputs):
        raise InputError(
            "translation_metrics needs sentence pairs. Choose --metrics that suit this dataset. "
            "(benchharness list metrics)"
        )
    end = inputs["end_token"]
    encoded, cache = evaluation.apply("start_decoding", inputs, beam_size)
    step = functools.partial(evaluation.apply, "decode_step", encoded)
    found = beam_search(step, cache, end, beam_size, targets.shape[1], length_penalty)
    # Of a packed row, only the first pair is translated.
    reference = jnp.where(inputs["target_segments"] == 1, targets, end[:, None])
    score = bleu(found, reference, evaluation.to_text)
    return language_model_metrics(outputs, targets) | {"bleu": score}


def bleu(found: Any, references: Any, to_text: Callable[[np.ndarray], str]) -> CorpusMetric:
    """sacreBLEU's corpus score with its defaults, from 0 to 100, for rows of tokens."""
    scorer = import_extra("sacrebleu.metrics", "bleu", "text").BLEU()

    def count(found: np.ndarray, reference: np.ndarray) -> list[float]:
        own = scorer.corpus_score([to_text(found)], [[to_text(reference)]])
        return [own.sys_len, own.ref_len, *own.counts, *own.totals]

    def score(*sums: float) -> float:
        length, reference_length, *grams = map(int, sums)
        matches, totals = grams[: scorer.max_ngram_order], grams[scorer.max_ngram_order :]
        lengths = length, reference_length
        return scorer.compute_bleu(matches, totals, *lengths, scorer.smooth_method).score

    return CorpusMetric((found, references), count, score)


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
