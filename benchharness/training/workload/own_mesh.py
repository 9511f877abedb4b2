"""Lets a model that was written for a mesh of its own constrain shardings, to no effect."""

import re
from collections.abc import Callable
from typing import TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType

from benchharness.runtime.devices import MESH_AXIS

T = TypeVar("T")

_LACKING = re.compile(r"Resource axis: (.+?) of .* is not found in mesh|requires a non-empty mesh")


def with_own_axes(function: Callable[[], T], axes: set[str]) -> T:
    """Traces `function` on a mesh that also has `axes`, each of size 1.

    Only JAX's error names an axis that the mesh lacks, which is then added to `axes`.
    """
    while True:
        try:
            if not axes:
                return function()
            ours = jax.sharding.get_abstract_mesh().shape
            sizes = {**ours, **{name: 1 for name in sorted(axes) if name not in ours}}
            mesh = AbstractMesh((*sizes.values(),), (*sizes,), (AxisType.Auto,) * len(sizes))
            with jax.sharding.use_abstract_mesh(mesh):
                return function()
        except (ValueError, RuntimeError) as error:
            lacking = _LACKING.search(str(error))
            if not lacking or (name := lacking[1] or MESH_AXIS) in axes:
                raise
            axes.add(name)
