"""The table of roles in a trial: `params`, `param_roles`, `role:` patterns and those who ask."""

import io
import json

import jax
import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.hyperparameters.config import read_config
from benchharness.params.paths import by_path
from benchharness.registry.plugins import load_plugins
from benchharness.training.initial_state import initialize
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from tests.support import PLUGINS, hparams, run

PLUGIN = PLUGINS / "llama_like.py"


@pytest.fixture(scope="module", autouse=True)
def plugin():
    load_plugins([PLUGIN])


def setup_of(**overrides):
    hps = hparams(**{"model": "llama_like", "dataset": "counting"} | overrides)
    return TrialSetup.for_training(read_config(hps), RunOptions())


def table(capsys, **overrides):
    flags = "--model=llama_like", "--dataset=counting", f"--plugin={PLUGIN}"
    assert app.run(["params", *flags, f"--hparam_overrides={json.dumps(overrides)}"]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out), index_col="path")


def test_params_prints_roles_fans_and_the_optimizer_s_groups(capsys):
    found = table(capsys, optimizer="muon", frozen_params=["*/bias"])
    assert list(found.columns) == ["shape", "role", "fan_in", "fan_out", "stack", "group"]
    assert {path: tuple(row) for path, row in found.iterrows()} == {
        "/layers/mlp/kernel": ("[8, 32, 32]", "hidden", 32, 32, 8, "muon"),
        "/lm_head/bias": ("[20]", "bias", 1, 20, 1, "frozen"),
        "/lm_head/kernel/value": ("[32, 20]", "head", 32, 20, 1, "adam"),
        "/q_proj/kernel": ("[256, 8, 32]", "hidden", 256, 256, 1, "muon"),
        "/qkv/kernel": ("[32, 3, 32]", "hidden", 32, 96, 1, "muon"),
        "/wte": ("[20, 256]", "embedding", 20, 256, 1, "adam"),
    }


def test_with_tied_embeddings_the_last_dense_layer_is_hidden(capsys):
    found = table(capsys, optimizer="muon", tied=True)
    assert found.loc[["/Dense_0/kernel", "/wte"], "role"].tolist() == ["hidden", "embedding"]
    assert found.loc["/Dense_0/kernel", "group"] == "muon"


def newton_schulz(matrix):
    """Muon's first step in float64, as Jordan et al. give it."""
    x = matrix.T if len(matrix) > len(matrix.T) else matrix
    x = x / np.linalg.norm(x)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    x = x if x.shape == matrix.shape else x.T
    return -x * max(1, matrix.shape[1] / matrix.shape[0]) ** 0.5


@pytest.mark.parametrize("optimizer", ["muon", "wrapped_muon"])
@pytest.mark.sampled("wrapped_muon")
def test_muon_orthogonalizes_each_true_matrix_and_nothing_else(optimizer):
    setup, rng = setup_of(optimizer=optimizer), np.random.default_rng(0)
    grads = jax.tree.map(
        lambda w: np.float32(rng.normal(size=w.shape)), setup.workload.abstract_model.params
    )
    muon = setup.step_spec.build_optimizer(setup.floats, 1.0)
    steps, grads = by_path(jax.jit(muon.update)(grads, muon.init(grads), grads)[0]), by_path(grads)
    shapes = {
        "/q_proj/kernel": (1, 256, 256),
        "/qkv/kernel": (1, 32, 96),
        "/layers/mlp/kernel": (8, 32, 32),
    }
    for path, shape in shapes.items():
        expected = [newton_schulz(matrix) for matrix in np.float64(grads[path]).reshape(shape)]
        np.testing.assert_allclose(steps[path].reshape(shape), expected, atol=1e-3)
    for path in ("/wte", "/lm_head/kernel/value"):
        np.testing.assert_allclose(steps[path], -0.1 * np.sign(grads[path]), atol=1e-4)


def test_muon_is_refused_while_a_matrix_is_unclear(tmp_path):
    model = {"model": "llama_like", "odd": True, "optimizer": "muon"}
    with pytest.raises(bh.InputError, match="the role of /odd is unclear, so muon would not"):
        list(bh.train(hparams(**model), tmp_path, num_train_steps=1))
    named = hparams(**model, param_roles=[["/odd", "other"]])
    assert [row["global_step"] for row in bh.train(named, tmp_path, num_train_steps=1)] == [1]


def test_an_unclear_matrix_gets_a_warning_until_param_roles_names_it(capsys, recwarn):
    with pytest.warns(UserWarning, match="the role of /odd is unclear"):
        assert table(capsys, odd=True).loc["/odd", "role"] == "other"
    recwarn.clear()
    rules = [["/odd", "hidden"], ["role:head", "hidden"], ["/o*", "bias"]]
    found = table(capsys, odd=True, optimizer="muon", param_roles=rules)
    assert tuple(found.loc["/odd"])[1:] == ("hidden", 32, 2, 1, "muon")
    assert found.loc["/lm_head/kernel/value", "group"] == "muon"
    assert not [warning for warning in recwarn if "unclear" in str(warning.message)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"param_roles": [["/wte", "hiden"]]}, "Did you mean hidden"),
        ({"param_roles": [["/wtf", "hidden"]]}, "Did you mean /wte"),
        ({"param_roles": [["/lm_head/*", "hidden"]]}, "/lm_head/bias the role hidden"),
        ({"frozen_params": ["role:hiden"]}, "names no role. Did you mean hidden"),
        ({"frozen_params": ["role:scale"]}, "matches no parameter"),
        ({"l2_decay_factor": 0.1, "l2_decay_params": ["kernel"]}, "in l2_decay_params matches no"),
    ],
)
def test_a_wrong_role_or_pattern_is_refused_before_anything_is_written(
    tmp_path, overrides, message
):
    with pytest.raises(bh.InputError, match=message):
        run(hparams(model="llama_like", dataset="counting", **overrides), tmp_path / "trial")
    assert not (tmp_path / "trial").exists()


@pytest.mark.parametrize(
    "overrides",
    [
        {"optimizer": "only_the_head"},
        {"frozen_params": ["role:embedding", "role:hidden", "role:bias", "role:scale"]},
        {"lr_multipliers": [["role:head", 1.0], ["*", 0.0]]},
    ],
    ids=["optimizer", "frozen", "multipliers"],
)
@pytest.mark.sampled("optimizer")
def test_roles_select_what_trains(tmp_path, overrides):
    hps = hparams(model="llama_like", dataset="counting", **overrides)
    run(hps, tmp_path, num_train_steps=1, checkpoint_steps=[0], eval_num_batches=0)
    before, after = (by_path(bh.load_checkpoint(tmp_path, step)["params"]) for step in (0, 1))
    assert [path for path in before if (before[path] != after[path]).any()] == [
        "/lm_head/kernel/value"
    ]


def test_an_initializer_has_the_table_and_rescaling_takes_roles():
    params = by_path(initialize(setup_of(initializer="fill_with_fan_in"))[0])
    assert (params["/q_proj/kernel"] == 256).all() and (params["/layers/mlp/kernel"] == 32).all()
    params = by_path(initialize(setup_of(layer_rescale_factors={"role:head": 0.0}))[0])
    assert [path for path, w in params.items() if not w.any()] == [
        "/lm_head/bias",
        "/lm_head/kernel/value",
    ]


def test_quantization_takes_roles(capsys):
    def cost(layers):
        rule = {"layers": layers, "weight_bits": 8, "activation_bits": None}
        overrides = {"quantization": {"weight_bits": 4, "exceptions": [rule]}}
        assert app.run(["cost", f"--hparam_overrides={json.dumps(overrides)}"]) == 0
        return json.loads(capsys.readouterr().out)["memory_cost"]

    assert cost("role:head") == cost("/Dense_2") == 4 * (64 * 20 + 20 * 10) + 8 * 10 * 10


def test_a_teacher_that_was_quantized_by_role_teaches(tmp_path):
    rule = {"layers": "role:head", "weight_bits": 8, "activation_bits": None}
    run(hparams(quantization={"exceptions": [rule]}), tmp_path / "teacher", num_train_steps=0)
    teacher = setup_of(
        model="fully_connected", dataset="digits", teacher_checkpoint=tmp_path / "teacher"
    ).workload.teacher
    assert [
        teacher.network.training.quantization.bits(f"/Dense_{i}").weight_bits for i in range(3)
    ] == [None, None, 8]


def test_a_user_s_initializer_may_give_a_built_in_one_a_part_of_the_model():
    @bh.registry.initializers.register("orthogonal_middle")
    def orthogonal_middle(params, context):
        middle = bh.registry.initializers.get("orthogonal")(params["Dense_1"], context)
        return params | {"Dense_1": middle}

    setup = setup_of(model="fully_connected", dataset="digits", initializer="orthogonal_middle")
    kernel = initialize(setup)[0]["Dense_1"]["kernel"]
    np.testing.assert_allclose(kernel.T @ kernel, np.eye(10), atol=1e-5)
