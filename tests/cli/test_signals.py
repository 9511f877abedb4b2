"""A signal ends a command even while Python cannot run a handler."""

import signal

import pytest

from tests.studies.support import study_file
from tests.support import finish, python, start_python

pytestmark = pytest.mark.slow

# Locking a mutex twice is a C call that never returns, and that no signal interrupts.
STUCK = """
import ctypes, threading
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
libc.pthread_mutex_lock(mutex)
threading.Timer(0.2, print, ["stuck"], {"flush": True}).start()
libc.pthread_mutex_lock(mutex)
"""


@pytest.mark.parametrize(
    ("name", "number"),
    [("train", signal.SIGTERM), ("sweep", signal.SIGINT), ("list", signal.SIGTERM)],
)
@pytest.mark.sampled("train-15", "list-15")
def test_a_signal_during_a_long_c_call_ends_the_command(tmp_path, name, number):
    (tmp_path / "stuck.py").write_text(STUCK)
    arguments = {
        "train": ["--plugin=stuck.py"],
        "sweep": [study_file(tmp_path, plugins=["stuck.py"])],
        "list": ["models", "--plugin=stuck.py"],
    }
    process = start_python("-m", "benchharness", name, *arguments[name], cwd=tmp_path)
    assert "stuck\n" in process.stderr  # Where a plugin's own output goes.
    process.send_signal(number)
    assert finish(process, timeout=60).returncode == 128 + number
    assert not (tmp_path / "runs").exists()


FORKING = """
import os, signal
from benchharness.cli.signals import exiting_on_signals

with exiting_on_signals():
    if not os.fork():
        signal.raise_signal(signal.SIGTERM)
    os.wait()
"""


def test_a_signal_to_a_forked_child_leaves_the_command_running():
    assert python("-c", FORKING).returncode == 0
