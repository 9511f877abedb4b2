import importlib
import sys

import pytest

import benchharness as bh
from benchharness.registry.plugins import load_plugins
from benchharness.registry.table import Registry
from tests.support import command, hparams, run

PLUGIN = """
from __future__ import annotations

import optax

import benchharness as bh

@bh.registry.optimizers.register("{name}")
def sign_momentum(learning_rate: NotImported, *, beta: float = 0.9) -> optax.GradientTransformation:
    assert type(beta) is float
    return optax.chain(optax.trace(beta), optax.scale_by_sign(), optax.scale(-learning_rate))
"""


def test_get_returns_what_was_registered_and_hparams_its_defaults():
    table = Registry("thing", "things")

    @table.register("b")
    def thing(from_harness, *, size: int = 3, needed: float):
        return size

    assert table.get("b") is thing
    assert table.hparams("b") == {"size": 3, "needed": None}
    assert table.names() == ["b"]


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(bh.InputError, match="'adam' is already registered"):
        bh.registry.optimizers.register("adam")(lambda learning_rate: None)


def test_an_optimizer_from_a_file_trains_and_gets_plain_floats(tmp_path):
    (tmp_path / "optax.py").write_text(PLUGIN.format(name="from_file"), encoding="utf-8-sig")
    load_plugins([tmp_path / "optax.py"] * 2)
    hps = hparams(optimizer="from_file", opt_hparams={"beta": "5e-1"}, lr_hparams={"base_lr": 0.01})
    assert run(hps, tmp_path / "trial", num_train_steps=100)[-1]["valid/error_rate"] < 0.2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.py", "missing.py does not exist"),
        ("no_such_module", "No module named 'no_such_module'"),
        ("broken.py", "broken.py, line 2: ZeroDivisionError"),
    ],
)
def test_a_plugin_that_does_not_load_is_named(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    with pytest.raises(bh.InputError, match=message):
        load_plugins([source])


def test_a_plugin_file_imports_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    (tmp_path / "beside_the_plugin.py").write_text(PLUGIN.format(name="from_beside"))
    (tmp_path / "mine.py").write_text("import beside_the_plugin\n")
    importlib.invalidate_caches()
    load_plugins(["mine.py"])
    assert "from_beside" in bh.registry.optimizers.names()


@pytest.mark.slow
def test_modules_and_entry_points_add_components(tmp_path):
    for name in ("from_module", "from_entry_point"):
        (tmp_path / f"{name}.py").write_text(PLUGIN.format(name=name))
    info = tmp_path / "mine-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[benchharness.plugins]\nmine = from_entry_point\n")
    result = command("list", "optimizers", "--plugin=from_module", cwd=tmp_path)
    assert {"adam", "from_module", "from_entry_point"} <= set(result.stdout.split()), result.stderr
