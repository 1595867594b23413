"""Sums and maxima over a row, across the warpgroups that share it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu import hardware
from jaxloss._backends.mosaic_gpu.labels.row_view import RowView, Source, TileIndex
from jaxloss._backends.mosaic_gpu.labels.tiling import Tiling
from jaxloss._backends.mosaic_gpu.layouts import create_filled_tile

_MAX_TERM_COUNT = 3


class Reduction(NamedTuple):
    combine: Callable[[Array, Array], Array]
    reduce: Callable[[Array], Array]
    identity: float
    slot: int
    """Sums and maxima alternate, so with a slot each, none waits for the readers of the one before."""


SUM = Reduction(jnp.add, jnp.sum, 0.0, slot=0)
MAX = Reduction(jnp.maximum, jnp.max, -np.inf, slot=1)


class ReductionScratch(NamedTuple):
    """Shared memory for the warpgroups' totals, and device memory for the blocks'."""

    partials: Any
    barrier: Any
    cluster_barrier: Any = None
    block_totals: Any = None


def get_scratch_types(tiling: Tiling) -> ReductionScratch:
    count = tiling.warpgroup_count
    return ReductionScratch(
        plgpu.SMEM((2, _MAX_TERM_COUNT, count), np.float32),
        plgpu.Barrier(num_arrivals=count),
        hardware.get_cluster_barrier_type(count) if tiling.block_count > 1 else None,
    )


def get_block_totals_type(tiling: Tiling, row_count: int) -> jax.ShapeDtypeStruct | None:
    """A kernel's device memory is among its outputs."""
    shape = row_count, 2, _MAX_TERM_COUNT, tiling.block_count
    return jax.ShapeDtypeStruct(shape, np.float32) if tiling.block_count > 1 else None


def reduce_row(
    row: RowView,
    scratch: ReductionScratch,
    reduction: Reduction,
    source: Source,
    compute_terms: Callable[[TileIndex, Array], list[Array]],
    count: int,
) -> list[Array]:
    """Reduce `count` terms of (tile, logits) over the row. Every warpgroup gets the results."""

    def accumulate_tile(
        tile: TileIndex, logits: Array, totals: dict[int, list[Array]]
    ) -> dict[int, list[Array]]:
        tile_terms = compute_terms(tile, logits)
        if tile.is_new is not None:
            is_new = tile.is_new(row.positions[tile.vector_size])
            tile_terms = [jnp.where(is_new, term, np.float32(reduction.identity)) for term in tile_terms]
        return totals | {tile.vector_size: list(map(reduction.combine, totals[tile.vector_size], tile_terms))}

    initial_totals = {
        vector_size: [create_filled_tile(vector_size, reduction.identity)] * count
        for vector_size in row.tiling.vector_sizes
    }
    totals = row.fold(source, accumulate_tile, initial_totals)

    def reduce_to_scalars() -> list[Array]:
        return [
            functools.reduce(reduction.combine, map(reduction.reduce, totals_by_size))
            for totals_by_size in zip(*totals.values(), strict=True)
        ]

    in_block = (
        reduce_to_scalars()
        if row.tiling.warpgroup_count == 1
        else _reduce_over_block(row, scratch, reduction, reduce_to_scalars, count)
    )
    return (
        in_block if row.tiling.block_count == 1 else _reduce_over_cluster(row, scratch, reduction, in_block)
    )


def _reduce_over_block(
    row: RowView,
    scratch: ReductionScratch,
    reduction: Reduction,
    reduce_to_scalars: Callable[[], list[Array]],
    count: int,
) -> list[Array]:
    # One warpgroup at a time: Mosaic gives all of them the same scratch memory for a reduction.
    # The interpreter does not model that memory, so it would not report the race.
    @pl.loop(np.int32(0), np.int32(row.tiling.warpgroup_count))
    def _(iteration: Array) -> None:
        @pl.when(row.warpgroup == iteration)
        def _() -> None:
            for i, total in enumerate(reduce_to_scalars()):
                scratch.partials[reduction.slot, i, iteration] = total

        hardware.sync_barrier(scratch.barrier)

    groups = range(row.tiling.warpgroup_count)
    return [
        functools.reduce(reduction.combine, [scratch.partials[reduction.slot, i, group] for group in groups])
        for i in range(count)
    ]


def _reduce_over_cluster(
    row: RowView, scratch: ReductionScratch, reduction: Reduction, totals: list[Array]
) -> list[Array]:
    """Every block adds in the same order, so all take the same branch on the result."""

    @pl.when(row.warpgroup == 0)
    def _() -> None:
        for i, total in enumerate(totals):
            scratch.block_totals[row.index, reduction.slot, i, row.block] = total

    hardware.sync_cluster(scratch.cluster_barrier)
    blocks = range(row.tiling.block_count)
    return [
        functools.reduce(
            reduction.combine, [scratch.block_totals[row.index, reduction.slot, i, block] for block in blocks]
        )
        for i in range(len(totals))
    ]
