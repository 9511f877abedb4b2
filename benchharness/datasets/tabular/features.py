"""Builds a table's input matrix one column at a time, so that memory holds it only once."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np


def input_matrix(
    features: Sequence[np.ndarray], order: np.ndarray, num_train: int, standardize: bool
) -> np.ndarray:
    """The rows in `order`, of which the first are for training. Integer features become one-hot."""
    if len(features) == 1 and features[0].dtype.kind == "f":
        # A lone array keeps its shape, so that images stay images.
        return _scaled(features[0][order], num_train, standardize, _pairwise_sum)
    widths = [int(f.max()) + 1 if f.dtype.kind == "i" else f[0].size for f in features]
    matrix = np.empty((len(order), sum(widths)), np.float32)
    columns = (c for f, n in zip(features, widths, strict=True) for c in _columns(f[order], n))
    for position, column in enumerate(columns):
        matrix[:, position] = _scaled(column[:, None], num_train, standardize, _running_sum)[:, 0]
    return matrix


def _columns(feature: np.ndarray, width: int) -> Iterator[np.ndarray]:
    if feature.dtype.kind == "i":
        return (feature == code for code in range(width))
    return iter(feature.reshape(len(feature), -1).T)


def _scaled(inputs: np.ndarray, num_train: int, standardize: bool, total: Callable) -> np.ndarray:
    """Fills and standardizes with the training rows' statistics for each column or channel."""
    train = inputs[:num_train].reshape(-1, inputs.shape[-1])
    is_known = ~np.isnan(train)
    count = np.maximum(is_known.sum(0), 1)
    mean = total(np.where(is_known, train, 0)) / count
    scaled = np.where(np.isnan(inputs), mean, inputs)
    if standardize:
        deviation = np.sqrt(total(np.where(is_known, train - mean, 0) ** 2) / count)
        scaled -= mean
        scaled /= np.where(deviation > 1e-9 * np.abs(mean), deviation, 1)
    return scaled.astype(np.float32)


# The order of a sum decides its last bits, and so the fingerprint by which a trial knows its data.
def _pairwise_sum(values: np.ndarray) -> np.ndarray:
    return values.sum(0, np.float64)


def _running_sum(values: np.ndarray) -> np.ndarray:
    return 0.0 + values.cumsum(0, np.float64)[-1]
