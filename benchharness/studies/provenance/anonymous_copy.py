"""Copies a study's files without what would tell a reviewer who ran it, and where."""

import collections
import contextlib
import json
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchharness.plan.manifest import FILE_NAME, folder_name
from benchharness.results.formatting import join_some
from benchharness.results.records import CRASH_FILE
from benchharness.results.study_results import Results
from benchharness.studies.provenance import source
from benchharness.studies.provenance.anonymity import Anonymizer


def copy_anonymously(results: Results, files: Sequence[Path], copy: Path) -> None:
    """Warns of a name that stays because the study or its code depends on it."""
    directory = results.directory
    anonymizer = Anonymizer(directory, _documents(files))
    folders = {  # A `vary` over paths puts them into its workloads' names.
        plan.folder: folder_name(renamed)
        for plan in results.manifest.workloads
        if (renamed := anonymizer.without_paths(plan.name)) != plan.name
    }
    left = collections.defaultdict(list)
    for file in files:
        name = file.relative_to(directory)
        content, text = _anonymous(anonymizer, name, file.read_bytes())
        if folders and name == Path(FILE_NAME):
            for old, new in folders.items():
                text = text.replace(json.dumps(old), json.dumps(new))
            content = text.encode()
        name = Path(*(folders.get(part, part) for part in name.parts))
        for word in anonymizer.names_in(f"{copy.name}/{name}\n{text}"):
            left[word].append(str(name))
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(content)
    for word, places in left.items():
        warnings.warn(
            f"{word} is the name of a user or a host, and is still in the archive's "
            f"{join_some(places, 3)}, since changing it could break the study. For an anonymous "
            "review, check whether it gives you away.",
        )


def _documents(files: Sequence[Path]) -> Iterator[Any]:
    for file in files:
        if file.suffix == ".json" and not _is_vocabulary(content := file.read_bytes()):
            with contextlib.suppress(ValueError, RecursionError):  # A dropped trial may be damaged.
                yield json.loads(content)


def _is_vocabulary(content: bytes) -> bool:
    """A tokenizer's words may look like anything, and must stay as they are."""
    return b'"vocab"' in content and b'"pre_tokenizer"' in content


def _anonymous(anonymizer: Anonymizer, name: Path, content: bytes) -> tuple[bytes, str]:
    """The new content, and its text if it is one that a person may have written a name into."""
    if _is_vocabulary(content):
        return content, ""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        return anonymizer.without_paths_in_binary(content), ""
    text = anonymizer.without_paths(text)
    if name.name == CRASH_FILE or name.suffix == ".log":
        text = anonymizer.without_names(text)
    elif name.suffix == ".json":
        text = anonymizer.without_hosts(text)
    elif name.parts[0] == source.FOLDER:
        text = anonymizer.without_names_in_prose(text)
    return text.encode(), text
