"""A study on a Ray cluster of two hosts, whose link is cut while the second runs a trial."""

import json
import secrets
from pathlib import Path

import pytest

from benchharness.cli import app
from tests.clusters.hosts import ADDRESSES, wait_until
from tests.clusters.support import dawdling_study
from tests.studies.support import assert_same_study
from tests.support import rows

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

HEAD = f"{ADDRESSES['host0']}:6379"
# Ray gives a node up after about 15 s in place of 60, and so before the worker there has ended.
HASTY = {"health_check_timeout_ms": 3000, "health_check_period_ms": 1000}
HASTY |= {"health_check_failure_threshold": 4}


def start_node(host, *flags):
    node = host.start("python", Path(__file__).with_name("ray_node.py"), *flags)
    wait_until(lambda: "Ray runtime started" in node.log or not node.is_running())
    assert node.is_running(), node.log
    return node


def start_cluster(network, cpus_of_head):
    """Returns the second host's node."""
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_TMPDIR": "/run"}
    for host in network.hosts:
        host.env |= env
    head = "--head", "--port=6379", "--include-dashboard=false", f"--num-cpus={cpus_of_head}"
    start_node(network.hosts[0], *head, f"--system-config={json.dumps(HASTY)}")
    return start_node(network.hosts[1], f"--address={HEAD}", "--num-cpus=1")


def start_sweep(network, file, env=None):
    flags = "--experiment_dir=on_ray", "--executor=ray", f"--ray_address={HEAD}"
    return network.hosts[0].start("benchharness", "sweep", file, *flags, env=env)


def assert_resumed_to_the_local_study(folder, file, host):
    assert app.run(["sweep", str(file), f"--experiment_dir={folder / 'local'}"]) == 0
    assert_same_study(folder / "local", folder / "on_ray")
    trial = Path((folder / "slept-host1").read_text())
    assert [row["preemption_count"] for row in rows(trial)] == ["0", "1", "1"]
    assert json.loads((trial / "placement.json").read_text())["host"] == host


def test_the_trial_of_a_node_that_is_cut_off_resumes_on_another(network, tmp_path):
    start_cluster(network, cpus_of_head=1)
    (tmp_path / "slow-host0").write_text("5")  # So that it leaves some trials to the other.
    (tmp_path / "slow-host1").write_text("3600")
    sweep = start_sweep(network, file := dawdling_study(tmp_path))
    wait_until((tmp_path / "slept-host1").exists)
    network.cut()
    (tmp_path / "slow-host0").unlink()
    assert sweep.exit_code() == 0, sweep.log
    assert_resumed_to_the_local_study(tmp_path, file, "host0")


def test_a_sweep_that_loses_its_last_node_ends_and_resumes_on_a_new_one(network, tmp_path):
    node = start_cluster(network, cpus_of_head=0)
    (tmp_path / "slow-host1").write_text("3600")
    file = dawdling_study(tmp_path)
    sweep = start_sweep(network, file, {"BENCHHARNESS_JOIN_TIMEOUT_SECS": "1"})
    wait_until((tmp_path / "slept-host1").exists)
    network.cut()
    assert sweep.exit_code(120) == 1, sweep.log
    assert "no node that can run a trial for 1 s" in sweep.log
    assert not list(tmp_path.rglob("crash.txt"))

    network.mend()
    node.exit_code(120)  # It learns that it was given up.
    (tmp_path / "slow-host1").unlink()
    start_node(network.hosts[1], f"--address={HEAD}", "--num-cpus=1")
    sweep = start_sweep(network, file)
    assert sweep.exit_code() == 0, sweep.log
    assert_resumed_to_the_local_study(tmp_path, file, "host1")
