import pytest

import benchharness as bh
from tests.analysis.support import plan, trial, write_init2winit_trial, write_study, write_trial
from tests.support import ROOT


def test_rows_carry_their_trials_hparams(tmp_path):
    write_trial(tmp_path / "10", *trial(0.1 + 0.2), {"hid_sizes": [4], "opt_hparams": {"b": 0.9}})
    write_trial(tmp_path / "2", *trial(3, 2), {"hid_sizes": [8, 8], "opt_hparams": {}})
    table = bh.load_measurements(tmp_path, tmp_path / "2")
    assert list(table["valid/loss"]) == [3, 2, 0.1 + 0.2]
    assert list(table["opt_hparams.b"].fillna(0)) == [0, 0, 0.9]
    assert table.groupby("hid_sizes").global_step.max().to_dict() == {(4,): 10, (8, 8): 20}


def test_unfinished_trials_give_their_whole_rows(tmp_path):
    for name in "abc":
        write_trial(tmp_path / name, *trial(3, 2, status="incomplete"), {})
    with (tmp_path / "a" / "measurements.csv").open("ab") as file:
        file.write(b"30,30.0,1.2\0\0")
    (tmp_path / "b" / "measurements.csv").unlink()
    (tmp_path / "c" / "measurements.csv").write_text("global_st")
    table = bh.load_measurements(tmp_path)
    assert (list(table.global_step), set(table.status)) == ([10, 20], {"incomplete"})
    assert bh.load_measurements(tmp_path / "b").empty


def test_of_init2winits_repeated_steps_the_last_counts(tmp_path):
    write_init2winit_trial(tmp_path / "1", 0.25)
    table = bh.load_measurements(tmp_path)
    assert dict(zip(table.global_step, table["valid/error_rate"], strict=True)) == {
        100: 0.4,
        200: 0.25,
    }
    assert set(table["lr_hparams.base_lr"]) == {0.25}
    alone = (tmp_path / "1" / "measurements.csv").rename(tmp_path / "copy.csv")
    assert list(bh.load_measurements(alone).status) == ["unknown"] * 2


def test_a_studys_rows_say_what_they_are_for(tmp_path):
    write_study(tmp_path, plan(seeds=3), lambda *_: trial(1))
    counts = bh.load_measurements(tmp_path).groupby(["workload", "algorithm", "phase"]).size()
    assert counts["w", "b"].to_dict() == {"retest": 3, "tune": 2}


def test_a_link_to_a_parent_is_followed_once(tmp_path):
    write_trial(tmp_path / "1", *trial(1), {})
    (tmp_path / "again").symlink_to(tmp_path)
    assert len(bh.load_measurements(tmp_path)) == 1


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("study.json", '{"format_version": 4}', "Upgrade benchharness"),
        ("study.json", '{"format_version": 1', "study.json is damaged"),
        ("trials/w/a/p0-0/hparams.json", "[", "hparams.json is damaged"),
        ("trials/w/a/p0-0/measurements.csv", "global_step,valid/loss\n1,x\n", "line 2"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, content, message):
    with pytest.raises(bh.InputError, match="there is no trial"):
        bh.load_measurements(tmp_path)
    write_study(tmp_path, plan(), lambda *_: trial(1))
    (tmp_path / file).write_text(content)
    with pytest.raises(bh.InputError, match=message):
        bh.load_measurements(tmp_path)


def test_the_questions_in_the_manual_get_the_right_answers(tmp_path, monkeypatch):
    def outcome(algorithm, point, seed):
        metadata, reports = trial(0.5, 0.04 - 0.02 * point, 0.1 - 0.02 * point)
        about = {"optimizer": ord(algorithm), "lr_hparams.base_lr": point}
        return metadata, reports.assign(**{"valid/error_rate": reports["valid/loss"]}, **about)

    write_study(tmp_path / "runs" / "quickstart", plan(), outcome)
    monkeypatch.chdir(tmp_path)
    manual, answers = (ROOT / "docs/reference/analysis.md").read_text("utf-8"), {}
    exec(manual.split("```python")[1].split("```")[0], answers)
    assert list(answers["best"]["lr_hparams.base_lr"]) == [1, 1]
    assert {*answers["peaks"].global_step, *answers["reached"].global_step} == {20}
    assert list(answers["curves"]["a"]) == pytest.approx([0.5, 0.02, 0.08])


def test_a_study_file_in_place_of_its_directory_is_explained(tmp_path):
    (tmp_path / "mine.yaml").write_text("num_trials: 3\n")
    with pytest.raises(bh.InputError, match="Name the experiment's directory"):
        bh.load_measurements(tmp_path / "mine.yaml")
