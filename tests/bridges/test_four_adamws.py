"""AdamW built in, from optax, from PyTorch and as a submission, in one study."""

import json
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from benchharness.params.paths import by_path
from benchharness.registry.plugins import load_plugins
from tests.support import PLUGINS, assert_same_trial, command, hparams, run

DECAY = {"opt_hparams.weight_decay": 0.1}
SCHEDULE = {"schedule": "cosine_warmup", "base_lr": 0.02, "warmup_steps": 3}
BY_HARNESS = DECAY | {"lr_hparams": SCHEDULE, "grad_clip": 0.5}
ADAMWS = {
    "adam": BY_HARNESS,
    "optax.adamw": BY_HARNESS,
    "torch.optim.AdamW": BY_HARNESS,
    "adamw_submission": {
        "opt_hparams": {
            "learning_rate": 0.02,
            "warmup_steps": 3,
            "grad_clip": 0.5,
            "weight_decay": 0.1,
        }
    },
}
WORKLOAD = {"model": "noisy_net", "dataset": "noisy_arrays", "batch_size": 20}
FILES = [str(PLUGINS / name) for name in ("noisy.py", "adamw_submission.py")]
KILLER = """
import os
import benchharness as bh

@bh.registry.callbacks.register("killer")
def killer(trial):
    return lambda snapshot: os.kill(os.getpid(), 9) if snapshot.global_step == 8 else {}
"""


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["local", "ray"])
@pytest.mark.exhaustive
def test_they_agree_under_a_schedule_with_clipping_and_batch_norm(tmp_path, executor):
    workload = {"hparam_overrides": WORKLOAD, "num_train_steps": 12, "eval_frequency": 12}
    study = {
        "plugins": FILES,
        "num_studies": 1,
        "num_seeds": 1,
        "workloads": {
            "w": workload | {"target": {"metric": "valid/ce_loss", "mode": "below", "value": 2.0}}
        },
        "algorithms": {
            name: {"hparam_overrides": {"optimizer": name, **own}, "search_space": "none"}
            for name, own in ADAMWS.items()
        },
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    flags = f"--experiment_dir={tmp_path / 'run'}", f"--executor={executor}"
    # Ray keeps a token in the home directory.
    result = command("sweep", tmp_path / "study.yaml", *flags, env={"HOME": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert "PyTorch" in result.stdout and "AlgoPerf" in result.stdout  # Their times are marked.

    retests = pd.read_csv(tmp_path / "run" / "trials.csv").query("phase == 'retest'")
    assert list(retests.algorithm) == list(ADAMWS)
    checkpoints = (bh.load_checkpoint(Path(trial)) for trial in retests.trial_dir)
    expected, *others = (by_path([c["params"], c["batch_stats"]]) for c in checkpoints)
    for found in others:
        for path in expected:
            np.testing.assert_allclose(found[path], expected[path], 1e-5, 1e-5, err_msg=path)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ADAMWS)
def test_each_resumes_bit_for_bit_after_a_kill(tmp_path, name):
    load_plugins(FILES)
    (tmp_path / "killer.py").write_text(KILLER)
    hps = hparams(optimizer=name, **WORKLOAD, **ADAMWS[name])
    options = {"num_train_steps": 12, "eval_frequency": 4, "checkpoint_frequency_secs": 0}
    killed = command(
        "train",
        *(f"--{key}={value}" for key, value in options.items()),
        *(f"--plugin={file}" for file in (*FILES, tmp_path / "killer.py")),
        f"--experiment_dir={tmp_path}",
        f"--hparam_overrides={hps.to_json()}",
        '--callback_configs=[{"callback_name": "killer"}]',
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(run(hps, tmp_path / "1", **options)) == 2
    run(hps, tmp_path / "unbroken", **options)
    assert_same_trial(tmp_path / "1", tmp_path / "unbroken")
