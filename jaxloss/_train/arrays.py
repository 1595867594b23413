"""Convert the caller's pytrees to pytrees of arrays."""

import mmap
import numbers
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxloss._api.inputs import abbreviate_value, convert_exactly, convert_to_array
from jaxloss._numerics.integers import WideInteger


def is_list_of_numbers(node: Any) -> bool:
    if not isinstance(node, list):
        return False
    leaves = jax.tree.leaves(node, is_leaf=lambda child: not isinstance(child, list))
    return bool(leaves) and all(isinstance(leaf, numbers.Real | np.bool) for leaf in leaves)


def is_dataframe(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def is_memory_mapped(array: Any) -> bool:
    """Whether an array is a view of a file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def map_arrays(
    convert: Callable[[Any, str], Any], tree: Any, name: str, is_leaf: Callable = is_list_of_numbers
) -> Any:
    """Apply `convert(leaf, leaf_name)` to each leaf."""
    return jax.tree.map_with_path(
        lambda path, leaf: convert(leaf, name + jax.tree_util.keystr(path)), tree, is_leaf=is_leaf
    )


def convert_to_device_array(leaf: Any, name: str) -> Array:
    array = jnp.asarray(convert_to_array(leaf, name))
    # A weak type would change after one step, and the next call would compile again.
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def convert_data(data: Any, name: str) -> Any:
    """Convert to arrays without a device transfer. A DataFrame becomes a dict, or a matrix if nested."""
    return map_arrays(_convert_data_leaf, _get_columns(data, name) if is_dataframe(data) else data, name)


def _convert_data_leaf(leaf: Any, name: str) -> Any:
    if is_dataframe(leaf):
        # In a matrix with a float column, large integers would be rounded silently.
        for index, column in enumerate(leaf.columns):
            values = leaf.iloc[:, index] if hasattr(leaf, "iloc") else leaf[column]
            convert_losslessly(values, f"{name}[{column!r}]")
    if isinstance(leaf, Mapping):
        return convert_data(dict(leaf), name)
    return leaf if is_memory_mapped(leaf) else convert_losslessly(leaf, name)


def _get_columns(frame: Any, name: str) -> OrderedDict:
    columns = OrderedDict((column, frame[column]) for column in frame.columns)
    if len(columns) < len(frame.columns):
        raise ValueError(f"{name} has duplicate column names. Rename them, or pass {name}.to_numpy().")
    return columns


def convert_losslessly(leaf: Any, name: str) -> Any:
    array = convert_exactly(leaf, name)
    if isinstance(array, WideInteger):
        raise ValueError(
            f"{name} contains integers beyond 32 bits, which JAX would round. Subtract an offset, scale them "
            'to floats yourself, or call jax.config.update("jax_enable_x64", True).'
        )
    return array if isinstance(array, Array) else np.asarray(array)


def match_dtypes(new: Any, old: Any, name: str) -> Any:
    """Cast `new` to the dtypes of `old`, since a loop carry has fixed types. Rejects float to integer."""

    def is_compatible(leaf: Any, old_leaf: Array) -> bool:
        is_float, was_float = (jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact) for x in (leaf, old_leaf))
        return jnp.shape(leaf) == old_leaf.shape and is_float <= was_float

    structures = set(map(jax.tree.structure, (new, old)))
    if len(structures) > 1 or not jax.tree.all(jax.tree.map(is_compatible, new, old)):
        before, after = (
            abbreviate_value(jax.tree.map(lambda leaf: jax.typeof(leaf).str_short(), x)) for x in (old, new)
        )
        raise ValueError(
            f"A step must keep the structure, shapes and dtype kinds of {name}, but converts {before} to "
            f"{after}. Initialize it with the latter types: for example, 0.0 instead of 0."
        )
    new = jax.tree.map(jnp.asarray, new)
    return jax.tree.map(
        lambda leaf, old_leaf: leaf if leaf.dtype == old_leaf.dtype else leaf.astype(old_leaf.dtype), new, old
    )


def find_mesh(tree: Any) -> Mesh | None:
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree))
    return next((sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)), None)  # type: ignore[return-value]


def replicate_on_mesh(tree: Any, mesh: Mesh | None) -> Any:
    """Replicate the leaves that have no mesh, as a step would, so that every call uses the same program."""
    if mesh is None:
        return tree

    def replicate_leaf(leaf: Array) -> Array:
        if find_mesh(leaf):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):  # device_put cannot send these to other hosts.
            key_data = replicate_leaf(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(leaf))
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(replicate_leaf, tree)


@jax.jit
def copy_arrays(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)
