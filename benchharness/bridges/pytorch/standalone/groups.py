"""Puts tensors into parameter groups, and builds the optimizers over them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .failures import Refusal
from .recipe import Recipe


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """A parameter to train.

    Attributes:
        rate: A factor of its learning rate, which needs a parameter group.
        decay: A factor of its weight decay, which needs one too.
        ratio: A factor of its rate that multiplies its step where the class takes no such group.
    """

    name: str
    param: torch.nn.Parameter
    role: str
    rate: float = 1.0
    decay: float = 1.0
    ratio: float = 1.0


_Groups = dict[tuple[float, float], list[Trained]]
"""By the factors of their rate and their decay."""


def build_optimizers(
    recipe: Recipe, tensors: Sequence[Trained], rate: float, model: torch.nn.Module | None
) -> list[Any]:
    """What the recipe builds, and then AdamW for the roles that it is not given."""
    own, rest = (_groups(recipe, tensors, is_chosen) for is_chosen in (True, False))
    if not own:
        raise Refusal(
            f"opt_hparams.only_roles leaves {recipe.name} no tensor to train. "
            "(benchharness params lists the roles)"
        )
    options = {k: v for k, v in (recipe.group_hparams or {}).items() if v is not None}
    rest_rate, rest_options = rate * recipe.rest_lr_ratio, dict(recipe.rest_hparams or {})
    if flag := recipe.group_flag:
        groups = _param_groups(recipe, own, rate, options | {flag: True, "lr": rate})
        rest_options |= {flag: False, "lr": rest_rate}
        groups += _param_groups(recipe, rest, rest_rate, rest_options)
        built = _build(recipe, groups, tensors, rate, model)
    else:
        built = _build(recipe, _param_groups(recipe, own, rate, options), tensors, rate, model)
    _check_decay_is_by_group(recipe, own, built)
    if rest and not flag:
        decay = options.get("weight_decay", recipe.hparams.get("weight_decay")) or 0.0
        adamw = Recipe(torch.optim.AdamW, hparams={"weight_decay": decay} | rest_options)
        built += _build(adamw, _param_groups(adamw, rest, rest_rate, {}), tensors, rest_rate, None)
    return built


def _groups(recipe: Recipe, tensors: Sequence[Trained], is_chosen: bool) -> _Groups:
    groups: _Groups = {(one.rate, one.decay): [] for one in tensors}
    for one in tensors:
        if recipe.chooses(one.role, one.param.ndim) == is_chosen:
            groups[one.rate, one.decay].append(one)
    return {factors: members for factors, members in groups.items() if members}


def _param_groups(
    recipe: Recipe, groups: _Groups, rate: float, options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    decay = options.get("weight_decay", recipe.hparams.get("weight_decay")) or 0.0
    return [
        {"params": [one.param for one in members], **options}
        | ({"lr": rate * rate_factor} if rate_factor != 1 else {})
        | ({"weight_decay": decay * decay_factor} if decay_factor != 1 else {})
        for (rate_factor, decay_factor), members in groups.items()
    ]


def _build(
    recipe: Recipe,
    groups: list[dict[str, Any]],
    tensors: Sequence[Trained],
    rate: float,
    model: torch.nn.Module | None,
) -> list[Any]:
    names = {one.param: one.name for one in tensors}
    params = [param for group in groups for param in group["params"]]
    is_plain = len(groups) == 1 and groups[0].keys() == {"params"}
    first: Any = params if is_plain else groups  # Some classes insist on a plain list.
    if recipe.takes != "params":
        if not is_plain:
            raise Refusal(
                f"{recipe.name} makes its own parameter groups, so lr_multipliers, "
                "weight_decay_exclude, group_hparams and muP cannot apply."
            )
        first = ((names[param], param) for param in params)
        if recipe.takes == "model":
            given = set(params)
            first = model or _stand_in([one for one in tensors if one.param in given])
    try:
        built = recipe.build(first, rate)
    except (AssertionError, LookupError, RuntimeError) as error:  # As for a missing key.
        if recipe.group_flag or recipe.group_hparams or not recipe.first_name.endswith("groups"):
            raise
        raise Refusal(
            f"{recipe.name} takes parameter groups, and failed with {error!r:.200}. If a key marks "
            "the groups of its matrices, name it in opt_hparams, or in compare with --fix="
            """'{"only_roles": ["hidden"], "group_flag": "use_muon"}'. """
            "(docs/how-to/own-optimizer.md#groups)"
        ) from error
    built = list(built) if isinstance(built, list | tuple) else [built]
    for optimizer in built:
        if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
            raise Refusal(
                f"{recipe.name} returned a {type(optimizer).__name__}. It must return PyTorch "
                "optimizers, which have `param_groups` and `step`."
            )
        for group in optimizer.param_groups:
            group.setdefault("param_names", [names.get(param, "") for param in group["params"]])
    return built


def _check_decay_is_by_group(recipe: Recipe, groups: _Groups, built: Sequence[Any]) -> None:
    is_kept = any(group.get("weight_decay") for one in built for group in one.param_groups)
    differs = len({decay for _, decay in groups}) > 1
    if differs and recipe.hparams.get("weight_decay") and not is_kept:
        raise Refusal(
            f"{recipe.name} does not keep weight_decay in its parameter groups, so "
            "weight_decay_exclude and hyperball cannot exempt a tensor from it, nor muP scale it."
        )


def _stand_in(tensors: Sequence[Trained]) -> torch.nn.Module:
    """A model that has the tensors under their names, in layers of the usual types."""
    root, weights = torch.nn.Module(), {one.name: one for one in tensors}
    for one in tensors:
        module, (*parents, own) = root, one.name.split(".")
        for depth, parent in enumerate(parents, 1):
            if parent not in dict(module.named_children()):
                weight = weights.get(".".join([*parents[:depth], "weight"]))
                module.add_module(parent, _layer(weight) if weight else torch.nn.Module())
            module = module.get_submodule(parent)
        module.register_parameter(own, one.param)
    for module in root.modules():
        for name in dir(module):
            if name.startswith("register_") and ("forward" in name or "backward" in name):
                setattr(module, name, _refuse_hook)
    return root


def _layer(weight: Trained) -> torch.nn.Module:
    shape = weight.param.shape
    with torch.device("meta"):
        if weight.role == "embedding" and len(shape) == 2:
            return torch.nn.Embedding(*shape)
        if weight.role == "scale":
            return torch.nn.LayerNorm(shape, bias=False)
        if len(shape) == 2:
            return torch.nn.Linear(shape[1], shape[0], bias=False)
        if len(shape) == 4:
            return torch.nn.Conv2d(shape[1], shape[0], (shape[2], shape[3]), bias=False)
    return torch.nn.Module()


def _refuse_hook(*arguments: Any, **keywords: Any) -> None:
    raise Refusal(
        "the optimizer hooks into the model's forward or backward pass, but PyTorch does not run "
        "this model, so it would never see an activation."
    )
