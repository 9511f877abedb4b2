"""The commands' cache of compiled programs."""

import os
import pwd

import jax
import numpy as np
import pytest

from benchharness.datasets.core.data_files import converted
from benchharness.runtime import compilation_cache
from tests.support import assert_same_trial, command, files_under, virtual_devices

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
@pytest.mark.shipped_compiler
def test_a_second_run_compiles_nothing_and_damaged_entries_are_replaced(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "counter.py").write_text(COUNTER)

    def compilations(name):
        flags = "--num_train_steps=10", "--eval_frequency=10", f"--plugin={tmp_path}/counter.py"
        flags += ('--hparam_overrides={"hid_sizes": []}',)
        result = command("train", *flags, f"--experiment_dir={tmp_path / name}")
        assert result.returncode == 0, result.stderr
        assert_same_trial(tmp_path / name / "1", tmp_path / "first" / "1")
        _devices, _started, _report, count = result.stderr.splitlines()  # And no warnings.
        return int(count)

    assert compilations("first") > 2
    entries = files_under(tmp_path / "cache")
    [(cut, whole)], [(flipped, clean)] = (
        [(path, content) for path, (content, _) in entries.items() if name in path.name]
        for name in ("_steps-", "_measure_batch-")
    )
    cut.write_bytes(whole[: len(whole) // 2])
    flipped.write_bytes(clean[:-1] + bytes([clean[-1] ^ 1]))
    assert compilations("damaged") == 2
    assert compilations("again") == 0


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_a_program_for_several_cpu_devices_is_not_stored(tmp_path, count):
    env = virtual_devices(count) | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    flags = "--num_train_steps=2", '--hparam_overrides={"hid_sizes": []}'
    result = command("train", *flags, f"--experiment_dir={tmp_path / 'run'}", env=env)
    assert result.returncode == 0, result.stderr
    assert bool(list(tmp_path.glob("cache/*step*"))) == (count == 1)


@pytest.fixture
def no_cache_configured():
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    yield
    jax.config.update("jax_compilation_cache_dir", before)


def test_a_folder_that_cannot_be_made_is_skipped(tmp_path, monkeypatch, no_cache_configured):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    compilation_cache.enable()
    assert jax.config.jax_compilation_cache_dir is None


def test_a_user_without_a_home_folder_has_no_cache(tmp_path, monkeypatch, no_cache_configured):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    compilation_cache.enable()
    assert jax.config.jax_compilation_cache_dir is None
    assert list(converted("test", [tmp_path], np.dtype("u1"), lambda _: [b"ab"]).read([1])) == [98]


def test_the_least_recently_used_programs_go_when_it_is_full(tmp_path):
    for name, last_read in (("used", 300), ("unused", 100), ("new", 200)):
        (tmp_path / name).write_bytes(bytes(1000))
        os.utime(tmp_path / name, (last_read, 0))
    compilation_cache.prune(tmp_path, max_bytes=2500)
    assert {path.name for path in tmp_path.iterdir()} == {"used", "new"}
