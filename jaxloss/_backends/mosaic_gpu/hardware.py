"""GPU instructions: float32 functions on a scalar or a tile, barriers, copies and a prefetch.

Pallas has no fast reciprocal, and its `approx_math` would also coarsen the logarithm of a row's total.
The interpreter cannot run these instructions, so there JAX's own functions replace them.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm

from jaxloss._backends.mosaic_gpu.launch import WARPGROUP_SIZE
from jaxloss._backends.mosaic_gpu.layouts import get_default_layout, set_layout
from jaxloss._jax import compat

_MIN_COPY_BYTES, _MAX_COPY_BYTES = 4, 16


def exp2(values: Array) -> Array:
    """Within 2 ulp of the rounded result, or 0 if that is subnormal."""
    return _apply_instruction("ex2.approx.ftz.f32", jnp.exp2, values)


def reciprocal(values: Array) -> Array:
    """Within 1 ulp."""
    return _apply_instruction("rcp.approx.ftz.f32", jnp.reciprocal, values)


def sync_barrier(barrier: Any) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def get_cluster_barrier_type(warpgroup_count: int) -> Any:
    """A GPU needs none in memory."""
    return (
        plgpu.ClusterBarrier(collective_axes=("block",), num_arrivals=warpgroup_count)
        if compat.is_mosaic_interpreted()
        else None
    )


def sync_cluster(barrier: Any) -> None:
    """Wait for the row's other blocks, and see what they wrote. Pallas's barrier orders only one block's."""
    if compat.is_mosaic_interpreted():
        return sync_barrier(barrier)

    @plgpu.inline_mgpu()
    def emit_on_gpu(_: Any) -> None:
        nvvm.cluster_arrive(aligned=True)
        nvvm.cluster_wait(aligned=True)

    emit_on_gpu()


def prefetch_to_l2(window: Any) -> None:
    """Start to bring an aligned window of device memory into L2. Pallas's own has 32-bit offsets."""
    if compat.is_mosaic_interpreted():
        return

    @plgpu.inline_mgpu(arg_types=(compat.mark_read_only(plgpu.RefType()),))
    def emit_on_gpu(_: Any, ref: Any) -> None:
        size = window.shape[0] * window.dtype.itemsize
        with mgpu.single_thread(mgpu.utils.ThreadSubset.WARPGROUP):
            _emit_ptx(f"cp.async.bulk.prefetch.L2.global [$0], {size};", "l", mgpu.utils.memref_ptr(ref))

    emit_on_gpu(window)


def start_copy(source: Any, destination: Any, vector_size: int) -> None:
    """Start to copy a tile from device memory to shared memory, without holding it in registers."""
    thread_bytes = vector_size * source.dtype.itemsize
    if compat.is_mosaic_interpreted() or thread_bytes < _MIN_COPY_BYTES:
        destination[...] = set_layout(source[...], vector_size)
        return
    copy_bytes = min(thread_bytes, _MAX_COPY_BYTES)
    cache_level = "cg" if copy_bytes == _MAX_COPY_BYTES else "ca"  # Only the widest copy can bypass L1.

    @plgpu.inline_mgpu(arg_types=(compat.mark_read_only(plgpu.RefType()), plgpu.RefType()))
    def emit_on_gpu(_: Any, source: Any, destination: Any) -> None:
        i8, i32 = map(ir.IntegerType.get_signless, (8, 32))
        thread = arith.andi(mgpu.thread_idx(), mgpu.c(WARPGROUP_SIZE - 1, i32))
        for part in range(thread_bytes // copy_bytes):
            offset = arith.muli(
                arith.addi(thread, mgpu.c(part * WARPGROUP_SIZE, i32)), mgpu.c(copy_bytes, i32)
            )
            shared, device = (
                mgpu.utils.getelementptr(mgpu.utils.memref_ptr(ref), [offset], i8)
                for ref in (destination, source)
            )
            ptx = f"cp.async.{cache_level}.shared.global [$0], [$1], {copy_bytes};"
            _emit_ptx(ptx, "r,l", llvm.ptrtoint(i32, shared), device)

    emit_on_gpu(source, destination)


def wait_for_copies() -> None:
    """Wait for each copy that this warpgroup has started, and for all its threads."""
    if compat.is_mosaic_interpreted():
        return

    @plgpu.inline_mgpu()
    def emit_on_gpu(_: Any) -> None:
        _emit_ptx("cp.async.wait_all;", "~{memory}")
        mgpu.warpgroup_barrier()

    emit_on_gpu()


def _emit_ptx(ptx: str, constraints: str, *operands: Any) -> None:
    llvm.inline_asm(ir.Type.parse("!llvm.void"), list(operands), ptx, constraints, has_side_effects=True)


def _apply_instruction(instruction: str, fallback: Callable[[Array], Array], values: Array) -> Array:
    if compat.is_mosaic_interpreted():
        return fallback(values)
    tile_layout = get_default_layout(values.shape)
    result = plgpu.ShapeDtypeStruct(values.shape, values.dtype, tile_layout)

    def emit_instruction(element: Any, _: Any = None) -> Any:
        return llvm.inline_asm(element.type, [element], f"{instruction} $0, $1;", "=f,f")

    @plgpu.inline_mgpu(arg_types=(tile_layout,), return_type=result)
    def emit_elementwise(_: Any, array: Any) -> Any:
        if array.shape:
            return array.foreach(emit_instruction, create_array=True)
        return mgpu.FragmentedArray.splat(emit_instruction(array.registers.item()), ())

    return emit_elementwise(values)
