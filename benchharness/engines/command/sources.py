"""The files that a command's results depend on. It finds them by reading, and runs nothing."""

import dataclasses
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchharness.errors import InputError
from benchharness.plan.manifest import digest
from benchharness.registry.imports import imported_names

_SCRIPTS = (".py", ".sh")
_NAMED_SCRIPT = re.compile(r"[\w./-]{1,250}\.(?:py|sh)\b")
_NAMED_MODULE = re.compile(r"(?:^|\s)(?:-m|--module)\s*([\w.]+)")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Each file with its hash. `absent` are the arguments that might have named one."""

    code: dict[Path, str]
    data: dict[Path, str]
    absent: list[Path]

    @property
    def fingerprint(self) -> dict[str, str]:
        return {
            "code": digest([*self.code.values()])[:12],
            "data": digest([*self.data.values()])[:12],
        }

    def changed(self) -> list[str]:
        before = dict.fromkeys(self.absent, "") | self.code | self.data
        return [str(file) for file, own in before.items() if _hash_of(file) != own]


@functools.cache
def snapshot(arguments: tuple[str, ...], workdir: Path, depends_on: tuple[Path, ...]) -> Snapshot:
    """As the files were when it was first asked for."""
    code, named = code_of(arguments, workdir), _paths_named(arguments, workdir)
    data = [
        *(path for path in named if _hash_of(path) and path not in code),
        *_files_under(depends_on),
    ]
    hashes = ({file: _hash_of(file) for file in files} for files in (code, data))
    return Snapshot(next(hashes), next(hashes), [path for path in named if not _hash_of(path)])


def _paths_named(arguments: Sequence[str], workdir: Path) -> list[Path]:
    """As `FILE` or `--flag=FILE`. A program that is found on the PATH is not among them."""
    words = [word for each in arguments for word in (each, each.partition("=")[2])]
    words = words if "/" in arguments[0] else words[2:]
    return [Path(os.path.normpath(workdir / word)) for word in dict.fromkeys(words) if word]


def code_of(arguments: Sequence[str], workdir: Path) -> list[Path]:
    """The scripts that the arguments name, and those that these name or import in turn."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    roots = [workdir, *(workdir / each for each in entries if each and not _has_packages(each))]
    pending = [f for f in _paths_named(arguments, workdir) if f.suffix in _SCRIPTS and _hash_of(f)]
    pending += _mentioned(" ".join(arguments), roots[:1], roots)
    roots += [file.parent for file in pending]
    found: dict[Path, None] = {}
    while pending:
        if (file := Path(os.path.normpath(pending.pop()))) in found:
            continue
        found[file], text = None, _read(file, _stamp(file))
        pending += _mentioned(text.decode(errors="replace"), [workdir, file.parent], roots)
        if file.suffix == ".py":
            # A made-up package, which has a number for each folder, lets relative imports resolve.
            package = ".".join(["_", *map(str, range(len(file.parents) - 1))])
            for name in imported_names(text, package):
                parts = name.split(".")
                depth = sum(part.isdecimal() for part in parts)
                is_relative = parts[0] == "_"
                places = [file.parents[-1 - depth]] if is_relative else [*roots, file.parent]
                pending += _modules(parts[depth + 1 :] if is_relative else parts, places)
    return sorted(found)


def _files_under(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.exists():
            raise InputError(f"depends_on has {path}, which does not exist.")
        inside = (each for each in path.rglob("*") if "__pycache__" not in each.parts)
        yield from sorted(filter(Path.is_file, inside)) if path.is_dir() else [path]


def _hash_of(file: Path) -> str:
    """Empty if it is no file. An argument may even be too long for the name of one."""
    try:
        return _hash(file, _stamp(file)) if file.is_file() else ""
    except OSError:
        return ""


def _mentioned(text: str, folders: Sequence[Path], roots: Sequence[Path]) -> Iterator[Path]:
    """As in a shell script, or in `exec(open("config.py").read())`."""
    code = re.sub(r"(?m)(^|\s)#.*", "", text)
    for name, folder in itertools.product(dict.fromkeys(_NAMED_SCRIPT.findall(code)), folders):
        if _hash_of(folder / name):
            yield folder / name
    for name in _NAMED_MODULE.findall(code):
        yield from _modules([*name.split("."), "__main__"], roots)


def _modules(parts: Sequence[str], roots: Sequence[Path]) -> Iterator[Path]:
    """A module's file, and those of its packages."""
    if parts[:1] == ["benchharness"]:
        return
    for root, count in itertools.product(dict.fromkeys(roots), range(1, len(parts) + 1)):
        stem = root.joinpath(*parts[:count])
        yield from filter(os.path.isfile, (Path(f"{stem}.py"), stem / "__init__.py"))


def _has_packages(folder: str) -> bool:
    return any(Path(folder).glob("*.dist-info"))


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _read(file: Path, stamp: tuple[int, ...]) -> bytes:
    return file.read_bytes()


@functools.cache
def _hash(file: Path, stamp: tuple[int, ...]) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:12]
