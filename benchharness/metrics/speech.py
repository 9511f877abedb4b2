"""The word error rate of a CTC model."""

import operator

import jax
import jax.numpy as jnp
import numpy as np

from benchharness import losses
from benchharness.metrics.protocol import Bundle, CorpusMetric, Evaluation
from benchharness.params.paths import Tree
from benchharness.registry import metrics


@metrics.register("speech_metrics")
def speech_metrics(outputs: Tree, targets: Tree, evaluation: Evaluation) -> Bundle:
    """`ctc_loss`, and `wer`: the word edits of greedy decoding over the references' words."""
    to_text = evaluation.to_text

    def count(tokens: np.ndarray, code_points: np.ndarray) -> tuple[int, int]:
        reference = "".join(map(chr, code_points[code_points > 0])).split()
        return _edit_distance(reference, to_text(tokens[tokens > 0]).split()), len(reference)

    return {
        "ctc_loss": losses.ctc(outputs, targets),
        "wer": CorpusMetric((_greedy(outputs), targets["text"]), count, operator.truediv),
    }


def _greedy(outputs: Tree) -> jax.Array:
    """Each output's likeliest token, with blanks in place of repeats and of padding."""
    best_BxT = outputs["logits"].argmax(-1)
    is_new = jnp.diff(best_BxT, prepend=0) != 0
    return best_BxT * (is_new & (jnp.arange(best_BxT.shape[1]) < outputs["lengths"][:, None]))


def _edit_distance(reference: list[str], hypothesis: list[str]) -> int:
    """Levenshtein's table, a row at a time."""
    words = np.array(hypothesis, str)
    row = columns = np.arange(len(words) + 1)
    for word in reference:
        row = np.append(row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (words != word)))
        row = np.minimum.accumulate(row - columns) + columns  # Any run of insertions.
    return int(row[-1])
