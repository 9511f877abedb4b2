"""The mesh over every device of every process, and moving arrays on and off it."""

import contextlib
import functools
import os
import platform as host
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import flax.struct
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from benchharness.errors import InputError
from benchharness.params.paths import Tree

MESH_AXIS = "batch"
"""The axis of the mesh, to which a `Layout` may add a second."""

_YNNPACK_OPTION = "xla_cpu_experimental_ynn_fusion_type"


@flax.struct.dataclass
class Sharded:
    """Optimizer state whose first axis is sharded over the devices.

    Rows from `count` on are padding, up to a multiple of the device count. Checkpoints leave them
    out, so that they open on any number of devices, and restore them as zeros.
    """

    value: jax.Array
    count: int = flax.struct.field(pytree_node=False)


_mesh_overrides: list[Mesh] = []


def mesh() -> Mesh:
    return _mesh_overrides[-1] if _mesh_overrides else _whole_mesh()


@contextlib.contextmanager
def using(chosen: Sequence[Any]) -> Iterator[None]:
    """Inside, the mesh has only these devices. They may be absent ones, to compile for."""
    _mesh_overrides.append(_mesh_of(chosen))
    try:
        yield
    finally:
        _mesh_overrides.pop()


def platform() -> str:
    """What programs are compiled for: `cpu`, `gpu` or `tpu`."""
    return mesh().devices.flat[0].platform


def loops_wait_for_host() -> bool:
    """On a GPU, the host tests the condition of a `while_loop` with a traced bound at each turn."""
    return platform() == "gpu"


@functools.cache
def _whole_mesh() -> Mesh:
    if jax.default_backend() == "cpu" and jax.device_count() > 1:
        # Once loaded from the cache, a program can deadlock, with devices in different collectives.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    return _mesh_of(jax.devices())


def _mesh_of(chosen: Sequence[Any]) -> Mesh:
    # In the order of processes, so that each one's rows of a batch are contiguous.
    ordered = sorted(chosen, key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(ordered), (MESH_AXIS,), axis_types=(AxisType.Auto,))


def replicated() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def sharded(axis: int = 0) -> NamedSharding:
    """Sharded along `axis`."""
    return NamedSharding(mesh(), PartitionSpec(*[None] * axis, MESH_AXIS))


def check_batch_size(batch_size: int) -> None:
    if batch_size % mesh().size:
        nearest = max(round(batch_size / mesh().size), 1) * mesh().size
        raise InputError(
            f"batch_size {batch_size} does not divide among {mesh().size} devices. "
            f"Use a multiple, such as {nearest}."
        )


def own_rows(batch_size: int) -> slice:
    """This process's rows of a global batch."""
    share = batch_size // jax.process_count()
    return slice(jax.process_index() * share, (jax.process_index() + 1) * share)


def from_own_rows(tree: Tree, axis: int = 0) -> Tree:
    """Global arrays from each process's `own_rows` along `axis`."""
    if jax.process_count() == 1:
        return jax.device_put(tree, sharded(axis))
    return jax.tree.map(
        lambda rows: jax.make_array_from_process_local_data(sharded(axis), rows), tree
    )


def place(tree: Tree, sharding: NamedSharding | None = None) -> Tree:
    """Global arrays, replicated by default, from global ones or from each process's full copy."""
    sharding = sharding or replicated()
    if jax.process_count() == 1:
        return jax.device_put(tree, sharding)

    def place_one(value: Tree) -> jax.Array:
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            return jax.device_put(value, sharding)
        whole = np.asarray(value)
        return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])

    return jax.tree.map(place_one, tree)


def to_host(array: jax.Array) -> np.ndarray:
    """A full copy of a global array. Every process must call this."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def compiler_options(deterministic: bool, has_batch_norm: bool) -> dict[str, object]:
    if platform() == "gpu":
        return {"xla_gpu_deterministic_ops": True} if deterministic else {}
    # JAX 0.10 hands sums to YNNPACK, where BatchNorm's take as long as all the convolutions.
    has_slow_sums = platform() == "cpu" and jax.__version__.startswith("0.10.")
    if has_batch_norm and has_slow_sums and _YNNPACK_OPTION not in os.environ.get("XLA_FLAGS", ""):
        return {_YNNPACK_OPTION: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    return {}


def describe() -> dict[str, object]:
    first = mesh().devices.flat[0]
    return {
        "platform": first.platform,
        "kind": first.device_kind,
        "count": mesh().size,
        "processes": jax.process_count(),
        "processor": cpu_info("model name") or host.machine(),
    }


def summary() -> str:
    """Such as `8 x NVIDIA H100 in 2 processes`."""
    about = describe()
    kind = f"CPU ({about['processor']}, {available_cores()} cores)"
    several = f" in {about['processes']} processes" if jax.process_count() > 1 else ""
    return f"{about['count']} x {kind if platform() == 'cpu' else about['kind']}{several}"


def warn_of_unused_gpu(root: Path = Path("/")) -> None:
    """Without the CUDA plugin, or with one that fails to load, JAX goes on with the CPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    wants_cpu = is_hidden or jax.config.values["jax_platforms"] == "cpu"
    if platform() == "cpu" and not wants_cpu and any(root.glob("dev/nvidia[0-9]*")):
        warnings.warn(
            "this machine has an NVIDIA GPU, but JAX is using the CPU. Install benchharness with "
            "the extra cuda, and check the driver with nvidia-smi. JAX_PLATFORMS=cpu says that the "
            "CPU is what you want."
        )


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def cpu_info(*fields: str) -> str:
    """The first of these fields in Linux's description of the CPU; empty on other systems."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(fields)), "")
