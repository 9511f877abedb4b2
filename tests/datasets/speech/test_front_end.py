import jax
import numpy as np
import pytest
import scipy.signal

from benchharness.datasets.speech.front_end import log_mel
from benchharness.datasets.speech.spec_augment import SpecAugment


def by_definition(samples):
    """One frame and one filter at a time, in float64."""
    mels = 2595 * np.log10(1 + np.arange(257) * 16_000 / 512 / 700)
    edges = np.linspace(*2595 * np.log10(1 + np.array([125, 7600]) / 700), 82)
    filters = [np.interp(mels, edges[n : n + 3], [0, 1, 0]) for n in range(80)]
    rows = []
    for start in range(0, len(samples), 160):
        frame = np.pad(samples, (0, 400))[start : start + 400]
        frame = scipy.signal.lfilter([1, -0.97], 1, [frame[0], *frame])[1:]
        power = abs(np.fft.fft(frame * scipy.signal.get_window("hann", 400), 512)[:257]) ** 2
        rows.append([np.log(max(power @ weights, 1e-5)) for weights in filters])
    return rows


@pytest.mark.parametrize("length", [1, 160, 1001])
@pytest.mark.sampled("1001")
def test_the_spectrogram_follows_its_definition_on_the_host_and_the_device(length):
    audio = np.random.default_rng(length).normal(size=(2, length)) * [[0.1], [0.001]]
    expected = [by_definition(samples) for samples in audio]
    np.testing.assert_allclose(log_mel(audio), expected, atol=1e-9)
    np.testing.assert_allclose(jax.jit(log_mel)(audio), expected, atol=1e-3)


def masked(augment, lengths):
    features = np.ones((len(lengths), 210, 80), np.float32)
    batch = {"inputs": {"features": features, "lengths": lengths}}
    return np.asarray(jax.jit(augment)(batch, jax.random.key(0))["inputs"]["features"]) == 0


def test_a_time_mask_is_a_share_of_the_real_length_and_lies_within_it():
    is_masked = masked(SpecAugment(1, 0.05, 0, 27), np.repeat([100, 200], 500))
    assert (is_masked == is_masked[..., :1]).all()
    for length, rows in zip([100, 200], np.split(is_masked[..., 0], 2), strict=True):
        assert set(rows.sum(1)) == set(range(length // 20))
        assert rows[:, length - 10 : length].any() and not rows[:, length:].any()
        assert np.diff(rows, prepend=False, append=False).sum(1).max() == 2


def test_frequency_masks_are_independent_and_span_all_frames():
    one, two = (masked(SpecAugment(0, 0.05, n, 27), np.full(500, 100)) for n in (1, 2))
    assert (two == two[:, :1]).all()
    assert set(one[:, 0].sum(1)) == set(range(27)) and one[:, 0].any(0).all()
    assert 40 < two[:, 0].sum(1).max() <= 52
