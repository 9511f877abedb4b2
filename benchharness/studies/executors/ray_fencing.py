"""Ends a Ray worker that is cut off from its cluster.

Ray leaves it running for minutes. If it still sees the file system, it would keep the lock on a
trial that the sweep has given to another worker.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

_ASK_EVERY_SECS = 5
_SILENCE_SECS = 45
"""Less than the minute after which Ray gives the node up."""


def exit_when_cut_off(ask_head: Callable[[], object]) -> None:
    """`ask_head` blocks or raises for as long as the head cannot be reached."""
    answered = threading.Event()

    def ask() -> None:
        while True:
            with contextlib.suppress(Exception):
                ask_head()
                answered.set()
            time.sleep(_ASK_EVERY_SECS)

    def watch() -> None:
        # Many short waits, so that time in which this process did not run counts as only one.
        while any(answered.wait(1) for _ in range(_SILENCE_SECS)):
            answered.clear()
        print(f"error: no answer from Ray's head for {_SILENCE_SECS} s.", file=sys.stderr)
        os._exit(1)

    for target in (ask, watch):
        threading.Thread(target=target, daemon=True).start()
