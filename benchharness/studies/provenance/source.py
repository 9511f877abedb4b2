"""Keeps a copy of a study's file, and of the files and code that it names, in its directory.

The copy can be run where it lies. Nothing ever loads it unasked.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchharness.formats.text import read_text
from benchharness.hyperparameters.schema import TOKENIZER_FILE
from benchharness.hyperparameters.values import to_plain
from benchharness.registry.plugins import SourceFile
from benchharness.storage.files import write_atomically
from benchharness.studies.spec.study_file import Study

FOLDER = "study_source"
_EARLIER, _AS_WRITTEN = "earlier", "as_written"
_INDEX = ".current"
_NOT_KEPT = ("data_dir", "external_checkpoint_path", "teacher_checkpoint", "workdir", "depends_on")
_PATH_KEYS = (
    *_NOT_KEPT,
    "hparam_file",
    "optimizer",
    "plugin",
    "plugins",
    "search_space",
    "tokenizer",
)


def keep_source(directory: Path, study: Study, code: Sequence[SourceFile]) -> None:
    """A file that has changed since an earlier sweep moves to `earlier/`."""
    folder, files = directory / FOLDER, _files(study, code)
    index = json.dumps(sorted(name.as_posix() for name in files), indent=0)
    if not (folder / _INDEX).is_file() or (folder / _INDEX).read_bytes() != index.encode():
        write_atomically(folder / _INDEX, index)
    if study.path.parent.resolve() == folder.resolve():
        return
    for name, content in files.items():
        if (file := folder / name).is_file():
            if (old := file.read_bytes()) == content:
                continue
            write_atomically(folder / _EARLIER / f"{_hash(old)}-{file.name}", old)
        write_atomically(file, content)


def current_files(directory: Path) -> list[Path]:
    """What the last sweep used. A file that it no longer used may hold what the user took back."""
    folder = directory / FOLDER
    names = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file()]
    if (folder / _INDEX).is_file():
        listed = read_text(folder / _INDEX)
        names = [name for name in names if json.dumps(name.as_posix()) in listed]
    return [
        folder / name
        for name in names
        if name.parts[0] not in (_EARLIER, _AS_WRITTEN) and "__pycache__" not in name.parts
        if not name.name.startswith(".")
    ]


def kept_study_file(directory: Path, name: str) -> Path | None:
    """`name` is the study's, which is that of its file without the suffix."""
    files = [file for file in current_files(directory) if file.parent.name == FOLDER]
    return next((file for file in files if file.stem == name and file.suffix != ".py"), None)


def _files(study: Study, code: Sequence[SourceFile]) -> dict[Path, bytes]:
    base, files, renamed = Path(os.path.normpath(study.path.parent)), {}, {}

    def place_of(path: Path) -> Path:
        path = Path(os.path.normpath(path))
        if path.is_relative_to(base):
            return path.relative_to(base)
        return Path("outside", _hash(bytes(path.parent)), path.name)

    for reference in study.references:
        if reference.key.endswith(_NOT_KEPT):
            target = Path(os.path.normpath(reference.path))
        elif reference.path.is_file():
            target = place_of(reference.path)
            files[target] = reference.path.read_bytes()
        elif reference.key.endswith(".tokenizer") and reference.path.is_dir():
            target = place_of(reference.path)
            files[target / TOKENIZER_FILE] = (reference.path / TOKENIZER_FILE).read_bytes()
        else:  # The name of a shipped recipe.
            continue
        if Path(reference.written) != target:
            renamed[reference.written] = target.as_posix()
    for file in code:
        beside = place_of(file.plugin_file).parent if file.plugin_file else Path()
        files[beside / file.import_path] = file.content
    name = Path(study.path.name)
    if study.is_file and not renamed:
        return files | {name: study.path.read_bytes()}
    if study.is_file:
        files[Path(_AS_WRITTEN, name)] = study.path.read_bytes()
    document = _with_paths(to_plain(study.document), renamed)
    # JSON is YAML too. A dict from Python may hold NumPy's numbers.
    text = json.dumps(document, indent=2, ensure_ascii=False, default=lambda array: array.tolist())
    return files | {name: text.encode()}


def _with_paths(node: Any, renamed: Mapping[str, str], key: str = "") -> Any:
    """Replaces values only under keys that take paths, since `digits` may name a folder too."""
    if isinstance(node, Mapping):
        return {name: _with_paths(value, renamed, str(name)) for name, value in node.items()}
    if isinstance(node, tuple):
        return [_with_paths(item, renamed, key) for item in node]
    takes_path = key.endswith(_PATH_KEYS)
    return renamed.get(node, node) if takes_path and isinstance(node, str) else node


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
