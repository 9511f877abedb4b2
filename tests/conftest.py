"""Keeps every test, and its child processes, on this machine and out of the user's folders."""

import gc
import os
import tempfile
from importlib import metadata
from pathlib import Path

import pytest

os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.pop("TFDS_DATA_DIR", None)
_cache = tempfile.TemporaryDirectory(prefix="benchharness-test-cache-")
os.environ["XDG_CACHE_HOME"] = _cache.name
# Compiling is most of the suite's time, and the tests' models are too small to gain from it.
_flags = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it has dropped.
    _flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
# The Makefile sets it empty for the tests marked `shipped_compiler`.
os.environ.setdefault("XLA_FLAGS", _flags)
# Workers, child processes and later runs compile many of the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# Idle threads of BLAS and OpenMP spin, on the core that the other worker needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# At Python's threshold, the collector scans the libraries' objects again and again.
gc.set_threshold(200_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled and item.callspec.id not in sampled.args:
            item.add_marker(pytest.mark.exhaustive)
        if not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.quick)


def existing_or_skip(folder, advice):
    if not folder or not Path(folder).is_dir():
        pytest.skip(advice)
    return Path(folder)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("BENCHHARNESS_TEST_DATA")
    return existing_or_skip(folder, "set BENCHHARNESS_TEST_DATA to a folder of real data")


@pytest.fixture(scope="session")
def fashion_mnist_dir():
    folder = "/usr/share/datasets/fashion-mnist"
    return existing_or_skip(folder, "install Debian's package dataset-fashion-mnist")


@pytest.fixture
def blank_plots(monkeypatch):
    """For a test that writes a report but does not look at its plots, which take seconds."""
    blank = {"svg": b"<svg/>", "pdf": b""}
    monkeypatch.setattr("benchharness.analysis.report.plots.charts.render", lambda draw: blank)


@pytest.fixture(autouse=True, scope="session")
def programs_kept_for_later_tests():
    """Tracing a program again takes as long as compiling it."""
    from benchharness.runtime import compiler

    compiler._MAX_ENTRIES = 1024


@pytest.fixture(autouse=True, scope="session")
def noisy_plugin():
    from benchharness.registry.plugins import load_plugins

    load_plugins([Path(__file__).parent / "plugins" / "noisy.py"])
