import pytest

from benchharness.registry.plugins import load_plugins
from tests.support import PLUGINS


@pytest.fixture(autouse=True, scope="session")
def noisy_plugin():
    load_plugins([PLUGINS / "noisy.py"])
