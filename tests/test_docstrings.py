"""Public functions document their arguments, and have examples that work."""

import doctest
import inspect
import re

import jax.numpy as jnp
import pytest

import benchharness as bh


def is_offered(name, member):
    """A method is public unless it starts with `_`, or its docstring with "Internal"."""
    is_internal = name.startswith("_") or (inspect.getdoc(member) or "").startswith("Internal")
    return inspect.isroutine(member) and not is_internal


def public_objects():
    found = {name: getattr(bh, name) for name in dir(bh) if name != "registry"}
    classes = [value for value in found.values() if inspect.isclass(value)]
    for cls in [*classes, type(bh.registry.models)]:
        members = {name: getattr(cls, name) for name in vars(cls) if not name.startswith("_")}
        found |= {f"{cls.__name__}.{n}": m for n, m in members.items() if is_offered(n, m)}
    return found


def built_in(kind):
    table = getattr(bh.registry, kind)
    names = [name for name in table.names() if table.component(name).is_built_in]
    return {f"{kind}.{name}": table.get(name) for name in names}


PUBLIC = public_objects()
FUNCTIONS = {name: value for name, value in PUBLIC.items() if not inspect.isclass(value)}
WITH_ARGS = FUNCTIONS | built_in("optimizers") | built_in("initializers") | built_in("schedules")
WITH_EXAMPLES = FUNCTIONS | built_in("optimizers")
WITH_EXAMPLES |= {name: value for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")}


def documented_arguments(function):
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(function) or "", re.MULTILINE)
    entries = re.findall(r"^ {4}([\w*, ]+): \S", section[1] if section else "", re.MULTILINE)
    return {name for entry in entries for name in re.findall(r"\w+", entry)}


@pytest.fixture
def scratch_registries(monkeypatch):
    """Whatever an example registers is gone after the test."""
    for table in bh.registry.TABLES.values():
        table.names()  # Built-in components must load into the table that stays.
        monkeypatch.setattr(table, "_components", dict(table._components))


def test_functions_and_methods_are_found():
    methods = {f"Registry.{name}" for name in ("register", "get", "hparams", "names")}
    assert {"train", "Dataset.from_arrays", "optimizers.adam", *methods} <= set(WITH_EXAMPLES)


@pytest.mark.parametrize("name", WITH_ARGS)
def test_every_argument_is_documented(name):
    function = WITH_ARGS[name]
    expected = set(inspect.signature(function).parameters) - {"self"}
    if name.startswith("schedules.") and name.endswith("_warmup"):
        expected = {"warmup_steps", "warmup_power"}  # It refers to the plain one for the rest.
    assert expected <= documented_arguments(function)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
@pytest.mark.sampled(*PUBLIC.keys() & WITH_EXAMPLES.keys(), "optimizers.adam", "optimizers.muon")
def test_the_example_works(name, tmp_path, monkeypatch, scratch_registries):
    monkeypatch.chdir(tmp_path)
    docstring = inspect.getdoc(WITH_EXAMPLES[name]) or ""
    names = {"__name__": "__main__", "bh": bh, "jnp": jnp}
    example = doctest.DocTestParser().get_doctest(docstring, names, name, None, 0)
    assert example.examples, "there is no example"
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example, out=report.append).failed, "".join(report)
