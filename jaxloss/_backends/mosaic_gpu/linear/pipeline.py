"""The matmul of the linear kernel: one warpgroup loads slices of the operands, and two multiply them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu.linear.tiling import (
    CONSUMER_COUNT,
    SWIZZLE_BYTES,
    SWIZZLE_ROW_COUNT,
    LinearKernelConfig,
    Schedule,
)

_PRODUCER_REGISTER_COUNT, _CONSUMER_REGISTER_COUNT = 24, 240


class Stages(NamedTuple):
    """A ring of slices of the operands in shared memory."""

    hidden: Any
    weights: Any
    is_full: Any
    """A warpgroup must see each phase of a barrier, so consumers that take turns each have their own."""
    is_empty: Any


def get_swizzled_type(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    tiling = plgpu.TilingTransform((SWIZZLE_ROW_COUNT, SWIZZLE_BYTES // dtype.itemsize))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def get_stage_types(config: LinearKernelConfig, stage_count: int, dtype: np.dtype, is_tied: bool) -> Stages:
    width, turn_count = SWIZZLE_BYTES // dtype.itemsize, CONSUMER_COUNT if config.ping_pong else 1
    weights_shape = (config.tile_class_count, width) if is_tied else (width, config.tile_class_count)
    counts: Any = {"num_arrivals": CONSUMER_COUNT // turn_count, "num_barriers": stage_count}
    return Stages(
        get_swizzled_type((stage_count, config.tile_token_count, width), dtype),
        get_swizzled_type((stage_count, *weights_shape), dtype),
        plgpu.Barrier(num_arrivals=2, num_barriers=stage_count * turn_count),
        plgpu.ClusterBarrier(collective_axes=("block",), **counts)
        if config.cluster_size > 1
        else plgpu.Barrier(**counts),
    )


type CreateEpilogue = Callable[[Array, Array], Callable[[Array], None]]
"""From a consumer's first token and its tile's index along the classes, to a function of its logits. It is
called before the matmul, which hides the latency of its loads."""


class Pipeline:
    """One block's part of `hidden @ weights`. It has the axes "cluster", "block" and "warpgroup"."""

    def __init__(self, schedule: Schedule, hidden: Any, weights: Any, is_tied: bool, stages: Stages) -> None:
        self._schedule, self._config, self._stages = schedule, schedule.config, stages
        self._hidden, self._weights, self._is_tied = hidden, weights, is_tied
        self._stage_count, _, self._width = stages.hidden.shape
        self._slice_count = hidden.shape[1] // self._width
        self._warpgroup, self._cluster = lax.axis_index("warpgroup"), lax.axis_index("cluster")
        self._tile_count = schedule.count_tiles(self._cluster)

    def run_warpgroups(self, create_epilogue: CreateEpilogue) -> None:
        pl.when(self._warpgroup == CONSUMER_COUNT)(self._load_tiles)
        pl.when(self._warpgroup < CONSUMER_COUNT)(lambda: self._multiply_tiles(create_epilogue))

    def _locate_tile(self, tile: Array) -> tuple[Array, Array]:
        """This block's first token, and the tile's index along the classes."""
        token_tile, class_tile = self._schedule.locate_tile(self._cluster, tile)
        block = token_tile * self._config.cluster_size + lax.axis_index("block")
        return block * self._config.tile_token_count, class_tile

    def _get_stage(self, tile: Array, slice_index: Any) -> Array:
        return lax.rem(tile * self._slice_count + slice_index, jnp.int32(self._stage_count))

    def _get_full_barrier(self, tile: Array, stage: Array) -> Any:
        turn = lax.rem(tile, jnp.int32(CONSUMER_COUNT)) if self._config.ping_pong else 0
        return self._stages.is_full.at[turn * self._stage_count + stage]

    def _load_tiles(self) -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTER_COUNT, action="decrease")
        config, stages = self._config, self._stages

        @pl.loop(jnp.int32(0), self._tile_count)
        def load_tile(tile: Array) -> None:
            first_token, class_tile = self._locate_tile(tile)
            tokens = pl.ds(first_token, config.tile_token_count)
            classes = pl.ds(class_tile * config.tile_class_count, config.tile_class_count)

            @pl.loop(jnp.int32(0), jnp.int32(self._slice_count))
            def load_slice(index: Array) -> None:
                stage, features = self._get_stage(tile, index), pl.ds(index * self._width, self._width)
                is_reused = tile * self._slice_count + index >= self._stage_count
                pl.when(is_reused)(lambda: plgpu.barrier_wait(stages.is_empty.at[stage]))
                barrier = self._get_full_barrier(tile, stage)
                plgpu.copy_gmem_to_smem(self._hidden.at[tokens, features], stages.hidden.at[stage], barrier)
                plgpu.copy_gmem_to_smem(
                    self._weights.at[(classes, features) if self._is_tied else (features, classes)],
                    stages.weights.at[stage],
                    barrier,
                    collective_axes="block" if config.cluster_size > 1 else None,
                )

        # A block must outlive the arrivals that the others of its cluster send to it.
        used_count = jnp.minimum(self._stage_count, self._tile_count * self._slice_count)
        pl.loop(jnp.int32(0), used_count)(lambda stage: plgpu.barrier_wait(stages.is_empty.at[stage]))

    def _multiply_tiles(self, create_epilogue: CreateEpilogue) -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTER_COUNT, action="increase")
        config, row_count = self._config, self._config.consumer_token_count
        first_tile, tile_step = (self._warpgroup, CONSUMER_COUNT) if config.ping_pong else (0, 1)
        first_row = 0 if config.ping_pong else self._warpgroup * row_count

        @pl.loop(jnp.int32(0), lax.div(self._tile_count - first_tile + tile_step - 1, jnp.int32(tile_step)))
        def multiply_tile(index: Array) -> None:
            tile = first_tile + index * tile_step
            first_token, class_tile = self._locate_tile(tile)
            run_epilogue = create_epilogue(first_token + first_row, class_tile)
            logits = pl.run_scoped(
                lambda accumulator: self._accumulate_slices(accumulator, tile, pl.ds(first_row, row_count)),
                plgpu.ACC((row_count, config.tile_class_count), jnp.float32),
            )
            self._release_stage(tile, self._slice_count - 1)
            run_epilogue(logits)

        plgpu.wait_smem_to_gmem(0)

    def _accumulate_slices(self, accumulator: Any, tile: Array, rows: Any) -> Array:
        @pl.loop(jnp.int32(0), jnp.int32(self._slice_count))
        def accumulate_slice(index: Array) -> None:
            stage = self._get_stage(tile, index)
            plgpu.barrier_wait(self._get_full_barrier(tile, stage))
            weights = self._stages.weights.at[stage]
            weights = weights.transpose((1, 0)) if self._is_tied else weights
            plgpu.wgmma(accumulator, self._stages.hidden.at[stage, rows], weights)
            plgpu.wgmma_wait(1)
            pl.when(index > 0)(lambda: self._release_stage(tile, index - 1))

        return accumulator[...]

    def _release_stage(self, tile: Array, slice_index: Any) -> None:
        plgpu.barrier_arrive(self._stages.is_empty.at[self._get_stage(tile, slice_index)])
