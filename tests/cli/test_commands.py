import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import benchharness as bh
from benchharness.cli.app import COMMANDS, run
from benchharness.cli.terminal import TerminalMonitor
from tests.support import assert_same_trial, command, python, rows


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_results_go_to_stdout_and_one_line_a_report_to_stderr(tmp_path, capsys):
    assert run(["train", "--num_train_steps", "40", "--eval_frequency=10", "--worker_id=3"]) == 0
    stdout, stderr = capsys.readouterr()
    (trial,) = tmp_path.glob("runs/*/3")
    last = json.loads(stdout)
    assert (tmp_path / last["trial_dir"], last["global_step"]) == (trial, 40)
    devices, started, *reports = stderr.splitlines()
    assert devices.startswith("devices: 1 x CPU")
    assert last["trial_dir"] in started
    assert len(reports) == 4


def test_eval_repeats_the_reported_metrics(capsys):
    flags = ["--num_train_steps=20", "--checkpoint_steps=10", "--eval_batch_size=50"]
    run(["train", "--experiment_dir=a", "--eval_frequency=10", "--eval_num_batches=2", *flags])
    for row, step in zip(rows("a/1"), (["--step=10"], []), strict=True):
        capsys.readouterr()
        assert run(["eval", "a/1", *step]) == 0
        expected = {k: float(v) for k, v in row.items() if "/" in k or k == "global_step"}
        assert json.loads(capsys.readouterr().out) == expected
    assert run(["eval", "a/1", "--step=5"]) == 2
    assert "no checkpoint at step 5, only at [10, 20]" in capsys.readouterr().err
    assert run(["eval", "a"]) == 2
    assert "Did you mean a/1" in capsys.readouterr().err


def test_a_dry_run_prints_the_hparams_and_writes_nothing(tmp_path, capsys):
    assert run(["train", "--dry_run", "--model=simple_cnn", "--alsologtostderr"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads(bh.build_hparams(model="simple_cnn").to_json())
    assert not list(tmp_path.iterdir())


def test_list_shows_names_and_hparams(capsys):
    assert run(["list"]) == run(["list", "optimizers", "adam"]) == 0
    output = capsys.readouterr().out
    assert all(f"{kind}:" in output for kind in bh.registry.__all__)
    assert "beta2 = 0.999" in output


def test_a_trial_stopped_in_a_new_folder_says_how_to_resume_it(tmp_path, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TerminalMonitor, "show", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert run(["train", "--num_train_steps=20"]) == 128 + signal.SIGTERM
    flag = capsys.readouterr().err.split()[-1].rstrip(".")
    assert run(["train", "--num_train_steps=20", f"{flag}/1"]) == 2
    assert "is a trial's own directory" in capsys.readouterr().err
    assert run(["train", "--num_train_steps=20", flag]) == 0
    assert "from step 2\n" in capsys.readouterr().err


def test_divergence_exits_3(capsys):
    assert run(["train", '--hparam_overrides={"lr_hparams.base_lr": 1e30}']) == 3
    assert "diverged at step 2" in capsys.readouterr().err


STOPPING = "--early_stopping_mode=less --early_stopping_target_value=0.1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--modle=x", "Did you mean --model?"),
        ("--trainer=standard", "one trainer"),
        ("--batch_size=64", """--hparam_overrides='{"batch_size": ...}'"""),
        ("--learning_rate=1", '{"lr_hparams.base_lr": ...}'),
        ("--dataset=digit", "Did you mean digits?"),
        ("stray", "'stray' is not expected"),
        ("--num_train_steps=ten", "--num_train_steps must be a whole number"),
        ("--num_train_steps=-1", "num_train_steps must be from 0"),
        ("--eval_frequency=0", "eval_frequency must be above 0"),
        ("--checkpoint_steps=1,x", "checkpoint_steps[1] must be a whole number"),
        ("--checkpoint_steps=2000", "run ends at step 1000"),
        ("--hparam_overrides={'a':1}", "--hparam_overrides is not valid JSON"),
        ("--hparam_file=nothing.json", "neither a file nor a recipe"),
        ('--hparam_overrides={"layer_rescale_factors":{"/Dense1/kernel":2}}', "/Dense_1/kernel?"),
        ('--hparam_overrides={"kernel_scales":[1]}', "kernel_scales needs 3 values"),
        ('--hparam_overrides={"num_epochs":1e9}', "Use fewer epochs"),
        ('--hparam_overrides={"train_size":5000}', "there are 1197"),
        (
            '--dataset=fake --model=simple_cnn --hparam_overrides={"input_shape":[5]}',
            "takes images",
        ),
        (STOPPING, "early stopping needs early_stopping_target_name"),
        (f"{STOPPING} --early_stopping_target_name=valid/error", "Did you mean valid/error_rate?"),
        (
            f"{STOPPING} --early_stopping_target_name=valid/error_rate --eval_num_batches=0",
            "is in no report",
        ),
        ("--external_checkpoint_path=ckpt_7", "ckpt_7 does not exist"),
        ("--dataset=mnist --data_dir=nowhere", "nowhere"),
        ('--callback_configs=[{"name":"x"}]', "needs a callback_name"),
        ('--training_metrics_config={"enable_norms":true}', "Did you mean enable_"),
        ("--experiment_dir=/dev/null/runs", "/dev/null is not a directory"),
        ("--num_processes=2 --experiment_dir=a", "coordinator_address"),
    ],
)
def test_bad_input_exits_2_names_its_cause_and_writes_nothing(tmp_path, capsys, flags, message):
    assert run(["train", *flags.split()]) == 2
    stdout, stderr = capsys.readouterr()
    [error] = [line for line in stderr.splitlines() if not line.startswith("devices: ")]
    assert stdout == ""
    assert message in error
    assert not list(tmp_path.iterdir())


def imported(result):
    lines = (line for line in result.stderr.splitlines() if line.startswith("import time:"))
    return {line.rpartition("|")[2].strip().split(".")[0] for line in lines}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_imports_nothing_heavy(name):
    result = python("-X", "importtime", "-m", "benchharness", name, "--help")
    assert result.stdout.startswith(f"usage: benchharness {name}")
    assert not imported(result) & {"jax", "numpy", "pandas", "tensorflow"}


@pytest.mark.slow
def test_the_digits_run_imports_nothing_that_it_does_not_need():
    result = python("-X", "importtime", "-m", "benchharness.main")
    assert json.loads(result.stdout)["test/error_rate"] < 0.06
    assert "jax" in imported(result)
    assert not imported(result) & {"tensorflow", "tensorflow_datasets", "grain", "pandas", "ray"}


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_ctrl_c_saves():
    ours, theirs = pty.openpty()
    flags = ["--experiment_dir=a", "--num_train_steps=999999999"]
    arguments = [sys.executable, "-m", "benchharness.main", *flags]
    with subprocess.Popen(arguments, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        try:
            shown = b""
            while shown.count(b"/999999999") < 5:
                shown += os.read(ours, 1000)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
            os.close(ours)
    assert "━" in shown.decode(errors="ignore")
    assert bh.load_checkpoint("a/1")["global_step"] > 0


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_failed_save_is_named_and_loses_nothing():
    flags = ["train", "--eval_frequency=10", "--num_train_steps=20"]
    run([*flags, "--experiment_dir=unbroken"])
    run([*flags, "--experiment_dir=a", "--num_train_steps=10"])
    limited = "import resource as r, benchharness.cli.app as app\n"
    limited += "r.setrlimit(r.RLIMIT_FSIZE, (5000, 5000)); app.main()"
    result = python("-Bc", limited, *flags, "--experiment_dir=a")
    assert result.returncode == 1, result.stderr
    assert "error: cannot save a/1/latest/ckpt_20" in result.stderr
    assert "Traceback" not in result.stderr
    assert command(*flags, "--experiment_dir=a").returncode == 0
    assert_same_trial("a/1", "unbroken/1")


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ("--test_num_batches=2 --eval_num_batches=3", (24, 16)),
        ("--test_num_batches=0 --eval_num_batches=1", (8, None)),
        ("--eval_num_batches=3", (24, 24)),
    ],
)
def test_test_num_batches_limits_the_test_split_alone(tmp_path, capsys, flags, counts):
    train = ["train", f"--experiment_dir={tmp_path}", "--num_train_steps=0", "--eval_batch_size=8"]
    for arguments in ([*train, *flags.split()], ["eval", str(tmp_path / "1")]):
        assert run(arguments) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["valid/num_examples"], report.get("test/num_examples")) == counts


@pytest.mark.slow
def test_a_command_prints_each_warning_once(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import warnings\n"
        "for text in ('first', 'second', 'first'):\n"
        "    with warnings.catch_warnings():\n"
        "        warnings.warn(text)\n"
    )
    lines = command("list", "optimizers", "--plugin=noisy.py").stderr.splitlines()
    assert [line for line in lines if "warning" in line] == ["warning: first", "warning: second"]
