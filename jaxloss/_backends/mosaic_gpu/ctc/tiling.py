"""How a sequence's lattice is cut into tiles of indices and groups of frames."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.mosaic_gpu.launch import WARPGROUP_SIZE

MAX_TILES_PER_GROUP = 16
"""A thread holds a group and the next group's inputs in registers. More tiles would spill."""
MAX_LABEL_COUNT = MAX_TILES_PER_GROUP * WARPGROUP_SIZE - 1


class KernelConfig(NamedTuple):
    max_group_size: int = 8
    """The most frames that are loaded and stored together."""

    def get_group_size(self, index_count: int) -> int:
        return min(self.max_group_size, MAX_TILES_PER_GROUP // count_tiles(index_count))


def count_tiles(index_count: int) -> int:
    return -(-index_count // WARPGROUP_SIZE)


def interleave_indices(array: Array) -> Array:
    """Pad the last axis with zeros to whole tiles, in the order of `CtcSteps`. Index 0 stays first."""
    *batch_shape, index_count = array.shape
    tile_count = count_tiles(index_count)
    padded = jnp.pad(array, [(0, 0)] * len(batch_shape) + [(0, tile_count * WARPGROUP_SIZE - index_count)])
    return padded.reshape(*batch_shape, WARPGROUP_SIZE, tile_count).swapaxes(-1, -2).reshape(padded.shape)
