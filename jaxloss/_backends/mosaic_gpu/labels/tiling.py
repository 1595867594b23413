"""How the Mosaic kernel divides a row among warpgroups, tiles and shared memory."""

import math
from typing import NamedTuple

from jaxloss._backends.mosaic_gpu.launch import WARPGROUP_SIZE


class KernelConfig(NamedTuple):
    """The `config` of a tuning table's entry."""

    warpgroup_count: int
    unroll: int
    """Tiles that a warpgroup loads before it uses the first."""
    cache_bytes: int
    """How much of a row a block keeps in shared memory for the gradient. The remainder is read again."""
    cluster_size: int = 1
    """The most blocks that may share a row, so that their shared memory holds it."""
    prefetch: bool = False
    """Whether the whole row is prefetched into L2. Like a cluster, it needs compute capability 9."""


class Tiling(NamedTuple):
    """A row is: up to `vector_size - 1` elements before the first aligned address, a partial tile, whole
    tiles, and a few elements after the last aligned address."""

    class_count: int
    vector_size: int
    """Elements that one thread loads at once."""
    warpgroup_count: int
    unroll: int
    cached_tile_count: int
    block_count: int = 1
    """The number of blocks that share the row."""
    prefetch: bool = False

    @property
    def worker_count(self) -> int:
        """The warpgroups of all its blocks."""
        return self.block_count * self.warpgroup_count

    @property
    def tile_size(self) -> int:
        return WARPGROUP_SIZE * self.vector_size

    @property
    def is_aligned(self) -> bool:
        return self.class_count % self.vector_size == 0

    @property
    def vector_sizes(self) -> tuple[int, ...]:
        """Of its tiles, and of the scalar tiles at its ends."""
        return (self.vector_size,) if self.is_aligned else (self.vector_size, 1)

    @property
    def aligned_span(self) -> int:
        return _get_aligned_span(self.class_count, self.vector_size)

    @property
    def tile_count(self) -> int:
        return self.aligned_span // self.tile_size

    @property
    def partial_tile_size(self) -> int:
        return self.aligned_span % self.tile_size

    @property
    def batch_size(self) -> int:
        """Elements that a warpgroup visits in one iteration of its loop."""
        return self.unroll * self.tile_size

    @property
    def batch_count(self) -> int:
        return self.tile_count // self.unroll

    @property
    def is_fully_cached(self) -> bool:
        return self.cached_tile_count == self.tile_count

    @property
    def block_cache_size(self) -> int:
        """The elements in one block's cache."""
        batch_count = math.ceil(self.cached_tile_count / (self.unroll * self.block_count))
        return max(1, min(self.tile_count, batch_count * self.unroll)) * self.tile_size


def _get_aligned_span(class_count: int, vector_size: int) -> int:
    """The number of elements in whole, aligned vectors that a row holds, wherever it starts."""
    return (
        class_count
        if class_count % vector_size == 0
        else (class_count - vector_size + 1) // vector_size * vector_size
    )


def tile_row(class_count: int, itemsize: int, config: KernelConfig, with_gradient: bool) -> Tiling:
    vector_size = 16 // itemsize
    while _get_aligned_span(class_count, vector_size) < WARPGROUP_SIZE * vector_size:
        vector_size //= 2
    tiling = Tiling(class_count, vector_size, config.warpgroup_count, config.unroll, 0)
    batch_count = math.ceil(tiling.tile_count / tiling.unroll)
    prefetch = config.prefetch and vector_size * itemsize == 16  # It takes only addresses aligned to that.
    tiling = tiling._replace(warpgroup_count=min(config.warpgroup_count, batch_count), prefetch=prefetch)
    tile_capacity = config.cache_bytes // (tiling.tile_size * itemsize) if with_gradient else 0
    if tile_capacity >= tiling.tile_count:
        return tiling._replace(cached_tile_count=tiling.tile_count)
    batch_capacity = tile_capacity // tiling.unroll
    block_count = min(config.cluster_size, math.ceil(batch_count / batch_capacity)) if batch_capacity else 1
    return tiling._replace(
        block_count=block_count,
        cached_tile_count=min(tiling.tile_count, block_count * batch_capacity * tiling.unroll),
    )
