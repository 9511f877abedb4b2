"""The private names of Ray that we patch still mean what we assume. No test here starts Ray."""

import importlib.metadata
import inspect
import re
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement

from benchharness.studies.executors.ray_session import ray_session
from tests.support import ROOT

ray = pytest.importorskip("ray")
services, node = ray._private.services, ray._private.node


@pytest.fixture
def in_place_of_init(monkeypatch):
    """Calls a function where `ray.init` would run, so under our patches, and returns its result."""

    def call(function):
        results = []
        monkeypatch.setattr(ray, "init", lambda **options: results.append(function()))
        monkeypatch.setattr(ray, "shutdown", lambda: None)
        with ray_session(None):
            return results.pop()

    return call


def test_the_installed_ray_is_within_an_upper_bound():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (requirement,) = map(Requirement, extras["ray"])
    assert importlib.metadata.version("ray") in requirement.specifier
    assert "999" not in requirement.specifier


def test_ray_takes_the_loopback_address_without_probing_the_network(in_place_of_init, monkeypatch):
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "probed")
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True)
    assert services.get_node_ip_address() == "probed"
    assert in_place_of_init(services.get_node_ip_address) in ("127.0.0.1", "::1")


def test_our_variable_sets_the_same_switch_in_rays_own_processes(in_place_of_init):
    constants = ray._private.ray_constants
    assignment = r"ENABLE_RAY_CLUSTER = env_bool\(\s*ENABLE_RAY_CLUSTERS_ENV_VAR,"
    assert re.search(assignment, inspect.getsource(constants))
    name = constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    assert in_place_of_init(lambda: constants.env_bool(name, True)) is False


def test_a_head_node_does_not_start_the_api_server(in_place_of_init, monkeypatch):
    class Started(Exception):
        pass

    def start_head():
        """Ray's own two methods, on a node whose every other part is a mock."""
        head = mock.MagicMock(_gcs_address=None, _gcs_client=None)
        head.get_log_file_names.return_value = "out", "err"
        head.start_api_server = node.Node.start_api_server.__get__(head)
        node.Node.start_head_processes(head)
        return head

    monkeypatch.setattr(services, "start_api_server", mock.Mock(side_effect=Started))
    with pytest.raises(Started):
        start_head()
    in_place_of_init(start_head).start_gcs_server.assert_called_once()


def test_nothing_else_in_ray_starts_the_api_server():
    package = Path(ray.__file__).parent
    sources = "".join(path.read_text() for path in package.glob("_private/*.py"))
    assert len(re.findall(r"services\.start_api_server\(", sources)) == 1
    assert "services.start_api_server(" in inspect.getsource(node.Node.start_api_server)


@pytest.mark.parametrize(
    "name",
    ["ray._private.ray_constants.ENABLE_RAY_CLUSTER", "ray._private.node.Node.start_api_server"],
)
def test_ray_is_not_started_if_a_patched_name_has_moved(in_place_of_init, monkeypatch, name):
    monkeypatch.delattr(name)
    with pytest.raises(AttributeError, match=name.split(".")[-1]):
        in_place_of_init(lambda: pytest.fail("Ray would have started"))
