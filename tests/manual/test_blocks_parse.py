"""Every block of every page is well formed, including those that no test here can run."""

import dataclasses
import json
import re
import subprocess
import tomllib

import pytest
import yaml

import benchharness as bh
from benchharness.cli import shared_flags
from benchharness.cli.app import COMMANDS
from tests.manual.blocks import PAGES, Block, blocks_of, commands_of, name_of
from tests.support import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
READERS = {
    "python": lambda text: compile(text, "the block", "exec"),
    "yaml": yaml.safe_load,
    "json": json.loads,
    "toml": tomllib.loads,
}
OUTPUT = {"", "text", "csv"}


def parse_flags(name, *arguments):
    """By the command's own parser, which then builds the hparams in place of running."""

    def read(flags, *positional):
        given = flags.given(*(flag.name for flag in COMMANDS[name].flags))
        is_a_trial = "hparam_file" in given or name == "train"
        if is_a_trial and "plugin" not in given:  # A plugin's hparams are checked as it runs.
            shared_flags.hparams_from(flags)

    dataclasses.replace(COMMANDS[name], run=read)(arguments)


def check_command(words, files):
    match words:
        case ["benchharness", *arguments]:
            parse_flags(*arguments)
        case ["pip", "install", *requirements]:
            for extras in re.findall(r"\[(.*?)\]", " ".join(requirements)):
                assert set(extras.split(",")) <= set(EXTRAS)
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["python3", "-m", "venv", _] | [".", ".venv/bin/activate"] | ["export", *_]:
            pass  # They set up a shell, and name nothing of ours.
        case ["python" | "pytest", *arguments]:
            paths = [word for word in arguments if word.startswith(("tests", "benchmarks", "exp"))]
            assert paths and all((ROOT / path).exists() for path in paths)
        case ["sbatch" | "bash", script, *_]:  # tests/clusters runs these under Slurm.
            assert script in files
        case _:
            pytest.fail(f"no test knows the command {words}")


def check_block(block, files=()):
    if block.language in READERS:
        READERS[block.language](block.text)
    elif block.language != "sh":
        assert block.language in OUTPUT
    elif block.text.startswith("#!"):
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        for line in re.findall(r"benchharness (.*)", block.text.replace("\\\n", "")):
            name, *arguments = line.replace('"', "").split()
            parse_flags(name, *(a for a in arguments if a != "$@" or name == "sweep"))
    else:
        for command in commands_of(block):
            check_command(command.words, files)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=name_of)
def test_every_block_of_a_page_parses(page):
    blocks = blocks_of(page)
    for block in blocks:
        check_block(block, {block.file for block in blocks})


@pytest.mark.parametrize(
    "line",
    [
        "benchharness train --num_steps=5",
        "benchharness train --num_train_steps=many",
        "benchharness train --hparam_file=resnet50_tpu --hparam_overrides='{\"layers\": 18}'",
        "benchharness sweep",
        "pip install '.[text,video]'",
        "curl example.org",
    ],
)
def test_a_wrong_command_is_noticed(line):
    with pytest.raises((bh.InputError, AssertionError, pytest.fail.Exception)):
        check_block(Block("sh", line, None))
