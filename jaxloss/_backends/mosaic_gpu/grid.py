"""The launch grid of the softmax kernels: a block, or a cluster of them, for each row."""

from collections.abc import Callable
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu


def map_over_rows(
    body: Callable[..., None],
    out_types: list,
    scratch_types: list,
    row_count: int,
    block_count: int,
    warpgroup_count: int,
) -> Callable[..., Any]:
    """`body` has the axes "row" and "warpgroup", and "block" if `block_count` is above 1."""
    return plgpu.kernel(
        body,
        out_type=out_types,
        scratch_types=scratch_types,
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=64),
        grid=(row_count,),
        grid_names=("row",),
        num_threads=warpgroup_count,
        thread_name="warpgroup",
        cluster=(block_count,) if block_count > 1 else (),
        cluster_names=("block",) if block_count > 1 else (),
    )
