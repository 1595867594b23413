"""Process a CPU's rows in blocks, so that their temporaries stay in the cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_BLOCK_ELEMENT_COUNT = 2**20


def map_over_row_blocks[Tree](evaluate: Callable[..., Tree], axis: int, *inputs: Any) -> Tree:
    """`evaluate(*inputs)`, for results of one number a row. `axis` is counted from the end."""
    shape = jnp.broadcast_shapes(*(array.shape for array in jax.tree.leaves(inputs)))
    leading, flat = shape[:axis], flatten_leading_axes(shape[:axis], inputs)
    row_shape = (math.prod(leading), 1, *shape[axis:][1:])
    block_count = -(-math.prod(shape) // _BLOCK_ELEMENT_COUNT)
    # Only the first axis gives contiguous blocks.
    block_axis = 0 if 2 * row_shape[0] >= block_count else row_shape.index(max(row_shape))
    row_count, block_size = row_shape[block_axis], -(-row_shape[block_axis] // block_count)
    if block_size == row_count:
        return evaluate(*inputs)

    def evaluate_block(start: Array) -> Tree:
        return evaluate(*jax.tree.map(lambda array: slice_block(array, start, block_size, block_axis), flat))

    def concatenate_blocks(blocks: Array) -> Array:
        # The last block is moved back to fit, so it repeats rows of the one before it.
        blocks = jnp.moveaxis(blocks, block_axis + 1, 1)
        body = blocks[:-1].reshape(-1, *blocks.shape[2:])
        result = jnp.moveaxis(jnp.concatenate([body, blocks[-1, len(body) - row_count :]]), 0, block_axis)
        return result.reshape(leading + result.shape[1:])

    return jax.tree.map(concatenate_blocks, lax.map(evaluate_block, jnp.arange(0, row_count, block_size)))


def slice_block(array: Array, start: Array, size: int, axis: int) -> Array:
    """An array that broadcasts along the axis is the same for every block."""
    return array if array.shape[axis] == 1 else lax.dynamic_slice_in_dim(array, start, size, axis)


def flatten_leading_axes[Tree](leading: tuple[int, ...], tree: Tree) -> Tree:
    """Each array with its `leading` axes, broadcast in full, as one. The classes are then on axis 1."""

    def flatten_array(array: Array) -> Array:
        trailing = array.shape[len(leading) :]
        return jnp.broadcast_to(array, leading + trailing).reshape(math.prod(leading), *trailing)

    return jax.tree.map(flatten_array, tree)
