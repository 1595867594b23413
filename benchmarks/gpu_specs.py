"""GPU specifications for ahead-of-time compilation without a GPU. Requires the CUDA plugin."""

import functools
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
from jax.experimental import topologies


class GpuSpec(NamedTuple):
    name: str
    major: int
    minor: int
    sm_count: int
    shared_kib: int
    l2_mib: int
    memory_gib: int
    gb_per_second: int
    threads_per_sm: int = 2048


GPU_SPECS = {
    "T4": GpuSpec("Tesla T4", 7, 5, 40, 64, 4, 16, 320, 1024),
    "L4": GpuSpec("NVIDIA L4", 8, 9, 58, 99, 48, 24, 300, 1536),
    "A100": GpuSpec("NVIDIA A100-SXM4-80GB", 8, 0, 108, 163, 40, 80, 2039),
    "H100": GpuSpec("NVIDIA H100 80GB HBM3", 9, 0, 132, 227, 50, 80, 3352),
    "B200": GpuSpec("NVIDIA B200", 10, 0, 148, 227, 126, 180, 8000),
    "RTX5090": GpuSpec("NVIDIA GeForce RTX 5090", 12, 0, 170, 99, 96, 32, 1792, 1536),
}


@functools.cache
def create_aot_devices(spec: GpuSpec, device_count: int = 1) -> list:
    """Return the compile-only devices of one host, which have the properties in `spec`."""
    fields = {
        "core_count": spec.sm_count,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": spec.threads_per_sm,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": spec.shared_kib * 1024,
        "shared_memory_per_core": (spec.shared_kib + 1) * 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "l2_cache_size": spec.l2_mib * 2**20,
        "device_memory_size": spec.memory_gib * 2**30,
        "memory_bandwidth": spec.gb_per_second * 10**9,
    }
    extension = "feature_extension: ACCELERATED_FEATURES" * (spec.major >= 9)
    info = " ".join(f"{name}: {value}" for name, value in fields.items())
    target = (
        f"gpu_device_info {{ {info} cuda_compute_capability {{ major: {spec.major} minor: {spec.minor} "
        f'{extension} }} }} platform_name: "CUDA" device_description_str: "{spec.name}" '
        "dnn_version_info { major: 9 minor: 29 } runtime_version { major: 13 }"
    )
    topology = f"1x1x{device_count}"
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=topology).devices


def create_aot_sharding(spec: GpuSpec) -> jax.NamedSharding:
    """Return a sharding on one such device."""
    return jax.NamedSharding(jax.sharding.Mesh(create_aot_devices(spec), "gpu"), jax.P())


def use_default_gpu(name: str) -> AbstractContextManager:
    """Mosaic and jaxloss read the architecture and the shared memory from the default device."""
    return jax.default_device(create_aot_devices(GPU_SPECS[name])[0])
