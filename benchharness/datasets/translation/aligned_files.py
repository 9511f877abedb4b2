"""Translation from pairs of text files, in which line n of one translates line n of the other."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS
from benchharness.datasets.core.split_names import by_split, describe_origin
from benchharness.datasets.translation import assembly
from benchharness.datasets.translation.assembly import Language
from benchharness.datasets.translation.pairs import Corpus, Pair
from benchharness.errors import InputError
from benchharness.formats.files import reading
from benchharness.formats.text import stripped_lines
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.registry import datasets

_MAX_LINE = 1_000_000
_UNREAD_SUFFIXES = (".bz2", ".zip", ".zst", ".7z")


@datasets.register("aligned_text", suggests=assembly.SUGGESTIONS)
def aligned_text(
    location: Location,
    *,
    source_language: Language = "de",
    target_language: Language = "en",
    tokenizer: str | Path = "unigram:8000",
    max_target_length: PositiveInt = 256,
    pack_examples: bool = True,
) -> Dataset:
    """Translation from files such as `train.de` and `train.en`, with a sentence on each line.

    Args:
        source_language: The ending of the files to translate from.
        target_language: The ending of the files to translate to.
        tokenizer: `unigram:N`, which is trained on both sides of the training split and has N
            pieces; or the path of a SentencePiece model.
        max_target_length: The tokens in a row, on each side. Longer pairs are left out.
        pack_examples: Whether a training row holds as many pairs as fit, or one.
    """
    assembly.check_languages(source_language, target_language)
    expected = f"a folder with files such as train.{source_language} and train.{target_language}"
    root = location.existing("aligned_text", expected)
    partners = _partners(root, source_language, target_language) if root.is_dir() else {}
    found = by_split(partners)
    if "train" not in found:
        raise InputError(f"{root} has no training text. data_dir must be {expected}.")
    corpora = {split: _corpus(sources, partners) for split, sources in found.items()}
    if "valid" not in corpora:
        corpora |= corpora["train"].with_tenth_held_out()
    origin = describe_origin(found, tenths=["valid"])
    return assembly.pair_dataset(
        corpora, location, tokenizer, max_target_length, pack_examples, origin
    )


KNOWN_SPECS["aligned_text"] = assembly.without_files


def _partners(root: Path, source: str, target: str) -> dict[Path, Path]:
    """Maps each file of the source language to that of the target language."""
    sources, targets = _by_stem(root, source), _by_stem(root, target)
    for own, others, language in ((sources, targets, target), (targets, sources, source)):
        for stem in sorted(own.keys() - others.keys()):
            raise InputError(
                f"{own[stem]} has no translation: {stem}.{language} is missing. Add it, or set "
                "source_language and target_language to the endings of the files."
            )
    return {sources[stem]: targets[stem] for stem in sorted(sources)}


def _by_stem(root: Path, language: str) -> dict[str, Path]:
    """Of a file that is there both compressed and not, the plain one."""
    name = re.compile(rf"([^.].*)\.{re.escape(language)}(\.txt)?(\.gz|\.xz)?", re.IGNORECASE)
    with reading(root):
        paths = sorted(root.iterdir(), reverse=True)
    found = {match[1]: p for p in paths if (match := name.fullmatch(p.name)) and not p.is_dir()}
    for path in paths:
        match = name.fullmatch(path.stem)
        if match and path.suffix.lower() in _UNREAD_SUFFIXES and match[1] not in found:
            raise InputError(f"cannot read {path}. Unpack it, or compress it with gzip or xz.")
    return found


def _corpus(sources: Sequence[Path], partners: Mapping[Path, Path]) -> Corpus:
    files = [(source, partners[source]) for source in sources]
    return Corpus([*itertools.chain(*files)], "text-2", functools.partial(_read_all, files))


def _read_all(files: Sequence[tuple[Path, Path]]) -> Iterator[Pair]:
    for paths in files:
        lines = itertools.zip_longest(*map(_lines, paths))
        for source, target in lines:
            if not (source or target):  # Also blank lines at the end of one file alone.
                continue
            if source is None or target is None:
                counts = [sum(1 for _ in _lines(path)) for path in paths]
                raise InputError(
                    f"{paths[0]} has {counts[0]:,} lines, but {paths[1]} has {counts[1]:,}. Each "
                    "line must translate the same line of the other file."
                )
            yield source, target


def _lines(path: Path) -> Iterator[str]:
    return stripped_lines(path, _MAX_LINE)
