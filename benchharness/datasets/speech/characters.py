"""A token for each character of the training transcripts."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from benchharness.datasets.core.dataset import Location
from benchharness.errors import InputError

_FILE_NAME = "alphabet.txt"
_FIRST = 2


@dataclasses.dataclass(frozen=True)
class Characters:
    """Token 0 is CTC's blank, and 1 a character that training does not have."""

    alphabet: str
    unknown_id: ClassVar[int] = 1

    @classmethod
    def load(cls, location: Location, texts: Callable[[], Iterable[str]]) -> "Characters":
        """A stored trial gets the alphabet that it began with."""
        if (kept := location.kept_files.get(_FILE_NAME)) is not None:
            try:
                return cls(kept.decode())
            except UnicodeDecodeError:
                raise InputError(f"the trial's {_FILE_NAME} is damaged.") from None
        return cls("".join(sorted({character for text in texts() for character in text})))

    @property
    def vocab_size(self) -> int:
        return _FIRST + len(self.alphabet)

    @property
    def files(self) -> Mapping[str, bytes]:
        return {_FILE_NAME: self.alphabet.encode()}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        ids = {character: n for n, character in enumerate(self.alphabet, _FIRST)}
        return [[ids.get(character, self.unknown_id) for character in text] for text in texts]

    def to_text(self, ids: np.ndarray) -> str:
        symbols = "", "\N{REPLACEMENT CHARACTER}", *self.alphabet
        return "".join(symbols[n] for n in ids)
