"""The name and the role of each parameter, from its modules and the first loss's graph."""

import collections
import fnmatch
import gc
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..standalone.failures import Refusal

_VIEW = re.compile(r"(T|Transpose|Permute|ToCopy|(Unsafe)?View|Reshape\w*|Expand|Clone)Backward")
_PRODUCT = re.compile(r"Mm|mm|Mv|mv|Conv|Linear|Rnn")
_LEARNED_TOKEN = re.compile(r"pos|emb|token|cls|wte|wpe", re.IGNORECASE)
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_Uses = list[tuple[nn.Module, str]]
"""The modules that hold a parameter, each with its name there."""


class Tensor(NamedTuple):
    name: str
    param: nn.Parameter
    role: str


def models_of(params: Sequence[nn.Parameter]) -> list[nn.Module]:
    """The modules that hold any of them: the largest first, and before its wrappers.

    PyTorch's hook on registration would miss a copied or loaded module, so they are searched for.
    """
    kinds, pending = set[type](), [nn.Module]
    while pending:
        kinds.add(kind := pending.pop())
        pending += type.__subclasses__(kind)
    wanted, found = set(params), []
    for module in [each for each in gc.get_objects() if type(each) in kinds]:
        named = (
            module.named_parameters(remove_duplicate=False) if "_modules" in vars(module) else ()
        )
        if count := sum(own := [param in wanted for _, param in named]):
            found.append(((-count, -len(own), sum(1 for _ in module.modules())), module))
    return [module for _, module in sorted(found, key=lambda pair: pair[0])]


def tensors_of(
    params: Sequence[nn.Parameter],
    models: Sequence[nn.Module],
    loss: torch.Tensor | None,
    overrides: Sequence[Sequence[str]],
) -> list[Tensor]:
    """`overrides` is `param_roles`. The frozen parameters of `models` count as layers too."""
    names: dict[nn.Parameter, str] = {}
    uses: dict[nn.Parameter, _Uses] = collections.defaultdict(list)
    for model in models:
        if new := {p: name for name, p in model.named_parameters() if p not in names}:
            prefix = f"{type(model).__name__}{len(names)}." if names else ""
            names |= {p: prefix + name.replace("_orig_mod.", "") for p, name in new.items()}
            for module in model.modules():
                for name, param in module.named_parameters(recurse=False):
                    uses[param].append((module, name))
    names |= {param: f"tensor{i}" for i, param in enumerate(params) if param not in names}
    roles = {param: _by_modules(param, uses[param]) for param in names}
    kernels = [param for param, role in roles.items() if role == "hidden"]
    first, last = _ends_in_graph(loss, roles) or _ends_in_order(kernels, roles, uses)
    roles |= {p: "input" for p in kernels if p in first} | {p: "head" for p in kernels if p in last}
    wanted = set(params)
    tensors = [Tensor(name, p, roles[p]) for p, name in names.items() if p in wanted]
    chosen = first_matches(overrides, tensors, "param_roles")
    return [one._replace(role=chosen.get(one.name, one.role)) for one in tensors]


def matching(patterns: Sequence[str], tensors: Sequence[Tensor], key: str) -> set[str]:
    """The names that the patterns of the hparam `key` select. Some of the roles may be absent."""
    found: set[str] = set()
    for pattern in patterns:
        own = {
            one.name
            for one in tensors
            if pattern == f"role:{one.role}" or fnmatch.fnmatchcase(one.name, pattern)
        }
        found |= own
        if not own and (not pattern.startswith("role:") or (pattern == patterns[-1] and not found)):
            raise Refusal(
                f"the pattern {pattern!r} in {key} matches no parameter. A pattern covers a whole "
                f"name, such as {tensors[-1].name}, and * stands for any text."
            )
    return found


def first_matches(
    rules: Sequence[Sequence[Any]], tensors: Sequence[Tensor], key: str
) -> dict[str, Any]:
    return {name: value for rule, value in rules[::-1] for name in matching([rule], tensors, key)}


def _by_modules(param: nn.Parameter, uses: _Uses) -> str:
    module, name = uses[0] if uses else (None, "")
    if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each, _ in uses):
        return "embedding"
    if "bias" in name or (param.ndim < 2 and name in ("b", "beta")):
        return "bias"
    if param.ndim < 2 or (name == "weight" and "norm" in type(module).__name__.lower()):
        return "scale"
    if _LEARNED_TOKEN.search(name) or type(module).__name__.endswith("Embedding"):
        return "embedding"
    return "hidden" if param.ndim == 2 or isinstance(module, _CONVOLUTIONS) else "other"


_Ends = tuple[set[nn.Parameter], set[nn.Parameter]]
"""The matrices of the first products, and those of the last."""


def _ends_in_graph(loss: torch.Tensor | None, roles: dict[nn.Parameter, str]) -> _Ends | None:
    """None if the graph does not show its products, as that of a compiled model does not."""
    if loss is None or loss.grad_fn is None:
        return None
    nodes = set(_upstream([loss.grad_fn], ()))
    if any(node.name().startswith("Compiled") for node in nodes):
        return None
    matrices = {node: own for node in nodes if (own := _matrices_of(node, roles))}
    # A frozen matrix is not in the graph, so its product has one input.
    stops = {n for n in nodes if _PRODUCT.search(n.name()) and len(_inputs(n)) == 1} | {*matrices}
    last = [node for node in _upstream([loss.grad_fn], stops) if node in stops]
    first = [
        node
        for node, own in matrices.items()
        if all(_matrix_at(each, roles) <= own for each in _upstream(_inputs(node), ()))
    ]
    first_params, last_params = (
        {p for n in each for p in matrices.get(n, ())} for each in (first, last)
    )
    return (first_params, last_params) if last else None


def _ends_in_order(
    kernels: list[nn.Parameter], roles: dict[nn.Parameter, str], uses: dict[nn.Parameter, _Uses]
) -> _Ends:
    holders = [[module for module, _ in uses[p]] for p, r in roles.items() if r == "embedding"]
    is_tied = any(isinstance(module, nn.Linear) for own in holders for module in own)
    has_table = any(isinstance(module, nn.Embedding) for own in holders for module in own)
    return set(() if has_table else kernels[:1]), set(() if is_tied else kernels[-1:])


def _matrices_of(node: Any, roles: dict[nn.Parameter, str]) -> set[nn.Parameter]:
    found: set[nn.Parameter] = set()
    for operand in _inputs(node) if _PRODUCT.search(node.name()) else ():
        while _VIEW.match(operand.name()):
            [operand] = _inputs(operand)
        found |= _matrix_at(operand, roles)
    return found


def _matrix_at(node: Any, roles: dict[nn.Parameter, str]) -> set[nn.Parameter]:
    param: Any = getattr(node, "variable", None)
    return {param} if roles.get(param) in ("hidden", "embedding") else set()


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _upstream(start: list[Any], stops: Any) -> Iterator[Any]:
    """The nearest first."""
    pending, seen = collections.deque(start), set(start)
    while pending:
        yield (node := pending.popleft())
        new = [each for each in _inputs(node) if each not in seen and node not in stops]
        seen.update(new)
        pending += new
