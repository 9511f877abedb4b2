"""One tiny study, which all tests here share so that little is compiled."""

import collections
import json
import shutil

import pandas as pd

from benchharness.hyperparameters.merging import merge
from benchharness.studies.sweep import StudyMonitor, SweepOptions, check_study, sweep
from tests.support import PLUGINS, assert_same_trial

RATE = "lr_hparams.base_lr"
UNTUNED = {"search_space": "none"}
STUDY = {
    "search": "halton",
    "num_trials": 2,
    "num_studies": 1,
    "num_seeds": 2,
    "workloads": {
        "w": {
            "hparam_overrides": {"hid_sizes": [8]},
            "num_train_steps": 15,
            "eval_frequency": 5,
            "target": {"metric": "valid/ce_loss", "mode": "below"},
        }
    },
    "algorithms": {
        "a": {"search_space": {RATE: {"min": 0.01, "max": 1, "scaling": "log"}}},
        "b": {
            "hparam_overrides": {"optimizer": "sgd"},
            "search_space": [{RATE: 1e30}, {RATE: 0.1}],
        },
    },
}


def formula_study(w=(), **changes):
    """Two algorithms on an engine that trains nothing. `fast` needs half the steps of `slow`."""
    workload = {"engine": "formula", "target": {"metric": "valid/loss"}} | dict(w)
    rates = {"search_space": {"lr": {"min": 1e-3, "max": 30, "scaling": "log"}}}
    algorithms = {"slow": rates, "fast": rates | {"hparam_overrides": {"speed": 2.0}}}
    plugins = [str(PLUGINS / "formula.py")]
    return {"plugins": plugins, "workloads": {"w": workload}, "algorithms": algorithms} | changes


def study_file(folder, **changes):
    """`w` stands for `workloads.w`, and `a` for `algorithms.a`, whose keys it replaces."""
    study = merge(STUDY, {"workloads": {"w": changes.pop("w", {})}})
    a = STUDY["algorithms"]["a"] | changes.pop("a", {})
    study["algorithms"] = STUDY["algorithms"] | {"a": a}
    (path := folder / "file.json").write_text(json.dumps(study | changes))
    return path


def with_submission(folder, entry, **changes):
    plugin = shutil.copy(PLUGINS / "adamw_submission.py", folder / f"entry_{folder.name}.py")
    entry = entry | {"hparam_overrides": {"optimizer": plugin.stem}}
    return study_file(folder, plugins=[plugin.name], algorithms={"entry": entry}, **changes)


def text_workloads(folder):
    (folder / "text.txt").write_text("".join(f"line {n} of some text\n" for n in range(2000)))
    sizes = {"emb_dim": 8, "qkv_dim": 8, "mlp_dim": 8, "num_heads": 1, "num_layers": 1}
    return {
        "w": {
            "model": "transformer",
            "dataset": "text",
            "data_dir": "text.txt",
            "hparam_overrides": sizes | {"max_target_length": 8, "batch_size": 4},
        }
    }


def planned(path, directory=None):
    return check_study(path, directory or path.parent / "out", SweepOptions())


class Counter(StudyMonitor):
    count = 0

    def trial_ended(self, label, status):
        self.count += 1


def run_phases(path, directory, **options):
    """Both phases without the report. Returns how many trials ran."""
    counter = Counter()
    for phase in ("tune", "retest"):
        sweep(path, directory, SweepOptions(phase=phase, shard="0/1", **options), counter)
    return counter.count


def with_mishaps(folder, *orders, **changes):
    for order in orders:
        (folder / order).touch()
    callback = {"callback_name": "mishaps", "folder": str(folder)}
    workload = {"callback_configs": [callback], "checkpoint_frequency_secs": 0}
    return study_file(folder, plugins=[str(PLUGINS / "mishaps.py")], w=workload, **changes)


def repeated_reports(folder):
    counts = collections.Counter((folder / "log").read_text().splitlines())
    return sum(counts.values()) - len(counts)


def assert_same_study(one, other):
    tables = [pd.read_csv(folder / "trials.csv") for folder in (one, other)]
    pd.testing.assert_frame_equal(*(table.drop(columns="trial_dir") for table in tables))
    assert (one / "comparisons.csv").read_text() == (other / "comparisons.csv").read_text()
    for pair in zip(*(table.trial_dir[table.status == "done"] for table in tables), strict=True):
        assert_same_trial(*pair)


ON_RAY = """
import sys, psutil, ray
from benchharness.cli import app
from benchharness.studies.executors.ray_session import ray_session

with ray_session(None):
    code = app.run(sys.argv[1:])
    for child in psutil.Process().children(recursive=True):
        try:
            sockets, line = child.net_connections(), " ".join(child.cmdline())
        except psutil.NoSuchProcess:
            continue
        assert "dashboard/dashboard.py" not in line.split("--")[0], line
        ends = [end for socket in sockets for end in (socket.laddr, socket.raddr) if end]
        hosts = {end.ip.removeprefix("::ffff:") for end in ends}
        assert hosts <= {"127.0.0.1", "::1"}, (line, hosts)
sys.exit(code)
"""
