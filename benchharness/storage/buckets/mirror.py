"""A local copy of a folder in a bucket: filled from it, and sent back to it in the background."""

import json
import shutil
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent import futures
from pathlib import Path

from benchharness.formats.locations import as_url
from benchharness.runtime.monitor import SpeedWarning
from benchharness.storage.buckets import layout
from benchharness.storage.buckets.changes import Signature, files_in, freeze
from benchharness.storage.buckets.layout import METADATA, PROGRESS, Layout
from benchharness.storage.buckets.lease import Lease
from benchharness.storage.buckets.store import Store, StoreError, within
from benchharness.storage.files import WriteError, sync, write_atomically

PAUSE_SECS = 2.0
PATIENCE_SECS = 600.0
"""How long a run that cannot go on without the store waits for it."""
_MAX_SHARE_OF_A_CORE = 0.01


class Mirror:
    """`home` holds the copy, as `SCHEME/BUCKET/FOLDER`, and the record of what the bucket has."""

    def __init__(self, url: Path, home: Path) -> None:
        scheme, bucket, *folders = url.parts
        self.url, self.folder, self.store = url, Path(*folders), Store(scheme, bucket)
        self.base = home / scheme.rstrip(":") / bucket
        self.local = self.base / self.folder
        self.lease: Lease | None = None
        self._record, self._frozen = home / "sent.json", home / "frozen"
        self._sent: dict[str, Signature] = {}
        self._stored: set[str] = set()
        self._times: dict[str, float] = {}
        self._turn, self._ended = threading.Lock(), threading.Event()
        self._is_failing = False

    def fill(self, *, for_writer: bool) -> bool:
        """Downloads all but what is large and waits for `fetch`. Returns whether there is any."""
        self.forget()
        shutil.rmtree(self.base, ignore_errors=True)
        self._list()
        kinds = Layout(self._stored)
        self._download(filter(kinds.is_metadata, self._stored))  # First, as it vouches for rows.
        if not for_writer:  # A trial that has just ended has files which that listing lacks.
            self._list()
            now = Layout(self._stored)
            self._stored = {key for key in self._stored if now.trial(key) == kinds.trial(key)}
        # A command's trial that starts again deletes its output, and the bucket must follow.
        wanted = self._unfinished() if for_writer else ()
        self._download(
            key
            for key in self._stored
            if not kinds.is_array(key) and (not kinds.is_bulky(key) or kinds.trial(key) in wanted)
        )
        self._note(files_in(self.base, self.folder))
        return bool(self._stored)

    def forget(self) -> None:
        """The copy no longer counts as being ahead of the bucket."""
        self._record.unlink(missing_ok=True)

    def catch_up(self) -> None:
        """Sends what an earlier run left in the copy, unless the bucket has been edited since."""
        if self._record.exists():
            self._list()
            self._sent, found = (
                json.loads(self._record.read_bytes()),
                files_in(self.base, self.folder),
            )
            arrived = {key for key, value in found.items() if self._sent.get(key) == value}
            if arrived <= self._stored:
                self.flush()

    def fetch(self, path: Path) -> None:
        """Downloads what `fill` has left out below `path`."""
        prefix = f"{path.relative_to(self.base).as_posix()}/"

        def download() -> None:
            with self._turn:
                kinds, found = Layout(self._stored), files_in(self.base, Path(prefix))
                same = {key for key, value in found.items() if self._sent.get(key) == value}
                keys = [key for key in self._stored if key.startswith(prefix)]
                others = [key for key in keys if kinds.is_bulky(key) and key not in self._sent]
                others = [key for key in others if key not in found]
                arrays = (key for key in keys if f"{kinds.checkpoint(key)}{PROGRESS}" in same)
                self._download([*arrays, *others])
                found = files_in(self.base, Path(prefix))
                self._note(self._sent | {key: found[key] for key in others if key in found})

        self._insisting(download, "read", lambda: False)

    def fetch_unfinished(self) -> None:
        for trial in self._unfinished():
            self.fetch(self.base / trial)

    def start(self) -> None:
        threading.Thread(target=self._keep_sending, daemon=True).start()

    def stop(self) -> None:
        self._ended.set()
        with self._turn:
            pass

    def flush(self, is_hurried: Callable[[], bool] = lambda: False) -> None:
        """Returns when the bucket has all that is here."""
        self._insisting(self._send, "write to", is_hurried)

    def _keep_sending(self) -> None:
        pause = PAUSE_SECS
        while not self._ended.wait(pause):
            began = time.thread_time()
            try:
                self._send()
            except FileNotFoundError:
                continue
            except OSError as error:
                self._warn(error, "write to")
            pause = max(PAUSE_SECS, (time.thread_time() - began) / _MAX_SHARE_OF_A_CORE)

    def _send(self) -> None:
        with self._turn:
            shutil.rmtree(self._frozen, ignore_errors=True)
            if self._ended.is_set():
                return
            if not (changes := freeze(self.base, self.folder, self._sent, self._frozen)):
                return
            obsolete = changes.obsolete(self._stored)
            stages = list(filter(None, changes.stages(self.store, self._stored)))
            # Until all has arrived, these may be there in any version, or not at all.
            self._stored |= changes.changed.keys() | changes.arrays
            self._note(self._sent | {key: [] for key in changes.changed})
            for stage in stages:
                if self.lease:
                    self.lease.confirm()
                self.store.run(stage, self._may_write)
            self._stored -= obsolete
            kept = {key: value for key, value in self._sent.items() if key not in obsolete}
            self._note(kept | changes.changed)
            shutil.rmtree(self._frozen, ignore_errors=True)
            self._is_failing = False

    def _may_write(self) -> bool:
        return not self._ended.is_set() and (self.lease is None or self.lease.is_valid())

    def _insisting(
        self, action: Callable[[], None], verb: str, is_hurried: Callable[[], bool]
    ) -> None:
        is_patient = None
        while True:
            try:
                return action()
            except FileNotFoundError:  # It was deleted while it was being read.
                if not (is_patient := is_patient or within(PATIENCE_SECS))():
                    raise
                time.sleep(PAUSE_SECS)
            except StoreError as error:
                is_patient = is_patient or within(PATIENCE_SECS if self.lease else 0)
                if self.lease and self.lease.is_lost:
                    raise self.takeover() from None
                if is_hurried() or not is_patient():
                    raise WriteError(
                        f"cannot {verb} {as_url(self.url)}: {error}. Nothing is lost: run the same "
                        "command again on this machine."
                    ) from None
                self._warn(error, verb)
                time.sleep(PAUSE_SECS)

    def takeover(self) -> WriteError:
        return WriteError(f"another run has taken over {as_url(self.url)}, so this one stops.")

    def _warn(self, error: OSError, verb: str) -> None:
        if not self._is_failing and not self._ended.is_set():
            self._is_failing = True
            message = f"cannot {verb} {as_url(self.url)} for now: {error}. Trying again."
            warnings.warn(message, SpeedWarning)

    def _list(self) -> None:
        (self._times,) = self.store.run([self.store.keys("/".join(self.folder.parts))])
        below = {key: key.split("/")[len(self.folder.parts) :] for key in self._times}
        self._stored = {key for key in below if not any(map(layout.is_private, below[key]))}

    def _download(self, keys: Iterable[str]) -> None:
        new = {key: self.base / key for key in keys if not (self.base / key).exists()}
        self.store.run(
            self.store.download(key, file, self._times.get(key, time.time()))
            for key, file in new.items()
        )
        if self.lease:  # Emptied by a power failure, they would be sent back as changes.
            with futures.ThreadPoolExecutor() as threads:
                list(threads.map(sync, filter(Path.exists, new.values())))

    def _unfinished(self) -> set[str]:
        files = {
            key: self.base / key for key in filter(Layout(self._stored).is_metadata, self._stored)
        }
        return {
            key.removesuffix(METADATA)
            for key, file in files.items()
            if file.exists() and b'"status": "incomplete"' in file.read_bytes()
        }

    def _note(self, sent: dict[str, Signature]) -> None:
        self._sent = sent
        if self.lease:
            write_atomically(self._record, json.dumps(sent))
