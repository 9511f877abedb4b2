"""One device, four virtual ones, and two real processes on loopback."""

import signal
import socket

import numpy as np
import pytest

import benchharness as bh
from benchharness.params.paths import by_path
from tests.fork_server import Forked
from tests.support import (
    PLUGINS,
    assert_same_trial,
    command,
    finish,
    hparams,
    repeatable,
    rows,
    run,
    virtual_devices,
)

pytestmark = pytest.mark.slow

OPTIONS = {"num_train_steps": 20, "eval_frequency": 5, "eval_batch_size": 7}
ALGORITHMS = {
    "adam": {"dataset": "noisy_stream", "lr_hparams.base_lr": 0.01, "ema_decay": 0.9},
    "distributed_shampoo": {
        "dataset": "noisy_arrays",
        "lr_hparams.base_lr": 0.02,
        "total_accumulated_batch_size": 40,
        "opt_hparams": {"block_size": 8, "matrix_epsilon": 1e-3, "shard_optimizer_states": True},
    },
}


def algorithm(name):
    return hparams(model="noisy_net", batch_size=20, optimizer=name, **ALGORITHMS[name])


def arguments(hps, experiment_dir):
    return [
        *("train", f"--experiment_dir={experiment_dir}", f"--hparam_overrides={hps.to_json()}"),
        *(f"--{name}={value}" for name, value in OPTIONS.items()),
        *("--checkpoint_frequency_secs=0", "--checkpoint_steps=10"),
        *(f"--plugin={PLUGINS / name}" for name in ("noisy.py", "self_signalling.py")),
    ]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def two_processes(flags, second_env=None, second_flags=()):
    flags = [*flags, f"--coordinator_address={free_address()}", "--num_processes=2"]
    env = virtual_devices(1)
    first = Forked("-m", "benchharness", *flags, "--process_id=0", env=env)
    flags = [*flags, *second_flags, "--process_id=1"]
    second = Forked("-m", "benchharness", *flags, env=env | (second_env or {}))
    try:
        return finish(first), finish(second)
    finally:
        second.kill()


def assert_close(trial, reference):
    for row, expected in zip(
        *map(repeatable, (rows(trial)[-2:], rows(reference)[-2:])), strict=True
    ):
        numbers = [{key: float(value) for key, value in r.items()} for r in (row, expected)]
        assert numbers[0] == pytest.approx(numbers[1], rel=2e-4)
    one, other = (bh.load_checkpoint(t) for t in (trial, reference))
    for part in ("params", "batch_stats"):
        for path, array in by_path(one[part]).items():
            np.testing.assert_allclose(array, by_path(other[part])[path], atol=1e-4, err_msg=path)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.sampled("adam")
def test_devices_and_processes_agree_with_one_device(tmp_path, name):
    hps, one = algorithm(name), tmp_path / "one"
    run(hps, one, **OPTIONS)

    result = command(*arguments(hps, tmp_path / "four"), env=virtual_devices(4))
    assert result.returncode == 0, result.stderr
    assert_close(tmp_path / "four" / "1", one)

    stopped = {"STOP_AT": "SIGTERM training 7"} | virtual_devices(4)
    assert command(*arguments(hps, tmp_path / "moved"), env=stopped).returncode == 143
    with pytest.warns(UserWarning, match="other devices"):
        assert len(run(hps, tmp_path / "moved" / "1", **OPTIONS)) == 3
    assert_close(tmp_path / "moved" / "1", one)

    for result in two_processes(arguments(hps, tmp_path / "two")):
        assert result.returncode == 0, result.stderr
    assert_close(tmp_path / "two" / "1", one)


@pytest.mark.exhaustive
def test_losing_a_process_ends_the_other_and_both_resume_exactly(tmp_path):
    hps = algorithm("adam")
    two_processes(arguments(hps, tmp_path / "unbroken"))
    flags = arguments(hps, tmp_path / "broken")

    first, second = two_processes(flags, {"STOP_AT": "SIGKILL training 8"})
    assert (first.returncode, second.returncode) == (1, -signal.SIGKILL)
    assert "Run the same commands again" in first.stderr

    stopped = two_processes(flags, {"STOP_AT": "SIGTERM evaluation 15"})
    assert [result.returncode for result in stopped] == [143, 143]
    assert bh.load_checkpoint(tmp_path / "broken" / "1")["global_step"] == 15

    assert [result.returncode for result in two_processes(flags)] == [0, 0]
    assert_same_trial(tmp_path / "broken" / "1", tmp_path / "unbroken" / "1")


@pytest.mark.exhaustive
def test_processes_with_other_hparams_are_refused(tmp_path):
    flags = ["train", f"--experiment_dir={tmp_path}"]
    for result in two_processes(flags, second_flags=['--hparam_overrides={"rng_seed": 1}']):
        assert result.returncode == 2
        assert "disagree on the hparams" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_batch_that_does_not_divide_is_refused(tmp_path):
    flags = [f"--experiment_dir={tmp_path}", '--hparam_overrides={"batch_size": 30}']
    result = command("train", *flags, env=virtual_devices(4))
    assert result.returncode == 2
    assert "batch_size 30 does not divide among 4 devices" in result.stderr


@pytest.mark.parametrize(
    ("process_id", "message"), [(1, "cannot reach the coordinator"), (0, "did not join")]
)
@pytest.mark.sampled("0-did not join")
def test_a_missing_process_is_named(tmp_path, process_id, message):
    address = free_address()
    flags = [f"--coordinator_address={address}", "--num_processes=2", f"--process_id={process_id}"]
    env = {"BENCHHARNESS_JOIN_TIMEOUT_SECS": "1"}
    result = command("train", f"--experiment_dir={tmp_path}", *flags, env=env)
    assert result.returncode == 2, result.stderr
    assert message in result.stderr
    assert address in result.stderr
    assert not list(tmp_path.iterdir())
