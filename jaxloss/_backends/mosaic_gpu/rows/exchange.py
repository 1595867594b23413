"""Reductions across a warpgroup's threads, a block's warpgroups and a cluster's blocks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu import hardware
from jaxloss._backends.mosaic_gpu.rows.segments import Row, fold_range
from jaxloss._backends.mosaic_gpu.rows.tiling import RowTiling

MAX_VALUE_COUNT = 16
"""Of one exchange, and of a row's results."""


class ExchangeScratch(NamedTuple):
    """Each pass has its own slots, so that none waits for the readers of the one before."""

    warpgroup_values: Any
    barrier: Any
    cluster_barrier: Any


def get_scratch_types(tiling: RowTiling, pass_count: int) -> ExchangeScratch:
    count = tiling.warpgroup_count
    return ExchangeScratch(
        plgpu.SMEM((pass_count, count, MAX_VALUE_COUNT), np.float32),
        plgpu.Barrier(num_arrivals=count),
        hardware.get_cluster_barrier_type(count) if tiling.block_count > 1 else None,
    )


def get_block_values_type(tiling: RowTiling, pass_count: int, row_count: int) -> jax.ShapeDtypeStruct | None:
    """Blocks exchange through device memory, which is among a kernel's outputs."""
    shape = row_count, pass_count, tiling.block_count, MAX_VALUE_COUNT
    return jax.ShapeDtypeStruct(shape, np.float32) if tiling.block_count > 1 else None


def store_scalars(ref: Any, index: tuple, values: Any) -> None:
    leaves = jax.tree.leaves(values)
    assert len(leaves) <= MAX_VALUE_COUNT
    for position, value in enumerate(leaves):
        ref[(*index, position)] = value


class Exchange(NamedTuple):
    row: Row
    scratch: ExchangeScratch
    block_values: Any

    def reduce_tiles(self, reduce: Callable[[Array], Array], tiles: Any) -> Any:
        """A scalar for each of this warpgroup's `tiles`."""
        if self.row.tiling.warpgroup_count == 1:
            return jax.tree.map(reduce, tiles)

        # One warpgroup at a time: Mosaic gives all of them the same scratch memory for a reduction.
        # The interpreter does not model that memory, so it would not report the race.
        def reduce_if_active(active: Array, results: Any) -> Any:
            results = lax.cond(
                self.row.warpgroup == active, lambda: jax.tree.map(reduce, tiles), lambda: results
            )
            hardware.sync_barrier(self.scratch.barrier)
            return results

        return fold_range(
            self.row.tiling.warpgroup_count, reduce_if_active, jax.tree.map(lambda _: jnp.float32(0), tiles)
        )

    def combine_over_row[Values](
        self, pass_index: int, combine: Callable[[Values, Values], Values], values: Values
    ) -> Values:
        """Every warpgroup combines the scalars of all in the same order, and so gets the same bits."""
        row, (leaves, tree) = self.row, jax.tree.flatten(values)

        def load_and_combine(ref: Any, prefix: tuple, count: int) -> Values:
            parts = [
                jax.tree.unflatten(tree, [ref[(*prefix, part, position)] for position in range(len(leaves))])
                for part in range(count)
            ]
            return functools.reduce(combine, parts)

        if row.tiling.warpgroup_count > 1:
            store_scalars(self.scratch.warpgroup_values, (pass_index, row.warpgroup), values)
            hardware.sync_barrier(self.scratch.barrier)
            values = load_and_combine(
                self.scratch.warpgroup_values, (pass_index,), row.tiling.warpgroup_count
            )
        if row.tiling.block_count > 1:
            index = row.index, pass_index, row.block
            pl.when(row.warpgroup == 0)(functools.partial(store_scalars, self.block_values, index, values))
            hardware.sync_cluster(self.scratch.cluster_barrier)
            values = load_and_combine(self.block_values, index[:2], row.tiling.block_count)
        return values
