"""A trial is identified by its content."""

import shutil

import pytest

import benchharness as bh
from benchharness.studies.sweep import StudyMonitor, SweepOptions, sweep
from tests.studies.support import RATE, UNTUNED, formula_study, planned, run_phases, study_file
from tests.support import run

pytestmark = pytest.mark.slow

ONE = {"num_trials": 2, "num_seeds": 1}


def trial_id(folder, a=(), **changes):
    own = {"a": UNTUNED | dict(a)}
    [job] = planned(study_file(folder, algorithms=own, **changes), folder / "new").jobs("tune")
    return job.point.id


def test_equal_resolved_hparams_are_one_trial_however_they_were_written(tmp_path):
    (tmp_path / "recipe.json").write_text('{"optimizer": "momentum", "batch_size": 128}')
    ids = {
        trial_id(tmp_path),
        trial_id(tmp_path, {"hparam_overrides": {"opt_hparams": {"momentum": 0.9}}}),
        trial_id(tmp_path, {"search_space": [{RATE: "1e-1"}]}),
        trial_id(tmp_path, w={"hparam_file": "recipe.json", "dataset": "digits"}),
        trial_id(tmp_path, w={"checkpoint_frequency_secs": 5}, pack=2),
    }
    assert len(ids) == 1
    assert trial_id(tmp_path, {"hparam_overrides": {"opt_hparams.momentum": 0.8}}) not in ids
    assert trial_id(tmp_path, w={"eval_frequency": 3}) not in ids


def test_other_data_is_another_trial_and_the_same_data_elsewhere_is_not(tmp_path):
    def of(name, shift):
        rows = (f"{n + shift},{n % 2}\n" for n in range(100))
        (tmp_path / name).write_text("x,label\n" + "".join(rows))
        own = {"dataset": "table", "data_dir": name}
        return trial_id(tmp_path, {"hparam_overrides": {"target_column": "label"}}, w=own)

    assert of("one.csv", 0) == of("copy.csv", 0) != of("one.csv", 0.5**0.5 * 1e8)


def test_other_code_is_another_trial(tmp_path):
    def of(change):
        source = "import benchharness as bh\n@bh.registry.schedules.register('edited')\n"
        source += f"def edited(n, *, base_lr: float): return lambda step: base_lr + {change}\n"
        (tmp_path / "edited.py").write_text(source)
        own = {"hparam_overrides": {"lr_hparams.schedule": "edited"}}
        return trial_id(tmp_path, own, plugins=["edited.py"])

    assert of("0 * step") == of("0 * step") != of("1 * step")


def test_other_initial_weights_are_another_trial_and_a_study_does_not_mix_them(tmp_path):
    def start_from(seed):
        shutil.rmtree(tmp_path / "start", ignore_errors=True)
        hparams = bh.build_hparams(hparam_overrides={"hid_sizes": [8], "rng_seed": seed})
        run(hparams, tmp_path / "start", num_train_steps=5, eval_frequency=5)
        return trial_id(tmp_path, w=own)

    own, out = {"external_checkpoint_path": "start"}, tmp_path / "out"
    first = start_from(0)
    run_phases(study_file(tmp_path, w=own, **ONE), out)
    assert start_from(1) != first
    with pytest.raises(bh.InputError, match="were trained with other weights"):
        run_phases(study_file(tmp_path, w=own, **ONE), out)
    assert start_from(0) == first
    (tmp_path / "start").rename(tmp_path / "moved")
    moved = study_file(tmp_path, w={"external_checkpoint_path": "moved"}, **ONE)
    assert run_phases(moved, out) == 0

    class Replacing(StudyMonitor):
        def trial_ended(self, label, status):
            start_from(1)

    start_from(0)
    with pytest.raises(bh.InputError, match="other weights than when the sweep began"):
        sweep(study_file(tmp_path, w=own, **ONE), tmp_path / "again", SweepOptions(), Replacing())
    assert len(list(tmp_path.glob("again/trials/*/*/*"))) == 1


def test_changed_data_is_refused_for_any_engine_until_its_trials_are_deleted(tmp_path):
    (data := tmp_path / "data").write_text("one")
    study, out = formula_study({"data_file": str(data)}, num_studies=1, **ONE), tmp_path / "out"
    run_phases(study, out)
    before = {path.name for path in out.glob("trials/*/*/*")}
    data.write_text("other")
    with pytest.raises(bh.InputError, match="were trained with other data"):
        run_phases(study, out)
    shutil.rmtree(out / "trials")
    assert run_phases(study, out) == 6
    assert not before & {path.name for path in out.glob("trials/*/*/*")}
