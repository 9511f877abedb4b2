"""Reads the text, JSON and YAML that users write, however their editor saved it."""

import codecs
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from benchharness.errors import InputError

PathLike = str | os.PathLike[str]

MAX_BYTES = 4_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 50

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def shipped_folder(name: str) -> Path:
    """The folder `hparams` or `experiments`: inside an installed package, else in the checkout."""
    package = Path(__file__).parent
    installed = package / "shipped" / name
    return installed if installed.is_dir() else package.parent / name


def marked_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, if a byte-order mark says so."""
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS if start.startswith(mark)), None)


def read_text(path: Path, max_bytes: int | None = MAX_BYTES) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32 with a byte-order mark, or else Windows-1252."""
    try:
        with path.open("rb") as file:
            content = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if max_bytes is not None and len(content) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    marked = marked_encoding(content)
    for encoding in [marked] if marked else ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise InputError(f"{path} is not a text file in a known encoding. Save it as UTF-8.")


def load_document(path: Path) -> Any:
    """Reads a file as YAML if its name says so, else as JSON."""
    parse = parse_yaml if path.suffix.lower() in (".yaml", ".yml") else parse_json
    return parse(read_text(path), str(path))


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
            f"column {error.colno}, near {near!r}."
        ) from None
    except RecursionError:
        raise _too_deep(source) from None
    except InputError:
        raise
    except ValueError as error:  # An integer of thousands of digits.
        raise InputError(f"{source} is not valid JSON: {error}.") from None


def parse_yaml(text: str, source: str) -> Any:
    """Parses YAML without running code; `source` names the file in errors."""
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        # Before construction, where merge keys would multiply what aliases point to.
        _check_yaml_nodes(root, source)
        return loader.construct_document(root)
    except RecursionError:
        raise _too_deep(source) from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{source} is not valid YAML: {detail}") from None


def _check_yaml_nodes(root: yaml.Node, source: str) -> None:
    def children(node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            keys = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            _refuse_repeated(keys, f"{source}, from line {node.start_mark.line + 1},")
            return [child for pair in node.value for child in pair]
        return node.value if isinstance(node, yaml.SequenceNode) else []

    _walk(root, children, source)


def _within_limits(document: Any, source: str) -> Any:
    def children(value: Any) -> list[Any]:
        if isinstance(value, dict):
            return list(value.values())
        return value if isinstance(value, list) else []

    _walk(document, children, source)
    return document


def _walk(root: Any, children: Any, source: str) -> None:
    pending, count = [(root, 0)], 1
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(source)
        found = children(node)
        count += len(found)
        if count > MAX_VALUES:
            raise InputError(f"{source} holds more than {MAX_VALUES:,} values, aliases included.")
        pending.extend((child, depth + 1) for child in found)


def _refuse_repeated(keys: Iterable[str], source: str) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise InputError(f"{source} has the key {key!r} twice.")
        seen.add(key)


def _too_deep(source: str) -> InputError:
    return InputError(f"{source} is nested more than {MAX_DEPTH} levels deep.")
