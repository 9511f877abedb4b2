"""A tree of host arrays as a folder in Orbax's format, written and read by one process."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchharness.params.paths import Tree


def write_tree(path: Path, tree: Tree) -> None:
    with _plainly_named(path) as plain, _orbax_trees().checkpointer() as checkpointer:
        checkpointer.save(plain, tree)
    for note in path.glob("commit_success.txt"):  # It names the folder, which may name its user.
        note.write_bytes(b"")


def read_tree(path: Path, only: Iterable[str] | None = None) -> Tree:
    """With `only`, reads just those keys of a flat tree."""
    options = {} if only is None else {"args": _orbax_trees().only(only)}
    with _plainly_named(path) as plain, _orbax_trees().checkpointer() as checkpointer:
        return checkpointer.restore(plain, **options)


def prepare_saving() -> None:
    """Imports Orbax, which is slow, so that the first save takes no longer than the others."""
    _orbax_trees()


def cause_of(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if system_error := re.search(r"os_error_code='(\d+)'", str(error)):  # From TensorStore.
        return os.strerror(int(system_error[1]))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return os.strerror(error.errno)
    return str(error).split("\n")[0].split(" [")[0].rstrip(".")[:300] or type(error).__name__


@contextlib.contextmanager
def _plainly_named(path: Path) -> Iterator[Path]:
    """`path`, through a link if Orbax could misread it: it takes a backslash for a slash."""
    folder = path.parent.resolve()
    if re.fullmatch(r"(/\.?[\w-]+)+", str(folder), re.ASCII):
        yield folder / path.name
        return
    with tempfile.TemporaryDirectory() as temporary:
        (link := Path(temporary, "link")).symlink_to(folder)
        yield link / path.name


def _orbax_trees() -> Any:
    from benchharness.storage import orbax_trees

    return orbax_trees
