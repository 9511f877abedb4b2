"""Turns a URL into a local folder for the length of a `with`. A local path passes through.

The rest of the package sees only that folder. It calls `fetch` before it reads a checkpoint's
arrays, and `flush` where it must not go on before the bucket is whole.
"""

import contextlib
import hashlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchharness.errors import InputError, TrainingDivergedError
from benchharness.formats.locations import as_url, is_in_bucket
from benchharness.runtime.user_cache import cache_folder
from benchharness.storage import files
from benchharness.storage.buckets.layout import METADATA
from benchharness.storage.buckets.lease import Lease, LeaseHeldError
from benchharness.storage.buckets.mirror import Mirror
from benchharness.storage.buckets.store import Store, StoreError, within
from benchharness.storage.lock import DirectoryInUseError, writer_lock
from benchharness.storage.trial import checkpoint_step

_FIRST_ANSWER_SECS = 20.0
_CREDENTIALS = {
    "gs:": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS.",
    "s3:": "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
}

_open: list[Mirror] = []
_urls: dict[str, str] = {}
"""Of each bucket that has been opened: by the path of its copy, and as `Path` spells it."""


@contextlib.contextmanager
def reading(path: Path, *, may_be_new: bool = False) -> Iterator[Path]:
    """A copy without a lease. Only `flush` sends changes, such as a new report."""
    if not is_in_bucket(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as home, _opened(_top(path), Path(home)) as mirror:
        with _explaining(path):
            _check_answers(mirror)
            is_empty = not mirror.fill(for_writer=False)
            if is_empty and not mirror.store.run([mirror.store.has_bucket()])[0]:
                raise StoreError("", is_missing=True)
        if is_empty and not may_be_new:
            raise InputError(f"{as_url(path)} does not exist.")
        yield mirror.base.joinpath(*path.parts[2:])


@contextlib.contextmanager
def reading_all(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """One that lies within another is in the same copy, so that no trial is there twice."""
    with contextlib.ExitStack() as stack:
        copies: dict[Path, Path] = {}
        for path in sorted(set(filter(is_in_bucket, paths))):
            outer = next((other for other in copies if path.is_relative_to(other)), None)
            if outer:
                copies[path] = copies[outer] / path.relative_to(outer)
            else:
                copies[path] = stack.enter_context(reading(path))
        yield [copies.get(path, path) for path in paths]


@contextlib.contextmanager
def writing(
    path: Path, *, only: str = "", is_hurried: Callable[[], bool] = lambda: False
) -> Iterator[Path]:
    """A copy, whose changes are sent all along. It ends without error only if all have arrived.

    Args:
        only: The subfolder of an existing directory that is written, and has no other writer.
        is_hurried: Whether to stop waiting for a store that is down.
    """
    if not is_in_bucket(path):
        yield path
        return
    top = _top(path)
    name = hashlib.sha256(os.fsencode(top / only)).hexdigest()[:16]
    home = cache_folder().absolute() / "buckets" / name
    with contextlib.ExitStack() as stack:
        if only and not exists(top):
            raise InputError(f"{as_url(path)} does not exist.")
        mirror = stack.enter_context(_opened(top, home / "copy"))
        with _explaining(top / only):
            stack.enter_context(writer_lock(home))
            stack.enter_context(_mirroring(mirror, home / "copy", only, is_hurried))
        yield mirror.base.joinpath(*path.parts[2:])


def exists(path: Path) -> bool:
    if not is_in_bucket(path):
        return path.exists()
    with _explaining(path.parent if path.name == METADATA else path):
        mirror = Mirror(path, Path())
        request = mirror.store.keys("/".join(mirror.folder.parts))
        return bool(mirror.store.run([request], within(_FIRST_ANSWER_SECS))[0])


def fetch(path: Path) -> None:
    """Makes a checkpoint or a trial whole on this disk."""
    if mirror := _mirror_of(path):
        mirror.fetch(path)


def fetch_unfinished(path: Path) -> None:
    """For trials that go on in other processes, which cannot `fetch`."""
    if mirror := _mirror_of(path):
        mirror.fetch_unfinished()


def flush(path: Path) -> None:
    if mirror := _mirror_of(path):
        mirror.flush()


def with_urls(text: str) -> str:
    """Names each copy by its URL, since the copy does not last."""
    for local, url in list(_urls.items()):
        text = text.replace(local, url)
    return text


def _mirror_of(path: Path) -> Mirror | None:
    return next((mirror for mirror in _open if path.is_relative_to(mirror.local)), None)


def _top(path: Path) -> Path:
    """A checkpoint, or a trial's table, cannot be read without the rest of its trial."""
    if checkpoint_step(path) is not None and len(path.parts) > 3:
        return path.parents[1]
    is_part = len(path.parts) > 2 and path.name in ("latest", "checkpoints", "measurements.csv")
    return path.parent if is_part and exists(path.parent / METADATA) else path


@contextlib.contextmanager
def _opened(path: Path, home: Path) -> Iterator[Mirror]:
    with _explaining(path):
        mirror = Mirror(path, home)
    bucket = Path(*path.parts[:2])
    _urls[str(mirror.base)] = _urls[str(bucket)] = as_url(bucket)
    _open.append(mirror)
    try:
        yield mirror
    except (InputError, TrainingDivergedError) as error:
        error.args = tuple(with_urls(str(argument)) for argument in error.args)
        raise
    finally:
        _open.remove(mirror)


@contextlib.contextmanager
def _mirroring(
    mirror: Mirror, home: Path, only: str, is_hurried: Callable[[], bool]
) -> Iterator[None]:
    """The copy outlives a kill or an outage, and the next run on this machine sends the rest."""
    if not (name_file := home / "name").exists():
        files.write_atomically(name_file, secrets.token_hex(8))
    name, is_whole = name_file.read_text(), False

    def stop_writing() -> None:
        files.forbidden[mirror.local] = mirror.takeover()

    store = Store(*mirror.url.parts[:2])  # Large uploads take all of the mirror's connections.
    lease = Lease(store, mirror.folder / only, name, mirror.forget, stop_writing)
    mirror.lease = lease
    try:
        mirror.catch_up()
        mirror.fill(for_writer=not only)
        mirror.start()
        try:
            yield
        except BaseException as error:
            if not sys.is_finalizing():  # Python has then ended the threads.
                is_ending = isinstance(error, KeyboardInterrupt | files.WriteError)
                mirror.flush(lambda: is_ending or is_hurried())
                is_whole = True
            raise
        mirror.flush(is_hurried)
        is_whole = True
    finally:
        if not sys.is_finalizing():
            mirror.stop()
            lease.end(is_whole=is_whole)
            files.forbidden.pop(mirror.local, None)
            if is_whole:
                name_file.unlink()
                shutil.rmtree(home, ignore_errors=True)


def _check_answers(mirror: Mirror) -> None:
    """A listing has no deadline, since it may be long."""
    probe = (mirror.folder / METADATA).as_posix()
    mirror.store.run([mirror.store.read(probe)], within(_FIRST_ANSWER_SECS))


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (LeaseHeldError, DirectoryInUseError):
        raise DirectoryInUseError(as_url(path)) from None
    except StoreError as error:
        if error.is_missing:
            raise InputError(
                f"the bucket {as_url(Path(*path.parts[:2]))} does not exist."
            ) from None
        if error.is_denied:
            advice = _CREDENTIALS[path.parts[0]]
            raise InputError(f"cannot use {as_url(path)}: {error}. {advice}") from None
        raise OSError(f"cannot reach {as_url(path)}: {error}.") from None
