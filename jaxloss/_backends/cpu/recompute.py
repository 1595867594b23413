"""Fallbacks that run only if a fast path has failed. They have no derivative."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.cpu.blocking import slice_block
from jaxloss._jax import compat
from jaxloss._numerics.barriers import add_barrier

_MAX_BLOCK_COUNT = 64  # A failed row is recomputed with its whole block.


def recompute_if[Tree](is_needed: Array, result: Tree, recompute: Callable[..., Tree], *inputs: Any) -> Tree:
    """`recompute(*inputs)` if it is needed, and otherwise `result`."""

    def run_fallback(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
        # Depending on the state stops XLA from hoisting this work out of the loop.
        flag, operands = add_barrier((state[0], inputs))
        # XLA may run a loop on one thread of a CPU, whatever its size, but not one that holds a sort.
        return compat.cast_to_varying((lax.sort(jnp.stack([flag, ~flag]))[0], recompute(*operands)), axes)

    # A loop that runs at most once. Unlike a conditional, it keeps its state in place and maps over shards.
    axes = compat.get_varying_axes((is_needed, result, inputs))
    return lax.while_loop(
        lambda state: state[0], run_fallback, compat.cast_to_varying((is_needed, result), axes)
    )[1]


def recompute_failed_rows[Tree](
    has_failed: Array, result: Tree, recompute: Callable[..., Tree], axis: int, *inputs: Any
) -> Tree:
    """`result`, with the `has_failed` rows from `recompute`, which gets a block of each of the `inputs`.

    All arrays have the same rank, with classes or size 1 on `axis`, and are whole on this device.
    """
    axis, row_count = axis % has_failed.ndim, max(has_failed.shape)
    # Blocks are cut from one axis. After a reshape, XLA could not write the gradient over its temporaries.
    block_axis = has_failed.shape.index(row_count)
    size = -(-row_count // _MAX_BLOCK_COUNT)

    def broadcast_rows(array: Array, rows: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(array, (*rows[:axis], array.shape[axis], *rows[axis + 1 :]))

    def broadcast_tree(arrays: Tree) -> Tree:
        return jax.tree.map(lambda array: broadcast_rows(array, has_failed.shape), arrays)

    if row_count == 1:
        return recompute_if(
            has_failed.any(),
            broadcast_tree(result),
            lambda *operands: broadcast_tree(recompute(*operands)),
            *inputs,
        )
    flags = add_barrier(has_failed.astype(jnp.float32))  # A CPU is slow to store booleans.

    def find_next_failure(start: Array) -> Array:
        rows = jnp.arange(row_count, dtype=jnp.int32)
        remaining = jnp.where(
            rows >= start, jnp.moveaxis(flags, block_axis, 0).reshape(row_count, -1).max(1), 0
        )
        return jnp.where(remaining > 0, rows, row_count).min()

    def recompute_block(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
        start, results = find_next_failure(state[0]), state[1]

        def slice_rows(array: Array) -> Array:
            return slice_block(array, start, size, block_axis)

        def update_rows(old: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                old, broadcast_rows(new, slice_rows(has_failed).shape), start, block_axis
            )

        return find_next_failure(start + size), jax.tree.map(
            update_rows, results, recompute(*jax.tree.map(slice_rows, inputs))
        )

    # The library takes this sum, which is far faster than the search.
    start = jnp.where(flags.sum() > 0, jnp.int32(0), row_count)
    return lax.while_loop(
        lambda state: state[0] < row_count, recompute_block, (start, broadcast_tree(result))
    )[1]
