"""Pairs the FLAC files of LibriSpeech's layout with their transcripts."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from benchharness.datasets.core.data_files import cached_bytes
from benchharness.datasets.core.listing import composed, files_by_folder
from benchharness.datasets.speech.audio import count_samples
from benchharness.errors import InputError
from benchharness.formats.text import read_text

_STRINGS = np.dtypes.StringDType()


@dataclasses.dataclass(frozen=True)
class Clips:
    """Columns with a row for each clip. `names` are paths relative to `root`."""

    root: Path
    names: np.ndarray
    num_samples: np.ndarray
    texts: np.ndarray
    transcript_files: tuple[Path, ...]

    @classmethod
    def under(cls, root: Path, folders: Iterable[Path]) -> "Clips":
        """Refuses a clip that lacks a transcript or cannot be read, and the reverse."""
        chapters, transcript_files = [], []
        for files in (files for folder in folders for files in files_by_folder(folder)):
            audio = [file for file in files if file.suffix.lower() == ".flac"]
            transcripts = [file for file in files if file.name.lower().endswith(".trans.txt")]
            if texts := _texts(audio, transcripts):
                names = np.array([str(file.relative_to(root)) for file in audio], _STRINGS)
                chapters.append((names, _sample_counts(audio), np.array(texts, _STRINGS)))
                transcript_files += transcripts
        names, counts, all_texts = map(np.concatenate, zip(*chapters, strict=True))
        return cls(root, names, counts, all_texts, tuple(transcript_files))

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int) -> Path:
        return self.root / self.names[index]

    def where(self, is_kept: np.ndarray) -> "Clips":
        columns = self.names[is_kept], self.num_samples[is_kept], self.texts[is_kept]
        return Clips(self.root, *columns, self.transcript_files)


def _texts(audio: Sequence[Path], transcripts: Sequence[Path]) -> list[str]:
    """What is said in each of one folder's clips. A line is a clip's name and then its words."""
    texts = dict.fromkeys((composed(file.stem) for file in audio), "")
    for path in transcripts:
        for number, line in enumerate(read_text(path).splitlines(), 1):
            # Joining files leaves their byte-order marks at the starts of lines.
            if not (fields := line.removeprefix("\ufeff").split()):
                continue
            name, where = composed(fields[0]), f"line {number} of {path}"
            if name not in texts:
                raise InputError(
                    f"{where} starts with {name!r:.60}, but that folder has no such FLAC file. A "
                    "line is a clip's name without .flac, a space, and the words."
                )
            if texts[name]:
                raise InputError(f"{where} is a second transcript of {name}. Keep one.")
            if len(fields) == 1:
                raise InputError(f"{where} has no words for {name}. Add them, or remove the clip.")
            # SentencePiece decodes to this form, and references must be spelled the same.
            texts[name] = unicodedata.normalize("NFKC", " ".join(fields[1:]))
    for file in audio:
        if not texts[composed(file.stem)]:
            place = transcripts[0] if transcripts else "a *.trans.txt in its folder"
            raise InputError(
                f"{file} has no transcript. Add a line to {place}, or remove the clip."
            )
    return [texts[composed(file.stem)] for file in audio]


def _sample_counts(audio: Sequence[Path]) -> np.ndarray:
    def count() -> bytes:
        return np.array([count_samples(file) for file in audio], "<i8").tobytes()

    return np.frombuffer(cached_bytes("speech", audio, count), "<i8")
