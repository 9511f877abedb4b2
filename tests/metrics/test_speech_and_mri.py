import collections
import itertools
import types

import jax
import jiwer
import numpy as np
import pytest
import scipy.special
from skimage.metrics import structural_similarity

import benchharness as bh
from benchharness import losses
from benchharness.datasets.speech.characters import Characters
from benchharness.metrics.mri import mri_metrics
from benchharness.metrics.speech import speech_metrics


def collapsed(path):
    return tuple(token for token, _ in itertools.groupby(path) if token)


def test_ctc_is_the_sum_over_all_alignments_whatever_the_padding_holds():
    rng = np.random.default_rng(0)
    logits, tokens = 3 * rng.normal(size=(80, 5, 3)), rng.integers(1, 3, (80, 4))
    frames, lengths = rng.integers(1, 6, 80), rng.integers(0, 5, 80)
    expected = []
    for row, chances in enumerate(scipy.special.softmax(logits, -1)):
        totals = collections.defaultdict(float)
        for path in itertools.product(range(3), repeat=frames[row]):
            totals[collapsed(path)] += chances[range(frames[row]), path].prod()
        total = totals[tuple(tokens[row, : lengths[row]])]
        expected.append(-np.log(total) / max(lengths[row], 1) if total else np.inf)
    outputs, targets = {"logits": logits, "lengths": frames}, {"tokens": tokens, "lengths": lengths}
    np.testing.assert_allclose(jax.jit(losses.ctc)(outputs, targets), expected, 1e-5, 1e-6)
    assert 10 < np.isinf(expected).sum() < 50


def test_the_word_error_rate_is_jiwers():
    rng, characters = np.random.default_rng(0), Characters(" AB")
    paths, frames = rng.choice([0, 2, 3, 4], (200, 24)), rng.integers(0, 25, 200)
    words = ["A", "B", "AB", "BA", "AA", "Ж"]
    references = [" ".join(rng.choice(words, rng.integers(1, 7))) for _ in paths]
    text = np.array(references, "U20").view(np.int32).reshape(200, 20)
    targets = {"tokens": np.full((200, 1), 3), "lengths": np.ones(200, int), "text": text}
    outputs = {"logits": np.eye(5, dtype=np.float32)[paths], "lengths": frames}
    wer = speech_metrics(outputs, targets, types.SimpleNamespace(to_text=characters.to_text))["wer"]

    counts = [wer.statistics(*row) for row in zip(*jax.device_get(wer.rows), strict=True)]
    spoken = (collapsed(path[:n]) for path, n in zip(paths, frames, strict=True))
    hypotheses = ["".join("?? AB"[token] for token in tokens) for tokens in spoken]
    assert [wer.score(*own) for own in counts] == list(map(jiwer.wer, references, hypotheses))
    assert wer.score(*np.sum(counts, 0)) == jiwer.wer(references, hypotheses)


@pytest.mark.parametrize(("shape", "scale"), [((7, 7), 1.0), ((33, 20), 1e-5)])
def test_ssim_is_scikit_images_on_the_scans_own_scale(shape, scale):
    rng = np.random.default_rng(0)
    image = rng.normal(size=(4, *shape, 1)).cumsum(1) / 4
    outputs = image + rng.normal(size=image.shape) * np.reshape([0, 0.1, 1, 3], (4, 1, 1, 1))
    mean, std, largest = scale * rng.uniform(1, 2, (3, 4)) * [[3], [1], [9]]
    found = jax.jit(mri_metrics)(
        outputs, {"image": image, "mean": mean, "std": std, "max": largest}
    )
    expected = [
        structural_similarity(
            *(x[n, ..., 0] * std[n] + mean[n] for x in (outputs, image)), data_range=largest[n]
        )
        for n in range(4)
    ]
    np.testing.assert_allclose(found["ssim"], expected, atol=1e-5)
    errors = abs(outputs - image).mean((1, 2, 3))
    np.testing.assert_allclose(found["pixel_absolute_error"], errors, rtol=1e-5)


@pytest.mark.parametrize("function", [losses.ctc, mri_metrics])
def test_plain_labels_are_refused(function):
    with pytest.raises(bh.InputError, match="that are a dict of"):
        function(np.ones((2, 3)), np.ones(2, int))
