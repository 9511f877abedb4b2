"""What muP does to a model: its initial sizes, its branches and a tied output layer."""

import jax
import numpy as np
import pytest

import benchharness as bh
from benchharness.params.paths import by_path, map_with_path
from benchharness.training.initial_state import initialize
from tests.mup.support import LLAMA, NET, setup_of
from tests.support import hparams, run


def outputs_of(setup, change=lambda path, tensor: tensor):
    """For fixed random parameters and inputs."""
    workload, random = setup.workload, np.random.default_rng(0)
    draw = lambda w: np.float32(0.3 * random.normal(size=w.shape))  # noqa: E731
    params = map_with_path(change, jax.tree.map(draw, workload.abstract_model.params))
    inputs = workload.prepare(workload.example)["inputs"]
    return jax.jit(lambda p: workload.network.apply(p, {}, inputs, 0)[0])(params), params, inputs


def test_llama_starts_with_the_variances_of_the_table(text_file):
    sizes = {"width": 128, "num_layers": 2, "base_hparams": {"width": 32, "num_layers": 1}}
    setup = setup_of(text_file, **LLAMA | sizes, output_init="depth_scaled")
    params = by_path(initialize(setup)[0])
    expected = {
        "/embed/embedding": 0.02,
        "/layers_1/mlp/up_proj/kernel": 0.02 / 2,
        "/layers_1/mlp/down_proj/kernel": 0.02 / 2 / 2**0.5,  # As at the base's depth.
        "/head/kernel": 0.02 / 4,
    }
    assert {path: np.std(params[path]) for path in expected} == pytest.approx(expected, rel=0.05)
    np.testing.assert_array_equal(params["/final_norm/scale"], 1)


@pytest.mark.parametrize(("initializer", "gain"), [("variance_scaling", 2), ("orthogonal", 1)])
@pytest.mark.sampled("variance_scaling-2")
def test_an_initializer_that_follows_the_fan_in_is_not_scaled_twice(initializer, gain):
    sizes = {"width": 256, "base_hparams": {"width": 64}}
    params = by_path(initialize(setup_of(**NET | sizes, initializer=initializer))[0])
    assert np.var(params["/Dense_0/kernel"]) == pytest.approx(gain / 256, rel=0.1)
    assert np.var(params["/last/kernel"]) == pytest.approx(gain / 64 / 16, rel=0.15)


@pytest.mark.parametrize("remat", ["none", "layer"])
@pytest.mark.sampled("layer")
def test_llamas_branches_and_tied_logits_are_divided(text_file, remat):
    model = LLAMA | {"width": 32, "num_layers": 3, "tie_embeddings": True, "logit_soft_cap": 2.0}

    def folded(path, tensor):
        ends_branch = path.endswith(("o_proj/kernel", "down_proj/kernel"))
        return tensor / (3 if ends_branch else 2 if path == "/final_norm/scale" else 1)

    standard = setup_of(text_file, **model | {"parameterization": "standard"})
    found = outputs_of(setup_of(text_file, **model, remat=remat))[0]
    np.testing.assert_allclose(found, outputs_of(standard, folded)[0], atol=1e-5)


@pytest.mark.parametrize("style", ["module", "remat", "scan", "parallel"])
@pytest.mark.sampled("scan", "parallel")
def test_the_branches_of_a_users_model_are_divided(style):
    deep = {"parameterization": "completep", "base_hparams": {"depth": 1}, "depth": 2}
    found, params, x = outputs_of(setup_of(**NET | deep, style=style))

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    layers = [params[name]["Dense_0"] for name in params if "Branch" in name]
    if style == "scan":
        stacked = params["turns"]["Branch_0"]["Dense_0"]
        layers = [{name: stack[i] for name, stack in stacked.items()} for i in range(2)]
    x, half = dense(params["first"], np.reshape(x, (1, -1))), len(layers) // 2
    for block in (layers[:half], layers[half:]):
        x = x + sum(jax.nn.gelu(dense(layer, x)) for layer in block) / 2
    np.testing.assert_allclose(found, dense(params["last"], x), atol=1e-4)


def test_heads_that_grow_get_a_warning(text_file):
    base = {"base_hparams": {"width": 16, "head_dim": 4}, "parameterization": "mup"}
    with pytest.warns(UserWarning, match="the size of attention's heads"):
        _ = setup_of(text_file, **LLAMA | base, width=32, num_layers=1).workload.scaling


def test_more_heads_than_the_single_one_of_the_base_get_no_warning(text_file):
    sizes = {"base_hparams": {"width": 8}, "width": 16, "num_layers": 1, "max_target_length": 4}
    assert not setup_of(text_file, **LLAMA | sizes).workload.scaling.doubts


def test_llama_suggests_a_base_only_where_one_is_needed():
    llama = {"model": "llama", "dataset": "text"}
    assert not hparams(**llama).base_hparams
    assert hparams(**llama, parameterization="mup").base_hparams.width == 256
    own = hparams(**llama, parameterization="mup", base_hparams={"width": 64})
    assert own.base_hparams.to_dict() == {"width": 64}


@pytest.mark.parametrize("style", ["damped_features", "damped_logits"])
def test_logits_that_the_model_scales_with_its_width_are_refused(tmp_path, style):
    with pytest.raises(bh.InputError, match=r"logits by 0\.125, but the base model by 0\.25\."):
        run(hparams(**NET, width=64, style=style), tmp_path, num_train_steps=1)
    assert not list(tmp_path.iterdir())
    assert not setup_of(**NET, width=64, style="module").workload.scaling.faults
