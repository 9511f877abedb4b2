"""Ends a command on SIGTERM or Ctrl-C, even while it is compiling."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Protocol

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Stoppable(Protocol):
    """Work that, once it has started, saves and stops by itself when `signal_number` is set."""

    has_started: bool
    signal_number: int

    def restore_terminal(self) -> None: ...


stoppable: list[Stoppable] = []


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Exits with 128 + the signal at once, unless a started `stoppable` has something to save.

    Python runs no handler while the main thread is in a long C call. It does write the signal's
    number to the wakeup pipe, so a thread reads that.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    watcher = threading.Thread(target=_watch, args=(reader,), daemon=True)
    watcher.start()
    earlier_writer = signal.set_wakeup_fd(writer)
    handlers = [signal.signal(number, _handle) for number in _SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(_SIGNALS, handlers, strict=True):
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_writer)
        os.write(writer, b"\0")  # Closing is not enough: a forked child may hold the pipe open.
        watcher.join()
        os.close(writer)
        os.close(reader)


def _handle(number: int, frame: object) -> None:
    if not _can_save():
        _exit(number)
    stoppable[-1].signal_number = number


def _watch(reader: int) -> None:
    is_stopping = False
    while number := os.read(reader, 1)[0]:
        if number in _SIGNALS:
            if not _can_save() or (is_stopping and number == signal.SIGINT):
                _exit(number)
            is_stopping = True


def _can_save() -> bool:
    return any(work.has_started for work in stoppable)


def _exit(number: int) -> None:
    try:
        for work in stoppable:
            work.restore_terminal()
    finally:
        os._exit(128 + number)


def _leave_the_pipe() -> None:
    """A signal to a forked child, such as a data loader's worker, must not end its parent."""
    signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_leave_the_pipe)
