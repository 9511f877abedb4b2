"""PyTorch classes in real trials, against built-in optimizers and plain PyTorch."""

import json
import signal

import flax.linen as nn
import jax
import numpy as np
import pytest
import torch

import benchharness as bh
from benchharness.bridges.pytorch.layout import from_torch_layout, to_torch_layout
from benchharness.cli import app
from benchharness.params.paths import by_path
from benchharness.registry.plugins import load_plugins
from benchharness.training.saved_trial import evaluate_checkpoint
from tests.params.models import random_model, roles_of
from tests.support import PLUGINS, assert_same_trial, command, forked, hparams, rows, run

CLASSES = PLUGINS / "torch_classes.py"
NAMES = bh.registry.optimizers.library_names("torch.optim")
OPTIONS = {"num_train_steps": 12, "eval_frequency": 4, "checkpoint_frequency_secs": 0}


@pytest.fixture(scope="module", autouse=True)
def plugins():
    load_plugins([CLASSES, PLUGINS / "llama_like.py"])


def noisy(**overrides):
    return hparams(
        **{"model": "noisy_net", "dataset": "noisy_arrays", "batch_size": 20} | overrides
    )


def metadata(trial):
    return json.loads((trial / "meta_data.json").read_text())


def assert_close(one, other, atol=1e-5, parts=("params", "batch_stats")):
    first, second = (by_path([bh.load_checkpoint(t)[part] for part in parts]) for t in (one, other))
    for path, expected in second.items():
        np.testing.assert_allclose(first[path], expected, rtol=atol, atol=atol, err_msg=path)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if "AdamW" in n else pytest.mark.exhaustive) for n in NAMES]
)
def test_every_class_trains_digits_by_name_and_resumes(tmp_path, name):
    rate = {
        "ASGD": 0.3,
        "SGD": 0.3,
        "Adadelta": 3,
        "Adagrad": 0.1,
        "Adafactor": 0.1,
        "LBFGS": 0.05,
        "RAdam": 0.1,
    }
    hps = hparams(optimizer=name, lr_hparams={"base_lr": rate.get(name.split(".")[-1], 0.02)})
    if name.endswith("LBFGS"):  # Without a line search, rounding decides whether it diverges.
        hps.opt_hparams.line_search_fn = "strong_wolfe"
    options = {"num_train_steps": 30, "eval_steps": [0, 7]}
    first, _, last = run(hps, tmp_path / "unbroken", **options)
    assert last["valid/ce_loss"] < 0.9 * first["valid/ce_loss"]
    next(r for r in bh.train(hps, tmp_path / "broken", **options) if r["global_step"] == 7)
    run(hps, tmp_path / "broken", **options)
    assert_same_trial(tmp_path / "broken", tmp_path / "unbroken")


def test_the_library_is_all_of_torch_optim_for_dense_gradients():
    assert len(NAMES) >= 14 and {"torch.optim.LBFGS", "torch.optim.Muon"} <= set(NAMES)


@pytest.mark.parametrize(
    "more",
    [
        {"convolve": True, "ema_decay": 0.9},
        pytest.param(
            {
                "dataset": "noisy_stream",
                "total_accumulated_batch_size": 40,
                "frozen_params": ["role:scale"],
                "lr_multipliers": [["role:head", 3.0]],
                "weight_decay_exclude": ["role:bias"],
                "adaptive_grad_clip": 0.1,
            },
            id="groups",
        ),
    ],
)
@pytest.mark.sampled("groups")
def test_adamw_agrees_with_the_built_in_one(tmp_path, more):
    schedule = {"schedule": "cosine_warmup", "base_lr": 0.02, "warmup_steps": 3}
    for name in ("adam", "torch.optim.AdamW"):
        hps = noisy(
            optimizer=name,
            opt_hparams={"weight_decay": 0.1},
            lr_hparams=schedule,
            grad_clip=0.5,
            **more,
        )
        run(hps, tmp_path / name, training_metrics_config={"enable_update_norms": True}, **OPTIONS)
    assert_close(tmp_path / "adam", tmp_path / "torch.optim.AdamW")
    ours, theirs = (rows(tmp_path / name)[-1] for name in ("adam", "torch.optim.AdamW"))
    for column in ours:
        if "/" in column or column in ("learning_rate", "train_cost", "grad_norm"):
            assert float(theirs[column]) == pytest.approx(float(ours[column]), rel=1e-3), column
    stored = metadata(tmp_path / "torch.optim.AdamW")
    assert (stored["bridge"], stored["versions"]["torch"][:2]) == ("PyTorch", torch.__version__[:2])
    assert stored["passes_per_step"] == {"forward": 1, "backward": 1}


@pytest.mark.parametrize(
    "more",
    [
        {
            "hyperball": True,
            "lr_multipliers": [["role:hidden", 3.0]],
            "opt_hparams.weight_decay": 0.1,
        },
        {"cautious": True, "opt_hparams.weight_decay": 0.0},
    ],
    ids=["hyperball", "cautious"],
)
@pytest.mark.sampled("hyperball")
def test_a_modifier_does_what_it_does_to_the_built_in_adamw(tmp_path, more):
    for name in ("adam", "torch.optim.AdamW"):
        hps = hparams(optimizer=name, lr_hparams={"base_lr": 0.01}, **more)
        run(hps, tmp_path / name, num_train_steps=3, eval_frequency=3)
    assert_close(tmp_path / "adam", tmp_path / "torch.optim.AdamW")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer": "torch.optim.AdamW", "cautious": True}, "weight_decay of 0"),
        ({"optimizer": "torch.optim.SGD", "cautious_weight_decay": True}, "applies both in place"),
        ({"optimizer": "averaging", "hyperball": True}, "evaluated at other parameters"),
    ],
)
def test_a_modifier_that_cannot_apply_is_refused(tmp_path, overrides, message):
    with pytest.raises(bh.InputError, match=message):
        run(hparams(**overrides), tmp_path)


def test_l_bfgs_takes_the_steps_that_it_takes_in_plain_pytorch(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(16, 5)).astype("f"), np.arange(16) % 3

    @bh.registry.datasets.register("sixteen")
    def sixteen(location):
        return bh.Dataset.from_arrays((x, y), (x, y), (x, y))

    options = {"max_iter": 3, "line_search_fn": "strong_wolfe"}
    hps = hparams(
        dataset="sixteen",
        batch_size=16,
        hid_sizes=[],
        l2_decay_factor=None,
        optimizer="torch.optim.LBFGS",
        opt_hparams=options,
        lr_hparams={"base_lr": 1.0},
    )
    run(hps, tmp_path / "trial", num_train_steps=2, checkpoint_steps=[0])
    start, end = (bh.load_checkpoint(tmp_path / "trial", n)["params"]["Dense_0"] for n in (0, 2))

    layer, calls = torch.nn.Linear(5, 3), []
    layer.load_state_dict(
        {"weight": torch.tensor(start["kernel"].T), "bias": torch.tensor(start["bias"])}
    )
    optimizer = torch.optim.LBFGS(layer.parameters(), **options)

    def closure():
        optimizer.zero_grad()
        calls.append(torch.nn.functional.cross_entropy(layer(torch.tensor(x)), torch.tensor(y)))
        calls[-1].backward()
        return calls[-1]

    optimizer.step(closure), optimizer.step(closure)
    np.testing.assert_allclose(end["kernel"], layer.weight.detach().T, atol=1e-4)
    assert metadata(tmp_path / "trial")["passes_per_step"]["backward"] == len(calls) / 2


@pytest.mark.exhaustive
def test_a_closure_gives_the_gradient_where_the_class_has_moved_to(tmp_path):
    run(noisy(optimizer="sharpness_aware"), tmp_path / "torch", **OPTIONS)
    run(noisy(optimizer="sgd", sam_rho=0.05), tmp_path / "own", **OPTIONS)
    assert_close(tmp_path / "torch", tmp_path / "own")
    assert metadata(tmp_path / "torch")["passes_per_step"]["backward"] == 2


@pytest.mark.exhaustive
def test_muon_gets_the_hidden_matrices_and_adamw_the_rest(tmp_path, capsys):
    decay = {"weight_decay": 0.1}
    for name in ("muon", "torch.optim.Muon"):
        hps = noisy(optimizer=name, opt_hparams=decay, convolve=True, lr_hparams={"base_lr": 0.02})
        run(hps, tmp_path / name, num_train_steps=2)
    assert_close(tmp_path / "muon", tmp_path / "torch.optim.Muon", atol=2e-3)  # It uses bfloat16.
    assert app.run(["params", '--hparam_overrides={"optimizer": "torch.optim.Muon"}']) == 0
    groups = [line.rpartition(",")[2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert [group.split(".")[-1] for group in groups] == ["AdamW", "Muon"] * 2 + ["AdamW"] * 2


@pytest.mark.exhaustive
def test_a_class_sees_pytorch_s_layout_and_names(tmp_path):
    def seen(trial, **overrides):
        run(hparams(optimizer="telling", **overrides), trial, num_train_steps=1)
        saved = json.loads(bh.load_checkpoint(trial)["optimizer_state"]["json"].tobytes())
        [found] = [
            value for key, value in saved["sequence"][0]["attributes"]["items"] if key == "seen"
        ]
        return {name: shape["sequence"] for name, shape in found["items"]}

    assert seen(tmp_path / "a", model="llama_like", dataset="counting") == {
        **{f"layers.{i}.mlp.weight": [32, 32] for i in range(8)},
        **{"lm_head.weight": [20, 32], "lm_head.bias": [20], "wte": [20, 256]},
        **{"q_proj.weight": [256, 256], "qkv.weight": [96, 32]},
    }
    convolution = seen(tmp_path / "b", model="noisy_net", dataset="noisy_arrays", convolve=True)
    assert convolution["Conv_0.weight"] == [4, 1, 3, 3]


def test_a_convolution_s_kernel_gives_the_same_outputs_in_pytorch():
    class Convolution(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Conv(4, (3, 2), padding="VALID", use_bias=False, name="c")(x)

    x = np.random.default_rng(0).normal(size=(1, 5, 5, 2)).astype("f")
    outputs, variables = Convolution().init_with_output(jax.random.key(0), x, False)
    [kernel] = to_torch_layout(roles_of(Convolution(), x), False, variables["params"])["/c/kernel"]
    theirs = torch.conv2d(torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(np.array(kernel)))
    np.testing.assert_allclose(theirs.permute(0, 2, 3, 1), outputs, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled("0", "1")
def test_the_layout_of_a_random_model_is_undone_exactly(seed):
    model, rng = random_model(seed), np.random.default_rng(seed)
    roles = roles_of(model, model.example())
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), model.example(), False))["params"]
    params = jax.tree.map(lambda w: rng.normal(size=w.shape).astype("f"), shapes)
    there_and_back = jax.jit(
        lambda p: from_torch_layout(roles, p, to_torch_layout(roles, seed % 2, p))
    )
    jax.tree.map(np.testing.assert_array_equal, there_and_back(params), params)


def test_eval_and_train_are_honoured_and_reports_do_not_change_training(tmp_path):
    hps = hparams(optimizer="averaging")
    *_, last = run(hps, tmp_path / "often", num_train_steps=4, eval_frequency=1)
    run(hps, tmp_path / "once", num_train_steps=4, eval_frequency=4, checkpoint_steps=[1, 2, 3, 4])
    assert_close(tmp_path / "often", tmp_path / "once", atol=0)
    assert evaluate_checkpoint(tmp_path / "once")["valid/ce_loss"] == last["valid/ce_loss"]

    iterates = [bh.load_checkpoint(tmp_path / "once", step)["params"] for step in (1, 2, 3, 4)]

    @bh.registry.initializers.register("mean_iterate")
    def mean_iterate(params, context):
        return jax.tree.map(lambda *w: sum(w) / 4, *iterates)

    [mean] = run(hparams(initializer="mean_iterate"), tmp_path / "mean", num_train_steps=0)
    assert last["valid/ce_loss"] == pytest.approx(mean["valid/ce_loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_class_with_random_and_hidden_state_resumes_bit_for_bit_after_a_kill(tmp_path):
    hps = noisy(optimizer="restless")
    run(hps, tmp_path / "unbroken", **OPTIONS)
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    flags += [
        f"--plugin={PLUGINS / 'noisy.py'}",
        f"--plugin={CLASSES}",
        f"--experiment_dir={tmp_path}",
    ]
    killed = command("train", *flags, f"--hparam_overrides={hps.to_json()}", env={"KILL_AT": "7"})
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(run(hps, tmp_path / "1", **OPTIONS)) == 2
    assert_same_trial(tmp_path / "1", tmp_path / "unbroken")


def test_an_exception_names_the_user_s_line_and_the_trial_resumes(tmp_path, monkeypatch):
    hps = noisy(optimizer="restless")
    before = np.random.get_state()[1].copy(), torch.get_rng_state()
    run(hps, tmp_path / "unbroken", **OPTIONS)
    assert (before[0] == np.random.get_state()[1]).all() and before[1].equal(torch.get_rng_state())
    monkeypatch.setenv("FAIL_AT", "7")
    line = CLASSES.read_text().splitlines().index('            raise RuntimeError("as asked")') + 1
    with pytest.raises(
        bh.InputError, match=rf"restless .*as asked .*torch_classes.py, line {line}\)"
    ):
        run(hps, tmp_path / "broken", **OPTIONS)
    monkeypatch.delenv("FAIL_AT")
    run(hps, tmp_path / "broken", **OPTIONS)
    assert_same_trial(tmp_path / "broken", tmp_path / "unbroken")


def test_state_that_cannot_be_saved_is_named_after_the_first_step(tmp_path):
    with pytest.raises(bh.InputError, match="keeps a function under 'later'"):
        run(hparams(optimizer="hoarding"), tmp_path, num_train_steps=1000)
    assert not (tmp_path / "measurements.csv").exists()


def test_divergence_is_found(tmp_path):
    with pytest.raises(bh.TrainingDivergedError):
        run(
            hparams(optimizer="torch.optim.SGD", lr_hparams={"base_lr": 1e9}),
            tmp_path,
            num_train_steps=50,
        )


@pytest.mark.parametrize(
    ("name", "own", "message"),
    [
        ("torch.optim.SparseAdam", {}, "only sparse gradients"),
        ("torch.optim.AdmaW", {}, "Did you mean torch.optim.AdamW"),
        ("torch.optim.lr_scheduler.StepLR", {}, "no optimizer named"),
        ("torch.optim.AdamW", {"beta": 0.5}, "Did you mean betas"),
        ("torch.optim.AdamW", {"lr": 0.5}, "Use lr_hparams.base_lr"),
        ("torch.optim.AdamW", {"betas": [1.5, 0.9]}, "Invalid beta parameter"),
        ("torch.optim.AdamW", {"only_roles": ["embedding"]}, "no tensor to train"),
        ("averaging", {"momentun": 0.5}, "Did you mean momentum"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, name, own, message):
    with pytest.raises(bh.InputError, match=message):
        run(hparams(optimizer=name, opt_hparams=own), tmp_path / "trial")
    assert not (tmp_path / "trial").exists()


@pytest.mark.sampled("restless")
@pytest.mark.parametrize("name", [*NAMES, "restless"])
def test_check_passes_a_sound_class(name, capsys):
    assert app.run(["check", f"--optimizer={name}"]) == 0, capsys.readouterr().out


def test_check_finds_state_outside_the_optimizer(capsys):
    calls = []

    @bh.registry.optimizers.register("leaky")
    class Leaky(torch.optim.SGD):
        def step(self):
            calls.append(None)
            self.param_groups[0]["lr"] *= 1 + 1 / len(calls)
            super().step()

    assert app.run(["check", "--optimizer=leaky"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAIL")]
    assert len(failed) == 1 and "resumes exactly" in failed[0]


@pytest.mark.slow
def test_without_pytorch_nothing_imports_it_and_asking_says_how_to_install_it():
    program = """
import sys
assert "torch" not in sys.modules
sys.modules["torch"] = None
from benchharness.cli import app
assert app.run(["list"]) == app.run(["params"]) == 0
sys.exit(app.run(["train", '--hparam_overrides={"optimizer": "torch.optim.AdamW"}']))
"""
    result = forked("-c", program)
    assert result.returncode == 2 and 'pip install ".[torch]"' in result.stderr, result.stderr
