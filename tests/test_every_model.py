"""Every registered model on the one trainer, with Shampoo and with curvature."""

import jax
import numpy as np
import pytest

import benchharness as bh
from benchharness.hyperparameters.building import recipe_names
from benchharness.hyperparameters.config import read_config
from benchharness.params.names import roles_from_names
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from tests.datasets.written_data import write, write_idx_folder
from tests.datasets.written_pairs import TINY_TRANSLATION, write_aligned
from tests.datasets.written_recordings import TINY, write_fastmri, write_librispeech
from tests.datasets.written_workloads import as_text, click_rows, molecule_rows
from tests.support import assert_same_trial, built_in_names, hparams, run

ONE_BLOCK = {"stage_depths": [1], "dropout_rate": 0.1}
ATTENTION = {"emb_dim": 8, "num_heads": 2, "num_layers": 1, "dropout_rate": 0.1}
SMALL = {
    "autoencoder": {"dataset": "mnist_autoencoder", "hid_sizes": [8]},
    "densenet": {"dataset": "fake", "input_shape": [16, 16, 3], "growth_rate": 4, **ONE_BLOCK},
    "dlrm": {
        "dataset": "criteo1tb",
        "embed_dim": 4,
        "mlp_bottom_dims": [8],
        "mlp_top_dims": [8, 1],
        "vocab_sizes": [4] * 26,
    },
    "encoder_decoder": TINY_TRANSLATION,
    "fully_connected": {},
    "gnn": {
        "dataset": "molecules",
        "latent_dim": 8,
        "hidden_dims": [8],
        "num_message_passing_steps": 1,
    },
    "llama": {
        "dataset": "text",
        "width": 8,
        "head_dim": 4,
        "num_layers": 1,
        "mlp_dim": 8,
        "max_target_length": 8,
    },
    "nf_resnet": {"num_filters": 2, **ONE_BLOCK},
    "nfnet": {"group_width": 8, **ONE_BLOCK},
    "nqm": {"dataset": "nqm_noise", "input_shape": [8]},
    "resnet": {"num_layers": 18, "num_filters": 8, "stem": "small", **ONE_BLOCK},
    "simple_cnn": {"num_filters": [8], "kernel_sizes": [3]},
    "transformer": {
        "dataset": "text",
        "qkv_dim": 8,
        "mlp_dim": 8,
        "max_target_length": 8,
        **ATTENTION,
    },
    "vit": {"variant": "Ti/4", **ATTENTION},
    "wide_resnet": {"blocks_per_group": 1, "channel_multiplier": 1},
    **TINY,
}
LOSS_COLUMNS = ("ce_loss", "ctc_loss", "entropy", "squared_error", "pixel_absolute_error")
BUILT_IN = built_in_names(bh.registry.models)


def data_for(dataset, folder):
    if write_folder := {"librispeech": write_librispeech, "fastmri": write_fastmri}.get(dataset):
        return write_folder(folder / "data")
    if dataset == "aligned_text":
        return write_aligned(folder / "data")
    if dataset == "mnist_autoencoder":
        pair = (
            np.random.default_rng(0).integers(0, 60, (60, 28, 28), np.uint8),
            np.zeros(60, np.uint8),
        )
        return write_idx_folder(folder, pair, pair)
    content = {
        "criteo1tb": as_text(click_rows(), "\t"),
        "molecules": as_text(molecule_rows()),
        "text": "to be or not to be, " * 30,
    }
    return write(folder / "data", content[dataset].encode()) if dataset in content else None


VARIANTS = [
    ("vit", {"pool_type": "tok", "posemb": "learn", "rep_size": 4}),
    ("resnet", {"se_ratio": 0.5, "block_type": "pre_activation", "num_layers": 50}),
    ("transformer", {"positions": "rotary", "normalizer": "rms_norm", "num_heads": 1}),
    ("fully_connected", {"hid_sizes": []}),
    ("fully_connected", {"hid_sizes": [1, 1]}),
]


@pytest.mark.parametrize(
    ("model", "more"), [*((name, {}) for name in BUILT_IN), *VARIANTS], ids=str
)
@pytest.mark.sampled(*(f"{name}-{{}}" for name in BUILT_IN))
def test_the_traced_roles_of_a_built_in_model_agree_with_its_names(tmp_path, model, more):
    config = read_config(hparams(model=model, **SMALL[model] | more))
    options = RunOptions(data_dir=data_for(config.dataset.name, tmp_path))
    workload = TrialSetup.for_training(config, options).workload
    params, _ = jax.eval_shape(workload.network.init, jax.random.key(0), workload.abstract_inputs)
    roles, from_names = workload.model_roles, roles_from_names(params)

    def treatment(tensor):
        layout = tensor.is_kernel and (tensor.factors, tensor.role == "head")
        return layout, tensor.layer_shape

    assert roles.unclear == []
    for path, traced in roles.traced.items():
        named = from_names[path]
        assert treatment(traced) == treatment(named), path
        if named.role in ("bias", "scale", "embedding"):
            assert traced.role == named.role, path
        assert traced.bias_of == (
            named.bias_of if named.bias_of in roles.traced else traced.bias_of
        )
        assert model == "nqm" or traced.bias_of in (None, named.bias_of), path


@pytest.mark.slow
@pytest.mark.parametrize("model", BUILT_IN)
@pytest.mark.sampled("nqm")
def test_a_model_trains_with_shampoo_resumes_exactly_and_has_curvature(tmp_path, model):
    shampoo = {
        "block_size": 32,
        "graft_type": "rmsprop",
        "beta2": 1,
        "start_preconditioning_step": 1,
    }
    shampoo |= {"preconditioning_compute_steps": 5, "skip_preconditioning_dim_size_gt": 64}
    algorithm = {"optimizer": "distributed_shampoo", "opt_hparams": shampoo, "batch_size": 16}
    rate = 0.03 if model == "resnet" else 0.003
    hps = hparams(model=model, lr_hparams={"base_lr": rate}, **algorithm, **SMALL[model])
    data_dir = data_for(hps.dataset, tmp_path)
    options = {"num_train_steps": 30, "eval_steps": [0, 7], "data_dir": data_dir}
    first, *_, last = run(hps, tmp_path / "unbroken", **options)
    loss = next(key for key in last if key.endswith(LOSS_COLUMNS))
    assert last[loss] < first[loss]

    for report in bh.train(hps, tmp_path / "broken", **options):
        if report["global_step"] == 7:
            break
    assert len(run(hps, tmp_path / "broken", **options)) == 1
    assert_same_trial(tmp_path / "broken", tmp_path / "unbroken")

    config = {"num_lanczos_steps": 8, "num_batches": 1, "eval_hess_grad_overlap": False}
    (row,) = bh.eval_checkpoints(tmp_path / "broken", config).to_dict("records")
    assert row["min_eig_hess"] < row["max_eig_hess"] > 0
    if model == "nqm":
        assert (row["min_eig_hess"], row["max_eig_hess"]) == pytest.approx((1 / 8, 1), rel=1e-4)
    if model == "transformer":
        assert last["valid/num_examples"] == 600 // 10 - 1


@pytest.mark.parametrize("model", BUILT_IN)
def test_a_model_refuses_data_that_does_not_suit_it(tmp_path, model):
    dataset = "digits" if model in ("llama", "transformer", "autoencoder", "nqm") else "text"
    hps = hparams(model=model, dataset=dataset)
    with pytest.raises(bh.InputError, match=f"the model {model} (takes|needs) .* but this dataset"):
        run(hps, tmp_path / "trial", data_dir=data_for(dataset, tmp_path))
    assert not (tmp_path / "trial").exists()


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_builds(name):
    assert bh.build_hparams(hparam_file=name).model in BUILT_IN


@pytest.mark.slow
@pytest.mark.exhaustive
def test_dlrm_learns_the_real_clicks(tmp_path, real_data):
    options = {"num_train_steps": 40, "data_dir": real_data / "criteo_sample.csv"}
    reports = run(bh.build_hparams(hparam_file="dlrm_criteo"), tmp_path, **options)
    assert reports[-1]["train_cost"] < 0.5 * reports[0]["train_cost"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_gnn_ranks_real_molecules_twice_as_well_as_chance(tmp_path, real_data):
    hps, path = bh.build_hparams(hparam_file="gnn_molecules"), real_data / "tox21.csv"
    with pytest.warns(UserWarning, match="of the 8042 molecules"):
        (report,) = run(hps, tmp_path, num_train_steps=300, eval_frequency=300, data_dir=path)
    share = np.nanmean(
        np.genfromtxt(path, delimiter=",", usecols=range(12), comments=None), 0
    ).mean()
    assert report["test/average_precision"] > 2 * share
