"""Runs a command, and ends all that it started once it exits or the harness is gone.

It is a program of its own, so that it is still there after the harness has been killed. The harness
holds its stdin open, and closes that to stop the command.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE_SECS = 1.0
"""For a launcher such as `srun` to pass the signal on."""


def main() -> None:
    order = json.loads(sys.stdin.readline())
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # A daemon that leaves its parent becomes a child of this.
    is_over = threading.Event()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: is_over.set())
    try:
        command = subprocess.Popen(
            order["arguments"],
            cwd=order["workdir"],
            env=os.environ | order["environment"],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except (OSError, ValueError) as error:
        print(f"cannot run {order['arguments'][0]}: {error}", file=sys.stderr, flush=True)
        os._exit(127)
    for wait in (command.wait, lambda: os.read(0, 1)):
        threading.Thread(target=_set_after, args=(wait, is_over), daemon=True).start()
    is_over.wait()
    code = command.returncode
    _end_all(command.pid)
    shutil.rmtree(order["folder"], ignore_errors=True)
    os._exit(128 + signal.SIGTERM if code is None else 128 - code if code < 0 else code)


def _set_after(wait: Callable[[], object], event: threading.Event) -> None:
    wait()
    event.set()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)


def _end_all(group: int) -> None:
    """A process may have left the group, as the workers of `torchrun` do."""
    _signal_all(group, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECS
    while _left() and time.monotonic() < deadline:
        time.sleep(0.01)
    while _signal_all(group, signal.SIGKILL):
        time.sleep(0.01)


def _signal_all(group: int, number: int) -> int:
    """Returns how many descendants got it."""
    count, left = 0, _left()
    with contextlib.suppress(OSError):
        os.killpg(group, number)
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
            count += 1
    return count


def _left() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


if __name__ == "__main__":
    main()
