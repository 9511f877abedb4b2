"""The one rule by which the name of a file, a folder or a TFDS split says what it is for."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchharness.errors import InputError

_WORDS = {
    "train": "train|training|trn|trainval|traindev",
    "valid": "val|valid|validate|validating|validation|dev|devel|newsdev|trainval|traindev",
    "test": "tests?|testing|tst|devtest|newstest|test[ab]",
    "eval": "evals?|evaluate|evaluation",
    "holdout": "(?:hold|held) ?out",
}
_GLUED = "(?:sets?|data|dataset|split|text|images)?"
_PATTERNS = {kind: re.compile(rf"\b(?:{words}){_GLUED}\b") for kind, words in _WORDS.items()}
# The word is common in titles of books, so it names a split only as the whole name.
_DEVELOPMENT = re.compile(rf"development ?{_GLUED}(?: (?:txt|tsv|csv|bin|gz))*")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_MAX_LISTED = 3

EITHER_HELD_OUT = ("eval", "holdout")
"""These stand for `valid`, or for `test` if another name has taken `valid`."""


def split_words(name: str) -> set[str]:
    """Which of train, valid, test, eval and holdout a name has as whole words, in any spelling."""
    texts = [
        " ".join(re.findall(r"[^\W\d_]+", n.lower())) for n in (name, _CAMEL_CASE.sub(" ", name))
    ]
    if _DEVELOPMENT.fullmatch(texts[0]):
        return {"valid"}
    found = {kind for kind, pattern in _PATTERNS.items() if any(map(pattern.search, texts))}
    if found & {"valid", "test"}:  # As in holdout_test.
        found -= {*EITHER_HELD_OUT}
    return found


def by_split(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """A path is training data unless a word in its name says otherwise. The order is kept."""
    found: dict[str, list[Path]] = {}
    for path in paths:
        words = sorted(split_words(path.name)) or ["train"]
        if len(words) > 1:
            raise InputError(
                f"the name of {path} says both {words[0]} and {words[1]}. Rename it for one "
                "split, or move it away."
            )
        found.setdefault(words[0], []).append(path)
    check_none_unnamed(found.get("train", []))
    for word in EITHER_HELD_OUT:
        if word in found:
            free = [split for split in ("valid", "test") if split not in found]
            if not free:
                raise InputError(
                    f"{found[word][0]} is held out, but {found['valid'][0].name} is already valid "
                    f"and {found['test'][0].name} test. Rename it for one of them, or move it away."
                )
            found[free[0]] = found.pop(word)
    return found


def check_none_unnamed(paths: Sequence[Path]) -> None:
    """Beside a name that says train, one that says nothing may be held out: no list knows all."""
    named = [path for path in paths if "train" in split_words(path.name)]
    unnamed = [path for path in paths if not split_words(path.name)]
    if named and unnamed:
        raise InputError(
            f"{unnamed[0]} would be trained on, but unlike {named[0].name} its name does not say "
            "so. Put train, val or test in its name, or move it away."
        )


def describe_origin(found: Mapping[str, Sequence[Path] | Path], tenths: Sequence[str] = ()) -> str:
    """Which files went where. The splits in `tenths` come from `train` unless they were found."""
    parts = {split: "a tenth of train" for split in tenths if "train" in found}
    parts |= {
        s: _listed([paths] if isinstance(paths, Path) else paths) for s, paths in found.items()
    }
    return "; ".join(f"{s}: {parts[s]}" for s in ("train", "valid", "test") if s in parts)


def _listed(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - _MAX_LISTED:,} more" if len(paths) > _MAX_LISTED else ""
    return ", ".join(path.name for path in paths[:_MAX_LISTED]) + more
