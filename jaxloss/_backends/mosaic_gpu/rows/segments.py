"""A warpgroup's segments of a row: their copy into shared memory, and the loops over their tiles.

The inputs are addressed as flat arrays with 64-bit offsets. A position counts from the aligned address at or
before the row's start, so a vector is aligned in device memory and in shared memory alike.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxloss._backends.mosaic_gpu import hardware
from jaxloss._backends.mosaic_gpu.launch import WARPGROUP_SIZE
from jaxloss._backends.mosaic_gpu.layouts import create_filled_tile, set_layout
from jaxloss._backends.mosaic_gpu.rows.tiling import RowTiling


class CachedInput(NamedTuple):
    source: Any
    cache: Any
    padding: float
    """A value that adds nothing to any sum, for the positions outside the segment."""


class Window(NamedTuple):
    """The position of one tile."""

    vector_size: int
    column: Array
    """Its first class. A tile in shared memory may start before the row, in padding."""
    in_cache: Any
    in_memory: Any

    def load_tile(self, cache: Any) -> Array:
        return set_layout(cache[self.in_cache], self.vector_size)

    def store_tile(self, output: Any, values: Array) -> None:
        output[self.in_memory] = set_layout(values.astype(output.dtype), self.vector_size)


def fold_range[Carry](count: int, step: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """With an int32 index in x64 mode too."""
    return (
        step(jnp.int32(0), carry) if count == 1 else lax.fori_loop(np.int32(0), np.int32(count), step, carry)
    )


class Segment:
    def __init__(self, row: "Row", index: Array) -> None:
        self._row, self._tiling = row, (tiling := row.tiling)
        quotient, remainder = divmod(tiling.vector_count, tiling.row_segment_count)
        self._start, stop = (
            (bound * quotient + jnp.minimum(bound, remainder)) * tiling.vector_size
            for bound in (index, index + 1)
        )
        self._is_first, self._is_last = index == 0, index == tiling.row_segment_count - 1
        # The bounds of its whole vectors.
        self._first = jnp.maximum(self._start, (row.row_start + tiling.vector_size - 1) & -tiling.vector_size)
        self._stop = jnp.minimum(stop, (row.row_start + tiling.class_count) & -tiling.vector_size)

    def _get_window(self, position: Array, vector_size: int) -> Window:
        row, size = self._row, WARPGROUP_SIZE * vector_size
        # The masks below prove the alignment. Knowing `position`, LLVM would drop them and narrow the loads.
        position = lax.optimization_barrier(position)
        slot = row.warpgroup * (self._tiling.tile_count * self._tiling.tile_size) + position - self._start
        column = position - row.row_start
        return Window(
            vector_size,
            column,
            pl.ds(slot & -vector_size, size),
            pl.ds(row.get_offset(column, vector_size), size),
        )

    def _get_cached_window(self, index: Array | int) -> Window:
        return self._get_window(self._start + index * self._tiling.tile_size, self._tiling.vector_size)

    def fold_tiles[Carry](self, visit: Callable[[Window, Carry], Carry], carry: Carry) -> Carry:
        """Visit each of its classes once, with padding around them."""
        return fold_range(
            self._tiling.tile_count, lambda index, carry: visit(self._get_cached_window(index), carry), carry
        )

    def cover_classes(self, visit: Callable[[Window], None]) -> None:
        """Visit each of its classes at least once, and nothing else."""
        tiling, row_start = self._tiling, self._row.row_start

        def visit_vectors(index: Array, _: None) -> None:
            position = jnp.minimum(self._first + index * tiling.tile_size, self._stop - tiling.tile_size)
            visit(self._get_window(position, tiling.vector_size))

        def visit_end(side: Array, _: None) -> None:
            position = row_start + side * (tiling.class_count - WARPGROUP_SIZE)
            is_own_end = ((side == 0) & self._is_first) | ((side == 1) & self._is_last)
            pl.when(is_own_end)(lambda: visit(self._get_window(position, 1)))

        fold_range(tiling.tile_count, visit_vectors, None)
        if not tiling.is_aligned:
            fold_range(2, visit_end, None)

    def load_inputs(self) -> None:
        tiling, inputs = self._tiling, self._row.inputs
        last_tiles = range(tiling.min_whole_vector_count // WARPGROUP_SIZE, tiling.tile_count)
        for index in last_tiles if tiling.is_aligned else (0, *last_tiles):
            window = self._get_cached_window(index)
            for _, cache, padding in inputs:
                cache[window.in_cache] = create_filled_tile(tiling.vector_size, padding, cache.dtype)

        def copy_window(window: Window) -> None:
            for source, cache, _ in inputs:
                hardware.start_copy(
                    source.at[window.in_memory], cache.at[window.in_cache], window.vector_size
                )

        if tiling.segment_count > 1:
            hardware.wait_for_copies()  # Its barrier follows the last reads of the previous segment.
        self.cover_classes(copy_window)
        hardware.wait_for_copies()


class Row:
    """A warpgroup's view of its row."""

    def __init__(self, tiling: RowTiling, inputs: Sequence[CachedInput]) -> None:
        self.tiling, self.inputs = tiling, inputs
        self.index, self.warpgroup = lax.axis_index("row"), lax.axis_index("warpgroup")
        self.block = lax.axis_index("block") if tiling.block_count > 1 else jnp.int32(0)
        self.worker = self.block * tiling.warpgroup_count + self.warpgroup
        low_bits = tiling.vector_size - 1
        self.row_start = ((self.index & low_bits) * (tiling.class_count & low_bits)) & low_bits
        """The position of its first class."""
        self._pass_count = 0

    def get_offset(self, column: Array, alignment: int = 1) -> Array:
        with jax.enable_x64(True):
            offset = self.index.astype(np.int64) * self.tiling.class_count + column.astype(np.int64)
            return offset & -alignment

    def fold_segments[Carry](
        self, visit: Callable[[Segment, Carry], Carry], carry: Carry, reads_inputs: bool = True
    ) -> Carry:
        """One pass. Passes alternate in direction, so each starts with the segment that is still cached."""
        count, pass_index = self.tiling.segment_count, self._pass_count
        self._pass_count += reads_inputs

        def visit_step(step: Array, carry: Carry) -> Carry:
            segment = Segment(self, self.worker * count + (count - 1 - step if pass_index % 2 else step))
            if reads_inputs and not pass_index:
                segment.load_inputs()
            elif reads_inputs and count > 1:
                pl.when(step > 0)(segment.load_inputs)
            return visit(segment, carry)

        return fold_range(count, visit_step, carry)
