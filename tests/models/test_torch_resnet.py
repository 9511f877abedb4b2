import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import benchharness as bh
from tests import support

pytestmark = pytest.mark.slow


def torchvision_resnet18(width=2, classes=10):
    """Random tensors with the names and shapes of torchvision's state dict."""
    shapes = {
        "conv1.weight": (width, 3, 7, 7),
        "fc.weight": (classes, 8 * width),
        "fc.bias": classes,
    }
    norms, before = {"bn1": width}, width
    for stage, block in np.ndindex(4, 2):
        name, after = f"layer{stage + 1}.{block}", width * 2**stage
        shapes[f"{name}.conv1.weight"] = after, before, 3, 3
        shapes[f"{name}.conv2.weight"] = after, after, 3, 3
        norms |= {f"{name}.bn1": after, f"{name}.bn2": after}
        if after != before:
            shapes[f"{name}.downsample.0.weight"] = after, before, 1, 1
            norms[f"{name}.downsample.1"] = after
        before = after
    for name, channels in norms.items():
        parts = "weight", "bias", "running_mean", "running_var"
        shapes |= {f"{name}.{part}": channels for part in parts} | {
            f"{name}.num_batches_tracked": ()
        }
    rng = np.random.default_rng(0)
    return {name: np.asarray(rng.random(shape) / 4, np.float32) for name, shape in shapes.items()}


def imported(tmp_path, tensors, **overrides):
    save_file(tensors, tmp_path / "model.safetensors")
    sizes = {"num_layers": 18, "num_filters": 2, "input_shape": [8, 8, 3]}
    hps = support.hparams(**(overrides or {"model": "resnet", **sizes}), dataset="fake")
    options = {"num_train_steps": 0, "eval_num_batches": 0, "eval_train_num_batches": 0}
    support.run(
        hps, tmp_path / "1", external_checkpoint_path=tmp_path / "model.safetensors", **options
    )
    return bh.load_checkpoint(tmp_path / "1")


@pytest.mark.parametrize(("prefix", "dtype"), [("", np.float32), ("module.", ml_dtypes.bfloat16)])
def test_tensors_land_in_their_layers_with_channels_last(tmp_path, prefix, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in torchvision_resnet18().items()}
    loaded = imported(tmp_path, {prefix + name: tensor for name, tensor in tensors.items()})
    kernel = loaded["params"]["stage2_block1"]["conv1"]["kernel"]
    assert kernel[0, 2, 1, 3] == tensors["layer2.0.conv1.weight"][3, 1, 0, 2]
    np.testing.assert_array_equal(loaded["params"]["head"]["kernel"], tensors["fc.weight"].T)
    variance = loaded["batch_stats"]["stage3_block1"]["projection_norm"]["var"]
    np.testing.assert_array_equal(variance, tensors["layer3.0.downsample.1.running_var"])


def test_a_head_for_other_classes_starts_from_zero_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="1000 classes and the dataset has 10"):
        head = imported(tmp_path, torchvision_resnet18(classes=1000))["params"]["head"]
    np.testing.assert_array_equal(head["kernel"], np.zeros((16, 10)))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("layer4.1.bn2.running_var", None, "has no tensor layer4.1.bn2.running_var"),
        ("fc.bias", None, "has no tensor fc.bias"),
        (
            "fc.weight",
            np.zeros((10, 3)),
            r"fc.weight of .* \(10, 3\), but the model needs \(10, 16",
        ),
        ("conv1.weight", np.zeros((2, 3, 3, 3)), r"conv1.weight of .*needs \(2, 3, 7, 7\)"),
        ("layer1.2.conv1.weight", np.zeros(1), "layer1.2.conv1.weight, which the model lacks"),
        ("bn1.bias", np.full(2, np.nan), "bn1.bias of .* holds NaN"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_and_nothing_is_written(
    tmp_path, name, tensor, message
):
    tensors = {k: v for k, v in (torchvision_resnet18() | {name: tensor}).items() if v is not None}
    with pytest.raises(bh.InputError, match=message):
        imported(tmp_path, tensors)
    assert not (tmp_path / "1").exists()


def test_another_model_or_kind_of_file_is_refused(tmp_path):
    with pytest.raises(bh.InputError, match="only be imported into the model resnet"):
        imported(tmp_path, torchvision_resnet18(), model="fully_connected")
    (tmp_path / "model.pth").write_bytes(b"PK\x03\x04" + b"\xff" * 99)
    with pytest.raises(bh.InputError, match="as a safetensors file"):
        support.run(
            support.hparams(), tmp_path / "1", external_checkpoint_path=tmp_path / "model.pth"
        )


@pytest.mark.exhaustive
def test_timms_resnet_18_scores_as_it_does_in_pytorch(real_data, tmp_path):
    weights = os.environ.get("BENCHHARNESS_TEST_RESNET18")
    if not weights:
        pytest.skip("set BENCHHARNESS_TEST_RESNET18 to timm/resnet18.a1_in1k's model.safetensors")
    (report,) = support.run(
        support.hparams(model="resnet", dataset="imagenet", num_layers=18, batch_size=20),
        tmp_path,
        data_dir=real_data / "imagenet_sample",
        external_checkpoint_path=weights,
        num_train_steps=0,
    )
    assert report["valid/num_examples"] == 100
    assert report["valid/error_rate"] == pytest.approx(0.15, abs=0.0201)
    assert report["valid/ce_loss"] == pytest.approx(0.696, abs=0.03)
