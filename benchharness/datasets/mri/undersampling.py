"""Which columns of k-space a four times faster scan measures, and the image that they give."""

import functools

import numpy as np
import scipy.fft

_CENTRAL_SHARE = 0.08
_KEPT_SHARE = 0.25


def column_mask(width: int, rng: np.random.Generator | None) -> np.ndarray:
    """The central columns, and others by chance. Without `rng`, AlgoPerf's mask for evaluation."""
    central = int(width * _CENTRAL_SHARE)
    draws = _evaluation_draws(width) if rng is None else rng.random(width)
    mask = draws < (width * _KEPT_SHARE - central) / (width - central)
    first = (width - central + 1) // 2
    mask[first : first + central] = True
    return mask


def magnitude(kspace: np.ndarray) -> np.ndarray:
    """Of the centred, orthonormal inverse FFT."""
    # Moving k-space's centre to the corner would change only the phases.
    return scipy.fft.fftshift(abs(scipy.fft.ifft2(kspace, norm="ortho")))


@functools.cache
def _evaluation_draws(count: int) -> np.ndarray:
    """`tf.random.stateless_uniform([count], [0, 0])`, without importing TensorFlow.

    All slices share this one mask, so SSIM depends on it, and AlgoPerf's target holds for no other.
    """
    seeded = _philox(np.zeros((4, 1), np.uint64), 0x3EC8F720, 0x02461E29)[:, 0].tolist()
    counters = np.array([(n, 0, *seeded[2:]) for n in range(-(-count // 4))], np.uint64).T
    return _philox(counters, *seeded[:2]).T.ravel()[:count] % 2**23 / 2**23


def _philox(counters_4xN: np.ndarray, key_0: int, key_1: int) -> np.ndarray:
    """Philox-4x32-10 (Salmon et al. 2011). NumPy has only the form with 64-bit words."""
    a, b, c, d = counters_4xN
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = (
            divmod(product, 2**32) for product in (a * 0xD2511F53, c * 0xCD9E8D57)
        )
        a, b, c, d = c_high ^ b ^ key_0, c_low, a_high ^ d ^ key_1, a_low
        key_0, key_1 = (key_0 + 0x9E3779B9) % 2**32, (key_1 + 0xBB67AE85) % 2**32
    return np.stack([a, b, c, d])
