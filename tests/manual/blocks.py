"""Finds the manual's pages, their fenced blocks, and the commands in those."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
_SUFFIXES = {"python": "py", "sh": "sh|sbatch", "yaml": "yaml", "json": "json", "csv": "csv"}


class Block(NamedTuple):
    language: str
    text: str
    file: str | None
    """The name under which the page tells its reader to save it."""


class Command(NamedTuple):
    environment: dict[str, str]
    words: list[str]


def name_of(page: Path) -> str:
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def blocks_of(page: Path) -> list[Block]:
    text = page.read_text("utf-8")
    blocks = []
    for found in re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        language, body = found.groups()
        paragraph = text[: found.start()].rstrip().rpartition("\n\n")[2]
        name = rf"([\w.-]+\.(?:{_SUFFIXES.get(language)}))"
        named = re.match(rf"# {name}\n", body) or re.search(f"`{name}`", paragraph)
        is_file = named and (language != "sh" or body.startswith("#!"))
        blocks.append(Block(language, body, named[1] if is_file else None))
    assert 2 * len(blocks) == text.count("```"), f"{page} has a fence that is not understood"
    return blocks


def commands_of(block: Block) -> list[Command]:
    commands = []
    for line in block.text.replace("\\\n", "").splitlines():
        words, environment = shlex.split(line, comments=True), {}
        while words and re.match(r"[A-Z_]+=", words[0]):
            key, _, value = words.pop(0).partition("=")
            environment[key] = value
        if words[:3] == ["python", "-m", "benchharness.main"]:
            words[:3] = "benchharness", "train"
        if words:
            commands.append(Command(environment, words))
    return commands
