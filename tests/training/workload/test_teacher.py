import shutil

import numpy as np
import pytest
from scipy import special

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from benchharness.hyperparameters.config import read_config
from benchharness.training.saved_trial import evaluate_checkpoint
from benchharness.training.step.batches import read_batch
from benchharness.training.step.objective import Objective
from benchharness.training.workload.dataset_loading import load_dataset
from benchharness.training.workload.description import Workload
from tests import support

pytestmark = pytest.mark.slow


def train(folder, steps, **overrides):
    hps = support.hparams(**{"hid_sizes": [32]} | overrides)
    return support.run(hps, folder, num_train_steps=steps, eval_frequency=max(steps, 1))[-1]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher") / "1"
    train(folder, 300)
    return folder


def test_the_objective_is_the_cross_entropy_against_the_teachers_probabilities(teacher):
    config = read_config(support.hparams(teacher_checkpoint=str(teacher)))
    workload = Workload.of(config, load_dataset(config, Location()))
    batch = workload.prepare(read_batch(workload, 0, 0))
    first, second = bh.load_checkpoint(teacher)["params"].values()
    hidden = np.maximum(batch["inputs"].reshape(128, -1) @ first["kernel"] + first["bias"], 0)
    soft = special.softmax(hidden @ second["kernel"] + second["bias"], axis=1)
    outputs = np.random.default_rng(0).normal(size=(128, 10)).astype(np.float32)
    expected = -(soft * special.log_softmax(outputs, axis=1)).sum(1).mean()
    assert Objective(workload, config.training).of_outputs(outputs, batch) == pytest.approx(
        expected, rel=1e-5
    )


def test_a_student_is_as_good_as_its_teacher_and_is_evaluated_without_it(teacher, tmp_path):
    path = tmp_path / "teacher"
    student = {"teacher_checkpoint": str(path), "quantization.weight_bits": 4, "rng_seed": 1}
    train(path, 0)
    assert train(tmp_path / "misled", 300, **student)["valid/error_rate"] > 0.6
    shutil.rmtree(path)
    shutil.copytree(teacher, path)
    report = train(tmp_path / "taught", 300, **student)
    assert report["valid/error_rate"] < 0.07
    shutil.rmtree(path)
    assert evaluate_checkpoint(tmp_path / "taught")["valid/ce_loss"] == report["valid/ce_loss"]


def test_a_missing_or_unfit_teacher_is_refused_before_anything_is_written(teacher, tmp_path):
    with pytest.raises(bh.InputError, match=r"teacher_checkpoint.*does not exist"):
        train(tmp_path / "1", 5, teacher_checkpoint=str(tmp_path / "nobody"))
    with pytest.raises(bh.InputError, match=r"Dense_0/kernel has the shape \(64, 32\)"):
        train(tmp_path / "1", 5, teacher_checkpoint=str(teacher), dataset="fake")
    assert not list(tmp_path.iterdir())


def test_a_student_does_not_resume_with_another_teacher(tmp_path):
    student = {"teacher_checkpoint": str(tmp_path / "teacher")}
    train(tmp_path / "teacher", 0)
    train(tmp_path / "student", 0, **student)
    train(tmp_path / "teacher", 5)
    with pytest.raises(bh.InputError, match="teacher_checkpoint holds other weights"):
        train(tmp_path / "student", 5, **student)
