"""Builds a table's input matrix a few columns at a time, so that memory holds it only once."""

from collections.abc import Iterator, Sequence

import numpy as np

_BLOCK_COLUMNS = 8


def input_matrix(
    features: Sequence[np.ndarray], order: np.ndarray, num_train: int, standardize: bool
) -> np.ndarray:
    """The rows in `order`, of which the first are for training. Integer features become one-hot."""
    if len(features) == 1 and features[0].dtype.kind == "f":
        # A lone array keeps its shape, so that images stay images.
        return _scaled(features[0][order], num_train, standardize)
    widths = [int(f.max()) + 1 if f.dtype.kind == "i" else f[0].size for f in features]
    matrix, start = np.empty((len(order), sum(widths)), np.float32), 0
    for feature, width in zip(features, widths, strict=True):
        for block in _blocks(feature[order], width):
            count = block.shape[1]
            # NumPy sums a single column in another order, which would change the fingerprint.
            padded = np.repeat(block, 2, axis=1) if count == 1 else block
            matrix[:, start : start + count] = _scaled(padded, num_train, standardize)[:, :count]
            start += count
    return matrix


def _blocks(feature: np.ndarray, width: int) -> Iterator[np.ndarray]:
    for start in range(0, width, _BLOCK_COLUMNS):
        stop = min(start + _BLOCK_COLUMNS, width)
        if feature.dtype.kind == "i":
            yield (feature[:, None] == np.arange(start, stop)).astype(np.float32)
        else:
            yield np.ascontiguousarray(feature.reshape(len(feature), -1)[:, start:stop])


def _scaled(inputs: np.ndarray, num_train: int, standardize: bool) -> np.ndarray:
    """Fills and standardizes with the training rows' statistics for each column or channel."""
    known = np.ma.masked_invalid(inputs[:num_train].reshape(-1, inputs.shape[-1]))
    mean, deviation = known.mean(0, np.float64).filled(0), known.std(0, np.float64).filled(1)
    inputs = np.where(np.isnan(inputs), mean, inputs)
    if standardize:
        inputs -= mean
        inputs /= np.where(deviation > 1e-9 * np.abs(mean), deviation, 1)
    return inputs.astype(np.float32)
