"""Sharded checkpoints: written in the background, killed, damaged, and opened on other layouts."""

import dataclasses
import json
import shutil
import signal

import numpy as np
import pytest

import benchharness as bh
from benchharness.storage import shards
from benchharness.storage.checkpoints import read_checkpoint
from tests.runtime.test_many_devices import arguments, assert_close, two_processes
from tests.support import PLUGINS, assert_same_trial, command, hparams, rows, run, virtual_devices

FOUR = virtual_devices(4)
OPTIONS = {"num_train_steps": 20, "eval_frequency": 5, "eval_batch_size": 7}


def sharded(param_shards="all"):
    return hparams(
        model="noisy_net",
        dataset="noisy_stream",
        batch_size=20,
        optimizer="adam",
        ema_decay=0.9,
        param_shards=param_shards,
    )


def exit_codes(results):
    return [result.returncode for result in results]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    result = command(*arguments(sharded(), folder), env=FOUR)
    assert result.returncode == 0, result.stderr
    return folder / "1"


@pytest.mark.parametrize("seed", range(5))
def test_arrays_are_put_together_from_any_pieces(tmp_path, seed):
    rng = np.random.default_rng(seed)
    arrays, pieces = {}, []
    for number, dtype in enumerate(("float32", "bfloat16", "int32", "bool")):
        shape = tuple(rng.integers(1, 7, number).tolist())
        whole = arrays[f"/a/{number}"] = np.array(rng.normal(size=shape) * 9).astype(dtype)
        blocks = [tuple((0, size) for size in shape)]
        for axis, size in enumerate(shape):
            cut = int(rng.integers(0, size))
            halves = [(0, cut), (cut, size)][not cut :]
            blocks = [(*b[:axis], half, *b[axis + 1 :]) for b in blocks for half in halves]
        for block in blocks:
            values = np.array(whole[tuple(slice(*ends) for ends in block)])
            pieces.append(shards.Piece(f"/a/{number}", shape, block, values))
    shards.write_pieces(tmp_path, pieces)
    found = shards.read_arrays(tmp_path, 1, None)
    assert found.keys() == arrays.keys()
    for path, array in arrays.items():
        np.testing.assert_array_equal(found[path], array, strict=True)


def test_pieces_that_do_not_cover_their_array_are_refused(tmp_path):
    half = shards.Piece("/a", (4, 6), ((0, 2), (0, 6)), np.ones((2, 6)))
    other = shards.Piece("/a", (4, 6), ((2, 4), (0, 6)), np.ones((2, 6)))
    transposed = [dataclasses.replace(piece, shape=(6, 4)) for piece in (half, other)]
    for name, pieces in {"twice": [half, half], "transposed": transposed}.items():
        shards.write_pieces(tmp_path / name, pieces)
        with pytest.raises(ValueError, match="pieces of /a are missing"):
            shards.read_arrays(tmp_path / name, 1, None)


@pytest.mark.slow
def test_kills_during_a_save_lose_nothing(tmp_path, unbroken):
    flags = arguments(sharded(), tmp_path)
    for moment, newest in (("pieces 10", 5), ("save 15", 10)):
        result = command(*flags, env=FOUR | {"STOP_AT": f"SIGKILL {moment}"})
        assert result.returncode == -signal.SIGKILL, result.stderr
        assert list(tmp_path.glob("1/*/.staging/new/process_0"))
        assert bh.load_checkpoint(tmp_path / "1")["global_step"] == newest
    result = command(*flags, env=FOUR)
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stderr
    assert_same_trial(tmp_path / "1", unbroken)
    assert not list(tmp_path.rglob(".staging"))


@pytest.mark.slow
def test_training_goes_on_while_a_save_is_held_up(tmp_path, unbroken):
    """The plugin lets the save of step 10 begin only once step 15 has been reported."""
    flags = *arguments(sharded(), tmp_path), f"--plugin={PLUGINS / 'held_save.py'}"
    result = command(*flags, "--checkpoint_frequency_secs=1000", env=FOUR | {"HOLD": "1"})
    assert result.returncode == 0, result.stderr
    held, expected = (
        read_checkpoint(t / "checkpoints/ckpt_10") for t in (tmp_path / "1", unbroken)
    )
    for path, array in expected.arrays.items():
        np.testing.assert_array_equal(held.arrays[path], array, err_msg=path)


def rewound(trial, folder):
    """A copy of the finished trial whose only checkpoint is that of step 10."""
    copy = shutil.copytree(trial, folder / "1", ignore=shutil.ignore_patterns("latest"))
    metadata = json.loads((copy / "meta_data.json").read_text())
    metadata |= {"status": "incomplete", "stop_reason": None}
    (copy / "meta_data.json").write_text(json.dumps(metadata))
    return copy


@pytest.mark.slow
def test_it_resumes_on_one_device(tmp_path, unbroken):
    trial = rewound(unbroken, tmp_path)
    with pytest.warns(UserWarning, match="other devices and param_shards"):
        assert len(run(sharded(1), trial, **OPTIONS)) == 2
    assert_close(trial, unbroken)


@pytest.mark.exhaustive
def test_a_trial_moves_through_every_kind_of_layout(tmp_path, unbroken):
    def stopped(step):
        return {"STOP_AT": f"SIGTERM training {step}"}

    assert command(*arguments(sharded(1), tmp_path), env=stopped(3)).returncode == 143
    assert command(*arguments(sharded(2), tmp_path), env=FOUR | stopped(7)).returncode == 143
    both = two_processes(arguments(sharded(), tmp_path), {"STOP_AT": "SIGTERM evaluation 15"})
    assert exit_codes(both) == [143, 143]
    assert command(*arguments(sharded(4), tmp_path), env=FOUR).returncode == 0
    assert_close(tmp_path / "1", unbroken)
    result = command("eval", tmp_path / "1", f"--plugin={PLUGINS / 'noisy.py'}")
    expected = float(rows(unbroken)[-1]["valid/ce_loss"])
    assert json.loads(result.stdout)["valid/ce_loss"] == pytest.approx(expected, rel=2e-4)


@pytest.mark.exhaustive
def test_two_processes_survive_a_kill_in_a_save_and_damage_that_only_one_sees(tmp_path):
    assert exit_codes(two_processes(arguments(sharded(), tmp_path / "unbroken"))) == [0, 0]
    flags, trial = arguments(sharded(), tmp_path / "broken"), tmp_path / "broken" / "1"
    killed = two_processes(flags, {"STOP_AT": "SIGKILL pieces 20"})
    assert exit_codes(killed) == [1, -signal.SIGKILL]
    assert bh.load_checkpoint(trial)["global_step"] == 15

    index = trial / "latest/ckpt_15/process_1.json"
    pieces = json.loads(index.read_text())
    for piece in pieces.values():  # The second half of each sharded array, and nothing else.
        assert 2 * np.prod(np.diff(piece["block"])) == np.prod(piece["shape"])
    pieces["piece_0"]["checksum"] += 1
    index.write_text(json.dumps(pieces))
    first, second = two_processes(flags)
    assert exit_codes([first, second]) == [0, 0]
    assert "ckpt_15 is damaged: the checksum of" in second.stderr
    assert "process 1 found the checkpoint" in first.stderr
    assert_same_trial(trial, tmp_path / "unbroken" / "1")


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["flipped", "no index", "short index", "no folder", "progress"])
def test_damage_is_found(tmp_path, unbroken, damage):
    path = shutil.copytree(unbroken / "latest/ckpt_20", tmp_path / "ckpt_20")
    index = path / "process_0.json"
    if damage == "flipped":
        for file in path.glob("process_0/**/d/*"):
            content = bytearray(file.read_bytes())
            content[len(content) // 2] ^= 1
            file.write_bytes(content)
    elif damage == "no index":
        index.unlink()
    elif damage == "short index":
        index.write_text(json.dumps(dict(list(json.loads(index.read_text()).items())[:-1])))
    elif damage == "no folder":
        shutil.rmtree(path / "process_0")
    else:
        progress = path / "progress.json"
        progress.write_text(
            progress.read_text().replace('"reported_step": 20', '"reported_step": 2')
        )
    with pytest.raises(bh.InputError, match="ckpt_20 is damaged"):
        bh.load_checkpoint(path)


@pytest.mark.exhaustive
def test_a_full_disk_in_one_process_stops_both_and_keeps_what_was_saved(tmp_path):
    flags = *arguments(sharded(), tmp_path), f"--plugin={PLUGINS / 'held_save.py'}"
    first, second = two_processes([*flags, "--checkpoint_steps=1"], {"FULL_FROM_SAVE": "3"})
    assert exit_codes([first, second]) == [1, 1]
    assert "No space left on device" in second.stderr
    assert "process 1 could not write" in first.stderr
    assert bh.load_checkpoint(tmp_path / "1")["global_step"] == 5
