"""Habits of published PyTorch classes, which must neither fail nor quietly change a result."""

import time
import types

import pytest
import torch

import benchharness as bh
from tests.bridges.pytorch.test_bridge import assert_close
from tests.support import assert_same_trial, hparams, run


class Foreign(torch.optim.SGD):
    __module__ = "another_package"


class Wrapper(torch.optim.Optimizer):
    def __init__(self, params, lr):
        self.inner = Foreign(params, lr, momentum=0.9)
        super().__init__(self.inner.param_groups, {})
        self.clock, self.sums = types.SimpleNamespace(steps=0), {}

    def step(self):
        self.clock.steps += 1
        for p in self.param_groups[0]["params"]:
            self.sums[id(p)] = self.sums.get(id(p), 0) + p.grad
            p.grad = self.sums[id(p)] / self.clock.steps
        self.inner.step()


class Heavy(torch.optim.SGD):
    def __init__(self, params, **kwargs):
        kwargs.setdefault("momentum", 0.9)
        super().__init__(params, nesterov=True, **kwargs)


class Flagged(torch.optim.SGD):
    def __init__(self, param_groups):
        for group in param_groups:
            assert group.keys() == {"params", "lr", "use_muon"}
            group["lr"] *= 2 if group["use_muon"] else 1
        super().__init__(param_groups)


class Careless(torch.optim.Optimizer):
    def __init__(self, params, step_size=0.03, weight_decay=0.1, **kwargs):
        super().__init__(params, {"lr": step_size})

    def step(self):
        pass


def using(cls, **overrides):
    bh.registry.optimizers.register(cls.__name__.lower())(cls)
    return hparams(optimizer=cls.__name__.lower(), **overrides)


def test_state_by_id_and_in_another_package_s_objects_resumes(tmp_path):
    hps, options = using(Wrapper), {"num_train_steps": 6, "eval_frequency": 3}
    run(hps, tmp_path / "unbroken", **options)
    next(r for r in bh.train(hps, tmp_path / "broken", **options) if r["global_step"] == 3)
    run(hps, tmp_path / "broken", **options)
    assert_same_trial(tmp_path / "broken", tmp_path / "unbroken")


def test_a_subclass_keeps_the_values_that_it_gives_its_base(tmp_path):
    run(using(Heavy), tmp_path / "torch", num_train_steps=3)
    run(hparams(optimizer="nesterov"), tmp_path / "own", num_train_steps=3)
    assert_close(tmp_path / "torch", tmp_path / "own")


def test_a_flag_tells_a_class_which_groups_are_matrices(tmp_path):
    own = {"group_flag": "use_muon", "only_roles": ["hidden"], "rest_lr_ratio": 0.5}
    run(using(Flagged, opt_hparams=own), tmp_path / "torch", num_train_steps=3)
    same = hparams(optimizer="sgd", lr_multipliers=[["role:hidden", 2.0], ["*", 0.5]])
    run(same, tmp_path / "own", num_train_steps=3)
    assert_close(tmp_path / "torch", tmp_path / "own")


class Asking(torch.optim.SGD):
    def __init__(self, param_groups):
        assert all("is_matrix" in group for group in param_groups)
        super().__init__(param_groups)


class Indexing(torch.optim.SGD):
    def __init__(self, groups):
        super().__init__([group for group in groups if group["is_matrix"]])


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("cls", [Asking, Indexing])
@pytest.mark.parametrize("more", [{}, {"lr_multipliers": [["role:bias", 2.0]]}])
def test_a_class_that_misses_its_flag_is_told_how_to_get_it(tmp_path, cls, more):
    with pytest.raises(bh.InputError, match=r"takes parameter groups.*--fix=.*group_flag"):
        run(using(cls, **more), tmp_path)


def test_hparams_that_may_have_no_effect_get_warnings(tmp_path):
    with pytest.warns(UserWarning) as caught:
        run(using(Careless, opt_hparams={"stepsize": 0.5}), tmp_path, num_train_steps=1)
    text = " ".join(str(warning.message) for warning in caught)
    assert "base_lr does not set its rate" in text and "Did you mean step_size" in text


def test_an_exemption_from_a_decay_that_is_not_by_group_is_refused(tmp_path):
    with pytest.raises(bh.InputError, match="does not keep weight_decay"):
        run(using(Careless, weight_decay_exclude=["role:bias"]), tmp_path)


def test_the_rest_s_own_decay_spares_the_excluded_tensors(tmp_path):
    for decay in (0.0, 5.0):
        own = {"only_roles": ["hidden"], "rest_hparams": {"weight_decay": decay}}
        hps = hparams(optimizer="torch.optim.SGD", opt_hparams=own, weight_decay_exclude=["*"])
        run(hps, tmp_path / str(decay), num_train_steps=2)
    assert_close(tmp_path / "0.0", tmp_path / "5.0", atol=0)


@pytest.mark.parametrize("own", [{"rest_lr_ratio": 0.1}, {"group_flag": "use_muon"}])
def test_an_hparam_for_the_rest_needs_only_roles(tmp_path, own):
    with pytest.raises(bh.InputError, match=r"needs opt_hparams.only_roles"):
        run(hparams(optimizer="torch.optim.SGD", opt_hparams=own), tmp_path)


def test_building_the_class_never_counts_as_training(tmp_path, monkeypatch):
    builds, clock = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1e4 * len(builds))

    class Ponderous(torch.optim.SGD):
        def __init__(self, params, lr):
            builds.append(super().__init__(params, lr))

    *_, last = run(using(Ponderous), tmp_path, num_train_steps=2)
    assert 0 < last["train_time"] < 1e4
