"""Streams clips as padded samples and tokens."""

import dataclasses
import hashlib
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from benchharness.datasets.core.listing import composed
from benchharness.datasets.core.splits import Batch, Split
from benchharness.datasets.speech.audio import read_samples
from benchharness.datasets.speech.clips import Clips
from benchharness.datasets.speech.front_end import SAMPLE_RATE, num_frames
from benchharness.errors import InputError

FRAMES_PER_OUTPUT = 4
"""The built-in models give one output, and so at most one token, every 40 ms."""

_TEXTS_AT_ONCE = 1024


class Tokenizer(Protocol):
    @property
    def unknown_id(self) -> int: ...

    def encode(self, texts: list[str]) -> Sequence[Sequence[int]]: ...


@dataclasses.dataclass(frozen=True)
class Limits:
    """Every example is padded to these. Longer ones are left out."""

    samples: int
    characters: int

    def empty_batch(self, size: int) -> Batch:
        """`text` has the transcript's code points, since its tokens may not spell it exactly."""

        def zeros(*shape: int) -> np.ndarray:
            return np.zeros((size, *shape), np.int32)

        return {
            "inputs": {"audio": np.zeros((size, self.samples), np.int16), "lengths": zeros()},
            "targets": {
                "tokens": zeros(self.tokens),
                "lengths": zeros(),
                "text": zeros(self.characters),
            },
            "weights": np.zeros(size, np.float32),
        }

    @property
    def tokens(self) -> int:
        return self.characters + 1  # SentencePiece puts a space in front.

    def applied_to(self, clips: Clips, split: str) -> Clips:
        fits = clips.num_samples <= self.samples
        fits &= np.strings.str_len(clips.texts) <= self.characters
        if fits.all():
            return clips
        message = (
            f"{(~fits).sum():,} of the {len(clips):,} {split} clips, such as "
            f"{clips.path(int(fits.argmin()))}, are over max_clip_seconds "
            f"({self.samples / SAMPLE_RATE:g}) or max_transcript_length ({self.characters})"
        )
        if not fits.any():
            raise InputError(f"{message}. Raise these.")
        warnings.warn(f"{message}, and are left out.")
        return clips.where(fits)


class ClipStream(Split):
    """An example weighs as much as it has tokens. `settings` are the dataset's kept files."""

    def __init__(
        self, clips: Clips, tokenizer: Tokenizer, limits: Limits, settings: Mapping[str, bytes]
    ) -> None:
        self._clips, self._tokenizer, self._limits = clips, tokenizer, limits
        self._settings = settings
        with_unknown = []
        for start in range(0, len(clips), _TEXTS_AT_ONCE):
            texts = clips.texts[start : start + _TEXTS_AT_ONCE].tolist()
            for index, tokens in enumerate(tokenizer.encode(texts), start):
                self._check(index, tokens)
                if tokenizer.unknown_id in tokens:
                    with_unknown.append(index)
        if with_unknown:
            warnings.warn(
                f"{len(with_unknown):,} of {len(clips):,} transcripts, such as that of "
                f"{clips.path(with_unknown[0])}, have characters that the tokenizer lacks, so "
                "those words count as errors. Is their case that of the training transcripts?"
            )

    def __len__(self) -> int:
        return len(self._clips)

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        clips, batch = self._clips, self._limits.empty_batch(len(indices))
        inputs, targets, texts = batch["inputs"], batch["targets"], clips.texts[indices].tolist()
        inputs["lengths"][:] = clips.num_samples[indices]
        for row, tokens in enumerate(self._tokenizer.encode(texts)):
            samples = read_samples(clips.path(indices[row]), inputs["lengths"][row])
            inputs["audio"][row, : len(samples)] = samples
            targets["tokens"][row, : len(tokens)] = tokens
            targets["text"][row, : len(texts[row])] = list(map(ord, texts[row]))
            targets["lengths"][row] = batch["weights"][row] = len(tokens)
        return batch

    def fingerprint(self) -> str:
        """Hashes every name, length and transcript, the settings, and the sound of a few clips."""
        digest = hashlib.sha256(self._clips.num_samples.tobytes())
        for text in itertools.chain(self._clips.names, self._clips.texts):
            digest.update(f"{composed(text)}\n".encode())
        for _, content in sorted(self._settings.items()):
            digest.update(content)
        return f"{super().fingerprint()}:{digest.hexdigest()[:16]}"

    def _check(self, index: int, tokens: Sequence[int]) -> None:
        if 0 in tokens or not 0 < len(tokens) <= self._limits.tokens:
            raise InputError(
                f"the tokenizer cannot spell the transcript of {self._clips.path(index)}: it "
                f"needs 1 to {self._limits.tokens} tokens, none of them 0, which is CTC's blank. "
                "Check for characters that the tokenizer lacks."
            )
        # CTC needs a blank between two equal tokens.
        needed = len(tokens) + sum(a == b for a, b in itertools.pairwise(tokens))
        samples = self._clips.num_samples[index]
        if needed > (outputs := -(-num_frames(samples) // FRAMES_PER_OUTPUT)):
            raise InputError(
                f"the transcript of {self._clips.path(index)} is too long for its "
                f"{samples / SAMPLE_RATE:.2f} s: it needs {needed} outputs of 40 ms, and the clip "
                f"has {outputs}. Correct the transcript, remove the clip, or use longer tokens."
            )
