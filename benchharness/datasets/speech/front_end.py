"""Log-mel spectrograms of 16 kHz audio, with the settings of AlgoPerf's LibriSpeech workloads."""

import functools
from typing import Any

import numpy as np

SAMPLE_RATE = 16_000
NUM_BINS = 80

_HOP = 160
_WINDOW = 400
_FFT_SIZE = 512
_PRE_EMPHASIS = 0.97
_LOWEST_HZ, _HIGHEST_HZ = 125.0, 7600.0
_FLOOR = 1e-5


def num_frames(num_samples: Any) -> Any:
    """A frame starts every 10 ms. The last ones reach past the clip, into silence."""
    return -(-num_samples // _HOP)


def log_mel(audio_BxS: Any) -> Any:
    """The (batch, frames, bins) of samples from -1 to 1, in their own type and array library."""
    xp, dtype = audio_BxS.__array_namespace__(), audio_BxS.dtype
    frames = _frames(audio_BxS)
    # As in HTK, a frame's first sample stands in for the one before it.
    frames = frames - _PRE_EMPHASIS * xp.concat([frames[..., :1], frames[..., :-1]], axis=-1)
    periodic_hann = np.hanning(_WINDOW + 1)[:-1].astype(dtype)
    spectrum = xp.fft.rfft(frames * periodic_hann, n=_FFT_SIZE)
    power = spectrum.real**2 + spectrum.imag**2
    return xp.log(xp.maximum(power @ _mel_filters().astype(dtype), _FLOOR))


def _frames(audio_BxS: Any) -> Any:
    """Joins shifted copies of the hops, since a gather would need an index for every sample."""
    xp, (batch, samples) = audio_BxS.__array_namespace__(), audio_BxS.shape
    count, spanned = num_frames(samples), num_frames(_WINDOW)
    padded = xp.pad(audio_BxS, ((0, 0), (0, (count + spanned - 1) * _HOP - samples)))
    hops = padded.reshape(batch, -1, _HOP)
    return xp.concat([hops[:, i : i + count] for i in range(spanned)], axis=-1)[..., :_WINDOW]


@functools.cache
def _mel_filters() -> np.ndarray:
    """Triangles of height 1 that are evenly spaced, and linear, on HTK's mel scale."""

    def mel(hertz: Any) -> Any:
        return np.log1p(hertz / 700)

    edges = np.linspace(mel(_LOWEST_HZ), mel(_HIGHEST_HZ), NUM_BINS + 2)
    places = mel(np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE))
    return np.maximum(1 - abs(places[:, None] - edges[1:-1]) / (edges[1] - edges[0]), 0)
