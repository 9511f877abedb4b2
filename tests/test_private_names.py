"""Private attributes of objects are left to ruff's rule SLF, which does not see imports."""

import re

import pytest

from tests.support import ROOT

PRIVATE = re.compile(
    r"\b(jax|jaxlib|jnp|lax)(\.\w+)*\._(?!_version__)"
    r"|from jax(lib)?\b\S* import (\([^)]*|.*)\b_"
)


@pytest.mark.parametrize(
    "source", ["import jax._src.core", "from jax.core import (\n    a,\n    _b,\n)", "jnp._c()"]
)
def test_a_private_name_of_jax_is_found(source):
    assert PRIVATE.search(source)


def test_the_package_names_nothing_private_in_jax():
    files = (ROOT / "benchharness").rglob("*.py")
    assert [file for file in files if PRIVATE.search(file.read_text("utf-8"))] == []
