import pytest

from tests.clusters.hosts import two_hosts


@pytest.fixture
def network(tmp_path):
    with two_hosts(tmp_path) as network:
        yield network
        assert not any(host.unroutable_packets() for host in network.hosts if host.is_up)
