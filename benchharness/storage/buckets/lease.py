"""Keeps a second writer out of a folder in a bucket.

The lease is the object `.lease/N` with the highest N, and its holder rewrites it every few seconds.
A successor creates N + 1 by a conditional write, so only one can. No two clocks are compared.
"""

import contextlib
import json
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchharness.storage.buckets.store import Store, StoreError, within

FOLDER = ".lease"
RENEWAL_SECS = 2.5
EXPIRY_SECS = 10.0
"""A holder that has been silent for so long has stopped writing."""


class LeaseHeldError(Exception):
    """Another writer is alive."""


class _Moment(NamedTuple):
    """The monotonic clock stands still while a machine is suspended, and the other may go back."""

    monotonic: float
    wall: float

    @classmethod
    def now(cls) -> "_Moment":
        return cls(time.monotonic(), time.time())

    def age(self) -> float:
        return max(time.monotonic() - self.monotonic, time.time() - self.wall)


class Lease:
    """Making it takes it.

    Args:
        copy: Names the holder's local folder, which a later run on this machine may find.
        on_stale: Called first, unless the last holder left that folder ahead of the bucket.
        on_loss: Called when a successor has taken over.
    """

    def __init__(
        self,
        store: Store,
        folder: Path,
        copy: str,
        on_stale: Callable[[], None],
        on_loss: Callable[[], None],
    ) -> None:
        self._store, self._folder, self._on_loss = store, (folder / FOLDER).as_posix(), on_loss
        self._holder = {"copy": copy, "machine": _machine(), "process": _process(os.getpid())}
        self._ended, self._renewing = threading.Event(), threading.Lock()
        self._renewed = _Moment(-math.inf, -math.inf)
        self.is_lost = False
        self._number = self._take(on_stale)
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()

    def is_valid(self) -> bool:
        return not self.is_lost and self._renewed.age() < 0.9 * EXPIRY_SECS

    def confirm(self) -> None:
        """Raises unless the holder may write now."""
        with contextlib.nullcontext() if self.is_valid() else self._renewing:
            if not self.is_valid() and not self.is_lost:
                self._renew()
        if not self.is_valid():
            raise StoreError("another run has taken over" if self.is_lost else "it is too slow")

    def end(self, *, is_whole: bool) -> None:
        """Only a whole folder is handed over. Otherwise `copy` stays on record as being ahead."""
        self._ended.set()
        self._thread.join()
        with contextlib.suppress(StoreError):  # Then it expires.
            if self.is_valid():
                copy = None if is_whole else self._holder["copy"]
                self._run(self._store.write(self._key(self._number), _encoded({"copy": copy})))

    def _take(self, on_stale: Callable[[], None]) -> int:
        numbers = self._numbers(patience=2 * EXPIRY_SECS)
        last = max(numbers, default=0)
        seen = self._read(last) if last else {}
        may_be_alive = "machine" in seen and not self._has_died_here(seen)
        if may_be_alive:
            is_early = within(EXPIRY_SECS)
            while is_early():
                time.sleep(RENEWAL_SECS / 4)
                if self._read(last) != seen:
                    raise LeaseHeldError
        if seen.get("copy") != self._holder["copy"]:
            on_stale()
        began, own = _Moment.now(), self._content()
        try:
            self._run(self._store.write(self._key(last + 1), _encoded(own), only_if_new=True))
        except StoreError:
            # Stores report a lost race in many ways, and a retry may lose to its own first try.
            if not (winner := self._read(last + 1)):
                raise
            if winner != own:
                raise LeaseHeldError from None
        if max(self._numbers(), default=0) > last + 1:
            raise LeaseHeldError
        self._renewed = began
        if may_be_alive and self._read(last) != seen:  # It woke just now, and may write a while.
            time.sleep(EXPIRY_SECS)
        self._run(*(self._store.delete(self._key(number)) for number in numbers))
        return last + 1

    def _has_died_here(self, holder: dict[str, Any]) -> bool:
        is_here = holder["machine"] == self._holder["machine"]
        return is_here and _process(holder["process"][0]) != holder["process"]

    def _keep(self) -> None:
        while not self._ended.wait(RENEWAL_SECS) and not self.is_lost:
            with contextlib.suppress(StoreError), self._renewing:
                self._renew()

    def _renew(self) -> None:
        began = _Moment.now()
        self._run(self._store.write(self._key(self._number), _encoded(self._content())))
        if max(self._numbers(), default=0) > self._number:
            self.is_lost = True
            self._on_loss()
        self._renewed = began

    def _content(self) -> dict[str, Any]:
        return self._holder | {"renewal": secrets.token_hex(8)}

    def _numbers(self, patience: float | None = None) -> list[int]:
        (keys,) = self._run(self._store.keys(self._folder), patience=patience)
        names = (key.rpartition("/")[2] for key in keys)
        return [int(name) for name in names if name.isdecimal()]

    def _read(self, number: int) -> dict[str, Any]:
        return json.loads(self._run(self._store.read(self._key(number)))[0] or "{}")

    def _run(self, *requests: Any, patience: float | None = None) -> list[Any]:
        return self._store.run(requests, within(patience or max(EXPIRY_SECS / 2, 2)))

    def _key(self, number: int) -> str:
        return f"{self._folder}/{number}"


def _encoded(content: dict[str, Any]) -> bytes:
    return json.dumps(content).encode()


def _machine() -> list[Any]:
    """Equal only where process ids mean the same, which they do not in two containers."""
    namespace = Path("/proc/self/ns/pid")
    return [
        socket.gethostname(),
        psutil.boot_time(),
        namespace.exists() and namespace.stat().st_ino,
    ]


def _process(pid: int) -> list[float] | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return [pid, process.create_time()]
    return None
