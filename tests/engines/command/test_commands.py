"""Studies of commands that are not PyTorch, and commands that misbehave."""

import json
import re
import signal
import sys
import zipfile

import pandas as pd
import pytest
import yaml

import benchharness as bh
from benchharness.cli import app
from benchharness.errors import InputError
from tests.engines.command.support import PYTHON, one_trial, running_in, wait_until, write
from tests.support import finish, start_python

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_plots")]

BOWL = """
    echo "$5" >> calls
    awk -v steps="$1" -v seed="$2" -v lr="$3" -v pace="$4" 'BEGIN {
        srand(seed % 100000); noise = rand() / 1000; height = 1 + (log(lr / 0.003) / 20) ^ 2
        for (s = steps / 4; s <= steps; s += steps / 4)
            printf "step %d loss %.6f\\n", s, height / sqrt(s * pace) + noise
    }'
    while [ -e hold ] && [ "$(wc -l < calls)" -gt 3 ]; do setsid sleep 600 & sleep 600; done
"""
SPACE = {"lr": {"min": 1e-4, "max": 1e-1, "scaling": "log"}}
ONCE = {"num_studies": 1, "num_seeds": 2}
REPORT = 'echo \'{"step": 10, "valid/loss": 1}\''


def bowl_study(folder, workload=(), **changes):
    write(folder / "bowl.sh", BOWL)
    own = {
        "command": "sh bowl.sh {num_train_steps} {seed} {lr} {pace} {trial_dir}",
        "read": {"valid/loss": r"step (?P<step>\d+) loss (\S+)"},
        "num_train_steps": 100,
    }
    algorithms = {
        name: {"hparam_overrides": {"pace": pace}, "search_space": SPACE}
        for name, pace in [("slow", 1), ("fast", 2)]
    }
    own = {key: value for key, value in (own | dict(workload)).items() if value is not None}
    study = {"workloads": {"w": own}, "algorithms": algorithms, "num_trials": 2, **ONCE} | changes
    return write(folder / "study.yaml", yaml.safe_dump(study, sort_keys=False))


def calls(folder):
    return (folder / "calls").read_text().split() if (folder / "calls").exists() else []


def test_a_command_in_awk_gets_its_true_speed_up_and_no_reader_runs_it(tmp_path):
    budgets = {"num_train_steps": None, "budgets": [100], "baseline_budgets": [200]}
    bh.run_study(bowl_study(tmp_path, budgets, num_trials=4), tmp_path / "out")
    speedups = pd.read_csv(tmp_path / "out/speedups.csv").set_index("algorithm")
    assert speedups.loc["fast", "speedup"] == pytest.approx(2, rel=0.03)
    before = calls(tmp_path)
    assert (
        app.run(["report", str(tmp_path / "out")])
        == app.run(["export", str(tmp_path / "out")])
        == 0
    )
    assert calls(tmp_path) == before
    assert "out/study_source/bowl.sh" in zipfile.ZipFile(tmp_path / "out.zip").namelist()


def test_follow_ups_and_budgets_in_data_work_for_a_command(tmp_path):
    fast = {"hparam_overrides": {"pace": 2}, "ablations": {"idle": {"pace": 1}}}
    workload = {"num_train_steps": None, "budgets": ["800 examples"]}
    workload |= {"hparam_overrides": {"batch_size": 8}}
    workload |= {"command": "sh bowl.sh {num_train_steps} {seed} {lr} {pace} {batch_size}"}
    algorithms = {"fast": fast | {"search_space": SPACE}}
    file = bowl_study(tmp_path, workload, algorithms=algorithms)
    assert (
        app.run(["sweep", str(file), f"--experiment_dir={tmp_path / 'out'}", "--sensitivity"]) == 0
    )
    [difference] = pd.read_csv(tmp_path / "out/ablations.csv").difference
    assert difference == pytest.approx(100**-0.5 - 200**-0.5, rel=0.03)
    assert pd.read_csv(tmp_path / "out/sensitivity.csv")["mean"].nunique() == 5
    assert len(calls(tmp_path)) == 2 * 4 + 4 * 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
@pytest.mark.sampled("kill")
def test_a_killed_study_leaves_no_process_and_reruns_only_what_was_in_flight(tmp_path, number):
    (folder := tmp_path / "work").mkdir()
    study, out = bowl_study(folder), tmp_path / "out"
    (folder / "hold").touch()
    sweep = ("-m", "benchharness", "sweep", study, f"--experiment_dir={out}")
    harness = start_python(*sweep, env={"CUDA_VISIBLE_DEVICES": "0"})
    try:
        wait_until(lambda: sum(p["cmdline"][:1] == ["sleep"] for p in running_in(folder)) == 2)
    finally:
        harness.send_signal(number)
    assert finish(harness).returncode in (-number, 128 + number)
    wait_until(lambda: not running_in(folder), 10)
    (folder / "hold").unlink()
    before = calls(folder)
    assert app.run(list(map(str, sweep[2:]))) == 0
    assert len(before) == 4 and set(calls(folder)[4:]) & set(before) == {before[-1]}


def test_trials_run_side_by_side_each_on_its_own_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    meet = 'touch "gpu$CUDA_VISIBLE_DEVICES"; until [ -e gpu3 -a -e gpu5 ]; do sleep 0.02; done'
    command = ["sh", "-c", f"{meet}; echo step 100 loss {{seed}}.{{pace}}; : {{lr}}"]
    study = bowl_study(tmp_path, {"command": command, "timeout_secs": 20})
    assert bh.run_study(study, tmp_path / "out")["num_runs"].tolist() == [2, 2]
    placements = (tmp_path / "out").rglob("placement.json")
    assert {json.loads(file.read_text())["gpus"] for file in placements} == {"3", "5"}


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"command": "sh bowl.sh {lr} {pace} {sead}"}, r"\{sead\}.*Did you mean seed"),
        ({"command": "sh bowl.sh {lr}"}, "pace does not reach the command"),
        ({"command": "X=1 sh {lr} {pace}"}, "no program.*`env`"),
        ({"command": "sh 'open"}, "cannot be split"),
        ({"command": []}, "a program and its arguments"),
        ({"read": {"valid/loss": r"loss \S+"}}, "one group"),
        ({"read": {"valid/loss": "("}}, "no regular expression"),
        ({"target": {"metric": "other_loss"}}, "other_loss is in no report"),
        ({"num_train_steps": None}, "num_train_steps is missing"),
        ({"workdir": "nowhere"}, "not a folder"),
        ({"depends_on": "nothing.bin"}, "does not exist"),
        ({"steps_per_epoch": 10}, "go together"),
        ({"command": "sh {lr} {pace}", "num_train_steps": None, "budgets": [8]}, "runs at budgets"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(tmp_path, workload, message):
    with pytest.raises(InputError, match=message):
        bh.run_study(bowl_study(tmp_path, workload), tmp_path / "out")
    assert not calls(tmp_path)


@pytest.mark.parametrize("name", ["soap", "optax.lion", "moun"])
def test_an_optimizer_that_a_script_cannot_run_is_refused_with_those_that_it_can(tmp_path, name):
    study = bowl_study(tmp_path, {"command": "sh bowl.sh"}, algorithms=["adamw", name])
    with pytest.raises(InputError, match=r"adamw, muon, a class of torch\.optim"):
        bh.run_study(study, tmp_path / "out")


def test_a_command_without_pytorch_gets_no_verdict_about_an_optimizer_in_its_label(tmp_path):
    workload = {"command": "sh bowl.sh 100 1 0.1 1 x"}
    study = bowl_study(tmp_path, workload, algorithms={"muon": {"search_space": "none"}})
    with pytest.raises(InputError, match="never built an optimizer"):
        bh.run_study(study, tmp_path / "out")


@pytest.mark.parametrize("executor", ["local", "ray"])
@pytest.mark.sampled("local")
def test_no_metric_is_an_error_after_the_first_trial(tmp_path, monkeypatch, executor):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" * (executor == "local"))
    study = bowl_study(tmp_path, {"read": {"valid/loss": r"val loss (\S+)"}})
    with pytest.raises(InputError, match=r"printed no valid/loss(.|\n)*step 100 loss"):
        bh.run_study(study, tmp_path / "out", executor=executor)
    assert len(calls(tmp_path)) <= (1 if executor == "local" else 2)


@pytest.mark.exhaustive
def test_ray_gives_the_same_study(tmp_path):
    study = bowl_study(tmp_path)
    here, there = (bh.run_study(study, tmp_path / own, executor=own) for own in ("local", "ray"))
    assert here["mean"].tolist() == there["mean"].tolist()


@pytest.mark.exhaustive
def test_scales_vary_and_pruning_work_together(tmp_path):
    workload = {
        "command": "sh bowl.sh {num_train_steps} {seed} {lr} {pace} {size}-{layers:d}-{batch_size}",
        "scales": {"small": {"size": 1}, "large": {"size": 2}},
        "vary": {"batch_size": [8]},
    }
    space = SPACE | {"layers": {"min": 1, "max": 3}}
    algorithms = {"a": {"hparam_overrides": {"pace": 1}, "search_space": space}}
    study = bowl_study(tmp_path, workload, algorithms=algorithms, prune=True, num_trials=16)
    bh.run_study(study, tmp_path / "out")
    assert set(calls(tmp_path)) == {f"{size}-{n}-8" for size in (1, 2) for n in (1, 2, 3)}
    assert set(pd.read_csv(tmp_path / "out/trials.csv")["status"]) <= {"done", "pruned"}


def test_a_command_that_ignores_its_seed_gets_no_interval(tmp_path):
    study = bowl_study(tmp_path, {"command": "sh bowl.sh 100 7 {lr} {pace} x"}, num_trials=1)
    summary = bh.run_study(study, tmp_path / "out")
    [row] = pd.read_csv(tmp_path / "out/comparisons.csv").to_dict("records")
    assert "same results with different seeds" in row["withheld"] and pd.isna(row["ci_low"])
    assert summary["ci_low"].isna().all()


def test_a_study_refuses_to_go_on_with_other_code_or_data(tmp_path):
    data = write(tmp_path / "data/a.txt", "1")
    study = bowl_study(tmp_path, {"depends_on": "data"}, num_trials=1)
    bh.run_study(study, tmp_path / "out", phase="tune")
    for file, kind in [(data, "other data"), (tmp_path / "bowl.sh", "code changed")]:
        before = file.read_text()
        file.write_text(f"{before}\n")
        with pytest.raises(InputError, match=kind):
            bh.run_study(study, tmp_path / "out")
        file.write_text(before)
    bh.run_study(study, tmp_path / "out", phase="tune")
    assert len(calls(tmp_path)) == 2


def test_no_shell_runs_a_command_and_a_value_stays_one_argument(tmp_path):
    script = """
        import json, os, sys
        print(json.dumps([sys.argv[1:3], json.load(open(sys.argv[3])), os.listdir(sys.argv[4])]))
        print('{"valid/loss": 1}')
    """
    write(tmp_path / "show.py", script)
    write(tmp_path / "trial/output/stale.ckpt", "")
    text, command = (
        "a b; touch $HOME/* '",
        f"{PYTHON} show.py {{x}} '>' {{hparams_file}} {{trial_dir}}",
    )
    one_trial(tmp_path, {"x": text, "m.y": 2}, seed=5, command=command)
    shown = json.loads((tmp_path / "trial/command.log").read_text().splitlines()[0])
    assert shown == [[text, ">"], {"x": text, "m": {"y": 2}, "rng_seed": 5}, []]


LEAVES = "(setsid sh -c 'trap \"\" TERM; sleep 600' &); sleep 600 &"


@pytest.mark.parametrize(
    ("script", "keys", "status", "cause"),
    [
        (f"{REPORT}; echo out of memory >&2; exit 3", {}, "crashed", "code 3(.|\n)*out of memory"),
        ("kill -SEGV $$", {}, "crashed", "SIGSEGV"),
        (
            f"{LEAVES} echo waiting; sleep 600",
            {"timeout_secs": 1},
            "crashed",
            "timeout_secs(.|\n)*waiting",
        ),
        ("sleep 600", {"max_train_secs": 0.3}, "crashed", "max_train_secs"),
        (f"{REPORT}; sleep 600", {"max_train_secs": 1.5}, "done", ""),
        (f"sleep 600 & {REPORT}", {}, "done", ""),
        ("echo '{\"train/loss\": NaN}'; sleep 600", {}, "diverged", ""),
        ("read line; printf '\\033[1m{\"valid/loss\": 1}\\033[0m'", {}, "done", ""),
    ],
    ids=["exit", "signal", "hang", "limit", "limit_after_report", "child", "nan", "stdin"],
)
def test_a_command_that_misbehaves_gets_a_clear_result(tmp_path, script, keys, status, cause):
    record = one_trial(tmp_path, command=["sh", "-c", script], **keys)
    assert record.status == status and not running_in(tmp_path)
    if cause:
        assert re.search(cause, (record.path / "crash.txt").read_text())


def test_a_flood_of_output_leaves_a_bounded_log_and_the_metric(tmp_path):
    flood = (
        "echo first; head -c 30000000 /dev/zero; head -c 100000 /dev/urandom; yes | head -n 200000"
    )
    record = one_trial(tmp_path, command=["sh", "-c", f"{flood}; {REPORT}"])
    log = (record.path / "command.log").read_bytes()
    assert record.last("valid/loss") == 1 and len(log) < 10_000_000
    assert log.startswith(b"first") and log.endswith(b"1}\n") and b"bytes left out" in log


def test_pruning_ends_the_command(tmp_path):
    command = ["sh", "-c", 'echo \'{"step": 2, "valid/loss": 1}\'; sleep 600']
    record = one_trial(tmp_path, should_stop=lambda row: row["global_step"] == 2, command=command)
    assert record.status == "incomplete" and len(record.reports) == 1 and not running_in(tmp_path)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('echo \'{"step": 3, "valid/loss": 1}\'', "from step 3, but num_train_steps is 10"),
        ('echo \'{"step": 30, "valid/loss": 1}\'', "reported step 30"),
        ("echo '{\"val_loss\": 1}'", "Did you mean val_loss"),
        (f"{REPORT} | tee $0", r"written\.txt changed(.|\n)*trial_dir"),
    ],
)
def test_a_trial_that_did_not_run_as_planned_ends_the_study(tmp_path, script, message):
    with pytest.raises(InputError, match=message):
        one_trial(tmp_path, command=["sh", "-c", script, "written.txt"])


def test_the_environments_own_start_up_still_runs_and_nothing_is_hidden(tmp_path, monkeypatch):
    write(tmp_path / "site/sitecustomize.py", "MINE = 4")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    script = """
        import sitecustomize, sys
        from benchharness import script
        assert not any("benchharness" in entry for entry in sys.path), sys.path
        script.report(10, valid_loss=sitecustomize.MINE)
    """
    bare = sys._base_executable
    assert (
        one_trial(tmp_path, command=[bare, write(tmp_path / "a.py", script)]).last("valid/loss")
        == 4
    )
