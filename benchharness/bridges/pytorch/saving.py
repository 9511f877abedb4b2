"""Saves a PyTorch optimizer as arrays and JSON, and restores it into a newly built one.

It covers the `state_dict`, and also the other attributes of the optimizer and of its parameters,
where many classes keep counters and random generators. Nothing is pickled or imported. Code, such
as a function that the optimizer holds, is taken from the same place in the new optimizer.
"""

import collections
import enum
import json
import random
import re
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from benchharness.errors import InputError

PREFIX = "/optimizer_state/"
_STRUCTURE = PREFIX + "json"
_MISSING = object()
_LARGEST_COUNT = 2**20
_SEQUENCES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)
}
_DICTS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    "defaultdict": lambda: collections.defaultdict(dict),
}
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, list, set, dict)}
"""Those of a `defaultdict` that can be saved by name."""


def to_arrays(optimizers: list[Any], params: Sequence[torch.Tensor]) -> dict[str, np.ndarray]:
    """The arrays share memory with the optimizers, so save them before the next step."""
    writer = _Writer(optimizers, params)
    root = writer.write(optimizers, "optimizer")
    root["on_params"] = [[p.requires_grad, writer.write(vars(p), "param")] for p in params]
    structure = json.dumps(root)
    return writer.arrays | {_STRUCTURE: np.frombuffer(structure.encode(), np.uint8)}


def restore(
    optimizers: list[Any], params: Sequence[torch.Tensor], arrays: Mapping[str, np.ndarray]
) -> None:
    reader, root = _Reader(optimizers, params, arrays), json.loads(arrays[_STRUCTURE].tobytes())
    reader.read(root, optimizers)
    for param, (is_trained, node) in zip(params, root.get("on_params", ()), strict=False):
        reader.read(node, vars(param.requires_grad_(is_trained)))


def _own_classes(optimizers: Sequence[Any]) -> dict[str, type]:
    """Those that the optimizers' packages have defined, by a name that survives moving a plugin."""
    homes = {base.__module__ for one in optimizers for base in type(one).__mro__[:-1]}
    packages = tuple(
        {"torch.optim." if h.startswith("torch.") else h.split(".")[0] + "." for h in homes}
    )
    found = {_class_name(type(optimizer)): type(optimizer) for optimizer in optimizers}
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(packages):
            classes = (value for value in vars(module).values() if isinstance(value, type))
            found |= {_class_name(cls): cls for cls in classes if cls.__module__ == name}
    return found


def _is_helper(value: Any) -> bool:
    """An object of another package that may change, such as the optimizer inside a wrapper."""
    if isinstance(value, torch.nn.Module | types.SimpleNamespace):
        return True
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_fixed = is_standard or callable(value) or isinstance(value, enum.Enum)
    return hasattr(value, "__dict__") and not is_fixed


def _is_table_of_hooks(value: Any) -> bool:
    """PyTorch files hooks under numbers that differ in each instance."""
    items = value.items() if isinstance(value, collections.OrderedDict) else ()
    return bool(items) and all(type(key) is int and callable(hook) for key, hook in items)


def _class_name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[2]}:{cls.__qualname__}"


class _Writer:
    """Numbers each container and tensor, so that what is shared stays shared."""

    def __init__(self, optimizers: Sequence[Any], params: Sequence[torch.Tensor]) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._classes = set(_own_classes(optimizers).values())
        self._numbers = {id(param): number for number, param in enumerate(params)}
        self._param_ids = dict(self._numbers)
        self._storages: dict[int, int | str] = {
            param.untyped_storage().data_ptr(): number for number, param in enumerate(params)
        }
        self._memory = [
            range(param.data_ptr(), param.data_ptr() + param.nbytes) for param in params
        ]
        self._alive: list[Any] = []  # Or a temporary value's id could be used again.

    def write(self, value: Any, name: str) -> Any:
        if type(value) is int and value in self._param_ids:  # State is often kept by `id(param)`.
            return {"id_of": self._param_ids[value]}
        if type(value) is int and value > _LARGEST_COUNT:  # Or by the address of a view of it.
            for number, memory in enumerate(self._memory):
                if value in memory:
                    return {"address_in": number, "offset": value - memory.start}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._numbers:
            return {"same_as": self._numbers[id(value)]}
        number = self._numbers[id(value)] = len(self._numbers)
        self._alive.append(value)
        return {"number": number, "name": name, **self._content(value, name)}

    def _content(self, value: Any, name: str) -> dict[str, Any]:
        kind = type(value).__name__
        if isinstance(value, torch.Tensor):
            more = {"attributes": self.write(vars(value), name)} if vars(value) else {}
            return {"tensor": self._tensor(value, name), **more}
        if isinstance(value, np.ndarray | np.generic):
            tensor = self.write(torch.from_numpy(np.array(value)), name)
            return {"numpy": tensor, "is_scalar": isinstance(value, np.generic)}
        if isinstance(value, torch.dtype | torch.device):
            return {kind: str(value).removeprefix("torch.")}
        if _is_table_of_hooks(value):
            return {"rebuilt": kind}
        if isinstance(value, dict):
            items = [
                [self.write(key, name), self.write(item, key if isinstance(key, str) else name)]
                for key, item in value.items()
            ]
            if factory := getattr(value, "default_factory", None):
                is_named = factory in _FACTORIES.values()
                return {"kind": kind, "items": items, "factory": is_named and factory.__name__}
            return {"kind": kind, "items": items}
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            items = [self.write(item, name) for item in value]
            kind = kind if kind in (*_SEQUENCES, "deque") else _class_name(type(value))
            return {"kind": kind, "sequence": items, "maxlen": getattr(value, "maxlen", None)}
        if (state := _random_state(value)) is not None:
            return {"kind": kind, "random": self.write(state, name)}
        if type(value) in self._classes and isinstance(value, enum.Enum):
            return {"class": _class_name(type(value)), "member": value.name}
        if type(value) in self._classes and hasattr(value, "__dict__"):
            return {"class": _class_name(type(value)), "attributes": self.write(vars(value), name)}
        if _is_helper(value):
            return {"rebuilt": kind, "attributes": self.write(vars(value), name)}
        return {"rebuilt": kind}

    def _tensor(self, tensor: torch.Tensor, name: str) -> dict[str, Any]:
        """With its strides and the memory that it shares, since both affect later results."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages and storage.nbytes():
            path = f"{PREFIX}{len(self.arrays)}_{re.sub(r'[^0-9A-Za-z]+', '_', name)[:50]}"
            self._storages[storage.data_ptr()] = path
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).cpu()
            if tensor.dtype in (torch.float32, torch.float64) and tensor.nbytes == len(whole):
                whole = whole.view(tensor.dtype)
                whole = whole.reshape(tensor.shape) if tensor.is_contiguous() else whole
            self.arrays[path] = whole.numpy()
        return {
            "storage": self._storages[storage.data_ptr()] if storage.nbytes() else None,
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "on_cpu": tensor.is_cpu,
            "view": [tensor.storage_offset(), list(tensor.shape), list(tensor.stride())],
            "requires_grad": tensor.requires_grad,
        }


def _random_state(value: Any) -> Any:
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.get_state() if isinstance(value, torch.Generator | np.random.RandomState) else None


class _Reader:
    def __init__(
        self,
        optimizers: Sequence[Any],
        params: Sequence[torch.Tensor],
        arrays: Mapping[str, np.ndarray],
    ) -> None:
        self._classes = _own_classes(optimizers)
        self._arrays, self._device = arrays, params[0].device
        self._values: dict[int, Any] = dict(enumerate(params))
        self._storages: dict[Any, Any] = {i: p.untyped_storage() for i, p in enumerate(params)}

    def read(self, node: Any, fresh: Any = _MISSING) -> Any:
        """`fresh` is what the newly built optimizer has in the same place."""
        if not isinstance(node, dict):
            return node
        if "id_of" in node:
            return id(self._values[node["id_of"]])
        if "address_in" in node:
            return self._values[node["address_in"]].data_ptr() + node["offset"]
        if "same_as" in node:
            return self._values[node["same_as"]]
        self._values[node["number"]] = value = self._value(node, fresh)
        return value

    def _value(self, node: dict[str, Any], fresh: Any) -> Any:
        match node:
            case {"tensor": description}:
                tensor = self._values[node["number"]] = self._tensor(**description)
                self.read(node.get("attributes"), vars(tensor))
                return tensor
            case {"numpy": tensor, "is_scalar": is_scalar}:
                array = self.read(tensor).numpy()
                return array[()] if is_scalar else array
            case {"dtype": name}:
                return getattr(torch, name)
            case {"device": name}:
                return torch.device(name) if name == "cpu" else self._device
            case {"items": items} if (target := _dict_for(node, fresh)) is not None:
                self._values[node["number"]], before = target, dict(target)
                target.clear()
                for key_node, item in items:
                    key = self.read(key_node)
                    target[key] = self.read(item, before.get(key, _MISSING))
                return target
            case {"kind": kind, "sequence": nodes, "maxlen": maxlen}:
                olds = dict(enumerate(fresh)) if isinstance(fresh, list | tuple) else {}
                items = [self.read(item, olds.get(i, _MISSING)) for i, item in enumerate(nodes)]
                if kind in self._classes:  # A named tuple.
                    return tuple.__new__(self._classes[kind], items)
                if kind == "deque":
                    return collections.deque(items, maxlen)
                return _SEQUENCES.get(kind, tuple)(items)
            case {"kind": kind, "random": state}:
                return _generator(kind, self.read(state), fresh)
            case {"class": name, "member": member} if name in self._classes:
                return getattr(self._classes[name], member)
            case {"class": name, "attributes": attributes} if name in self._classes:
                cls = self._classes[name]
                target = fresh if type(fresh) is cls else object.__new__(cls)
                self._values[node["number"]] = target
                self.read(attributes, vars(target))
                return target
            case {"rebuilt": kind} if type(fresh).__name__ == kind and fresh is not _MISSING:
                self._values[node["number"]] = fresh
                if "attributes" in node:
                    self.read(node["attributes"], vars(fresh))
                return fresh
        kind = node.get("rebuilt") or node.get("class") or node["kind"]
        raise InputError(
            f"the optimizer keeps a {kind} under "
            f"{node['name']!r}, which cannot be saved as arrays and JSON. Create it in __init__, "
            "or keep tensors and plain values instead."
        )

    def _tensor(
        self, storage: Any, dtype: str, on_cpu: bool, view: list[Any], requires_grad: bool
    ) -> torch.Tensor:
        device = "cpu" if on_cpu else self._device
        tensor = torch.empty(0, dtype=getattr(torch, dtype), device=device)
        if storage is None:
            return tensor.reshape(view[1])
        if storage not in self._storages:
            content = self._arrays[storage].reshape(-1).view(np.uint8)
            self._storages[storage] = torch.tensor(content, device=device).untyped_storage()
        return tensor.set_(self._storages[storage], *view).requires_grad_(requires_grad)


def _dict_for(node: Mapping[str, Any], fresh: Any) -> Any:
    """None for one whose behaviour, such as its default, is code that `fresh` does not supply."""
    if type(fresh).__name__ == node["kind"]:
        return fresh
    if "factory" in node:
        return collections.defaultdict(_FACTORIES[node["factory"]]) if node["factory"] else None
    return _DICTS.get(node["kind"], dict)()


def _generator(kind: str, state: Any, fresh: Any) -> Any:
    generator: Any
    if isinstance(state, torch.Tensor):
        generator = fresh if isinstance(fresh, torch.Generator) else torch.Generator()
        generator.set_state(state)
    elif isinstance(state, dict):
        generator = fresh if isinstance(fresh, np.random.Generator) else np.random.default_rng()
        generator.bit_generator.state = state
    elif kind == "RandomState":
        (generator := np.random.RandomState()).set_state(state)
    else:
        (generator := random.Random()).setstate(state)
    return generator
