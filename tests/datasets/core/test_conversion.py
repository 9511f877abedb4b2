"""One conversion serves all processes, and goes on where it was stopped."""

import errno
import fcntl
import hashlib
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchharness import InputError
from benchharness.datasets.core.data_files import cached_bytes, converted
from tests.datasets.written_data import write

BYTE = np.dtype("u1")
STUCK_IN_C = """
import pathlib, sys, time, numpy as np
from benchharness.datasets.core.data_files import converted

def convert(path):
    yield path.read_bytes()
    if path.name == "c":
        print("stuck", flush=True)
        time.sleep(60)

converted("test", list(map(pathlib.Path, sys.argv[1:])), np.dtype("u1"), convert)
"""


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return [write(tmp_path / name, name.encode() * 20_000) for name in "abcd"]


def converts(sources, failing=""):
    """The names of the sources that had to be converted, for a result that is checked."""
    names = []

    def convert(path):
        names.append(path.name)
        yield path.read_bytes()
        time.sleep(0.01)
        if path.name == failing:
            raise InputError("bad")

    file = converted("test", sources, BYTE, convert)
    expected = b"".join(path.read_bytes() for path in sources)
    assert file.read([0], len(file)).tobytes() == expected
    assert file.content_hash == hashlib.sha256(expected).hexdigest()
    return "".join(names)


def test_of_many_at_once_only_one_converts(tmp_path, sources):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(converts, [sources] * 4)) == ["", "", "", "abcd"]
    assert len(list(tmp_path.glob("cache/*/test/*"))) == 1


def test_of_many_at_once_only_one_computes(sources):
    calls = []

    def compute():
        calls.append(time.sleep(0.05))
        return b"result"

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: cached_bytes("test", sources, compute), range(4)))
    assert (results, len(calls)) == ([b"result"] * 4, 1)


@pytest.mark.slow
def test_a_waiting_process_takes_over_from_one_that_is_killed(sources):
    command = [sys.executable, "-c", STUCK_IN_C, *sources]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child, ThreadPoolExecutor() as pool:
        assert child.stdout.readline() == b"stuck\n"
        waiting = pool.submit(converts, sources)
        time.sleep(0.2)
        was_waiting = not waiting.done()
        child.send_signal(signal.SIGKILL)
        assert (was_waiting, waiting.result()) == (True, "cd")


@pytest.mark.parametrize(
    ("change", "again"),
    [("none", "cd"), ("remove c", "d"), ("edit b", "bcd"), ("damage b", "bcd"), ("cut b", "bcd")],
)
def test_after_an_error_only_intact_work_is_kept(tmp_path, sources, change, again):
    with pytest.raises(InputError):
        converts(sources, failing="c")
    (partial,) = tmp_path.rglob("*.partial")
    match change:
        case "remove c":
            del sources[2]
        case "edit b":
            sources[1].write_bytes(b"B")
        case "damage b":
            partial.write_bytes(partial.read_bytes().replace(b"b", b"\0", 1))
        case "cut b":
            partial.write_bytes(partial.read_bytes()[:30_000])
    assert converts(sources) == again


def test_a_file_system_without_locks_still_has_a_cache(sources, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert [converts(sources), converts(sources)] == ["abcd", ""]
