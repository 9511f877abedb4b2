"""Classes that need more than `step()` on a list of tensors are driven in full, or refused."""

import collections
import contextlib
import enum
import functools
import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import optax
import pytest
import torch

import benchharness as bh
from benchharness.bridges.pytorch import standalone
from benchharness.cli import app
from tests.bridges.pytorch.test_bridge import assert_close, metadata
from tests.support import assert_same_trial, hparams, run

NAMES = (f"driven_{number}" for number in itertools.count())
SMALL = {"hid_sizes": [8]}
STEP = {"method": "step"}


def registered(builder, **keywords):
    bh.registry.optimizers.register(name := next(NAMES), **keywords)(builder)
    return name


def using(builder, **own):
    return hparams(optimizer=registered(builder), opt_hparams=own, **SMALL)


def assert_is_sgd(tmp_path, hps, **own):
    run(hps, tmp_path / "class", num_train_steps=3)
    sgd = hparams(optimizer="torch.optim.SGD", opt_hparams=own, **SMALL)
    run(sgd, tmp_path / "sgd", num_train_steps=3)
    assert_close(tmp_path / "class", tmp_path / "sgd", atol=1e-6)


def planned(tmp_path, name, **own):
    algorithm = {"optimizer": name, "opt_hparams": own}
    study = {
        "num_trials": 4,
        "num_studies": 1,
        "workloads": {"digits": {"num_train_steps": 50, "target": {"metric": "valid/ce_loss"}}},
        "algorithms": {"a": {"hparam_overrides": algorithm, "search_space": "auto"}},
    }
    return list(bh.run_study(study, tmp_path, dry_run=True)["hparams"])


class Rule(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def tensors(self):
        return [p for group in self.param_groups for p in group["params"]]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * self.direction(p, group)

    def direction(self, p, group):
        return p.grad


class Damped(Rule):
    def refresh(self):
        for p in self.tensors():
            self.state[p]["scale"] = 1 + p.grad.square()

    def direction(self, p, group):
        return p.grad / self.state[p].get("scale", 1)


class Told(Rule):
    level = 1.0

    def observe(self, loss):
        self.level = float(loss)

    def direction(self, p, group):
        return p.grad / self.level


class Updated(Damped):
    update = Damped.refresh
    refresh = None

    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.defaults.update(kind="updated")


def wrapped(params, lr):
    outer = torch.optim.SGD(params, lr)
    outer.inner = Damped(outer.param_groups)
    return outer


@pytest.mark.parametrize(
    ("builder", "method"),
    [(Damped, "refresh"), (Told, "observe"), (Updated, "update"), (wrapped, "refresh")],
)
def test_a_method_that_nothing_calls_is_refused_by_name(tmp_path, builder, method):
    with pytest.raises(bh.InputError, match=rf"nothing calls {method}\(\)"):
        run(using(builder), tmp_path / "trial")
    assert not (tmp_path / "trial").exists()


def test_methods_that_only_report_or_that_the_step_calls_need_no_word(tmp_path):
    class Helpful(Rule):
        def size(self):
            return sum(p.numel() for p in self.tensors())

        def describe(self, prefix):
            print(prefix, self.size())

        def count(self):
            self.steps = getattr(self, "steps", 0) + 1

        def step(self):
            self.count()
            super().step()

    assert_is_sgd(tmp_path, using(Helpful))


def test_a_method_can_be_declared_unneeded(tmp_path):
    assert_is_sgd(tmp_path, using(Damped, calls=[STEP, {"method": "refresh", "every": 0}]))


class TwoSteps(Rule):
    @torch.no_grad()
    def climb(self, radius):
        norm = torch.stack([p.grad.norm() for p in self.tensors()]).norm()
        for p in self.tensors():
            self.state[p]["start"] = p.clone()
            p += radius * p.grad / norm

    def descend(self):
        for p in self.tensors():
            p.data.copy_(self.state[p]["start"])
        Rule.step(self)

    @contextlib.contextmanager
    def uphill(self, radius):
        self.climb(radius)
        yield
        self.descend()

    def step(self):
        raise NotImplementedError


@pytest.mark.parametrize(
    "calls",
    [
        [
            {"method": "uphill", "every": 0},
            {"method": "climb", "arguments": {"radius": 0.05}},
            {"method": "descend", "gradient": "fresh"},
        ],
        [{"method": "uphill", "arguments": {"radius": 0.05}, "gradient": "fresh"}],
    ],
    ids=["methods", "context"],
)
@pytest.mark.sampled("methods")
def test_two_steps_around_a_fresh_gradient_are_the_built_in_sam(tmp_path, calls):
    run(using(TwoSteps, calls=[STEP | {"every": 0}, *calls]), tmp_path / "torch", num_train_steps=3)
    run(hparams(optimizer="sgd", sam_rho=0.05, **SMALL), tmp_path / "own", num_train_steps=3)
    assert_close(tmp_path / "torch", tmp_path / "own")
    assert metadata(tmp_path / "torch")["passes_per_step"]["backward"] == 2


@pytest.mark.exhaustive
def test_sampled_labels_estimate_the_gauss_newton_diagonal(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(16, 2)).astype("f"), np.zeros(16, int)
    y[:2] = 1, 2
    bh.registry.datasets.register("lopsided")(
        lambda location: bh.Dataset.from_arrays(*[(x, y)] * 3)
    )
    squares = []

    class Estimating(Rule):
        def estimate(self, count):
            squares.append(count * self.tensors()[0].grad.square().numpy())

        def direction(self, p, group):
            return 0

    call = {"method": "estimate", "every": 2, "gradient": "sampled_labels"}
    call["arguments"] = {"count": "$num_labels"}
    own = {"optimizer": registered(Estimating), "opt_hparams": {"calls": [STEP, call]}}
    hps = hparams(
        dataset="lopsided", batch_size=16, hid_sizes=[], frozen_params=["role:bias"], **own
    )
    run(hps, tmp_path, num_train_steps=1200)
    logits = x @ bh.load_checkpoint(tmp_path)["params"]["Dense_0"]["kernel"]
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(np.mean(squares[-600:], 0), (p * (1 - p)).T @ x**2 / 16, rtol=0.2)
    assert metadata(tmp_path)["passes_per_step"]["backward"] == 1.5


class Projecting(Rule):
    def direction(self, p, group):
        return group["gain"] * p.grad if "gain" in group else p.grad


@pytest.mark.parametrize(
    ("builder", "own", "message"),
    [
        (Projecting, {}, "looks for 'gain' in its parameter groups"),
        (Projecting, {"group_hparams": {"gian": 2}}, "never reads opt_hparams.group_hparams.gian"),
        (Damped, {"calls": [{"method": "refresh"}]}, "must show where the step comes"),
        (Rule, {"calls": [STEP, {"method": "refresh"}]}, "has refresh, which .* lacks"),
        (lambda params, lr: [Rule(params, lr), 3], {}, "returned a int"),
        (lambda model, lr: model.Dense_0.register_forward_hook(print), {}, "never see an activ"),
    ],
)
def test_a_class_that_would_not_run_as_meant_is_refused(tmp_path, builder, own, message):
    with pytest.raises(bh.InputError, match=message):
        run(using(builder, **own), tmp_path)


def test_group_hparams_reach_the_groups_of_only_roles(tmp_path):
    own = {"only_roles": ["input"], "group_flag": "any", "group_hparams": {"gain": 3.0}}
    run(using(Projecting, **own), tmp_path / "torch", num_train_steps=3)
    same = hparams(optimizer="sgd", lr_multipliers=[["role:input", 3.0]], **SMALL)
    run(same, tmp_path / "own", num_train_steps=3)
    assert_close(tmp_path / "torch", tmp_path / "own")


def test_auto_searches_the_momentum_and_decay_that_only_groups_have(tmp_path):
    class OnlyGroups(torch.optim.SGD):
        def __init__(self, groups):
            super().__init__(groups, momentum=0.95)

    trials = planned(tmp_path, registered(OnlyGroups), only_roles=["hidden"], group_flag="big")
    for key in ("momentum", "weight_decay"):
        assert len({trial["opt_hparams"]["group_hparams"][key] for trial in trials}) > 1
    assert trials[0]["weight_decay_exclude"]


def test_auto_decays_the_rate_of_a_class_whose_eval_moves_nothing(tmp_path):
    class Optional(torch.optim.SGD):
        def train(self):
            pass

        eval = train

    [first, *_] = planned(tmp_path, registered(Optional))
    assert first["lr_hparams"]["schedule"] == "warmup_stable_decay_warmup"


def test_auto_keeps_within_the_bounds_that_a_constructor_enforces(tmp_path):
    assert min(one["opt_hparams"]["d"] for one in planned(tmp_path, "torch.optim.Adafactor")) >= 1


def test_a_class_that_divides_by_the_rate_survives_a_warm_up_from_0(tmp_path):
    class Dividing(Rule):
        def direction(self, p, group):
            return p.grad * group["lr"] / torch.tensor(group["lr"])

    warm_up = {"schedule": "constant_warmup", "base_lr": 0.1, "warmup_steps": 2}
    for name in (registered(Dividing), "sgd"):
        hps = hparams(optimizer=name, lr_hparams=warm_up, **SMALL)
        run(hps, tmp_path / str(name == "sgd"), num_train_steps=3)
    assert_close(tmp_path / "True", tmp_path / "False")


class Duck:
    def __init__(self, params, lr):
        inner = torch.optim.SGD(params, lr, momentum=0.5)
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()


def by_layer(model, lr):
    kernels = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear)]
    biases = [p for p in model.parameters() if p.ndim == 1]
    return [torch.optim.SGD(part, lr, momentum=0.5) for part in (kernels, biases)]


def hooked(params, lr):
    optimizer = torch.optim.SGD(params, lr / 2, momentum=0.5)
    for p in params:
        p.register_hook(lambda grad: 2 * grad)
    optimizer.register_state_dict_post_hook(lambda *_: None)
    optimizer.register_step_pre_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    "builder",
    [
        functools.partial(torch.optim.SGD, momentum=0.5),
        functools.partial(
            lambda params, base, **more: base(params, **more), base=torch.optim.SGD, momentum=0.5
        ),
        lambda w, lr: torch.optim.SGD(w, lr, momentum=0.5),
        Duck,
        by_layer,
        hooked,
    ],
    ids=["partial", "base", "lambda", "duck", "by_layer", "hooked"],
)
@pytest.mark.sampled("base", "by_layer")
def test_anything_that_builds_an_optimizer_trains(tmp_path, builder):
    assert_is_sgd(tmp_path, using(builder), momentum=0.5)


def test_options_whose_defaults_json_cannot_hold_can_be_set(tmp_path):
    unset, Form = object(), enum.Enum("Form", "PLAIN HEAVY")

    def build(params, lr, nesterov=unset, form=Form.PLAIN, dtype=torch.int8, other=unset):
        assert other is unset and dtype is torch.float32
        return torch.optim.SGD(params, lr, momentum=0.5 * (form is Form.HEAVY), nesterov=nesterov)

    hps = using(build, nesterov=True, form="heavy", dtype="float32")
    assert_is_sgd(tmp_path, hps, momentum=0.5, nesterov=True)


def test_an_optax_function_s_option_with_a_sentinel_can_be_set(tmp_path):
    def build(learning_rate, momentum: float = print, other=...):
        assert other is ...
        return optax.sgd(learning_rate, momentum)

    assert_is_sgd(tmp_path, using(build, momentum=0.5), momentum=0.5)


class OnTensors(Rule):
    def direction(self, p, group):
        p.total = getattr(p, "total", 0) / 2 + p.grad
        marked = self.state[p].setdefault("marked", torch.zeros(()))
        marked.visits = getattr(marked, "visits", 0) + 1
        return p.total / marked.visits


class Tallying(Rule):
    def direction(self, p, group):
        state = self.state[p]
        if not state:
            state.update(tally=collections.defaultdict(int), steps=collections.Counter())
        state["steps"]["all"] += 1
        state["tally"][state["steps"]["all"]] += 1
        state["steps"][state["steps"]["all"]] += 1
        return p.grad / len(state["tally"])


class ByAddress(Rule):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.sums = {p[-1].data_ptr(): 0 for p in self.tensors()}

    def direction(self, p, group):
        self.sums[p[-1].data_ptr()] += p.grad
        return self.sums[p[-1].data_ptr()]


class Freezing(Rule):
    def step(self):
        for p in self.tensors():
            if p.grad is not None:
                p.data -= 0.1 * p.grad
            p.requires_grad_(not p.requires_grad or p.ndim == 1)


@pytest.mark.parametrize("builder", [OnTensors, Tallying, ByAddress, Freezing, hooked])
def test_state_in_odd_places_resumes_exactly(tmp_path, builder):
    hps, options = using(builder), {"num_train_steps": 6, "eval_frequency": 3}
    run(hps, tmp_path / "unbroken", **options)
    next(r for r in bh.train(hps, tmp_path / "broken", **options) if r["global_step"] == 3)
    run(hps, tmp_path / "broken", **options)
    assert_same_trial(tmp_path / "broken", tmp_path / "unbroken")


def test_a_stored_trial_that_lost_such_state_cannot_go_on(tmp_path):
    run(hps := using(OnTensors), tmp_path, num_train_steps=2)
    (tmp_path / "meta_data.json").write_text(json.dumps(metadata(tmp_path) | {"format_version": 2}))
    with pytest.raises(bh.InputError, match="keeps on the parameters was not saved"):
        run(hps, tmp_path, num_train_steps=4)


SUMS = {}


class InGlobal(Rule):
    def direction(self, p, group):
        SUMS[p] = SUMS.get(p, 0) + p.grad
        return SUMS[p]


class Rarely(Rule):
    count = 0

    def step(self):
        Rarely.count += 1
        if Rarely.count % 200:
            super().step()


class InIterator(Rule):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.sizes = itertools.chain(itertools.repeat(1, 100), itertools.repeat(0.01))

    def direction(self, p, group):
        return next(self.sizes) * p.grad


@pytest.mark.parametrize("builder", [InGlobal, Rarely, InIterator])
def test_state_that_no_checkpoint_holds_is_refused_before_the_trial(tmp_path, builder):
    with pytest.raises(bh.InputError, match="takes other steps once it is saved and restored"):
        run(using(builder), tmp_path / "trial")
    assert not (tmp_path / "trial").exists()


def disguised():
    try:
        np.linalg.cholesky(-np.eye(2))
    except np.linalg.LinAlgError as error:
        raise KeyError("no root") from error


@pytest.mark.parametrize(
    ("fail", "expected"),
    [
        (lambda: torch.linalg.inv(torch.zeros(2, 2)), bh.TrainingDivergedError),
        (disguised, bh.TrainingDivergedError),
        (lambda: np.asarray_chkfinite([np.nan]), bh.TrainingDivergedError),
        (lambda: 10.0**400, bh.TrainingDivergedError),
        (lambda: torch.zeros(2) @ torch.zeros(3), bh.InputError),
    ],
)
@pytest.mark.filterwarnings("ignore:.*counts as a divergence")
def test_a_numerical_failure_is_a_divergence_and_a_bug_is_not(tmp_path, fail, expected):
    class Failing(Rule):
        def step(self):
            self.steps = getattr(self, "steps", 0) + 1
            return fail() if self.steps == 9 else super().step()

    with pytest.raises(expected):
        run(using(Failing), tmp_path, num_train_steps=12)
    diverged = expected is bh.TrainingDivergedError
    assert (metadata(tmp_path)["status"] == "diverged") == diverged


def test_what_a_plugin_and_its_optimizer_print_is_not_on_stdout(tmp_path, capsys):
    (tmp_path / "loud.py").write_text(
        "import torch, benchharness as bh\nprint('imported')\n"
        "@bh.registry.optimizers.register('loud')\nclass Loud(torch.optim.SGD):\n"
        "    def step(self):\n        print('stepped')\n"
    )
    flags = [f"--plugin={tmp_path / 'loud.py'}", f"--experiment_dir={tmp_path / 'run'}"]
    flags += ["--num_train_steps=2", '--hparam_overrides={"optimizer": "loud"}']
    assert app.run(["train", *flags]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["global_step"] == 2 and "imported" in err and err.count("stepped") == 2


def test_llama_has_hugging_face_s_names(tmp_path):
    seen = []

    def by_name(named_parameters, lr):
        seen.append(named := dict(named_parameters))
        return torch.optim.SGD(named.values(), lr)

    (tmp_path / "text.txt").write_text("a few words " * 500)
    model = {"model": "llama", "width": 8, "head_dim": 4, "num_layers": 1, "max_target_length": 4}
    hps = hparams(dataset="text", optimizer=registered(by_name), **model)
    run(hps, tmp_path / "1", data_dir=tmp_path / "text.txt", num_train_steps=1, eval_num_batches=0)
    layer = [
        "input_layernorm",
        "post_attention_layernorm",
        *(f"self_attn.{k}_proj" for k in "qkvo"),
    ]
    layer += [f"mlp.{kind}_proj" for kind in ("gate", "up", "down")]
    names = ["lm_head", "model.embed_tokens", "model.norm", *(f"model.layers.0.{n}" for n in layer)]
    assert seen[0].keys() == {f"{name}.weight" for name in names}


def test_small_tensors_get_one_thread_and_the_caller_keeps_its_own(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    seen, before = set(), torch.get_num_threads()

    class Counting(Rule):
        def step(self):
            seen.add(torch.get_num_threads())

    run(using(Counting), tmp_path, num_train_steps=1)
    assert seen == {1} and torch.get_num_threads() == before


def idle_torch(params, lr=0.1, momentum=0.9, sharpness=0.3):
    return torch.optim.SGD(params, lr, momentum)


def idle_optax(learning_rate, momentum=0.9, sharpness=0.3):
    return optax.sgd(learning_rate, momentum)


@pytest.mark.parametrize("builder", [idle_torch, idle_optax])
@pytest.mark.sampled("idle_optax")
def test_check_names_a_searched_hparam_that_changes_no_step(capsys, builder):
    assert app.run(["check", f"--optimizer={registered(builder)}"]) == 1
    [failed] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAIL")]
    assert "would search sharpness, but" in failed
    assert app.run(["check", f"--optimizer={registered(builder, search={})}"]) == 0


@pytest.mark.slow
def test_the_standalone_folder_drives_a_real_model_without_the_harness(tmp_path):
    shutil.copytree(standalone.__path__[0], tmp_path / "copied")
    program = """
import copy, sys
sys.modules.update(dict.fromkeys(["benchharness", "jax", "numpy"]))
import torch
from copied import driver, groups, recipe, rehearsal, wiring
ours = torch.nn.Linear(3, 2)
theirs, x = copy.deepcopy(ours), torch.randn(5, 3)
def backward(model):
    model.zero_grad()
    (loss := model(x).square().mean()).backward()
    return loss
tensors = [groups.Trained("w", ours.weight, "hidden")]
tensors += [groups.Trained("b", ours.bias, "bias", decay=0)]
how = recipe.Recipe.from_hparams(torch.optim.AdamW, "adamw", {"weight_decay": 0.5})
wiring.check_wiring(rehearsal.Rehearsal.begun(how, tensors, 0.1, 2))
driven = driver.Driver(how, tensors, 0.1)
by_hand = [{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}]
plain = torch.optim.AdamW(by_hand, 0.1, weight_decay=0.5)
for step in range(5):
    driven.step(step, 0.1, lambda kind: backward(ours))
    backward(theirs), plain.step()
assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
