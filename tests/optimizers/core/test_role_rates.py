"""`embedding_lr_ratio` and `head_lr_ratio`."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import benchharness as bh
from benchharness.params.paths import by_path
from benchharness.registry.plugins import load_plugins
from tests.support import PLUGINS, count_compilations


class ThreeRoles(nn.Module):
    @nn.compact
    def __call__(self, tokens, train):
        x = nn.Embed(256, 8)(tokens)
        return nn.Dense(256)(nn.tanh(nn.Dense(8)(x)))


bh.registry.models.register("three_roles")(lambda data: ThreeRoles())


def trained(folder, name, steps=4, **overrides):
    (folder / "text.txt").write_text("".join(f"line {n} of some text\n" for n in range(200)))
    own = {"max_target_length": 8, "batch_size": 4, "lr_hparams.base_lr": 0.01} | overrides
    own |= {"l2_decay_factor": None}
    hparams = bh.build_hparams(model="three_roles", dataset="text", hparam_overrides=own)
    options = {"data_dir": folder / "text.txt", "eval_num_batches": 1, "eval_train_num_batches": 0}
    *_, last = bh.train(hparams, folder / name, num_train_steps=steps, **options)
    return by_path(bh.load_checkpoint(folder / name)["params"]), last["valid/ce_loss"]


RATIOS = {"embedding_lr_ratio": 7.0, "head_lr_ratio": 0.3}
GROUPS = {"lr_multipliers": [["role:embedding", 7.0], ["role:head", 0.3]]}


@pytest.mark.parametrize(
    ("optimizer", "grouped", "decay"),
    [
        ("adam", "adam", 0.5),
        ("muon", "muon", 0.5),
        ("schedule_free_sgd", "schedule_free_sgd", 0.0),
        ("torch.optim.AdamW", "torch.optim.AdamW", 0.5),
        ("own_one_rate", "torch.optim.SGD", 0.5),
        ("own_first_rate", "torch.optim.SGD", 0.0),
        ("own_by_name", "torch.optim.SGD", 0.5),
    ],
    ids=lambda value: str(value),
)
@pytest.mark.sampled(
    "adam-adam-0.5",
    "schedule_free_sgd-schedule_free_sgd-0.0",
    "own_one_rate-torch.optim.SGD-0.5",
    "own_first_rate-torch.optim.SGD-0.0",
)
def test_a_ratio_equals_a_parameter_group_with_that_rate(tmp_path, optimizer, grouped, decay):
    if "torch" in grouped:
        pytest.importorskip("torch")
        load_plugins([PLUGINS / "own_classes.py"])
    shared = {"opt_hparams.weight_decay": decay}
    if "adam" in optimizer.lower() or optimizer == "muon":  # Not to magnify gradients of rounding.
        shared["opt_hparams." + ("eps" if "torch" in optimizer else "epsilon")] = 1e-4
    ours, loss = trained(tmp_path, "a", optimizer=optimizer, **shared, **RATIOS)
    theirs, expected = trained(tmp_path, "b", optimizer=grouped, **shared, **GROUPS)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), ours, theirs)
    assert loss == pytest.approx(expected, rel=1e-5)


def test_another_ratio_compiles_nothing(tmp_path):
    _, plain = trained(tmp_path, "a", optimizer="adam", head_lr_ratio=1.0)
    with count_compilations() as compiled:
        _, other = trained(tmp_path, "b", optimizer="adam", **RATIOS)
    assert not compiled and other != plain


def test_a_ratio_for_a_role_that_the_model_lacks_is_refused(tmp_path):
    hparams = bh.build_hparams(hparam_overrides={"embedding_lr_ratio": 2})
    with pytest.raises(bh.InputError, match="no tensor has the role embedding"):
        next(bh.train(hparams, tmp_path, num_train_steps=1))
