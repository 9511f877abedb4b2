"""What many tests need: running trials and commands, and comparing what they leave."""

import contextlib
import csv
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import benchharness as bh
from benchharness.storage.checkpoints import find_checkpoint
from tests.fork_server import Forked

ROOT = Path(__file__).parent.parent
PLUGINS = ROOT / "tests" / "plugins"
VARYING_COLUMNS = {
    "preemption_count",
    "train_time",
    "eval_time",
    "train_steps_per_sec",
    "overall_steps_per_sec",
}


def hparams(**overrides):
    """Write dotted keys as `**{"lr_hparams.base_lr": 0.1}`."""
    return bh.build_hparams(hparam_overrides=overrides)


def built_in_names(table):
    """Without those that other tests have registered."""
    return [name for name in table.names() if table.component(name).is_built_in]


def random_variables(module, *inputs, deviation=0.5):
    """Drawn by NumPy, since `module.init` takes longer to compile than the model itself."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs))
    return jax.tree.map(lambda x: rng.normal(0, deviation, x.shape).astype(x.dtype), shapes)


def run(hps, trial_dir, **options):
    return list(bh.train(hps, trial_dir, **options))


def start_python(*arguments, env=None, **options):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process, timeout=600):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def python(*arguments, **options):
    return finish(start_python(*arguments, **options))


def forked(*arguments, **options):
    """As `python`, but with JAX and the trainer imported already."""
    return finish(Forked(*arguments, **options))


def command(*arguments, **options):
    """Runs `benchharness ARGUMENTS` in a child process."""
    return forked("-m", "benchharness", *arguments, **options)


def virtual_devices(count):
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count={count}"
    return {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}


@contextlib.contextmanager
def count_compilations():
    """Yields a list that gets an entry for each program compiled, or loaded from a cache."""
    compiled = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def rows(trial_dir):
    with (Path(trial_dir) / "measurements.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def repeatable(reports):
    return [{k: v for k, v in row.items() if k not in VARYING_COLUMNS} for row in reports]


def assert_same_trial(first, second):
    """Bit for bit: the final state, and every column that the resume promise covers."""
    assert repeatable(rows(first)) == repeatable(rows(second))
    one, other = (find_checkpoint(Path(trial)).arrays for trial in (first, second))
    assert one.keys() == other.keys()
    for path in one:
        np.testing.assert_array_equal(one[path], other[path], err_msg=path, strict=True)


def files_under(folder):
    """To show that nothing was touched."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}
