"""How the row kernel divides a row among blocks, warpgroups and shared memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxloss._backends.mosaic_gpu.launch import WARPGROUP_SIZE

VECTOR_BYTES = 16
_TERM_BYTES = 4
_MAX_PARTIAL_VECTORS = 3
"""Of a row of an unaligned width: one at each end, and an empty one after it."""


class RowKernelConfig(NamedTuple):
    """The `config` of a tuning table's entry."""

    segment_bytes: int
    """A row gets one warpgroup for each this many bytes, up to the two limits below."""
    cluster_size: int
    """The most blocks that share a row. More than one needs compute capability 9."""
    warpgroup_count: int
    """The most in a block."""
    cache_bytes: int
    """The most shared memory for a block. A row that does not fit is read again in each pass."""
    term_cache_bytes: int = 0
    """The most shared memory for a block that also keeps the gradient's term, and so computes it once."""


class RowTiling(NamedTuple):
    """A row, extended to aligned addresses, is cut into segments of whole vectors.

    Each warpgroup takes `segment_count` adjacent segments, and holds one at a time.
    """

    class_count: int
    vector_size: int
    """Elements that one thread loads at once."""
    block_count: int = 1
    warpgroup_count: int = 1
    segment_count: int = 1
    caches_term: bool = False

    @property
    def is_aligned(self) -> bool:
        return self.class_count % self.vector_size == 0

    @property
    def vector_count(self) -> int:
        """Enough for a row that starts at any address."""
        max_row_start = 0 if self.is_aligned else self.vector_size - 1
        return math.ceil((max_row_start + self.class_count) / self.vector_size)

    @property
    def row_segment_count(self) -> int:
        return self.block_count * self.warpgroup_count * self.segment_count

    @property
    def min_whole_vector_count(self) -> int:
        """Of any segment. It must fill a tile, since its last tile is moved back to end with the segment."""
        return self.vector_count // self.row_segment_count - (0 if self.is_aligned else _MAX_PARTIAL_VECTORS)

    @property
    def tile_size(self) -> int:
        return WARPGROUP_SIZE * self.vector_size

    @property
    def tile_count(self) -> int:
        """Of the longest segment."""
        return math.ceil(self.vector_count / (self.row_segment_count * WARPGROUP_SIZE))

    @property
    def block_cache_size(self) -> int:
        """The elements of each input in one block's shared memory."""
        return self.warpgroup_count * self.tile_count * self.tile_size


def tile_row(
    class_count: int, itemsizes: Sequence[int], config: RowKernelConfig, has_term: bool
) -> RowTiling:
    """`itemsizes` are those of the inputs that have a value for each class. A term replaces the second."""
    tiling, class_bytes = RowTiling(class_count, VECTOR_BYTES // min(itemsizes)), sum(itemsizes)
    while tiling.min_whole_vector_count < WARPGROUP_SIZE:
        tiling = tiling._replace(vector_size=tiling.vector_size // 2)
    max_segment_count = max(1, tiling.vector_count // (WARPGROUP_SIZE + _MAX_PARTIAL_VECTORS))

    def divide_row(class_bytes: int) -> RowTiling:
        worker_count = min(math.ceil(class_count * class_bytes / config.segment_bytes), max_segment_count)
        block_count = min(config.cluster_size, worker_count)
        warpgroup_count = min(
            config.warpgroup_count, math.ceil(worker_count / block_count), max_segment_count // block_count
        )
        return tiling._replace(block_count=block_count, warpgroup_count=warpgroup_count)

    if has_term:
        bytes_with_term = class_bytes - itemsizes[1] + _TERM_BYTES
        with_term = divide_row(bytes_with_term)
        limit = config.cache_bytes if bytes_with_term == class_bytes else config.term_cache_bytes
        if with_term.block_cache_size * bytes_with_term <= limit:
            return with_term._replace(caches_term=True)
    tiling = divide_row(class_bytes)
    # With a capacity of three tiles or more, each part of an even split still fills one.
    tile_capacity = max(3, config.cache_bytes // (tiling.warpgroup_count * tiling.tile_size * class_bytes))
    return tiling._replace(segment_count=math.ceil(tiling.tile_count / tile_capacity))
