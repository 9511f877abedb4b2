"""Reads FLAC files of one channel at 16 kHz, with errors that name the file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchharness.datasets.speech.front_end import SAMPLE_RATE
from benchharness.errors import InputError, import_extra
from benchharness.formats.files import reading


def count_samples(path: Path) -> int:
    """From the header. The last sample is decoded too, which finds a file that was cut short."""
    with _opened(path) as sound:
        if not sound.frames:
            raise InputError(f"{path} has no samples. Remove it and its transcript.")
        sound.seek(sound.frames - 1)
        if len(sound.read(1, "int16")) != 1:
            raise InputError(f"{path} is shorter than its header says. Fetch it again.")
        return sound.frames


def read_samples(path: Path, count: int) -> np.ndarray:
    """As 16-bit integers, whatever the file's depth. `count` is from `count_samples`."""
    with _opened(path) as sound:
        samples = sound.read(count + 1, "int16")
    if len(samples) != count:
        raise InputError(f"{path} is damaged, or has changed while it was in use.")
    return samples


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = import_extra("soundfile", "the dataset librispeech", "speech")
    try:
        # Python opens the file, since libsndfile does not say why it cannot.
        with (
            reading(path),
            path.open("rb") as file,
            soundfile.SoundFile(file.fileno(), closefd=False) as sound,
        ):
            # libsndfile also opens a renamed WAV file, and rounds its float samples to silence.
            if sound.format != "FLAC":
                raise InputError(
                    f"{path} is not FLAC, but {sound.format}. Convert it: ffmpeg -i OLD NEW.flac"
                )
            if (sound.samplerate, sound.channels) != (SAMPLE_RATE, 1):
                raise InputError(
                    f"{path} has {sound.channels} channel(s) at {sound.samplerate:,} Hz, but clips "
                    f"must have 1 at {SAMPLE_RATE:,} Hz. Convert it: "
                    f"ffmpeg -i OLD.flac -ac 1 -ar {SAMPLE_RATE} NEW.flac"
                )
            yield sound
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{path} is damaged, or is not FLAC: {error.error_string.rstrip('.')}."
        ) from None
