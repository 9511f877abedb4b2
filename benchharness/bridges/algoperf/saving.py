"""Saves a submission's state as arrays and JSON, and rebuilds it around a fresh one.

The fresh state, from `init_optimizer_state`, supplies the functions and classes. A checkpoint
never names anything to import, so opening one runs no code of its own.
"""

import collections
import enum
import re
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.errors import InputError

Structure = dict[str, Any]
"""JSON that describes one node of the state."""

_ROOT = "/optimizer_state/state"
_SCALARS = (type(None), bool, int, float, str)
_LIBRARIES = ("benchharness", "flax", "jax", "jaxlib", "numpy", "random")


class StateCodec:
    """Build it before any step, since a step may change `fresh` in place."""

    def __init__(self, fresh: Any, module: types.ModuleType) -> None:
        self._at_path = dict(_walk(fresh, _ROOT))
        self._of_type = {type(node).__qualname__: node for node in self._at_path.values()}
        self._classes = {c.__qualname__: c for c in vars(module).values() if isinstance(c, type)}
        self._classes |= {name: type(node) for name, node in self._of_type.items()}

    def forget_arrays(self) -> None:
        """Frees the fresh state. After this it can only encode."""
        nodes = self._at_path.items()
        self._at_path = {path: node for path, node in nodes if _kind(node) == "rebuilt"}
        self._of_type = {}

    def encode(self, state: Any) -> tuple[Structure, dict[str, np.ndarray]]:
        arrays: dict[str, np.ndarray] = {}
        return self._encode(state, _ROOT, arrays), arrays

    def decode(
        self, structure: Structure, arrays: Mapping[str, np.ndarray], path: str = _ROOT
    ) -> Any:
        kind = structure["kind"]
        if kind == "scalar":
            return structure["value"]
        if kind == "array":
            return _decode_array(structure, arrays.get(path))
        children = [self.decode(c, arrays, f"{path}/{name}") for name, c in structure["children"]]
        keys = [self.decode(key, {}) for key in structure.get("keys", ())]
        name, fresh = structure["type"], self._at_path.get(path)
        is_in_place = type(fresh).__qualname__ == name
        like: Any = fresh if is_in_place else self._of_type.get(name)
        if name in ("list", "tuple", "set"):
            return {"list": list, "tuple": tuple, "set": set}[name](children)
        if name == "deque":
            return collections.deque(children, structure["maxlen"])
        if kind == "dict" and (name == "dict" or like is not None):
            mapping = {} if name == "dict" else like.copy()
            mapping.clear()
            mapping.update(zip(keys, children, strict=True))
            return mapping
        if kind == "named_tuple" and name in self._classes:
            return tuple.__new__(self._classes[name], children)
        if kind == "object" and name in self._classes:
            # In place, since a rebuilt function may refer to it.
            made = fresh if is_in_place else object.__new__(self._classes[name])
            vars(made).clear()
            vars(made).update(zip(keys, children, strict=True))
            return made
        if kind == "pytree" and like is not None and _static_part(like) == structure["static"]:
            return jax.tree.unflatten(_one_level(like)[1], children)
        if kind == "generator" and is_in_place:
            like.bit_generator.state = children[0]
            return like
        if kind == "rebuilt" and is_in_place:
            return fresh
        raise InputError(
            f"the checkpoint cannot be restored: it has a {name} at {path}, and "
            "init_optimizer_state gives none like it to rebuild that from."
        )

    def _encode(self, node: Any, path: str, arrays: dict[str, np.ndarray]) -> Structure:
        kind = _kind(node)
        if kind == "scalar":
            return {"kind": kind, "value": node}
        if kind == "array":
            structure, array = _encode_array(node)
            arrays |= {path: array} if array.size else {}  # Orbax refuses empty arrays.
            return structure
        children = [(n, self._encode(c, f"{path}/{n}", arrays)) for n, c in _children(node)]
        structure = {"kind": kind, "type": type(node).__qualname__, "children": children}
        if kind in ("dict", "object"):
            keys = node if kind == "dict" else vars(node)
            structure["keys"] = [self._encode(key, path, {}) for key in keys]
        elif kind == "pytree":
            structure["static"] = _static_part(node)
        elif isinstance(node, collections.deque):
            structure["maxlen"] = node.maxlen
        elif kind == "rebuilt" and not (_is_stateless(node) and node == self._at_path.get(path)):
            warnings.warn(
                f"a checkpoint cannot hold the {type(node).__name__} at {path}, so a resumed trial "
                "would differ. Keep what changes in arrays, numbers, lists and dicts."
            )
        return structure


def _kind(node: Any) -> str:
    if type(node) in _SCALARS:
        return "scalar"
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return "array"
    if isinstance(node, dict):
        return "dict"
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return "named_tuple"
    if type(node) in (list, tuple, set, collections.deque):
        return "sequence"
    if isinstance(node, np.random.Generator):
        return "generator"
    if not jax.tree_util.all_leaves([node]):
        return "pytree"
    is_library = type(node).__module__.partition(".")[0] in (*_LIBRARIES, "builtins", "functools")
    has_fields = hasattr(node, "__dict__") and not isinstance(node, enum.Enum | type)
    return "object" if has_fields and not is_library else "rebuilt"


def _is_stateless(node: Any) -> bool:
    is_of_jax_or_ours = type(node).__module__.startswith(("jax", "benchharness"))
    return callable(node) or is_of_jax_or_ours or isinstance(node, enum.Enum | np.dtype)


def _children(node: Any) -> list[tuple[str, Any]]:
    pairs: list[tuple[Any, Any]] = []
    match _kind(node):
        case "dict":
            pairs = list(node.items())
        case "object":
            pairs = list(vars(node).items())
        case "named_tuple":
            pairs = list(zip(node._fields, tuple.__iter__(node), strict=True))
        case "sequence":
            pairs = list(enumerate(node))
        case "generator":
            pairs = [("state", node.bit_generator.state)]
        case "pytree":
            pairs = list(enumerate(_one_level(node)[0]))
    return [(_name(key), child) for key, child in pairs]


def _name(key: Any) -> str:
    """Differs for different keys, and is safe in a path."""
    text = key if isinstance(key, str) and key.isidentifier() else repr(key)
    return re.sub(r"\W", lambda match: f"-{ord(match[0]):x}-", text, flags=re.ASCII)


def _walk(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, node
    for name, child in _children(node):
        yield from _walk(child, f"{path}/{name}")


def _one_level(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def _static_part(node: Any) -> str:
    """What a registered tree node holds besides its children, without memory addresses."""
    return re.sub(r" at 0x[0-9a-f]+", "", str(_one_level(node)[1]))


def _encode_array(node: Any) -> tuple[Structure, np.ndarray]:
    structure: Structure = {"kind": "array", "form": "jax"}
    if not isinstance(node, jax.Array):
        structure["form"] = "numpy" if isinstance(node, np.ndarray) else "numpy_scalar"
    elif jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
        structure |= {"form": "key", "impl": str(jax.random.key_impl(node))}
        node = jax.random.key_data(node)
    elif node.weak_type and not node.ndim:  # It takes on the type of what it is combined with.
        structure["form"] = "weak"
    array = np.array(node, order="C")
    return structure | {"shape": array.shape, "dtype": array.dtype.name}, array


def _decode_array(structure: Structure, saved: np.ndarray | None) -> Any:
    array = (
        np.array(saved)
        if all(structure["shape"])
        else np.zeros(structure["shape"], structure["dtype"])
    )
    match structure["form"]:
        case "numpy":
            return array
        case "numpy_scalar":
            return array[()]
        case "key":
            return jax.random.wrap_key_data(jnp.array(array), impl=structure["impl"])
        case "weak":
            return jnp.asarray(array.item())
    return jnp.array(array)
