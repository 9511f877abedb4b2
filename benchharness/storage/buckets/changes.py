"""What has changed in a folder, and an order of requests of which every prefix can be resumed."""

import dataclasses
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path

from benchharness.storage.buckets import layout
from benchharness.storage.buckets.layout import PROGRESS, Layout
from benchharness.storage.buckets.store import Request, Store

Signature = list[int]


def signature(file: Path) -> Signature:
    status = file.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def files_in(base: Path, folder: Path) -> dict[str, Signature]:
    """By key. A checkpoint never changes but as a whole, so its `progress.json` stands for it."""
    found = {}
    if (top := base / folder).is_file():
        return {folder.as_posix(): signature(top)}
    for path, subfolders, names in os.walk(top):
        subfolders[:] = [name for name in subfolders if not layout.is_private(name)]
        prefix = os.path.join(path, "")[len(str(base)) + 1 :]  # noqa: PTH118 (Path is slow.)
        for name in names:
            if not layout.is_private(name):
                try:
                    status = os.stat(f"{path}/{name}")  # noqa: PTH116
                except FileNotFoundError:
                    continue
                if stat.S_ISREG(status.st_mode):
                    found[prefix + name] = [status.st_ino, status.st_size, status.st_mtime_ns]
    kinds = Layout(found)
    return {key: value for key, value in found.items() if not kinds.is_array(key)}


@dataclasses.dataclass
class Changes:
    """`frozen` keeps the files as they were, while the run changes or deletes them."""

    frozen: Path
    layout: Layout
    changed: dict[str, Signature] = dataclasses.field(default_factory=dict)
    arrays: set[str] = dataclasses.field(default_factory=set)
    gone: set[str] = dataclasses.field(default_factory=set)

    def obsolete(self, stored: Set[str]) -> set[str]:
        """What has gone, with its arrays; and what a killed writer left of a checkpoint."""
        kinds, touched = self.layout, self.gone | self.changed.keys()
        trials = {kinds.trial(key) for key in touched if kinds.is_progress(key)}
        trials |= {kinds.trial(key) for key in touched if kinds.is_metadata(key)}
        arrays = (key for key in stored if kinds.trial(key) in trials and kinds.is_array(key))
        marks = {key: f"{kinds.checkpoint(key)}{PROGRESS}" for key in arrays}
        unused = {key for key, mark in marks.items() if mark in touched or mark not in stored}
        return self.gone | (unused - self.arrays)

    def stages(self, store: Store, stored: Set[str]) -> Iterator[list[Request]]:
        """Each stage must end before the next begins."""
        kinds, left, obsolete = self.layout, {*self.changed, *self.arrays}, self.obsolete(stored)

        def uploads(is_due: Callable[[str], bool]) -> list[Request]:
            left.difference_update(due := sorted(filter(is_due, left)))
            return [store.upload(key, self.frozen / key) for key in due]

        def deletions(is_due: Callable[[str], bool]) -> list[Request]:
            obsolete.difference_update(due := sorted(filter(is_due, obsolete)))
            return [store.delete(key) for key in due]

        def vouches(key: str) -> bool:
            return kinds.is_progress(key) or kinds.is_metadata(key) or kinds.is_report(key)

        replaced = sorted(filter(kinds.is_progress, self.changed.keys() & stored))
        yield uploads(layout.is_mark) + [store.delete(key) for key in replaced]
        yield uploads(lambda key: not (vouches(key) or layout.is_rows(key) or kinds.is_array(key)))
        yield [
            self._reopening(store, key)
            for key in sorted(filter(kinds.is_metadata, self.gone | self.changed.keys()))
        ]
        yield uploads(lambda key: not vouches(key)) + deletions(kinds.is_report)
        yield uploads(kinds.is_progress)
        yield deletions(kinds.is_progress)
        # Without hparams.json, a trial that is being removed could not be read.
        yield deletions(lambda key: not (kinds.is_metadata(key) or key.endswith("hparams.json")))
        yield uploads(kinds.is_metadata) + deletions(kinds.is_metadata)
        yield uploads(lambda key: key.endswith(".csv")) + deletions(bool)
        yield uploads(bool)

    def _reopening(self, store: Store, key: str) -> Request:
        """A trial counts as running until all its files are as its metadata says."""

        async def request() -> None:
            file = self.frozen / key
            if metadata := await store.read(key)() if key in self.gone else file.read_bytes():
                await store.write(key, layout.reopened(metadata))()

        return request


def freeze(base: Path, folder: Path, sent: Mapping[str, Signature], frozen: Path) -> Changes | None:
    """The changes since `sent`, while the run goes on writing. None if there are none.

    What vouches is taken first, so all that it vouches for is there by the next look.

    Raises:
        FileNotFoundError: A file went away meanwhile. Try again.
    """
    found = files_in(base, folder)
    if found == sent:
        return None
    first = Layout(found)
    changes = Changes(frozen, Layout([*found, *sent]))

    def take(files: Mapping[str, Signature], is_due: Callable[[str], bool]) -> None:
        now = Layout(files)
        changes.gone |= set(filter(is_due, sent.keys() - files.keys()))
        for key in [key for key in files if files[key] != sent.get(key) and is_due(key)]:
            if now.trial(key) != first.trial(key):  # It has only just begun.
                continue
            source, copy = base / key, frozen / key
            changes.changed[key] = signature(source)
            if not now.is_progress(key):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
                continue
            for file in filter(Path.is_file, source.parent.rglob("*")):
                name = file.relative_to(base).as_posix()
                (frozen / name).parent.mkdir(parents=True, exist_ok=True)
                (frozen / name).hardlink_to(file)
                changes.arrays |= {name} - {key}
            if signature(source) != changes.changed[key]:
                raise FileNotFoundError(key)

    def is_first(key: str) -> bool:
        return changes.layout.is_metadata(key) or changes.layout.is_report(key)

    take(found, is_first)
    take(files_in(base, folder), changes.layout.is_progress)
    take(files_in(base, folder), lambda key: not (is_first(key) or changes.layout.is_progress(key)))
    return changes
