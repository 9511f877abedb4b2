"""The examples of docs/extending.md, as written."""

import json
import re
import shlex

import pytest

from benchharness.cli import app
from tests.support import ROOT

PAGE = (ROOT / "docs" / "extending.md").read_text()
EXAMPLES = re.findall(r"```python\n# (\w+\.py)\n(.*?)```\n\n```sh\n(.*?)\n```", PAGE, re.DOTALL)


def test_every_example_is_found():
    assert len(EXAMPLES) == PAGE.count("```python") == 5


@pytest.mark.parametrize(("name", "source", "line"), EXAMPLES, ids=[name for name, *_ in EXAMPLES])
def test_an_example_is_short_and_trains(tmp_path, monkeypatch, capsys, name, source, line):
    assert sum(bool(text.strip()) for text in source.splitlines()) < 20
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(source)
    assert app.run(shlex.split(line)[1:]) == 0, capsys.readouterr().err
    assert json.loads(capsys.readouterr().out)["test/error_rate"] < 0.15
