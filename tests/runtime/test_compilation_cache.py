"""The commands' cache of compiled programs."""

import os
import pwd

import numpy as np
import pytest

from benchharness.datasets.core.data_files import converted
from benchharness.runtime.compilation_cache import Store
from benchharness.runtime.user_cache import cache_folder
from tests.support import assert_same_trial, command, files_under

COUNTER = """
import atexit, collections, sys
import jax

events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **details: events.update([event]))
asked = "/jax/compilation_cache/compile_requests_use_cache"
found = "/jax/compilation_cache/cache_hits"
atexit.register(lambda: print(events[asked] - events[found], file=sys.stderr))
"""


@pytest.mark.slow
def test_a_second_run_compiles_nothing_and_damaged_entries_are_replaced(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "counter.py").write_text(COUNTER)

    def compilations(name):
        flags = "--num_train_steps=10", "--eval_frequency=10", f"--plugin={tmp_path}/counter.py"
        result = command("train", *flags, f"--experiment_dir={tmp_path / name}")
        assert result.returncode == 0, result.stderr
        assert_same_trial(tmp_path / name / "1", tmp_path / "first" / "1")
        _started, _report, count = result.stderr.splitlines()  # And no warnings.
        return int(count)

    assert compilations("first") > 2
    entries = files_under(tmp_path / "cache")
    (cut, (whole, _)), (flipped, (clean, _)) = list(entries.items())[:2]
    cut.write_bytes(whole[: len(whole) // 2])
    flipped.write_bytes(clean[:-1] + bytes([clean[-1] ^ 1]))
    assert compilations("damaged") == 2
    assert compilations("again") == 0


def test_a_folder_that_cannot_be_made_is_only_a_miss(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "compiled")
    store.put("key", b"program")
    assert store.get("key") is None


def test_a_user_without_a_home_folder_has_no_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    store = Store(cache_folder() / "compiled")
    store.put("key", b"program")
    assert store.get("key") is None
    assert list(converted("test", [], np.dtype("u1"), lambda: [b"ab"]).read([1])) == [98]


def test_the_least_recently_used_programs_go_when_it_is_full(tmp_path):
    store = Store(tmp_path, max_bytes=2500)
    store.put("used", bytes(1000))
    store.put("unused", bytes(1000))
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    store.get("used")
    store.put("new", bytes(1000))
    assert [store.get(key) for key in ("used", "unused", "new")] == [bytes(1000), None, bytes(1000)]
