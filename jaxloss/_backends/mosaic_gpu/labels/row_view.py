"""A warpgroup's loop over its tiles of a row.

The logits are addressed as one flat array with 64-bit offsets, so a row of any width is read in
aligned 128-bit vectors, with a tile of scalar loads at each end.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxloss._backends.mosaic_gpu.labels.tiling import Tiling
from jaxloss._backends.mosaic_gpu.launch import WARPGROUP_SIZE
from jaxloss._backends.mosaic_gpu.layouts import create_filled_tile, set_layout


class TileIndex(NamedTuple):
    """The position of a tile that one warpgroup loads or stores at once."""

    vector_size: int
    start: Array
    static_offset: int
    """It begins at column `start + static_offset`, counted from the row's first aligned address if
    `vector_size` is over 1. As a separate constant, the offset costs no instruction."""
    is_new: Callable[[Array], Array] | None = None
    """Which positions no other tile covers, if not all."""
    slot: Array | None = None
    """`start`, in its block's cache, if it is cached."""


class Source(enum.Enum):
    """Where a pass reads the logits."""

    MEMORY = enum.auto()
    """Device memory. The pass fills the cache."""
    CACHE = enum.auto()
    """The cache, and device memory for what it does not hold."""
    ZEROS = enum.auto()
    """The pass gets zeros."""


type Visit[Carry] = Callable[[TileIndex, Array, Carry], Carry]


class RowView:
    """A warpgroup's view of its row."""

    def __init__(self, tiling: Tiling, logits: Any, cache: Any, zero: Array) -> None:
        """No compiler must be able to bound `zero`, or it would drop the branches of `_visit_tiles`."""
        self.tiling, self.logits, self.cache, self.zero = tiling, logits, cache, zero
        self.index, self.warpgroup = lax.axis_index("row"), lax.axis_index("warpgroup")
        self.block = lax.axis_index("block") if tiling.block_count > 1 else 0
        self.worker = self.warpgroup * tiling.block_count + self.block
        low_bits = tiling.vector_size - 1
        self.unaligned_count = -((self.index & low_bits) * (tiling.class_count & low_bits)) & low_bits
        self.positions = {
            vector_size: set_layout(lax.iota(np.int32, WARPGROUP_SIZE * vector_size), vector_size).astype(
                np.float32
            )
            for vector_size in tiling.vector_sizes
        }

    def get_offset(self, column: Array, vector_size: int = 1, static_offset: int = 0) -> Array:
        with jax.enable_x64(True):
            offset = self.index.astype(np.int64) * self.tiling.class_count + column.astype(np.int64)
            # Rounding up skips the unaligned elements, and proves the alignment to the compiler.
            return ((offset + (vector_size - 1)) & -vector_size) + static_offset

    def get_prefetch_window(self) -> Any:
        """This warpgroup's part of the row, if that were cut into equal, aligned parts."""
        vector_size = self.tiling.vector_size
        size = self.tiling.aligned_span // vector_size // self.tiling.worker_count * vector_size
        return self.logits.at[pl.ds(self.get_offset(self.worker * size, vector_size), size)]

    def _get_window(self, tile: TileIndex) -> Any:
        return pl.ds(
            self.get_offset(tile.start, tile.vector_size, tile.static_offset),
            WARPGROUP_SIZE * tile.vector_size,
        )

    def _get_cache_window(self, tile: TileIndex) -> Any:
        assert tile.slot is not None
        return pl.ds(
            (tile.slot & -tile.vector_size) + (tile.static_offset - self.tiling.partial_tile_size),
            self.tiling.tile_size,
        )

    def _load_tile(self, source: Source, tile: TileIndex) -> Array:
        if source is Source.ZEROS:
            return create_filled_tile(tile.vector_size, 0)
        is_cached = source is Source.CACHE and tile.slot is not None
        values = (
            self.cache[self._get_cache_window(tile)] if is_cached else self.logits[self._get_window(tile)]
        )
        return set_layout(values, tile.vector_size)

    def store_tile(self, output: Any, tile: TileIndex, values: Array) -> None:
        output[self._get_window(tile)] = set_layout(values.astype(output.dtype), tile.vector_size)

    def mask_column(self, tile: TileIndex, column: Array) -> Array:
        """1, but 0 at `column`. From a comparison of floats, that takes one instruction."""
        start = tile.start if tile.vector_size == 1 else tile.start + self.unaligned_count
        position = (column - start - tile.static_offset).astype(np.float32)
        return jnp.where(self.positions[tile.vector_size] != position, np.float32(1), np.float32(0))

    def owns_column(self, column: Array) -> Array:
        """Whether this is the one warpgroup whose tiles cover `column`."""
        tiling = self.tiling
        position = jnp.minimum(
            jnp.maximum(column - self.unaligned_count - tiling.partial_tile_size, 0),
            tiling.tile_count * tiling.tile_size - 1,
        )
        return self.worker == lax.rem(
            lax.div(position, np.int32(tiling.batch_size)), np.int32(tiling.worker_count)
        )

    def fold[Carry](self, source: Source, visit: Visit[Carry], carry: Carry) -> Carry:
        """Visit this warpgroup's tiles, with their logits in float32.

        The uncached ones come last from memory and then first, backwards, while they are newest in L2.
        """
        cached = min(self.tiling.cached_tile_count // self.tiling.unroll, self.tiling.batch_count)
        segments: list[Callable[..., Carry]] = [
            functools.partial(self._fold_batches, 0, cached),
            functools.partial(self._fold_batches, cached, self.tiling.batch_count),
            self._fold_remainder,
        ]
        for fold_segment in reversed(segments) if source is Source.CACHE else segments:
            carry = fold_segment(source, visit, carry)
        return carry

    def _visit_tiles[Carry](
        self, source: Source, visit: Visit[Carry], tiles: list[TileIndex], carry: Carry
    ) -> Carry:
        loaded = [self._load_tile(source, tile) for tile in tiles]
        if source is not Source.ZEROS and all(tile.vector_size > 1 for tile in tiles):
            # Stops LLVM from sinking each load into its branch. Mosaic has no barrier for scalar tiles.
            loaded = lax.optimization_barrier(loaded)

        def visit_step(tile: TileIndex, values: Array, carry: Carry) -> Carry:
            if source is Source.MEMORY and tile.slot is not None:
                self.cache[self._get_cache_window(tile)] = values
            return visit(tile, values.astype(np.float32), carry)

        for tile, values in zip(tiles, loaded, strict=True):
            # Always true. Without a branch between tiles, ptxas interleaves their arithmetic, which takes
            # the registers of a second block, and delays each load until it is needed.
            is_inside = tile.start < self.tiling.class_count - tile.static_offset
            carry = _update_if(is_inside, functools.partial(visit_step, tile, values), carry)
        return carry

    def _list_tiles(self, start: Array, first: int, end: int, slot: Array | None) -> list[TileIndex]:
        tiling = self.tiling
        static_offsets = [tiling.partial_tile_size + i * tiling.tile_size for i in range(first, end)]
        return [
            TileIndex(tiling.vector_size, start, static_offset, slot=slot) for static_offset in static_offsets
        ]

    def _fold_batches[Carry](
        self, first: int, end: int, source: Source, visit: Visit[Carry], carry: Carry
    ) -> Carry:
        """Batch i goes to worker i % worker_count, and has index i // block_count in its block's cache."""
        if first == end:
            return carry
        tiling, step = self.tiling, np.int32(self.tiling.worker_count)
        is_cached = end * tiling.unroll <= tiling.cached_tile_count
        low, high = (lax.div(batch + step - 1 - self.worker, step) for batch in (first, end))

        def visit_step(iteration: Array, carry: Carry) -> Carry:
            iteration = low + high - 1 - iteration if source is Source.CACHE else iteration
            # Hidden from LLVM, which would drop the masks that prove the alignment, and narrow the loads.
            start = slot = lax.optimization_barrier((iteration * step + self.worker) * tiling.batch_size)
            if tiling.block_count > 1:
                slot = lax.optimization_barrier(
                    (iteration * tiling.warpgroup_count + self.warpgroup) * tiling.batch_size
                )
            tiles = self._list_tiles(start, 0, tiling.unroll, slot if is_cached else None)
            return self._visit_tiles(source, visit, tiles, carry)

        return lax.fori_loop(low, high, visit_step, carry)

    def _fold_remainder[Carry](self, source: Source, visit: Visit[Carry], carry: Carry) -> Carry:
        """The tiles after the last whole batch, and the ends, each with the worker whose tile it overlaps."""
        tiling, zero = self.tiling, lax.optimization_barrier(self.zero)
        unaligned_count = self.unaligned_count.astype(np.float32)
        front: list[TileIndex] = []
        other_blocks_size = (
            tiling.batch_count - tiling.batch_count // tiling.block_count
        ) * tiling.batch_size
        slot = zero - other_blocks_size if tiling.is_fully_cached else None
        back = self._list_tiles(zero, tiling.batch_count * tiling.unroll, tiling.tile_count, slot)
        if tiling.partial_tile_size:
            front.append(
                TileIndex(tiling.vector_size, zero, 0, lambda position: position < tiling.partial_tile_size)
            )
        if not tiling.is_aligned:
            front.append(TileIndex(1, zero, 0, lambda position: position < unaligned_count))
            last = tiling.class_count - WARPGROUP_SIZE
            back.append(
                TileIndex(
                    1, zero, last, lambda position: position >= unaligned_count + (tiling.aligned_span - last)
                )
            )
        last_owner = (tiling.tile_count - 1) // tiling.unroll % tiling.worker_count
        for owner, tiles in [(0, front), (last_owner, back)]:
            if tiles:
                visit_step = functools.partial(self._visit_tiles, source, visit, tiles)
                carry = _update_if(self.worker == owner, visit_step, carry)
        return carry


def _update_if[Carry](condition: Array, update: Callable[[Carry], Carry], carry: Carry) -> Carry:
    return lax.cond(condition, update, lambda carry: carry, carry)
