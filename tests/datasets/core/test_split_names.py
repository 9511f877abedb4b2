"""Text, click logs and image folders all follow one rule."""

import numpy as np
import pytest

import benchharness as bh
from benchharness.cli.app import run
from tests.datasets.written_data import encode, load, photograph, read_all, write
from tests.datasets.written_workloads import as_text, click_rows

HELD_OUT = dict.fromkeys(["eval", "Evaluation", "holdout", "held-out", "DevSet"], "valid")
HELD_OUT |= dict.fromkeys(["development", "wiki_validate_003", "myVal"], "valid")
HELD_OUT |= dict.fromkeys(["testing", "testset", "seg_test", "newstest2014"], "test")


def texts(folder, *names, **hparams):
    """Each file repeats its own letter. Gives the letters in each split."""
    for letter, name in zip(b"abcdef", names, strict=False):
        write(folder / name, bytes([letter]) * 33)
    splits = load("text", folder, max_target_length=1, **hparams).splits
    return {name: bytes(np.unique(read_all(s)["targets"]).tolist()) for name, s in splits.items()}


def images(root, *folders, count=6):
    for folder in folders:
        for n in range(count):
            write(root / folder / f"{n}.jpg", encode(photograph(n)))
    return root


@pytest.mark.parametrize(("name", "split"), HELD_OUT.items())
def test_every_reader_holds_out_the_same_names(tmp_path, name, split):
    found = texts(tmp_path / "text", "train.txt", f"{name}.txt")
    assert (found["train"], found[split]) == (b"a", b"b")
    write(tmp_path / "clicks" / "train.csv", as_text(click_rows(60)).encode())
    write(tmp_path / "clicks" / f"{name}.csv", as_text(click_rows(17)).encode())
    assert len(load("criteo1tb", tmp_path / "clicks").splits[split]) == 17
    images(tmp_path / "images", "seg_train/ant", "seg_train/bee", "seg_train/cat", f"{name}/cat")
    assert (
        read_all(load("image_folder", tmp_path / "images").splits[split])["targets"].tolist()
        == [2] * 6
    )


def test_titles_are_training_text(tmp_path):
    titles = "The Testament", "devils", "Medieval Contest", "Child Development", "latest"
    assert texts(tmp_path, *(f"{t}.txt" for t in titles), "val.txt") == {
        "train": b"abcde",
        "valid": b"f",
    }


def test_eval_is_the_test_split_beside_dev(tmp_path):
    assert texts(tmp_path, "train.txt", "dev.txt", "eval.txt") == {
        "train": b"a",
        "valid": b"b",
        "test": b"c",
    }


@pytest.mark.parametrize("names", [["trainval"], ["test_train"], ["val", "test", "eval"]])
def test_an_ambiguous_name_is_refused(tmp_path, names):
    with pytest.raises(bh.InputError, match=f"{names[-1]}.txt.*Rename it"):
        texts(tmp_path, "train.txt", *(f"{name}.txt" for name in names))


def test_an_archive_unpacked_into_its_own_name_is_read(tmp_path):
    images(
        tmp_path,
        "seg_pred/seg_pred",
        *(f"{s}/{s}/{c}" for s in ("seg_train", "seg_test") for c in "ab"),
    )
    with pytest.warns(UserWarning, match="seg_pred is not used"):
        dataset = load("image_folder", tmp_path)
    assert (dataset.spec.num_outputs, dataset.spec.test_size) == (2, 12)


def test_a_class_that_is_named_only_as_a_split_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="test is a class, not a split"):
        assert load("image_folder", images(tmp_path, "cat", "dog", "test")).spec.num_outputs == 3


def test_a_held_out_file_of_another_kind_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match=r"valid\.jsonl is not read"):
        texts(tmp_path, "train.txt", "valid.jsonl")


@pytest.mark.parametrize(
    ("dataset", "names"),
    [
        ("text", ["spare.txt", "train.txt"]),
        ("text", ["spare.txt", "train.jsonl"]),
        ("text", ["spare.bin", "web_train_0.bin"]),
        ("criteo1tb", ["spare.txt", "train.txt"]),
        ("aligned_text", ["spare.de", "spare.en", "train.de", "train.en"]),
    ],
)
def test_an_unnamed_file_beside_one_that_is_named_for_training_is_refused(tmp_path, dataset, names):
    for name in names:
        (tmp_path / name).write_text("some words\n" * 50)
    with pytest.raises(bh.InputError, match=f"{names[0]} would be trained on"):
        load(dataset, tmp_path)


def test_a_readme_beside_named_text_is_not_read(tmp_path):
    for name in ("train.txt", "README.txt"):
        (tmp_path / name).write_text("some words\n" * 50)
    assert load("text", tmp_path).origin == "train: train.txt; valid: a tenth of train"


def test_classes_may_have_the_words_of_splits(tmp_path):
    images(tmp_path, "bullet_train/images", "cat/images", "test_tube", "train")
    assert load("image_folder", tmp_path).spec.num_outputs == 4


@pytest.mark.parametrize(
    "folders",
    [
        ["train", "test"],
        ["cat/train", "cat/test", "dog/train", "dog/test"],
        ["pets/cat", "pets/dog", "pets_test/cat", "pets_test/dog"],
        ["cat", "dog", "my_test/cat", "my_test/dog"],
        ["cat", "dog", "cat_test", "dog_test"],
    ],
)
def test_splits_do_not_become_classes(tmp_path, folders):
    with pytest.raises(bh.InputError, match="Arrange the images as train/CLASS/"):
        load("image_folder", images(tmp_path, *folders))


def test_a_trial_says_which_files_went_where(tmp_path, capsys):
    images(tmp_path / "data", "train/a", "train/b", "eval/a")
    flags = ["--dataset=image_folder", f"--data_dir={tmp_path / 'data'}", "--num_train_steps=0"]
    flags += ['--hparam_overrides={"image_size": 4, "hid_sizes": [2], "batch_size": 4}']
    assert run(["train", *flags, f"--experiment_dir={tmp_path / 'out'}"]) == 0
    assert "train: train; valid: eval; test: a tenth of train\n" in capsys.readouterr().err
