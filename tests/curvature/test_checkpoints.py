import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.curvature import batches
from benchharness.curvature.evaluator import CurvatureEvaluator
from benchharness.registry.plugins import load_plugins
from tests.support import (
    PLUGINS,
    command,
    count_compilations,
    files_under,
    hparams,
    repeatable,
    rows,
    run,
    virtual_devices,
)

OPTIONS = {"num_train_steps": 40, "eval_frequency": 10}
CONFIG = {"num_lanczos_steps": 20, "num_batches": 3}


def noisy(**overrides):
    """With BatchNorm, dropout and augmentation."""
    load_plugins([PLUGINS / "noisy.py"])
    settings = {"model": "noisy_net", "dataset": "noisy_arrays", "batch_size": 20}
    return hparams(**settings | {"optimizer": "adam", "lr_hparams.base_lr": 0.01} | overrides)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("trial")
    run(noisy(), path, checkpoint_steps=[10, 30, 40], **OPTIONS)
    return path


@pytest.fixture
def trial(original, tmp_path):
    return shutil.copytree(original, tmp_path / "trial")


@pytest.fixture(scope="module")
def expected(original, tmp_path_factory):
    return bh.eval_checkpoints(
        shutil.copytree(original, tmp_path_factory.mktemp("a") / "1"), CONFIG
    )


def test_the_command_gives_a_row_for_each_kept_step_and_then_skips_them(trial, expected, capsys):
    flags = [f"--checkpoint_dir={trial}/checkpoints", f"--hessian_eval_config={json.dumps(CONFIG)}"]
    assert app.run(["hessian", *flags]) == 0
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert printed["step"].tolist() == [10, 30, 40]
    pd.testing.assert_frame_equal(printed, expected)
    before = files_under(trial)
    names = {path.name for path in before if path.parent.name == "hessian"}
    assert names >= {"hconfig.json", "measurements.csv", "spectrum.png", "step_30.npz"}
    pd.testing.assert_frame_equal(bh.eval_checkpoints(trial, CONFIG), expected)
    with pytest.raises(bh.InputError, match="num_batches = 3, not 4"):
        bh.eval_checkpoints(trial, CONFIG | {"num_batches": 4})
    assert files_under(trial) == before


def test_a_range_of_steps_and_an_interruption_leave_the_rest_for_later(
    trial, expected, monkeypatch
):
    middle = bh.eval_checkpoints(trial, CONFIG, min_global_step=30, max_global_step=40)
    assert middle["step"].tolist() == [30]
    evaluate, steps = CurvatureEvaluator.__call__, []

    def interrupted_once(self, state):
        steps.append(int(state.step))
        if steps == [10, 40]:
            raise KeyboardInterrupt
        return evaluate(self, state)

    monkeypatch.setattr(CurvatureEvaluator, "__call__", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        bh.eval_checkpoints(trial, CONFIG)
    pd.testing.assert_frame_equal(bh.eval_checkpoints(trial, CONFIG), expected)
    assert steps == [10, 40, 40]


def test_a_damaged_checkpoint_is_named_and_the_other_rows_are_kept(trial):
    shutil.rmtree(trial / "checkpoints" / "ckpt_30" / "d")
    with pytest.raises(bh.InputError, match="ckpt_30 is damaged"):
        bh.eval_checkpoints(trial, CONFIG)
    assert [row["step"] for row in rows(trial / "checkpoints" / "hessian")] == ["10", "40"]


def test_without_kept_checkpoints_the_latest_serves_and_without_any_the_folder_is_named(trial):
    shutil.rmtree(trial / "checkpoints")
    assert bh.eval_checkpoints(trial, CONFIG)["step"].tolist() == [40]
    shutil.rmtree(trial / "latest")
    with pytest.raises(bh.InputError, match=f"{trial} has no checkpoints"):
        bh.eval_checkpoints(trial)


def test_the_folder_of_latest_checkpoints_means_the_latest(trial):
    assert bh.eval_checkpoints(trial / "latest", CONFIG)["step"].tolist() == [40]


def test_before_the_first_step_there_is_no_preconditioned_sharpness(tmp_path):
    config = {"callback_name": "hessian", "precondition": True} | CONFIG
    options = {"num_train_steps": 1, "eval_steps": [0], "callback_configs": [config]}
    first, second = (row["hessian/max_eig_precond"] for row in run(noisy(), tmp_path, **options))
    assert np.isnan(first)
    assert second > 0


def test_batches_that_are_read_anew_give_the_rows_of_kept_ones(trial, expected, monkeypatch):
    monkeypatch.setattr(batches, "_MAX_CACHED_BYTES", 0)
    table = bh.eval_checkpoints(trial, CONFIG, max_global_step=11)
    pd.testing.assert_frame_equal(table, expected[:1], check_exact=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"precondition": True}, "lion offers no preconditioner"),
        ({"num_lanczos_step": 3}, "Did you mean num_lanczos_steps"),
        ({"name": "../outside"}, "name must be"),
        ({"name": "ckpt_5"}, "name must be"),
        ({"num_batches": 1, "eval_gradient_covariance": True}, "at least two"),
    ],
)
def test_a_bad_config_is_refused_before_any_work(tmp_path, config, message):
    hps = noisy(optimizer="lion")
    run(hps, tmp_path / "a", num_train_steps=0, eval_num_batches=0)
    before = files_under(tmp_path)
    with pytest.raises(bh.InputError, match=message):
        bh.eval_checkpoints(tmp_path / "a", config)
    with pytest.raises(bh.InputError, match=message):
        run(hps, tmp_path / "b", callback_configs=[{"callback_name": "hessian"} | config])
    assert files_under(tmp_path) == before


def test_the_callback_equals_the_command_and_leaves_training_bit_identical(
    tmp_path, original, expected
):
    config = {"callback_name": "hessian", "name": "h", "precondition": True, "compute_stats": True}
    reports = run(noisy(), tmp_path, callback_configs=[config | CONFIG], **OPTIONS)
    sharpness = {report["global_step"]: report["h/max_eig_hess"] for report in reports}
    assert [sharpness[step] for step in (10, 30, 40)] == expected["max_eig_hess"].tolist()
    own = [{k: v for k, v in row.items() if not k.startswith("h/")} for row in rows(tmp_path)]
    assert repeatable(own) == repeatable(rows(original))
    np.testing.assert_equal(bh.load_checkpoint(tmp_path), bh.load_checkpoint(original))


def test_all_checkpoints_share_one_compilation(trial):
    bh.eval_checkpoints(trial, CONFIG, max_global_step=11)
    with count_compilations() as compilations:
        assert len(bh.eval_checkpoints(trial, CONFIG)) == 3
    assert compilations == []


def test_a_low_precision_trial_is_measured_in_float32(tmp_path):
    for dtype in ("float32", "bfloat16"):
        run(noisy(model_dtype=dtype), tmp_path / dtype, num_train_steps=0, eval_num_batches=0)
    tables = (bh.eval_checkpoints(tmp_path / dtype, CONFIG) for dtype in ("float32", "bfloat16"))
    pd.testing.assert_frame_equal(*tables)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_four_devices_agree_with_one_on_streamed_data(tmp_path):
    shampoo = {"block_size": 8, "shard_optimizer_states": True, "matrix_epsilon": 1e-3}
    hps = noisy(dataset="noisy_stream", optimizer="distributed_shampoo", opt_hparams=shampoo)
    run(hps, tmp_path, num_train_steps=10, eval_num_batches=0)
    config = CONFIG | {"precondition": True, "compute_stats": True, "num_eval_draws": 1}
    one = bh.eval_checkpoints(tmp_path, config).drop(columns="max_eig_hess_residual")
    flags = [f"--checkpoint_dir={tmp_path}", f"--plugin={PLUGINS / 'noisy.py'}"]
    flags.append(f"--hessian_eval_config={json.dumps(config | {'name': 'four'})}")
    result = command("hessian", *flags, env=virtual_devices(4))
    assert result.returncode == 0, result.stderr
    four = pd.read_csv(io.StringIO(result.stdout))
    pd.testing.assert_frame_equal(four[one.columns], one, rtol=1e-4, atol=1e-6)
