"""What depends on the kind of device, as far as a CPU can show it."""

import collections
import importlib.util
import json
import os
import subprocess
import sys
import types
import warnings

import jax
import pytest

from benchharness.cli.app import run as run_command
from benchharness.hyperparameters.config import read_config
from benchharness.runtime import compiler, devices, matmul
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from benchharness.training.steppers import feed
from benchharness.training.steppers.compiled import compile_step
from tests.runtime.test_many_devices import assert_close
from tests.support import ROOT, command, hparams, run

HAS_CUDA_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))


def step_text(**overrides):
    config = read_config(hparams(**overrides))
    return compile_step(TrialSetup.for_training(config, RunOptions())).as_text()


def test_the_loop_form_for_a_gpu_has_no_loop_and_the_same_result(tmp_path, monkeypatch):
    hps = hparams(model="noisy_net", dataset="noisy_arrays", batch_size=20)
    run(hps, tmp_path / "cpu", num_train_steps=30)
    monkeypatch.setattr(devices, "loops_wait_for_host", lambda: True)
    monkeypatch.setattr(compiler, "_cache", collections.OrderedDict())
    run(hps, tmp_path / "gpu", num_train_steps=30)
    assert_close(tmp_path / "gpu", tmp_path / "cpu")
    loops = [line for line in step_text().splitlines() if " while(" in line]
    assert all("known_trip_count" in line for line in loops)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_matmul_precision_reaches_the_model_and_the_optimizer(monkeypatch, precision):
    found = []
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda lowered: found.append(lowered.as_text()) or lowered
    )
    monkeypatch.setattr(compiler, "_cache", collections.OrderedDict())
    step_text(optimizer="muon", hid_sizes=[8, 8], matmul_precision=precision)
    products = [line for line in found[-1].splitlines() if "dot_general" in line]
    assert len(products) > 8
    assert {"HIGHEST" in line for line in products} == {precision == "highest"}


@pytest.mark.parametrize(
    ("platform", "precision", "expected"),
    [
        ("cpu", "default", "float32"),
        ("gpu", "default", "tensorfloat32"),
        ("gpu", "highest", "float32"),
        ("tpu", "default", "bfloat16"),
        ("tpu", "highest", "bfloat16_6x"),
    ],
)
def test_the_format_of_products_is_recorded(monkeypatch, platform, precision, expected):
    monkeypatch.setattr(devices, "platform", lambda: platform)
    assert matmul.format_in_use(precision) == expected


def test_an_unused_gpu_is_pointed_out_unless_it_is_hidden(tmp_path, monkeypatch, recwarn):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "jax", types.SimpleNamespace(config=types.SimpleNamespace()))
    monkeypatch.setattr(devices, "platform", lambda: "cpu")
    devices.jax.config.values = {"jax_platforms": None}
    (tmp_path / "dev").mkdir()
    devices.warn_of_unused_gpu(tmp_path)
    (tmp_path / "dev/nvidia0").touch()
    with pytest.warns(UserWarning, match="has an NVIDIA GPU, but JAX is using the CPU"):
        devices.warn_of_unused_gpu(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    devices.warn_of_unused_gpu(tmp_path)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("wait", "is_idle", "count"), [(0.8, True, 1), (0.1, True, 0), (0.8, False, 0)]
)
def test_only_waits_that_idle_the_device_are_a_bottleneck(wait, is_idle, count):
    waits = feed.Waits()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for second in range(60):
            waits.add(second, second + wait, is_idle)
    assert ["input is the bottleneck: 81%" in str(w.message) for w in caught] == [True] * count


def test_a_streamed_trial_reports_its_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "_SECONDS_TO_JUDGE", 0)
    hps = hparams(model="noisy_net", dataset="noisy_stream", batch_size=20, ema_decay=0.9)
    with pytest.warns(UserWarning, match="input is the bottleneck"):
        run(hps, tmp_path, num_train_steps=20, num_tf_data_map_parallel_calls=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device=a100"], "no description of the device a100"),
        (["--num_devices=8"], "--num_devices needs --device"),
        (["--device=h100", "--num_devices=12"], "at most 8 or a multiple of it"),
        *([] if HAS_CUDA_PLUGIN else [(["--device=h100"], "with the extra cuda")]),
    ],
)
def test_cost_refuses_devices_that_it_cannot_compile_for(capsys, flags, message):
    assert run_command(["cost", *flags]) == 2
    assert message in capsys.readouterr().err


def cost_as_a_new_user(*flags):
    """Without any variable that the tests, or whoever runs them, have set for JAX."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_", "TF_"))}
    line = [sys.executable, "-m", "benchharness", "cost", "--device=h100", *flags]
    result = subprocess.run(line, env=env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_CUDA_PLUGIN, reason="install the extra cuda")
@pytest.mark.parametrize("deterministic", [True, False])
def test_cost_compiles_for_h100s(deterministic):
    sizes = {"num_layers": 1, "vocab_size": 1024, "max_target_length": 256}
    overrides = f"--hparam_overrides={json.dumps(sizes | {'deterministic': deterministic})}"
    cost = cost_as_a_new_user("--hparam_file=llama_1b", overrides, "--num_devices=8")
    # Parameters and Adam's two moments, in float32.
    assert cost["state_bytes_per_device"] == pytest.approx(12 * cost["num_params"] / 8, rel=0.01)
    assert cost["fits"]
    assert cost["bytes_per_device"] > cost["state_bytes_per_device"]


@pytest.mark.slow
@pytest.mark.skipif(not HAS_CUDA_PLUGIN, reason="install the extra cuda")
def test_attention_of_a_length_that_triton_cannot_tile_compiles():
    flags = "--hparam_file=vit_imagenet", '--hparam_overrides={"num_layers": 1}'
    assert cost_as_a_new_user(*flags)["fits"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_selftest_passes():
    result = command("selftest")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stderr.startswith("devices: 1 x CPU")
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["ok"] * 4 + ["speed:"]
