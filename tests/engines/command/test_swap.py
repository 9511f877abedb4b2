"""The traps of putting an optimizer into a script. The reference is the script, untouched."""

import gc
import json
import math
import random
import subprocess
import sysconfig
import venv
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import torch

import benchharness as bh
from benchharness.bridges.pytorch.in_script.choosing import choose
from benchharness.bridges.pytorch.in_script.replacement import Replacement
from benchharness.bridges.pytorch.in_script.roles import models_of, tensors_of
from benchharness.bridges.pytorch.standalone.driver import Driver, set_gradient
from benchharness.bridges.pytorch.standalone.groups import Trained
from benchharness.engines.auto.draft import SCHEDULE
from benchharness.engines.command.rates import rates_of
from benchharness.errors import InputError
from benchharness.hyperparameters.values import to_plain
from benchharness.plan.entries import Algorithm
from benchharness.plan.manifest import AS_IT_IS
from benchharness.plan.spaces import Auto
from benchharness.studies.options import SweepOptions
from benchharness.studies.sweep import check_study
from tests.engines.command.support import PYTHON, engine_for, one_trial, running_in, write
from tests.support import ROOT, python

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive

SCRIPT, CLASSES = (Path(__file__).with_name(name) for name in ("script.py", "classes.py"))
OWN = {"optimizer": "torch.optim.AdamW", "opt_hparams.weight_decay": 0.1, SCHEDULE: "script"}
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def constant(optimizer, rate=0.05, **more):
    return {"optimizer": optimizer, SCHEDULE: "constant", "lr_hparams.base_lr": rate} | more


def swapped(folder, habits, hparams, start=(PYTHON, SCRIPT), steps="{num_train_steps}", **keys):
    return one_trial(folder, hparams, command=[*start, steps, *habits.split()], **keys)


def untouched(folder, habits, start=(PYTHON, SCRIPT), steps=10):
    command = [*start, str(steps), *habits.split()]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])["valid/loss"]


def spied(record):
    lines = (record.path / "command.log").read_text().splitlines()
    return [json.loads(line[4:]) for line in lines if line.startswith("spy ")]


@pytest.mark.parametrize(
    "habits",
    [
        "fused scaler accumulate writes_lr rolls_back one_more hook",
        "scaler",
        "closure tied",
        "compile",
    ],
    ids=["many", "scaler", "closure", "compile"],
)
@pytest.mark.sampled("many")
def test_with_the_scripts_own_settings_the_swap_changes_nothing(tmp_path, habits):
    record = swapped(tmp_path, habits, OWN | {"opt_hparams.fused": "fused" in habits or None})
    assert record.status == "done" and record.last("global_step") == 10
    rounding = 1e-4 if habits == "compile" else 1e-12  # A compiled step has its rates in float32.
    assert record.last("valid/loss") == pytest.approx(untouched(tmp_path, habits), rel=rounding)


@exhaustive
def test_the_scripts_schedule_may_be_a_scheduler(tmp_path):
    record = swapped(tmp_path, "one_cycle", OWN, num_train_steps=5)
    assert record.last("valid/loss") == pytest.approx(untouched(tmp_path, "one_cycle", steps=5))


@exhaustive
def test_under_torchrun_the_swap_changes_nothing_and_the_ranks_stay_equal(tmp_path):
    start = [*TORCHRUN, SCRIPT]
    reference = untouched(tmp_path, "", start)
    assert swapped(tmp_path, "", OWN, start).last("valid/loss") == pytest.approx(reference)
    assert swapped(tmp_path, "", constant(f"{CLASSES}:Noisy"), start).status == "done"
    [setting] = settings(tmp_path, ["muon"], command=[*start, "10"])
    assert "embedding_lr_ratio" in setting.space.keys and not running_in(tmp_path)


@exhaustive
def test_an_environment_needs_only_pytorch_and_the_script_may_be_a_module(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "env", symlinks=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    for name in ("torch", "torchgen", "functorch", "sympy", "mpmath", "typing_extensions.py"):
        (packages / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    write(tmp_path / "own/train.py", SCRIPT.read_text())
    registers = (
        "import torch, benchharness as bh\nbh.registry.optimizers.register('a')(torch.optim.AdamW)"
    )
    write(tmp_path / "mine.py", registers)
    start = [tmp_path / "env/bin/python", "-m", "own.train"]
    record = swapped(
        tmp_path, "explicit", OWN | {"optimizer": "mine.py", "lr_hparams.base_lr": 0.02}, start
    )
    assert record.last("valid/loss") == pytest.approx(untouched(tmp_path, "", start))
    [setting] = settings(tmp_path, ["mine.py"], command=[*start, "10"])
    assert "opt_hparams.betas.1" in setting.space.keys


def test_the_harnesss_schedule_rules_and_each_role_gets_its_rate_and_decay(tmp_path):
    hparams = {
        "optimizer": f"{CLASSES}:Spy",
        "opt_hparams.weight_decay": 0.5,
        "lr_hparams": {"schedule": "warmup_stable_decay_warmup", "base_lr": 1.0},
        "lr_hparams.warmup_steps": "20%",
        "lr_hparams.cooldown_fraction": 0.5,
        "weight_decay_exclude": ["role:bias", "role:scale"],
        "embedding_lr_ratio": 8,
        "head_lr_ratio": 2,
        "param_roles": [["mix.bias", "other"]],
    }
    steps = spied(swapped(tmp_path, "one_cycle writes_lr one_more", hparams))
    assert [seen["mix.weight"][0] for _, seen in steps] == [0, 0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert all(2 < loss < 3 for loss, _ in steps)  # Near log(11).
    assert {name: tuple(own) for name, own in steps[2][1].items()} == {
        **dict.fromkeys(["pos", "table.weight"], (8, 0.5)),
        **dict.fromkeys(["conv.weight", "mix.weight", "mix.bias"], (1, 0.5)),
        **dict.fromkeys(["out.bias", "conv.bias", "norm.weight", "norm.bias"], (1, 0)),
        "out.weight": (2, 0.5),
    }


def settings(folder, names, **keys):
    algorithms = [Algorithm(name, name, {}, Auto(), name) for name in names]
    return engine_for(folder, **keys).settings(algorithms, [])


@exhaustive
def test_auto_is_that_of_the_trainer(tmp_path):
    names = ["adamw", "muon", "torch.optim.SGD", "torch.optim.Muon"]
    found = settings(tmp_path, names, command=[PYTHON, SCRIPT, 10])
    workload = {"model": "llama", "dataset": "python_source", "num_train_steps": 10}
    workload["hparam_overrides"] = {"width": 16, "num_layers": 1, "head_dim": 8, "mlp_dim": 16}
    study = {"workloads": {"w": workload}, "algorithms": names, "num_trials": 1, "num_studies": 1}
    searches = check_study(study, tmp_path / "out", SweepOptions()).manifest.workloads[0].searches
    for setting, search in zip(found, searches, strict=True):
        assert (setting.space.dimensions, setting.space.starts) == (
            search.first_space,
            search.starts,
        )
        shared = {k: v for k, v in setting.fixed.items() if k != "optimizer"}
        assert to_plain(shared) == to_plain({key: search.fixed[key] for key in shared})
        assert {"grad_clip", "weight_decay_exclude", SCHEDULE} <= shared.keys()
    assert not running_in(tmp_path)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_built_in_optimizer_takes_the_steps_of_its_namesake_in_jax(name):
    rng, hparams = np.random.default_rng(0), {"weight_decay": 0.1, "beta2": 0.9}
    shapes = {
        "a": {"kernel": (6, 9), "bias": (9,)},
        "b": {"kernel": (3, 3, 9, 4)},
        "head": {"kernel": (4, 3)},
    }

    def draw():
        return {
            m: {k: rng.standard_normal(s, np.float32) for k, s in own.items()}
            for m, own in shapes.items()
        }

    def as_torch(tree):
        arrays = (np.array(tree[m][k]) for m in shapes for k in shapes[m])
        return [
            torch.tensor(a.transpose(3, 2, 0, 1) if a.ndim == 4 else a.T).contiguous()
            for a in arrays
        ]

    params, roles = draw(), ["hidden", "bias", "hidden", "head"]
    trained = [
        Trained(str(i), torch.nn.Parameter(p), roles[i]) for i, p in enumerate(as_torch(params))
    ]
    driver = Driver(choose(name, None, None).recipe(hparams), trained, 0.02)
    reference = bh.registry.optimizers.get({"adamw": "adam"}.get(name, name))(0.02, **hparams)
    state = reference.init(params)
    for number in range(3):
        updates, state = reference.update(grads := draw(), state, params)
        params = optax.apply_updates(params, updates)
        set_gradient(driver.params, as_torch(grads))
        driver.step(number, 0.02, lambda _: torch.zeros(()))
    for ours, theirs in zip(driver.params, as_torch(params), strict=True):
        np.testing.assert_allclose(ours.detach(), theirs, atol=1e-5)


class Conv1D(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 12))


@pytest.mark.parametrize("name", ["muon", "torch.optim.Muon"])
def test_a_weight_with_its_inputs_first_takes_the_steps_of_its_transpose(name):
    def after_steps(layer, grads):
        own = {"only_roles": ["hidden"], "flatten_kernels": True} if "." in name else {}
        hparams, trained = (
            {"opt_hparams": own, "rng_seed": 0},
            [Trained("w", layer.weight, "hidden")],
        )
        replacement = Replacement(choose(name, None, None), hparams, trained, [layer], 0.1, False)
        for number, grad in enumerate(grads):
            layer.weight.grad = grad.contiguous()
            replacement.step(number, 0.1, lambda _: torch.zeros(()))
        return layer.weight.detach()

    torch.manual_seed(0)
    nn = torch.nn
    pairs = (Conv1D(), nn.Linear(3, 12)), (nn.ConvTranspose1d(3, 12, 2), nn.Conv1d(3, 12, 2))
    for turned, usual in pairs:
        usual.weight.data.copy_(turned.weight.transpose(0, 1))
        grads = torch.randn(3, *usual.weight.shape)
        ours = after_steps(turned, grads.transpose(1, 2)).transpose(0, 1)
        torch.testing.assert_close(ours, after_steps(usual, grads))


@pytest.mark.parametrize(
    "clip",
    ["clip_grads_with_norm_(params, 5, torch.ones(()))", "clip_grad.clip_grad_norm_(params, 5)"],
    ids=["with_norm", "by_module"],
)
@pytest.mark.sampled("with_norm")
def test_a_script_that_clips_is_not_clipped_again(tmp_path, clip):
    source = f"""
        import torch
        model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
        optimizer = torch.optim.AdamW(params := list(model.parameters()))
        model(torch.arange(3)).sum().backward()
        torch.nn.utils.{clip}
        optimizer.step()
    """
    [setting] = settings(tmp_path, ["adamw"], command=[PYTHON, write(tmp_path / "a.py", source)])
    assert "grad_clip" not in setting.fixed


def test_every_schedule_gives_the_rates_that_it_gives_in_jax():
    table, events = bh.registry.schedules, {"decay_events": [3, 9], "decay_factors": [0.5, 0.1]}
    for name in (name for name in table.names() if table.component(name).is_built_in):
        given = {"base_lr": 0.3, "warmup_steps": 4, **events}
        given = {key: value for key, value in given.items() if key in table.hparams(name)}
        rates = np.frombuffer(rates_of({"schedule": name, **given}, 20, None))
        np.testing.assert_allclose(rates, table.get(name)(20, **given)(jnp.arange(20)), 1e-5, 1e-8)


@pytest.mark.parametrize("has_graph", [True, False])
def test_roles_come_from_the_modules(has_graph):
    def roles(model, inputs):
        params = [param for param in model.parameters() if param.requires_grad]
        loss = model(inputs).sum() if has_graph else None
        return [one.role for one in tensors_of(params, models_of(params), loss, ())]

    nn = torch.nn
    images = nn.Sequential(
        *(nn.Conv2d(1, 2, 3), nn.LayerNorm([2, 2, 2], bias=False), nn.Conv2d(2, 2, 1, bias=False)),
        *(nn.Flatten(), nn.Linear(8, 3, bias=False)),
    )
    assert roles(images, torch.ones(1, 1, 4, 4)) == ["input", "bias", "scale", "hidden", "head"]
    tied = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4, False), nn.Linear(4, 5, False))
    tied[2].weight = tied[0].weight
    assert roles(tied, torch.tensor([[1, 2]])) == ["embedding", "hidden"]
    outer = nn.Sequential(tied[:2], tied[2])  # Its body alone has every parameter.
    params = list(outer.parameters())
    del tied
    gc.collect()
    assert models_of(params)[0] is outer
    outer[1] = nn.Linear(4, 5).requires_grad_(False)
    assert roles(outer, torch.tensor([[1, 2]])) == ["embedding", "hidden"]


def test_the_seeds_of_pytorch_numpy_and_random_are_shifted_by_the_trials(tmp_path):
    source = """
        import json, pickle, random, sys
        import numpy as np
        import torch._dynamo  # It wraps manual_seed. Most libraries import it.
        from torch import Generator, default_generator, manual_seed, rand
        n = int(sys.argv[1])
        random.seed(n); np.random.seed(n); manual_seed(seed=n)
        draws = [random.random(), np.random.rand(), rand(1).item(), random.Random(n).random()]
        draws += [np.random.default_rng(n).random(), np.random.RandomState(seed=n).rand()]
        draws += [rand(1, generator=Generator().manual_seed(n)).item()]
        assert isinstance(default_generator, Generator)
        assert pickle.loads(pickle.dumps(Generator().manual_seed(n))).initial_seed() == 2**31 + n
        print(json.dumps({"valid/loss": 1, **{f"d{i}": draw for i, draw in enumerate(draws)}}))
    """
    record = one_trial(tmp_path, seed=2**31, command=[PYTHON, write(tmp_path / "a.py", source), 7])
    seed, generator = 2**31 + 7, torch.Generator().manual_seed(2**31 + 7)
    of_each = (
        random.Random(seed).random(),
        np.random.RandomState(seed).rand(),
        torch.rand(1, generator=generator).item(),
    )
    expected = [*of_each, of_each[0], np.random.default_rng(seed).random(), *of_each[1:]]
    assert [record.last(f"d{i}") for i in range(7)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("habits", "keys", "message"),
    [
        ("two", {}, r"AdamW and SGD.*benchharness\.script"),
        ("foreign", {}, r"__main__\.Foreign is not of torch\.optim"),
        ("fsdp", {"start": [*TORCHRUN, SCRIPT]}, "FSDP"),
        ("idle", {}, "never stepped"),
        ("", {"start": [PYTHON, "-I", SCRIPT]}, "never built"),
        ("", {"steps": 7}, r"took 7 steps, but num_train_steps is 10.*\{trial_dir\}"),
        ("", {"steps": 12}, "took (at least )?12 steps, but num_train_steps is 10"),
        ("", {"steps": 10**9}, "took at least"),
        ("unfreezes", {}, "unfreezes"),
        ("ascends", {}, "maximize=True"),
    ],
    ids=["two", "foreign", "fsdp", "idle", "isolated", "few", "many", "endless", "unfreezes", "up"],
)
@pytest.mark.sampled("two", "few")
def test_an_optimizer_that_does_not_run_as_planned_ends_the_study(tmp_path, habits, keys, message):
    with pytest.raises(InputError, match=message):
        swapped(tmp_path, habits, constant("muon"), **keys)
    assert not running_in(tmp_path)


@exhaustive
def test_a_script_that_resumes_another_trials_checkpoint_is_told_to_use_trial_dir(tmp_path):
    assert swapped(tmp_path, "resume", constant("adamw")).status == "done"
    with pytest.raises(InputError, match=r"too few steps.*\{trial_dir\}"):
        swapped(tmp_path, "resume", constant("muon"), name="second")


@exhaustive
def test_a_script_that_counts_epochs_trains_for_just_the_budget(tmp_path):
    start = ["sh", "-c", f'"{PYTHON}" "{SCRIPT}" $((8 * $0))']
    record = swapped(tmp_path, "", OWN, start, "{num_epochs}", steps_per_epoch=8)
    assert record.last("valid/loss") == pytest.approx(untouched(tmp_path, ""))


@exhaustive
def test_an_explicit_optimizer_is_swapped_beside_another(tmp_path):
    assert len(spied(swapped(tmp_path, "explicit two", constant(f"{CLASSES}:Spy")))) == 10


@exhaustive
def test_a_second_gradient_needs_the_scripts_closure(tmp_path):
    hparams = constant(f"{CLASSES}:Extragradient", 0.5)
    once = swapped(tmp_path, "closure", constant("torch.optim.SGD", 0.5)).last("valid/loss")
    twice = swapped(tmp_path, "closure", hparams).last("valid/loss")
    assert twice < math.log(11) and twice != pytest.approx(once, rel=1e-3)
    with pytest.raises(InputError, match=r"Extragradient needs the gradient again.*closure"):
        swapped(tmp_path, "", hparams)


@exhaustive
def test_a_class_with_eval_is_evaluated_at_those_parameters(tmp_path):
    hparams = constant(f"{CLASSES}:EvaluatedAtZero")
    assert swapped(tmp_path, "one_more", hparams).last("valid/loss") == pytest.approx(math.log(11))
    with pytest.raises(InputError, match=r"did not call its model under eval\(\)"):
        swapped(tmp_path, "no_eval", hparams)


@exhaustive
def test_a_class_for_matrices_trains_a_convolution(tmp_path):
    only = {"frozen_params": ["pos", "out.*", "table.*", "norm.*", "mix.*", "conv.bias"]}
    options = {"opt_hparams": {"only_roles": ["hidden"], "flatten_kernels": True}}
    record = swapped(tmp_path, "", constant("torch.optim.Muon", **only, **options))
    assert record.last("valid/loss") < untouched(tmp_path, "", steps=0) - 0.05


@exhaustive
def test_a_script_that_gives_up_at_a_nan_has_diverged(tmp_path):
    assert swapped(tmp_path, "gives_up", constant("torch.optim.SGD", 1e30)).status == "diverged"


@exhaustive
@pytest.mark.parametrize(
    ("name", "message"),
    [(f"{CLASSES}:HalfDriven", r"nothing calls update_hessian\(\)"), (str(CLASSES), "Choose one")],
    ids=["half_driven", "several"],
)
def test_a_class_that_the_bridge_refuses_is_refused_here(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        settings(tmp_path, [name], command=[PYTHON, SCRIPT, 10])


def test_compare_takes_all_after_the_dashes_as_the_command_and_imports_no_jax(tmp_path):
    command = [PYTHON, ROOT / "examples/train_lm.py", "--steps={num_train_steps}", "--help"]
    flags = ["soap", "--num_train_steps=20", r"--loss=val loss (\S+)"]
    compare = ["-X", "importtime", "-m", "benchharness", "compare", *flags, "--", *command]
    result = python(*compare, cwd=tmp_path)
    assert result.returncode == 2 and "soap exists only for JAX" in result.stderr
    assert " jax\n" not in result.stderr


@exhaustive
def test_compare_gives_the_example_a_verdict_and_a_row_for_the_script_as_it_is(tmp_path):
    command = [PYTHON, ROOT / "examples/train_lm.py", "--steps={num_train_steps}"]
    flags = ["muon", "--num_train_steps=60", r"--loss=val loss (\S+)", "--num_trials=1"]
    flags += ["--num_studies=1", "--num_seeds=2"]
    compare = ["-X", "importtime", "-m", "benchharness", "compare", *flags, "--", *command]
    result = python(*compare, cwd=tmp_path)
    assert result.returncode == 0 and " jax\n" not in result.stderr
    assert "head       8.weight" in result.stdout and "Speed-up of muon over adamw" in result.stdout
    summary = pd.read_csv(tmp_path / "runs/muon/summary.csv")
    means = summary[summary["workload"] == "script (60 steps)"].set_index("algorithm")["mean"]
    assert means[AS_IT_IS] > max(means["adamw"], means["muon"])
