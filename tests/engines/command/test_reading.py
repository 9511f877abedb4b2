"""Placeholders, patterns and files, without running anything."""

import json
import math
import random

import pytest

import benchharness as bh
from benchharness.engines.command import optimizers, sources
from benchharness.engines.command.metrics import Reader, Table
from benchharness.engines.command.placeholders import Template
from benchharness.errors import InputError
from benchharness.studies.executors.side_by_side import shares
from tests.engines.command.support import write


def rows_of(lines, patterns=(), num_steps=100):
    reader, table = Reader(dict(patterns), "valid/loss"), Table("valid/loss")
    for line in lines:
        for values in reader.values(line):
            table.add(values, 0.0)
    return [
        {k: v for k, v in row.items() if k != "train_time"} for row in table.finished(num_steps)
    ]


def test_only_names_in_braces_are_placeholders():
    template = Template(("--a={x}/{m.y}", '{"k": {"n": 1}}', "${HOME}", "{{x}}", "{m}", "{n:d}"))
    assert template.names == {"x", "m.y", "m", "n"} and template.integers == {"n"}
    filled = template.filled({"x": "a b; {n}", "m": {"y": [1, 2]}, "n": 3})
    assert filled == [
        "--a=a b; {n}/[1, 2]",
        '{"k": {"n": 1}}',
        "${HOME}",
        "{x}",
        '{"y": [1, 2]}',
        "3",
    ]


@pytest.mark.parametrize(
    ("text", "value"),
    [("2.5,", 2.5), ("tensor(2.5,", 2.5), ("1E-3}", 0.001), ("3.", 3), ("-inf", -math.inf)],
)
def test_a_value_is_read_through_its_punctuation(text, value):
    assert list(Reader({"l": r"loss (\S+)"}, "l").values(f"loss {text} x")) == [{"l": value}]


@pytest.mark.parametrize("text", ["2,5", "info", "1.2.3", "2.5ms"])
def test_what_only_begins_like_a_number_is_none(text):
    assert not list(Reader({"l": r"loss (\S+)"}, "l").values(f"loss {text}"))


def test_the_group_step_may_come_first_or_last():
    for pattern, line in [
        (r"(?P<step>\d+): (\S+)", "7: 0.5"),
        (r"(\S+) at (?P<step>\d+)", "0.5 at 7"),
    ]:
        assert rows_of([line], {"valid/loss": pattern}) == [{"global_step": 7, "valid/loss": 0.5}]


def test_a_row_has_the_latest_of_each_metric_and_the_last_what_follows_it():
    lines = [
        '{"step": 1, "train": {"loss": 9}, "note": "text", "norm": Infinity}',
        "{not json",
        '{"step": 50, "valid_loss": 3}{"step": 50, "acc": 0.1}',
        '{"step": 100, "valid/loss": 2}',
        '{"step": 50, "valid/loss": 3}',
        '{"test_loss": 2.5}',
    ]
    assert rows_of(lines) == [
        {"global_step": 50, "train/loss": 9, "valid/loss": 3, "acc": 0.1},
        {"global_step": 100, "valid/loss": 2, "test/loss": 2.5},
    ]


@pytest.mark.parametrize("seed", range(20))
def test_steps_rise_and_the_last_value_is_the_final_one(seed):
    rng = random.Random(seed)
    count, num_steps = rng.choice([1, 3, 70, 500, 45_000 * (seed < 2) + 2]), rng.randint(1, 300)
    values = [rng.random() for _ in range(count)]
    rows = rows_of((json.dumps({"valid/loss": value}) for value in values), num_steps=num_steps)
    steps = [row["global_step"] for row in rows]
    assert steps == sorted(set(steps)) and steps[0] >= 1
    assert rows[-1] == {"global_step": num_steps, "valid/loss": values[-1]}


def test_the_code_is_what_the_command_names_and_that_imports(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    used = {
        "run.sh": "python -m pkg.main  # Not unused.py",
        "pkg/__init__.py": "",
        "pkg/main.py": "import os, top\nfrom .parts import deep\nexec(open('conf.py').read())",
        "pkg/parts/deep.py": "def f():\n    from .. import sibling",
        "pkg/sibling.py": "",
        "top.py": "",
        "conf.py": "",
    }
    for name, source in (used | {"unused.py": "", "pkg/unused.py": "", "c.yaml": ""}).items():
        write(tmp_path / name, source)
    found = sources.snapshot(("sh", "run.sh", "--config=c.yaml", "x" * 5000), tmp_path, ())
    assert set(found.code) == {tmp_path / name for name in used}
    assert list(found.data) == [tmp_path / "c.yaml"]


def test_every_built_in_optimizer_works_or_is_known_to_be_only_for_jax(tmp_path):
    table = bh.registry.optimizers
    for name in (name for name in table.names() if table.component(name).is_built_in):
        if name not in ("adam", "muon"):
            with pytest.raises(InputError, match=r"only for JAX.*adamw, muon"):
                optimizers.locate(name, tmp_path)


@pytest.mark.parametrize(
    ("gpus", "devices"),
    [(None, ["4", "5", "7"]), (2, ["4,5"]), (0.5, ["4", "5", "7"] * 2), (0, [""] * 12)],
)
def test_each_trial_gets_its_own_gpus_and_its_share_of_the_threads(monkeypatch, gpus, devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda self: range(12), raising=False)
    found = shares(None, gpus, is_timed=False)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in found] == devices
    assert {each["OMP_NUM_THREADS"] for each in found} == {str(12 // len(devices))}
    with pytest.raises(InputError, match="has 12 and 3"):
        shares(None, 4, is_timed=False)
