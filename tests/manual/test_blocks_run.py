"""Follows each page from top to bottom in an empty folder, as its reader would."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from benchharness.cli import app
from tests.manual.blocks import PAGES, blocks_of, commands_of, name_of
from tests.manual.inputs import write_inputs
from tests.manual.shrinking import flags_in, small_command, small_study
from tests.support import command, forked

# A command or study that matches one of these is only parsed, by test_blocks_parse.py.
OUT_OF_REACH = {
    "a cluster": r"/nfs/|\$SLURM|--ray_address|--coordinator_address|--distributed|=slurm",
    "a GPU's compiler": r"--device=",
    "a network": r"\b(?!sqlite)\w+://|--download",
    "large data": r"[= ]/data/|algoperf\.yaml|runs/algoperf",
    "nanoGPT's checkout": r"train_shakespeare_char",
    "minutes, which its own test spends": r"benchharness selftest",
}
CHEAP = (
    *("how-to/extending", "how-to/own-optimizer", "reference/hparams", "reference/initializers"),
    *("reference/optimizers", "reference/roles", "reference/statistics", "reference/trials"),
)


def is_in_reach(text):
    return not re.search("|".join(OUT_OF_REACH.values()), text)


def run_command(words, capsys, environment=None):
    """Returns what it printed."""
    if words[0] == "sweep":
        words = ["sweep", small_study(words[1]), *words[2:]]
    elif "runs/quickstart" in words and not Path("runs/quickstart").exists():
        run_command(["sweep", "quickstart"], capsys)
    words = small_command(words)
    if environment or words[0] in ("compare", "sweep"):
        result = command(*words, env=environment)
        assert result.returncode == 0, (words, result.stderr)
        return result.stdout
    assert app.run(words) == 0, (words, capsys.readouterr().err)
    return capsys.readouterr().out


def run_shell(block, capsys):
    for environment, (program, *words) in commands_of(block):
        if program == "benchharness" and is_in_reach(" ".join([program, *words])):
            printed = run_command(words, capsys, environment)
            if words[0] == "train" and "plugin" in flags_in(words):
                assert json.loads(printed)["test/error_rate"] < 0.15, words


def run_alone(block, capsys):
    """A block that no command of its page uses."""
    if block.language == "python":
        Path("block.py").write_text(block.text)
        result = forked("block.py")
        assert result.returncode == 0, result.stderr
    elif block.language == "json":
        run_command(["train", f"--hparam_overrides={block.text}", "--num_train_steps=2"], capsys)
    elif block.language == "yaml" and "algorithms:" in block.text and is_in_reach(block.text):
        name = f"study_{len(list(Path().glob('study_*')))}.yaml"
        Path(name).write_text(block.text)
        run_command(["sweep", name], capsys)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=name_of)
@pytest.mark.sampled(*CHEAP)
def test_a_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # Activated.
    blocks = blocks_of(page)
    commands = "".join(block.text for block in blocks if block.language == "sh")
    for block in blocks:
        if block.file:
            Path(block.file).write_text(block.text)
        write_inputs(block.text, tmp_path)
        if block.language == "sh" and not block.file:
            run_shell(block, capsys)
        elif not (block.file and block.file in commands):
            run_alone(block, capsys)
