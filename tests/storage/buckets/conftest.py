import fsspec.config
import pytest

from benchharness.storage.buckets import lease, mirror
from tests.storage.buckets.server import Server, environment


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})  # It has read the variables.
    monkeypatch.setattr(mirror, "PAUSE_SECS", 0.02)
    monkeypatch.setattr(mirror, "_MAX_SHARE_OF_A_CORE", 1)
    monkeypatch.setattr(lease, "RENEWAL_SECS", 0.1)
    with Server() as server:
        for name, value in environment(server.address).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(params=["s3", "gs"])
def bucket(request):
    return f"{request.param}://bucket"
