"""`compare`, from the files that authors have to a verdict."""

import itertools
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import yaml

import benchharness as bh
from benchharness.cli import app
from benchharness.comparing import deriving
from benchharness.comparing.deriving import Design, derive
from benchharness.comparing.directory import default_directory, write_study_file
from benchharness.hyperparameters.config import read_config
from tests.support import ROOT

SIGNUM = """
import optax

def helper(x):
    return x

def signum(learning_rate, beta1=0.9, weight_decay=0.0, mask=None):
    decay = optax.add_decayed_weights(weight_decay, mask)
    scale = optax.scale_by_learning_rate(learning_rate)
    return optax.chain(optax.ema(beta1), optax.scale_by_sign(), decay, scale)
"""
BRANCHING = SIGNUM.replace("optax.ema(beta1)", "optax.ema(beta1 if type(beta1) is float else 0)")
TWO_CLASSES = """
from torch.optim import SGD, Optimizer

class Plain(SGD):
    pass

class Other(SGD):
    pass
"""
TINY = {"dataset": "digits", "hparam_overrides": {"hid_sizes": [8]}, "num_train_steps": 16}
FLAGS = ["--dataset=digits", '--hparam_overrides={"hid_sizes": [8]}', "--num_train_steps=16"]
FLAGS += ["--num_trials=4", "--num_studies=3", "--num_seeds=1"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(tmp_path, name, source):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(source)
    return name


def algorithms(*candidates, **design):
    return derive(candidates, Design(**design), TINY).document["algorithms"]


def component(algorithm):
    hparams = bh.build_hparams(hparam_overrides=algorithm["hparam_overrides"])
    return read_config(hparams).optimizer.component


def test_a_file_named_like_a_built_in_optimizer_runs_its_own_code(tmp_path):
    found = algorithms(write(tmp_path, "muon.py", SIGNUM), "muon", "adamw")
    assert list(found) == ["adamw", "muon", "muon (copy)", "adamw (copy)"]
    own = [component(each) for each in found.values()]
    assert [each.function.__name__ for each in own] == ["adam", "signum", "muon", "adam"]
    assert own[1].traceable


def test_a_function_that_treats_tracers_otherwise_gets_none(tmp_path):
    assert not component(algorithms(write(tmp_path, "mine.py", BRANCHING))["mine"]).traceable


def test_files_of_one_name_stay_apart(tmp_path):
    other = SIGNUM.replace("def signum", "def other")
    found = algorithms(write(tmp_path, "a/opt.py", SIGNUM), write(tmp_path, "b/opt.py", other))
    assert [component(each).function.__name__ for each in found.values()][1:] == ["signum", "other"]


def test_a_class_a_registered_function_and_a_submission_are_found(tmp_path):
    pytest.importorskip("torch")
    registering = (
        SIGNUM + "import benchharness as bh\nbh.registry.optimizers.register('sig9')(signum)"
    )
    shutil.copy(ROOT / "tests/plugins/adamw_submission.py", tmp_path / "entry9.py")
    found = algorithms(
        write(tmp_path, "two.py", TWO_CLASSES) + ":Other",
        write(tmp_path, "imports.py", "from torch.optim import Optimizer, RAdam"),
        write(tmp_path, "registers.py", registering),
        "entry9.py",
    )
    assert {name: component(each).bridge for name, each in found.items()} == {
        **{"adamw": None, "Other": "PyTorch", "imports": "PyTorch"},
        **{"registers": None, "entry9": "AlgoPerf"},
    }


@pytest.mark.parametrize(
    ("source", "member", "message"),
    [
        ("def train(lr):\n    raise SystemExit", "", "mine.py has no optimizer"),
        (SIGNUM + SIGNUM.replace("signum", "second"), "", "2 optimizers: second, signum. Choose"),
        (SIGNUM, ":sigmum", "does not define sigmum. Did you mean signum"),
        ("import missing_module", "", "line 1: ModuleNotFoundError"),
        ("def f(:", "", "SyntaxError"),
        ("import sys\nsys.exit(0)", "", "line 2: SystemExit"),
    ],
)
def test_a_file_without_one_optimizer_is_refused_before_any_training(
    tmp_path, capsys, source, member, message
):
    assert app.run(["compare", write(tmp_path, "mine.py", source) + member, *FLAGS]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "runs").exists()


def test_an_ablation_goes_to_the_candidates_that_have_it_and_stays_in_their_directory():
    asked = {"ablate": ("nesterov=False", "grad_clip = null"), "tuning_curve": True}
    found = algorithms("muon", "lion", **asked)
    unclipped = {"grad_clip=null": {"grad_clip": None}}
    assert {name: each.get("ablations") for name, each in found.items()} == {
        "adamw": None,
        "muon": {"nesterov=false": {"opt_hparams.nesterov": False}} | unclipped,
        "lion": unclipped,
    }
    write_study_file(Path("runs/muon"), derive(["muon"], Design(), TINY))
    assert default_directory(derive(["muon"], Design(**asked), TINY)) == Path("runs/muon")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ablate=nesterov", "must be KEY=VALUE"),
        ("--ablate=nesterof=false", "Did you mean .*nesterov"),
        ("--ablate=nesterov=true", "changes nothing"),
        ("--sensitivity=momentun", "Did you mean .*momentum"),
    ],
)
def test_a_mistaken_follow_up_is_refused_before_any_training(tmp_path, capsys, flag, message):
    assert app.run(["compare", "muon", flag, *FLAGS]) == 2
    assert re.search(message, capsys.readouterr().err) and not (tmp_path / "runs").exists()


def test_a_range_of_the_model_is_searched_for_the_baseline_too_and_the_rate_is_not():
    found = algorithms(
        "lion", "sgd", tune=("beta1=0.5:0.999", "lr=1e-4:1e-2", "dropout_rate=0:0.5")
    )
    searched = {name: set(each["search_space"]) - {"extends"} for name, each in found.items()}
    rate, dropout = "lr_hparams.base_lr", "dropout_rate"
    assert searched == {
        "adamw": {dropout},
        "lion": {"opt_hparams.beta1", rate, dropout},
        "sgd": {rate, dropout},
    }
    scalings = [own["scaling"] for own in list(found["lion"]["search_space"].values())[1:]]
    assert scalings == ["one_minus_log", "log", "linear"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tune": "beta1"}, "KEY=LOW:HIGH"),
        ({"tune": "opt_hparams.rho=1:2"}, "no candidate has opt_hparams.rho"),
        ({"fix": {"optimizer": "sgd"}}, "name it as a candidate"),
        ({"fix": {"warmup_steps": 0}, "tune": "warmup_steps=1%:9%"}, "both tuned and fixed"),
        ({"num_trails": 3}, "Did you mean num_trials"),
        ({"baseline": "adamm"}, "no optimizer named 'adamm'"),
    ],
)
def test_a_mistake_is_named(keywords, message):
    with pytest.raises(bh.InputError, match=message):
        bh.compare("lion", **TINY, **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fix": {"optimizer": "torch.optim.SGD"}}, "name it as a candidate"),
        ({"fix": {"beta1": 0.9}, "tune": "beta1=0.5:0.9"}, "both tuned and fixed"),
    ],
)
def test_a_command_refuses_the_same_mistakes(keywords, message):
    with pytest.raises(bh.InputError, match=message):
        bh.compare("muon", command="python x.py {num_train_steps}", num_train_steps=8, **keywords)


def test_without_a_workload_it_is_a_small_language_model_on_pythons_source(tmp_path):
    _, setup = deriving._workload({})
    assert (setup.config.model.name, setup.config.dataset.name) == ("llama", "python_source")
    texts = {
        name: bytes(split.training_arrays["inputs"].astype("u1"))
        for name, split in setup.dataset.splits.items()
    }
    modules = [
        file.read_bytes()[:2000] for file in sorted(Path(shutil.__file__).parent.glob("s*.py"))
    ]
    assert all(sum(m in text for text in texts.values()) == 1 for m in modules if m.isascii())
    (tmp_path / "book.txt").write_text("words " * 2000)
    assert list(derive(["muon"], Design(), {"data_dir": "book.txt"}).document["workloads"]) == [
        "text"
    ]


def test_an_edit_of_the_file_gets_a_directory_of_its_own(tmp_path):
    def directory():
        derived = derive(["mine.py"], Design(), TINY)
        write_study_file(found := default_directory(derived), derived)
        return str(found)

    names = [write(tmp_path, "mine.py", s) and directory() for s in (SIGNUM, BRANCHING, SIGNUM)]
    assert names == ["runs/mine", "runs/mine-2", "runs/mine"]


def test_a_class_that_crashes_at_once_is_refused_before_the_baseline_is_tuned(tmp_path):
    pytest.importorskip("torch")
    source = TWO_CLASSES + "    def step(self, closure=None):\n        raise OSError('no cluster')"
    with pytest.raises(bh.InputError, match=r"(?s)Other .*no cluster"):
        bh.compare(write(tmp_path, "two.py", source) + ":Other", **TINY)
    assert not (tmp_path / "runs").exists()


def test_a_regression_is_tuned_on_its_own_loss_and_an_edited_recipe_is_another_question(tmp_path):
    (tmp_path / "d.csv").write_text("x,y\n" + "".join(f"{n},{n / 7}\n" for n in range(200)))
    recipe, found = yaml.safe_load((ROOT / "hparams/table_regression.json").read_text()), []
    for size in (4, 8):
        write(
            tmp_path,
            "hp.yaml",
            yaml.safe_dump(recipe | {"target_column": "y", "hid_sizes": [size]}),
        )
        found.append(derive(["sgd"], Design(), {"hparam_file": "hp.yaml", "data_dir": "d.csv"}))
        write_study_file(directory := default_directory(found[-1]), found[-1])
    [workload] = found[0].document["workloads"].values()
    assert (
        workload["target"] == {"metric": "valid/mean_squared_error"} and directory.name == "sgd-2"
    )


def test_a_range_adds_to_the_space_beside_a_submission(tmp_path):
    shutil.copy(ROOT / "tests/plugins/adamw_submission.py", tmp_path / "entry8.py")
    write(tmp_path, "tuning_search_space.json", '{"weight_decay": {"min": 0.1, "max": 1}}')
    space = algorithms("entry8.py", tune="lr=1e-3:1e-2")["entry8"]["search_space"]
    assert list(space) == ["weight_decay", "learning_rate"]


def without_times(directory):
    trials = pd.read_csv(directory / "trials.csv").drop(columns="trial_dir")
    speedups = pd.read_csv(directory / "speedups.csv").drop(columns="speedup_by_time")
    return trials.to_csv(), speedups.to_csv()


@pytest.mark.slow
def test_one_line_takes_a_file_to_a_verdict_and_its_study_file_grows(tmp_path, capsys):
    assert app.run(["compare", write(tmp_path, "mine.py", SIGNUM), *FLAGS]) == 0
    printed, directory = capsys.readouterr().out, tmp_path / "runs" / "mine"
    assert printed.index("head") < printed.index("searched") < printed.index("in all")
    assert printed.splitlines()[-1].startswith("Speed-up of mine over adamw: ")
    before, file = without_times(directory), directory / "study.yaml"
    assert app.run(["sweep", str(file), f"--experiment_dir={directory}", "--dry_run"]) == 0
    assert "No trial is left" in capsys.readouterr().out

    write(tmp_path, "other.py", SIGNUM.replace("scale_by_sign()", "identity()"))
    design = {"num_trials": 4, "num_studies": 3, "num_seeds": 1}
    assert list(bh.compare("other.py", **TINY, **design).algorithm) == ["other"]
    second = pd.read_csv(tmp_path / "runs/other/trials.csv")
    earlier = {Path(path).name for path in pd.read_csv(directory / "trials.csv").trial_dir}
    assert list(second.reused) == [Path(path).name in earlier for path in second.trial_dir]
    assert set(second.algorithm[second.reused]) == {"adamw"}

    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | {"num_seeds": 2}))
    assert app.run(["compare", "mine.py", *FLAGS]) == 2
    assert "not as compare wrote it" in capsys.readouterr().err
    assert without_times(directory) == before


@pytest.mark.slow
@pytest.mark.exhaustive
def test_killed_at_any_moment_it_goes_on_to_the_same_result(tmp_path):
    line = [sys.executable, "-m", "benchharness", "compare", write(tmp_path, "mine.py", SIGNUM)]
    line += [*FLAGS, "--num_trials=8", "--num_seeds=2"]
    subprocess.run([*line, "--experiment_dir=apart/whole"], check=True, capture_output=True)
    kills, rng = 0, random.Random(0)
    while True:
        with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            ended = (text for text in child.stderr if b": done" in text)
            if len(list(itertools.islice(ended, count := rng.randint(5, 30)))) < count:
                assert child.wait() == 0
                break
            time.sleep(rng.uniform(0, 0.2))
            child.send_signal(signal.SIGKILL)
            kills += 1
    assert kills >= 3 and [folder.name for folder in (tmp_path / "runs").iterdir()] == ["mine"]
    assert without_times(tmp_path / "runs/mine") == without_times(tmp_path / "apart/whole")
