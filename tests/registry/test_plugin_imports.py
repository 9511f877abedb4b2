"""A plugin's code includes the user's own modules that it imports."""

import json
import sys
import uuid

import pytest

import benchharness as bh
from benchharness.registry.plugins import load_plugins
from benchharness.studies.sweep import StudyMonitor, SweepOptions, sweep
from tests.studies.support import UNTUNED, run_phases, study_file
from tests.support import hparams, rows, run

SCHEDULE = """
import benchharness as bh
{top}
@bh.registry.schedules.register("NAME")
def own_rate(num_steps):
    {inside}
    return lambda step: RATE + 0 * step
"""
LAYOUTS = {
    "beside": {"NAME.py": SCHEDULE.format(top="from NAME_rate import RATE", inside="")},
    "in a function": {"NAME.py": SCHEDULE.format(top="", inside="from NAME_rate import RATE")},
    "by a string": {
        "NAME.py": SCHEDULE.format(top="RATE = __import__('NAME_rate').RATE", inside="")
    },
    "through packages": {
        "NAME.py": SCHEDULE.format(top="", inside="from NAME_lib.deep.a import RATE"),
        "NAME_lib/__init__.py": "",
        "NAME_lib/deep/a.py": "from ..b import RATE",
        "NAME_lib/b.py": "from NAME_rate import *",
    },
    "registered by the import": {
        "NAME.py": "import NAME_parts",
        "NAME_parts.py": SCHEDULE.format(top="from NAME_rate import RATE", inside=""),
    },
}


@pytest.fixture
def name():
    return f"own_{uuid.uuid4().hex}"


def write(folder, name, files):
    for file, source in files.items():
        (path := folder / file.replace("NAME", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source.replace("NAME", name))


def train(plugin, name, trial, steps, **options):
    load_plugins([plugin])
    hps = hparams(lr_hparams={"schedule": name})
    return run(hps, trial, plugin=plugin, num_train_steps=steps, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_imported_modules_are_found_and_run_again_when_edited(tmp_path, name, layout):
    for rate in (0.25, 0.75):
        write(tmp_path, name, LAYOUTS[layout] | {"NAME_rate.py": f"RATE = {rate}"})
        [plugin] = load_plugins([tmp_path / f"{name}.py"])
        assert bh.registry.schedules.get(name)(1)(0) == rate
        files = set(tmp_path.rglob("*.py")) - {tmp_path / f"{name}.py"}
        assert {module.path for module in plugin.imports} == files


def test_two_plugins_each_import_the_file_beside_them(tmp_path, name):
    for rate in "12":
        source = LAYOUTS["beside"]["NAME.py"].replace('"NAME"', f'"NAME{rate}"')
        write(tmp_path / rate, name, {"NAME.py": source, "NAME_rate.py": f"RATE = {rate}"})
    load_plugins([tmp_path / rate / f"{name}.py" for rate in "1212"])
    assert [bh.registry.schedules.get(name + rate)(1)(0) for rate in "12"] == [1, 2]


@pytest.mark.parametrize("as_file", [True, False])
def test_a_trial_does_not_resume_unasked_after_an_edit(tmp_path, name, monkeypatch, as_file):
    write(tmp_path, name, LAYOUTS["beside"] | {"NAME_rate.py": "RATE = 0.25"})
    if not as_file:
        monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    plugin, trial = tmp_path / f"{name}.py" if as_file else name, tmp_path / "trial"
    train(plugin, name, trial, 1)
    write(tmp_path, name, {"NAME_rate.py": "RATE = 0.75", "unrelated.py": ""})
    with pytest.raises(bh.InputError, match=f"module {name}_rate, which a plugin imports, has ch"):
        train(plugin, name, trial, 2)
    train(plugin, name, trial, 2, allow_code_change=True)
    assert [row["learning_rate"] for row in rows(trial)] == ["0.25", "0.75"]


def test_a_trial_that_recorded_no_imports_resumes(tmp_path, name):
    write(tmp_path, name, LAYOUTS["beside"] | {"NAME_rate.py": "RATE = 0.25"})
    plugin, file = tmp_path / f"{name}.py", tmp_path / "trial" / "meta_data.json"
    train(plugin, name, file.parent, 1)
    stored = json.loads(file.read_text())
    assert list(stored.pop("plugin_imports")) == [f"{name}_rate"]
    file.write_text(json.dumps(stored))
    assert len(train(plugin, name, file.parent, 2)) == 1


def test_a_study_does_not_keep_its_verdict_after_an_edit(tmp_path, name):
    write(tmp_path, name, LAYOUTS["registered by the import"] | {"NAME_rate.py": "RATE = 0.25"})
    algorithms = {"a": {"hparam_overrides": {"lr_hparams.schedule": name}} | UNTUNED}
    path = study_file(tmp_path, plugins=[f"{name}.py"], algorithms=algorithms, num_seeds=1)
    assert run_phases(path, tmp_path / "out") == 2
    write(tmp_path, name, {"NAME_rate.py": "RATE = 0.75"})
    with pytest.raises(bh.InputError, match=f"{name}_rate, which a plugin imports, has changed"):
        run_phases(path, tmp_path / "out")


def test_an_edit_during_a_sweep_does_not_reach_its_later_trials(tmp_path, name):
    class Editor(StudyMonitor):
        def trial_ended(self, label, status):
            write(tmp_path, name, {"NAME_rate.py": "RATE = 0.75"})

    write(tmp_path, name, LAYOUTS["beside"] | {"NAME_rate.py": "RATE = 0.25"})
    algorithms = {
        key: {"hparam_overrides": {"lr_hparams.schedule": name}} | UNTUNED for key in "ab"
    }
    path = study_file(tmp_path, plugins=[f"{name}.py"], algorithms=algorithms)
    sweep(path, tmp_path / "out", SweepOptions(phase="tune"), Editor())
    rates = bh.load_measurements(tmp_path / "out").groupby("algorithm").learning_rate.max()
    assert rates.to_dict() == {"a": 0.25, "b": 0.25}
