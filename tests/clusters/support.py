"""A trial and a study that wait for the test wherever it has left a file `slow-HOST`."""

import json

from tests.studies.support import study_file
from tests.support import PLUGINS


def _callbacks(folder):
    return [{"callback_name": "dawdling", "folder": str(folder)}]


def trial_flags(folder, name):
    hparams = {"model": "noisy_net", "dataset": "noisy_stream", "batch_size": 20, "rng_seed": 0}
    return [
        *(f"--experiment_dir={folder / name}", f"--hparam_overrides={json.dumps(hparams)}"),
        *("--num_train_steps=60", "--eval_frequency=2"),
        f"--callback_configs={json.dumps(_callbacks(folder))}",
        *(f"--plugin={PLUGINS / plugin}" for plugin in ("noisy.py", "dawdling.py")),
    ]


def start_on_both(network, flags):
    flags = [*flags, "--coordinator_address=host0:8476", "--num_processes=2"]
    return [
        host.start("benchharness", "train", *flags, f"--process_id={number}")
        for number, host in enumerate(network.hosts)
    ]


def train_on_both(network, flags):
    for process in start_on_both(network, flags):
        assert process.exit_code() == 0, process.log


def dawdling_study(folder, **changes):
    workload = {"callback_configs": _callbacks(folder), "checkpoint_frequency_secs": 0}
    return study_file(folder, plugins=[str(PLUGINS / "dawdling.py")], w=workload, **changes)
