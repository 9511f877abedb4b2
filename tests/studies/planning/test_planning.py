"""What a study file means, and that its mistakes are found before anything runs."""

import json
import re

import numpy as np
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.formats.documents import shipped_folder
from benchharness.studies.spec.study_file import read_study
from tests.studies.support import RATE, STUDY, UNTUNED, planned, study_file

pytestmark = pytest.mark.slow


def space(**dimension):
    return {"a": {"search_space": {RATE: dimension}}}


def overrides(**hparams):
    return {"w": {"hparam_overrides": hparams}}


MISTAKES = {
    "num_trails is not a known key. Did you mean num_trials?": {"num_trails": 3},
    "w.batch_size is not a known key. Hparams go under hparam_overrides": {"w": {"batch_size": 8}},
    "no optimizer named 'adamw'. Did you mean adam?": overrides(optimizer="adamw"),
    "num_seeds must be above 0": {"num_seeds": 0},
    "num_trials, num_seeds and num_studies make": {"num_trials": 10**12},
    "algorithms must map one or more names": {"algorithms": []},
    "algorithms has the name 'undecided'": {"algorithms": {"undecided": None}},
    "candidate aa is not one of the algorithms": {"candidate": "aa"},
    "plugins: the plugin file": {"plugins": ["absent.py"]},
    "initializers[1] on workloads.w: ": {"initializers": ["noop", "orthogonl"]},
    "initializers has noop twice": {"initializers": ["noop", "noop"]},
    "workloads.w.modle is not a known key. Did you mean model?": {"w": {"modle": "x"}},
    "workloads.w: eval_frequency must be above 0": {"w": {"eval_frequency": 0}},
    "workloads.w: eval_steps has 99": {"w": {"eval_steps": [99]}},
    "workloads.w.target.mode is missing": {"w": {"target": {"metric": "epoch", "mode": None}}},
    "max_trials (1) must be at least num_trials (2)": {"max_trials": 1},
    "workloads.w.target.mode must be one of": {"w": {"target": {"mode": "lower"}}},
    "workloads.w.target.value is missing": {"w": {"target": {"objective": "steps"}}},
    "workloads.w.target.metric is test/x": {"w": {"target": {"metric": "test/x"}}},
    "target.metric valid/loss is in no report": {"w": {"target": {"metric": "valid/loss"}}},
    "workloads.w.vary must have one key": {"w": {"vary": {"batch_size": []}}},
    "workloads.w: batch_size must be above 0": {"w": {"vary": {"batch_size": [128, 0]}}},
    f"sets {RATE}, which is under vary": {"w": {"vary": {RATE: [1]}}},
    "absent": {"w": {"dataset": "mnist", "data_dir": "absent"}},
    "workloads.w: kernel_scales needs 2 values": overrides(kernel_scales=[1]),
    "'/nothing' in frozen_params": overrides(frozen_params=["/nothing"]),
    "workloads.w: layer_rescale_factors names": overrides(layer_rescale_factors={"/x": 2}),
    "workloads.w.hparam_overrides sets rng_seed": overrides(rng_seed=1),
    "no optimizer has that name, so this would run momentum. Did you mean muon?": {
        "algorithms": ["adam", "muno"]
    },
    "algorithms.mine on workloads.w: no optimizer has that name": {"algorithms": ["adam", "mine"]},
    "so this would run momentum. Did you mean adam?": {"algorithms": {"adam_tuned": None}},
    "would judge them on different examples. Set eval_batch_size too": {
        "w": {"eval_num_batches": 1},
        "a": {"hparam_overrides": {"batch_size": 16}},
    },
    "workloads.w.target.mode is above, so the highest": {"w": {"target": {"mode": "above"}}},
    "algorithms.a.optimizer is not a known key. Hparams go under": {"a": {"optimizer": "adam"}},
    "algorithms.a.search_space (not `auto` or `none`": {"a": {"search_space": "defualt"}},
    f"algorithms.a.search_space.{RATE} must have min and max": {"a": {"search_space": {RATE: 1}}},
    f"algorithms.a.search_space.{RATE}.min (2.0) must be below": space(min=2, max=1),
    f"{RATE}.min must be above 0 for log": space(min=0, max=1, scaling="log"),
    f"{RATE}.scale is not a known key": space(min=0, max=1, scale="log"),
    f"algorithms.a on workloads.w: {RATE} must be": space(feasible_points=[0.1] * 50 + ["x"]),
    "algorithms.a on workloads.w: opt_hparams.beta is not": {
        "a": {"search_space": [{}, {}, {"opt_hparams.beta": 1}]}
    },
    "decay_factors": {
        "a": {
            "hparam_overrides": {
                "lr_hparams": {
                    "schedule": "piecewise_constant",
                    "decay_events": [1, 2],
                    "decay_factors": [0.1],
                }
            }
        }
    },
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_reported_with_its_key_before_anything_is_written(tmp_path, message):
    with pytest.raises(bh.InputError, match=re.escape(message)):
        bh.run_study(study_file(tmp_path, **MISTAKES[message]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "flags", ["--shard=2/2 --phase=tune", "--shard=0/2", "--ray_address=x", "--phase=retest"]
)
def test_wrong_flags_write_nothing(tmp_path, flags):
    command = ["sweep", str(study_file(tmp_path)), f"--experiment_dir={tmp_path}/out"]
    assert app.run([*command, *flags.split()]) == 2
    assert not (tmp_path / "out").exists()


def test_the_listed_trials_have_paired_seeds(tmp_path, capsys):
    path = study_file(tmp_path, num_studies=2)
    assert app.run(["sweep", str(path), f"--experiment_dir={tmp_path}/out", "--list_trials"]) == 0
    trials = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    seeds = [trial["hparams"]["rng_seed"] for trial in trials]
    assert [trial["algorithm"] for trial in trials] == list("aaaabbbb")
    assert seeds[:4] == seeds[4:]
    assert len({*seeds}.union(*planned(path).manifest.retest_seeds)) == 8
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "inherited", "optimizer"),
    [
        ("Adam", "momentum", "adam"),
        ("adamw", "momentum", "adam"),
        ("adamw", "optax.adamw", "optax.adamw"),
        ("optax.lion", "adam", "optax.lion"),
        ("control", "adam", "adam"),
    ],
)
def test_an_algorithm_runs_the_optimizer_that_it_is_called_after(
    tmp_path, name, inherited, optimizer
):
    path = study_file(tmp_path, algorithms={name: UNTUNED}, **overrides(optimizer=inherited))
    assert next(planned(path).jobs("tune")).hparams["optimizer"] == optimizer


def test_another_algorithm_or_order_leaves_the_others_their_trials(tmp_path):
    before = {job.path for job in planned(study_file(tmp_path)).jobs("tune")}
    algorithms = {"new": STUDY["algorithms"]["a"], **dict(reversed(STUDY["algorithms"].items()))}
    after = {job.path for job in planned(study_file(tmp_path, algorithms=algorithms)).jobs("tune")}
    assert before < after
    longer = planned(study_file(tmp_path, w={"num_train_steps": 16})).jobs("tune")
    assert not before & {job.path for job in longer}


def test_yaml_numbers_and_paths_beside_the_file_are_understood(tmp_path):
    (tmp_path / "recipe.yaml").write_text("hid_sizes: [8]\nlr_hparams: {base_lr: 1e-2}")
    (tmp_path / "space.json").write_text('{"l2_decay_rank_threshold": {"min": 0, "max": 3}}')
    (path := tmp_path / "étude.yaml").write_text(
        "num_trials: 4\nnum_studies: 1\n"
        "workloads:\n"
        "  w: {hparam_file: recipe.yaml, target: {metric: train_cost, value: 1e-1, mode: below}}\n"
        "algorithms: {a: {search_space: space.json}, untuned: {search_space: none}}\n",
        "utf-16",
    )
    plan = planned(path)
    *tuned, untuned = plan.jobs("tune")
    assert sorted(job.hparams["l2_decay_rank_threshold"] for job in tuned) == [0, 1, 2, 3]
    assert untuned.hparams["lr_hparams"]["base_lr"] == 0.01
    assert (untuned.spec.options["eval_frequency"], plan.manifest.workloads[0].target.value) == (
        10,
        0.1,
    )


def test_initializers_and_vary_multiply_the_study(tmp_path):
    gains = [{"name": "orthogonal", "hparam_overrides": {"init_gain": gain}} for gain in (1, 2)]
    workload = {
        "vary": {"num_train_steps": [5, 10]},
        "hparam_overrides": {"optimizer": "momentum", "opt_hparams.momentum": 0.5},
    }
    plan = planned(study_file(tmp_path, initializers=["noop", *gains], w=workload, candidate="b"))
    jobs = {(job.workload, job.algorithm): job for job in plan.jobs("tune")}
    job = jobs["w (num_train_steps=10)", "b + orthogonal (init_gain=2)"]
    assert (len(jobs), len(plan.manifest.candidates)) == (12, 3)
    assert (job.spec.num_steps, job.hparams["init_gain"]) == (10, 2)
    assert jobs["w (num_train_steps=5)", "a + noop"].hparams["opt_hparams"]["momentum"] == 0.5


SHIPPED = sorted(path.stem for path in shipped_folder("experiments").glob("*.yaml"))


def beside_its_data(name, folder, request):
    """A copy of a shipped study, as its first lines describe."""
    text = (shipped_folder("experiments") / f"{name}.yaml").read_text()
    (data := folder / "data").mkdir()
    for entry in set(re.findall(r"data_dir: data/(\S+)", text)):
        if entry == "fashion-mnist":
            (data / entry).symlink_to(request.getfixturevalue("fashion_mnist_dir"))
        elif entry == "tokens":
            (data / entry).mkdir()
            for split in ("train", "val", "test"):
                np.save(data / entry / split, np.arange(2**20) % 32000)
        else:
            (data / entry).symlink_to(request.getfixturevalue("real_data") / entry)
    if name == "scaling_large":  # `benchmarks/h100.py study` checks it whole, which takes minutes.
        text = text.replace("num_layers: 12", "num_layers: 1")
    (file := folder / f"{name}.yaml").write_text(text)
    return file


# The data and models of algoperf must be made smaller: see test_algoperf_suite.py.
@pytest.mark.parametrize("name", [name for name in SHIPPED if name != "algoperf"])
@pytest.mark.sampled("quickstart")
def test_the_shipped_studies_pass_their_checks(tmp_path, request, name):
    name = beside_its_data(name, tmp_path, request)
    study = read_study(name)
    plan = planned(name, tmp_path / "out")
    is_adaptive = study.search == "adaptive"
    known = 4 if is_adaptive else study.num_trials  # The first round, or all.
    searched = [w for w in study.workloads if not (w.cell and w.cell.tuned_at)]
    extra = sum(bool(w.cell and w.cell.is_baseline_only) for w in searched)
    searches = (len(searched) - extra) * len(study.algorithms) + extra
    expected = searches * known * study.num_studies
    assert len({job.path for job in plan.jobs("tune")}) == expected
    assert plan.has_rounds_left == is_adaptive
