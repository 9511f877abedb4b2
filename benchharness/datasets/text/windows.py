"""Cuts a sequence of tokens into the examples of next-token prediction."""

import dataclasses
import functools
from typing import Any, Protocol

import numpy as np

from benchharness.datasets.core.splits import Batch, Split

_MAX_TOKENS_ON_DEVICE = 20_000_000
"""They take 12 bytes each. Streaming costs a small model more than its steps, and bars packs."""


class Tokens(Protocol):
    @property
    def content_hash(self) -> str: ...

    def read(self, span: range) -> tuple[np.ndarray, Any]:
        """The tokens, and the bytes of text that each stands for, or None if that is not known."""


@dataclasses.dataclass(frozen=True)
class Span:
    tokens: Tokens
    positions: range

    def held_out_from(self, edge: int) -> dict[str, "Span"]:
        parts = {"train": self.positions[:edge], "valid": self.positions[edge:]}
        return {split: Span(self.tokens, positions) for split, positions in parts.items()}

    def with_last_tenth_held_out(self) -> dict[str, "Span"]:
        return self.held_out_from(len(self.positions) * 9 // 10)


class Windows(Split):
    """Consecutive windows over a span. Every token but the first is a target once."""

    def __init__(self, span: Span, length: int) -> None:
        self._tokens, self._positions, self._length = span.tokens, span.positions, length

    def __len__(self) -> int:
        return -(-(len(self._positions) - 1) // self._length)

    @functools.cached_property
    def training_arrays(self) -> Batch | None:
        if (count := len(self._positions)) > _MAX_TOKENS_ON_DEVICE:
            return None
        tokens = np.zeros(len(self) * self._length + 1, np.int32)
        tokens[:count] = self._tokens.read(self._positions)[0]
        weights = (np.arange(len(tokens) - 1) < count - 1).astype(np.float32)
        flat = {"inputs": tokens[:-1], "targets": tokens[1:], "weights": weights}
        return {name: array.reshape(-1, self._length) for name, array in flat.items()}

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        windows = np.zeros((len(indices), self._length + 1), np.int32)
        weights, num_bytes = np.zeros((2, len(indices), self._length), np.float32)
        sizes = None
        for row, start in enumerate((indices * self._length).tolist()):
            tokens, sizes = self._tokens.read(self._positions[start : start + self._length + 1])
            windows[row, : len(tokens)] = tokens
            weights[row, : len(tokens) - 1] = 1
            if seeds is None and sizes is not None:
                num_bytes[row, : len(tokens) - 1] = sizes[1:]
        batch: Batch = {"inputs": windows[:, :-1], "targets": windows[:, 1:], "weights": weights}
        if seeds is None and sizes is not None:
            batch["amounts"] = {"bytes": num_bytes}
        return batch

    def fingerprint(self) -> str:
        return f"{self._tokens.content_hash}[{self._positions.start}:{self._positions.stop}]"
