"""Takes absolute paths, host names and user names out of a study's files, for a blind review."""

import contextlib
import getpass
import json
import os
import re
import socket
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

_PATH_KEY = re.compile(r"dir|path|file|folder|checkpoint|plugin|tokenizer")
_USUAL_ROOTS = (
    *("home", "Users", "root", "tmp", "var", "opt", "usr", "srv", "mnt", "media", "data", "work"),
    *("workspace", "scratch", "private", "Volumes", "nfs", "gpfs", "lustre", "net", "content"),
)
_PART = r"(?:[\w.@+~=%-]|\\u[0-9a-f]{4})+(?<!\.)"
_HOME = re.compile(r"/(?:home|Users)/([^/]+)")
_NOBODY = ("root", "user", "admin", "ubuntu", "runner", "host", "localhost")
"""These identify no one, and are ordinary words."""
_PROSE = re.compile(r'(?:^|(?<=\s))#.*|"""[\s\S]*?"""', re.MULTILINE)


class Anonymizer:
    """Gives a path or a host one stand-in for all files, so that different ones stay apart.

    Parameters are named like paths too, as in `/Dense_0/kernel`. So a path is what a key for paths
    held, or what begins with a folder at the top of a file system.
    """

    def __init__(self, directory: Path, documents: Iterable[Any]) -> None:
        """`documents` are the contents of the study's JSON files."""
        paths = {str(directory.absolute()), str(directory.resolve()), os.environ.get("HOME", "")}
        self._hosts: dict[str, str] = {}
        for key, value in (item for document in documents for item in _texts(document)):
            if key in ("host", "coordinator_address"):
                self._hosts.setdefault(value, f"host{len(self._hosts) + 1}")
            elif _PATH_KEY.search(key) and (value.startswith("/") or "://" in value):
                paths.add(value)
        self._names = _names(paths, self._hosts)
        tops = {path.split("/")[1] for path in paths if path.startswith("/")}
        roots = _any_of({*_USUAL_ROOTS, *(top.name for top in Path("/").iterdir()), *tops} - {""})
        # Only a known path may hold spaces and the like, since its end is known.
        known = {path.rstrip("/") for path in paths if path.strip("/").count("/")}
        known |= {json.dumps(path)[1:-1] for path in known}
        self._path = rf"(?:{_any_of(known)}|/{roots}/{_PART})(?:{_PART})?(?:/{_PART})*"
        self._stand_ins: dict[str, str] = {}

    def without_paths(self, text: str) -> str:
        """`/home/me/texts/novels` becomes `path1/novels`."""
        return re.sub(rf"(?:file://|(?<![\w./~-])){self._path}", self._stand_in, text)

    def without_paths_in_binary(self, content: bytes) -> bytes:
        """Keeps the length, which a format such as SentencePiece's stores."""
        return re.sub(self._path.encode(), lambda match: b"x" * len(match[0]), content)

    def without_hosts(self, text: str) -> str:
        """For JSON, in which a host is a whole value."""

        def replace(match: re.Match[str]) -> str:
            return match[1] + json.dumps(self._hosts.get(json.loads(match[2]), "host"))

        return re.sub(r'("(?:host|coordinator_address)":\s*)("(?:[^"\\]|\\.)*")', replace, text)

    def without_names(self, text: str) -> str:
        return self._names.sub("anonymous", text)

    def without_names_in_prose(self, source: str) -> str:
        """Only comments and docstrings change, since a user may well be called `adam` or `max`."""
        return _PROSE.sub(lambda match: self.without_names(match[0]), source)

    def names_in(self, text: str) -> set[str]:
        return set(self._names.findall(text))

    def _stand_in(self, match: re.Match[str]) -> str:
        path = match[0]
        with contextlib.suppress(ValueError):
            path = json.loads(f'"{path}"')  # The same path has the same stand-in in JSON.
        name = self.without_names(PurePosixPath(match[0]).name)
        return self._stand_ins.setdefault(path, f"path{len(self._stand_ins) + 1}") + f"/{name}"


def _texts(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string, with the nearest key above it."""
    if isinstance(node, Mapping):
        for name, value in node.items():
            yield from _texts(value, name)
    elif isinstance(node, list):
        for value in node:
            yield from _texts(value, key)
    elif isinstance(node, str):
        yield key, node


def _names(paths: Iterable[str], hosts: Iterable[str]) -> re.Pattern[str]:
    """Matches the users and hosts that ran the study, and those that export it."""
    machines = {host.rpartition(":")[0] or host for host in (*hosts, socket.gethostname())}
    names = machines | {host.partition(".")[0] for host in machines if not host[:1].isdigit()}
    names |= {name for path in paths for name in _HOME.findall(path)}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    telling = {name for name in names if len(name) > 2 and name not in _NOBODY}
    return re.compile(rf"(?<![^\W_]){_any_of(telling)}(?![^\W_])", re.IGNORECASE)


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest, and without texts matches nothing."""
    ordered = sorted(texts, key=lambda text: (-len(text), text))
    return f"(?:{'|'.join(map(re.escape, ordered)) or '(?!)'})"
