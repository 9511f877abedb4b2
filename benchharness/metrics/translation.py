"""BLEU of the translations that beam search finds."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.errors import InputError, import_extra
from benchharness.hyperparameters.bounds import NonNegative, PositiveInt
from benchharness.metrics.beam_search import beam_search
from benchharness.metrics.protocol import Bundle, CorpusMetric, Evaluation
from benchharness.metrics.standard import language_model_metrics
from benchharness.registry import metrics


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
