"""The float32 copies through which half-precision parameters are updated.

An update that is smaller than half a unit in the last place would be lost in the parameter itself.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._numerics.dtypes import is_float

type Copies = list[Array | None]
"""For each leaf of the parameters, its float32 copy if it is in half precision, and otherwise None."""


def is_half_precision(leaf: Any) -> bool:
    return is_float(leaf) and leaf.dtype.itemsize < 4


def create_copies(params: Any, saved: list | None) -> Copies:
    """The `saved` copies where they match `params`, and new ones elsewhere."""
    leaves = jax.tree.leaves(params)
    candidates = saved if saved is not None and len(saved) == len(leaves) else leaves
    return [
        jnp.asarray(copy if copy is not None and jnp.shape(copy) == leaf.shape else leaf).astype(jnp.float32)
        if is_half_precision(leaf)
        else None
        for leaf, copy in zip(leaves, candidates, strict=True)
    ]


def merge_copies(params: Any, copies: Copies) -> Any:
    """The master parameters, which the optimizer updates.

    Where a parameter is not its rounded copy, the caller or `loss_fn` has changed it, and its value is used.
    """

    def merge_leaf(leaf: Array, copy: Array | None) -> Array:
        if copy is None:
            return leaf
        # Compared as bits, since XLA may drop a cast to half precision and back.
        integer_dtype = f"uint{jnp.finfo(leaf.dtype).bits}"
        bits = [lax.bitcast_convert_type(array, integer_dtype) for array in (leaf, copy.astype(leaf.dtype))]
        return jnp.where(bits[0] == bits[1], copy, leaf.astype(copy.dtype))

    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(structure, map(merge_leaf, leaves, copies))


def extract_copies(master_params: Any, params: Any) -> Copies:
    pairs = zip(jax.tree.leaves(master_params), jax.tree.leaves(params), strict=True)
    return [master if is_half_precision(leaf) else None for master, leaf in pairs]


def cast_like(tree: Any, template: Any) -> Any:
    return jax.tree.map(lambda leaf, other: leaf.astype(other.dtype), tree, template)


def widen_like(opt_state: Any, template: Any) -> Any:
    """A state that was initialized from half-precision parameters, in the dtypes of `template`."""

    def widen_leaf(leaf: Array, expected: Any) -> Array:
        return leaf.astype(jnp.float32) if is_half_precision(leaf) and expected.dtype == jnp.float32 else leaf

    return jax.tree.map(widen_leaf, opt_state, template)
