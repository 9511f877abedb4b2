"""Guesses roles from Flax's usual names, for parameters that come without their model."""

import dataclasses
import re

import jax.numpy as jnp

from benchharness.hyperparameters.schema import Role
from benchharness.params.paths import Tree, all_paths, by_path
from benchharness.params.roles import Part, Roles, TensorRole


def roles_for(params: Tree, traced: Roles) -> Roles:
    """`traced` if it describes `params`. Any other tree goes by its names."""
    shapes = {path: jnp.shape(tensor) for path, tensor in by_path(params).items()}
    fits = all(path in traced and traced[path].shape == shape for path, shape in shapes.items())
    return traced if fits else roles_from_names(params)


def roles_from_names(params: Tree) -> Roles:
    paths, tensors = all_paths(params), by_path(params)
    head = _head(paths)
    return Roles((p, _guess(p, jnp.shape(tensors.get(p, 0)), p == head)) for p in paths)


def _guess(path: str, shape: tuple[int, ...], is_head: bool) -> TensorRole:
    *_, layer, name = path.split("/")
    rank, name = len(shape), name.lower()
    known: dict[str, Role] = {"bias": "bias", "scale": "scale", "gain": "scale", "cls": "embedding"}
    if rank < 2 or name in known or "emb" in name:
        role = known.get(name, "embedding" if "emb" in name else "other")
        guess = TensorRole.with_parts("other", shape, ["out"] * rank).as_role(role)
        kernel = path.removesuffix("bias") + "kernel" if path.endswith("/bias") else None
        return dataclasses.replace(guess, bias_of=kernel)
    parts: list[Part] = ["window"] * (rank - 2)
    if layer in ("query", "key", "value", "out"):
        parts = ["in"] * (rank - 2)
    parts += ["out" if rank == 3 and layer in ("query", "key", "value") else "in", "out"]
    role = "head" if is_head else "embedding" if "embed" in path.lower() else "hidden"
    return dataclasses.replace(TensorRole.with_parts(role, shape, parts), is_kernel=True)


def _head(paths: list[str]) -> str | None:
    """The kernel of the layer named `head`, or else of the last `Dense_N`."""
    if named := [path for path in paths if path.endswith("/head/kernel")]:
        return min(named, key=len)
    # Outside the harness, the tree often still has the name of Flax's collection on top.
    matches = (re.fullmatch(r"(?:/params)?/Dense_(\d+)/kernel", path) for path in paths)
    dense = {int(match[1]): match[0] for match in matches if match}
    return dense[max(dense)] if dense else None
