"""One trial on two hosts."""

import signal

import pytest

from tests.clusters.hosts import wait_until
from tests.clusters.support import start_on_both, train_on_both, trial_flags
from tests.support import assert_same_trial, rows

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def test_a_cut_link_ends_both_processes_and_they_resume_exactly(network, tmp_path):
    train_on_both(network, trial_flags(tmp_path, "unbroken"))
    flags = [*trial_flags(tmp_path, "broken"), "--checkpoint_steps=6"]
    (tmp_path / "slow-host0").write_text("3")
    processes = start_on_both(network, flags)
    wait_until((tmp_path / "slept-host0").exists)
    network.cut()
    for process in processes:
        assert process.exit_code(120) in (1, -signal.SIGABRT), process.log

    network.mend()
    (tmp_path / "slow-host0").unlink()
    train_on_both(network, flags)
    assert [row["preemption_count"] for row in rows(tmp_path / "broken" / "1")[2:4]] == ["0", "1"]
    assert_same_trial(tmp_path / "broken" / "1", tmp_path / "unbroken" / "1")


def test_hosts_whose_names_are_loopback_addresses_are_told_so(network, tmp_path):
    """Debian's and Ubuntu's installers write such a line."""
    for host in network.hosts:
        file = tmp_path / f"{host.name}-etc" / "hosts"
        file.write_text(file.read_text().replace(host.address, "127.0.1.1"))
    processes = start_on_both(network, trial_flags(tmp_path, "trial"))
    assert 0 not in [process.exit_code(120) for process in processes]
    assert any("network address in its /etc/hosts" in process.log for process in processes)
    assert not (tmp_path / "trial").exists()
