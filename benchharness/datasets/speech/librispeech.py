"""Speech recognition on folders in LibriSpeech's layout."""

import functools
from pathlib import Path
from typing import Annotated, Any

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS, constant_dataset
from benchharness.datasets.core.listing import folders_with, visible
from benchharness.datasets.core.split_names import by_split, describe_origin, split_words
from benchharness.datasets.speech.characters import Characters
from benchharness.datasets.speech.clips import Clips
from benchharness.datasets.speech.front_end import NUM_BINS, SAMPLE_RATE, num_frames
from benchharness.datasets.speech.spec_augment import SpecAugment
from benchharness.datasets.speech.standardization import BinStatistics
from benchharness.datasets.speech.stream import FRAMES_PER_OUTPUT, ClipStream, Limits
from benchharness.datasets.text.pieces import Pieces, load_pieces, unigram_size
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.bounds import Check, Count, Fraction, PositiveInt
from benchharness.registry import datasets

Seconds = Annotated[float, Check("from 0.01 to 3600", lambda seconds: 0.01 <= seconds <= 3600)]

_EXPECTED = "a folder with SPLIT/SPEAKER/CHAPTER/*.flac, for splits such as train-clean-100"
_PUBLISHED_SPLITS = (
    *("train-clean-100", "train-clean-360", "train-other-500"),
    *("dev-clean", "dev-other", "test-clean", "test-other"),
)
"""A recipe may skip one that the user has not downloaded."""


@datasets.register("librispeech", suggests={"loss": "ctc", "metrics": "speech_metrics"})
def librispeech(
    location: Location,
    *,
    tokenizer: str | Path = "unigram:1024",
    max_clip_seconds: Seconds = 20.0,
    max_transcript_length: PositiveInt = 256,
    skipped_folders: tuple[str, ...] = (),
    time_masks: Count = 10,
    time_mask_ratio: Fraction = 0.05,
    frequency_masks: Count = 2,
    frequency_mask_bins: Count = 27,
) -> Dataset:
    """Transcribed 16 kHz FLAC clips in LibriSpeech's layout, as log-mel spectrograms.

    Args:
        tokenizer: `characters`; `unigram:N`, which is trained on the training transcripts and has
            N tokens; or the path of a SentencePiece model.
        max_clip_seconds: Clips are padded to this, and longer ones are left out.
        max_transcript_length: Clips whose transcript has more characters are left out.
        skipped_folders: Splits' folders not to read, such as `test-other`.
        time_masks: The spans of frames that SpecAugment zeroes in each training clip.
        time_mask_ratio: Their largest length, as a share of the clip's.
        frequency_masks: The spans of bins that it zeroes.
        frequency_mask_bins: Their largest width.
    """
    root, folders = _split_folders(location.existing("librispeech", _EXPECTED), skipped_folders)
    limits = Limits(round(max_clip_seconds * SAMPLE_RATE), max_transcript_length)
    found = {split: Clips.under(root, paths) for split, paths in folders.items()}
    clips = {split: limits.applied_to(every, split) for split, every in found.items()}
    if "train" not in clips and not location.kept_files:
        raise InputError(
            f"{root} has no training folder, such as train-clean-100, to take the tokens and the "
            "statistics of the bins from."
        )
    chosen = _tokenizer(str(tokenizer), location, found.get("train"))
    del found
    statistics = BinStatistics.load(location, lambda: clips["train"])
    files = {**chosen.files, **statistics.files}
    return Dataset(
        _spec(limits, chosen.vocab_size),
        {split: ClipStream(kept, chosen, limits, files) for split, kept in clips.items()},
        statistics.prepare,
        SpecAugment(time_masks, time_mask_ratio, frequency_masks, frequency_mask_bins),
        origin=describe_origin(folders),
        files=files,
        to_text=chosen.to_text,
    )


def _split_folders(root: Path, skipped: tuple[str, ...]) -> tuple[Path, dict[str, list[Path]]]:
    folders = folders_with(".flac", root)
    if [folder.name for folder in folders] == ["LibriSpeech"]:  # As the archives unpack.
        return _split_folders(folders[0], skipped)
    present = [entry.name for entry in visible(root) if entry.is_dir()]
    for name in skipped:
        if name not in (*present, *_PUBLISHED_SPLITS):
            raise InputError(
                f"skipped_folders has {name!r:.60}, which is no folder in {root}."
                f"{suggestion(name, present)}"
            )
    folders = [folder for folder in folders if folder.name not in skipped]
    if not any(split_words(folder.name) for folder in folders):
        raise InputError(f"{root} has no split with FLAC files. For librispeech it is {_EXPECTED}.")
    for folder in folders_with(".txt", root):
        if split_words(folder.name) and folder not in folders and folder.name not in skipped:
            raise InputError(
                f"{folder} has text but no FLAC files. Convert its clips to FLAC, or name "
                "it in skipped_folders."
            )
    return root, by_split(folders)


def _tokenizer(name: str, location: Location, train: Clips | None) -> Characters | Pieces:
    """From all training transcripts, so that the limits do not change the tokens."""
    texts = functools.partial(iter, train.texts if train else ())
    if name == "characters":
        return Characters.load(location, texts)
    return load_pieces(name, location, train.transcript_files if train else (), texts)


def _spec(limits: Limits, vocab_size: int) -> DataSpec:
    frames = num_frames(limits.samples)
    return DataSpec(
        input_shape=(frames, NUM_BINS),
        output_shape=(-(-frames // FRAMES_PER_OUTPUT), vocab_size),
        input_kind="audio",
        target_kind="sequences",
    )


def _stand_in(
    tokenizer: str | Path,
    max_clip_seconds: float,
    max_transcript_length: int,
    skipped_folders: tuple[str, ...],
    **masks: Any,
) -> Dataset | None:
    if not (vocab_size := unigram_size(str(tokenizer))):
        return None
    limits = Limits(round(max_clip_seconds * SAMPLE_RATE), max_transcript_length)
    steps = {"prepare": BinStatistics().prepare, "augment": SpecAugment(**masks)}
    return constant_dataset(_spec(limits, vocab_size), limits.empty_batch(1), **steps)


KNOWN_SPECS["librispeech"] = _stand_in
