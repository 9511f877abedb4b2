"""Reads the JSON and YAML that users write, within limits on size and depth."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from benchharness.errors import InputError
from benchharness.formats.text import MAX_BYTES, read_text

PathLike = str | os.PathLike[str]

MAX_VALUES = 200_000
MAX_DEPTH = 50

_MAX_INTEGER_LENGTH = 400
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_USUAL_SLIPS = {
    "```": "Remove the code fence.",
    _NO_BREAK_SPACE: "Replace the no-break spaces with plain ones.",
    "\t": "Indent with spaces, not tabs.",
}
_JSON_SLIPS = {
    **dict.fromkeys(["//", "/*", "#"], "JSON has no comments, but YAML does."),
    **dict.fromkeys("'\u201c\u201d\u201e", 'Text needs straight double quotes (").'),
    **dict.fromkeys(["True", "False", "None"], "Write true, false and null."),
    **_USUAL_SLIPS,
}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Unlike in YAML 1.1, 010 is ten rather than eight, and a date stays text."""

    def integer(self, node: yaml.ScalarNode) -> int:
        if len(node.value) > _MAX_INTEGER_LENGTH:
            raise ValueError(f"the number in line {node.start_mark.line + 1} is too long")
        is_decimal = re.fullmatch(r"[-+]?[\d_]+", node.value)
        return int(node.value.replace("_", "")) if is_decimal else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)


def shipped_folder(name: str) -> Path:
    """The folder `hparams` or `experiments`: inside an installed package, else in the checkout."""
    package = Path(__file__).parents[1]
    installed = package / "shipped" / name
    return installed if installed.is_dir() else package.parent / name


def load_document(path: Path) -> Any:
    """Reads a file as YAML if its name says so, else as JSON."""
    parse = parse_yaml if path.suffix.lower() in (".yaml", ".yml") else parse_json
    if not (text := read_text(path)).strip():
        raise InputError(f"{path} is empty.")
    return parse(text, str(path))


def parse_json(text: str, source: str) -> Any:
    """Parses JSON; `source` names the file or flag in errors."""

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeated((key for key, _ in pairs), source)
        return dict(pairs)

    try:
        return _within_limits(json.loads(text, object_pairs_hook=to_dict), source)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20].strip()
        raise InputError(
            f"{source} is not valid JSON: {error.msg} at line {error.lineno}, "
            f"column {error.colno}, near {near!r}.{_json_advice(text, error.pos)}"
        ) from None
    except RecursionError:
        raise too_deep(source) from None
    except InputError:
        raise
    except ValueError as error:  # An integer of thousands of digits.
        raise InputError(f"{source} is not valid JSON: {error}.") from None


def _json_advice(text: str, position: int) -> str:
    rest = text[position:]
    # Python 3.13 points at the comma, and earlier ones at the bracket.
    from_comma = text[text.rfind(",", 0, position + 1) :]
    if rest.startswith((",", "]", "}")) and re.match(r",\s*[]}]", from_comma):
        return " Remove the comma after the last item."
    return next((f" {advice}" for slip, advice in _JSON_SLIPS.items() if rest.startswith(slip)), "")


def parse_yaml(text: str, source: str) -> Any:
    """Parses YAML without running code; `source` names the file in errors."""
    try:
        _check_yaml_events(text, source)
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        # Checked before construction, which copies aliased values for each merge key.
        _check_yaml_nodes(root, source)
        return loader.construct_document(root)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        if "maximum nesting depth" in str(error):  # libyaml looks ahead, and may see it first.
            raise too_deep(source) from None
        detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(
            f"{source} is not valid YAML: {detail:.500}.{_yaml_advice(text, error)}"
        ) from None
    except (LookupError, TypeError):
        raise InputError(f"{source} has a value that does not suit its !!tag.") from None


def _yaml_advice(text: str, error: Exception) -> str:
    """Looks for a common mistake in the line at fault and the line before it."""
    mark = getattr(error, "problem_mark", None)
    near = "".join(text.splitlines()[max(mark.line - 1, 0) : mark.line + 1]) if mark else ""
    if text.lstrip().startswith("```"):
        near = "```"
    return next((f" {advice}" for slip, advice in _USUAL_SLIPS.items() if slip in near), "")


def _check_yaml_events(text: str, source: str) -> None:
    """Checks the limits before nodes are built, which is slow and can overflow libyaml's stack."""
    depth = count = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        count += isinstance(event, yaml.NodeEvent)
        _check_limits(source, depth - 1, count)


def _check_yaml_nodes(root: yaml.Node, source: str) -> None:
    length = 0

    def children(node: yaml.Node) -> list[yaml.Node]:
        nonlocal length
        if isinstance(node, yaml.MappingNode):
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            place = f"{source}, from line {node.start_mark.line + 1},"
            _refuse_repeated(keys, place)
            if any(key.startswith(_NO_BREAK_SPACE) for key in keys):
                raise InputError(f"{place} is indented wrongly. {_USUAL_SLIPS[_NO_BREAK_SPACE]}")
            return [child for pair in node.value for child in pair]
        if isinstance(node, yaml.SequenceNode):
            return node.value
        length += len(node.value)
        if length > MAX_BYTES:
            raise InputError(f"{source} holds over {MAX_BYTES:,} characters, aliases included.")
        return []

    _walk(root, children, source)


def _within_limits(document: Any, source: str) -> Any:
    def children(value: Any) -> list[Any]:
        if isinstance(value, dict):
            return list(value.values())
        return value if isinstance(value, list) else []

    _walk(document, children, source)
    return document


def _walk(root: Any, children: Callable[[Any], list[Any]], source: str) -> None:
    pending, count = [(root, 0)], 1
    while pending:
        node, depth = pending.pop()
        found = children(node)
        count += len(found)
        _check_limits(source, depth, count)
        pending.extend((child, depth + 1) for child in found)


def _check_limits(source: str, depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(source)
    if count > MAX_VALUES:
        raise InputError(f"{source} holds more than {MAX_VALUES:,} values, aliases included.")


def _refuse_repeated(keys: Iterable[str], source: str) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise InputError(f"{source} has the key {key!r} twice.")
        seen.add(key)


def too_deep(source: str) -> InputError:
    return InputError(f"{source} is nested more than {MAX_DEPTH} levels deep.")
