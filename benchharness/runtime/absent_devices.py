"""Compile-only GPUs, for ahead-of-time compilation on a machine without them."""

import dataclasses
import importlib.util
from typing import Any

from jax.experimental import topologies

from benchharness.errors import InputError, suggestion

_DEVICES_PER_HOST = 8
_MAX_DEVICES = 4096


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    bytes_per_second: int

    @property
    def description(self) -> str:
        """XLA's text proto for a GPU of the Hopper generation."""
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            gpu_device_info {{
                cuda_compute_capability {{ major: 9 }}
                core_count: 132
                fpus_per_core: 128
                clock_rate_ghz: 1.98
                device_memory_size: {self.memory_bytes}
                memory_bandwidth: {self.bytes_per_second}
                l2_cache_size: 52428800
                shared_memory_per_core: 233472
                shared_memory_per_block: 49152
                shared_memory_per_block_optin: 232448
                registers_per_core_limit: 65536
                registers_per_block_limit: 65536
                threads_per_core_limit: 2048
                threads_per_block_limit: 1024
                threads_per_warp: 32
                block_dim_limit_x: 2147483647
                block_dim_limit_y: 65535
                block_dim_limit_z: 65535
            }}"""


GPUS = {"h100": Gpu("NVIDIA H100 80GB HBM3", 84_978_434_048, 3_352_320_000_000)}


def find_gpu(name: str) -> Gpu:
    if name.lower() not in GPUS:
        hint = suggestion(name, GPUS) or f" Use {' or '.join(GPUS)}."
        raise InputError(f"there is no description of the device {name}.{hint}")
    return GPUS[name.lower()]


def absent_devices(gpu: Gpu, count: int) -> list[Any]:
    """`count` compile-only devices, eight per host."""
    hosts, per_host = -(-count // _DEVICES_PER_HOST), min(count, _DEVICES_PER_HOST)
    if hosts * per_host != count or count > _MAX_DEVICES:
        raise InputError(
            f"num_devices must be at most {_DEVICES_PER_HOST} or a multiple of it, up to "
            f"{_MAX_DEVICES:,}, not {count:,}."
        )
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        raise InputError(
            "compiling for a GPU needs JAX's CUDA plugin, although no GPU: install benchharness "
            "with the extra cuda."
        )
    return topologies.get_topology_desc(
        gpu.name, "cuda", target_config=gpu.description, topology=f"1x{hosts}x{per_host}"
    ).devices
