import sys
import textwrap
import time

import psutil

from benchharness.engines.command.engine import CommandEngine
from benchharness.engines.protocol import Preferences, Trial
from benchharness.results.records import read_record
from benchharness.runtime.monitor import Monitor
from benchharness.studies.spec.workloads import read_workloads

PYTHON = sys.executable


def write(file, source):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(source))
    return file


def engine_for(folder, **keys):
    [workload] = read_workloads("w", {"num_train_steps": 10} | keys, folder)
    with CommandEngine.session(Monitor(), False):
        return CommandEngine(workload, Preferences())


def one_trial(folder, hparams=(), seed=0, should_stop=lambda row: False, name="trial", **keys):
    """The record of a trial outside any study, which asks the script nothing first."""
    engine = engine_for(folder, **keys)
    spec = engine.resolve(engine.complete(dict(hparams), {}) | {"rng_seed": seed})
    engine.run([Trial(spec, folder / name, should_stop)], Monitor())
    return read_record(folder / name)


def running_in(folder):
    """The live processes whose working directory is `folder`."""
    every = psutil.process_iter(["cwd", "status", "cmdline"])
    return [p.info for p in every if p.info["cwd"] == str(folder) and p.info["status"] != "zombie"]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
