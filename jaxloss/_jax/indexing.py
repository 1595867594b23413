"""Gathers and scatters that keep their arrays sharded, under any mesh axis type."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxloss._jax import compat
from jaxloss._jax.placement import get_mesh, get_mesh_axes
from jaxloss._jax.sharding import shard_like


def gather_rows(table: Array, indices: Array) -> Array:
    """Return `table[indices]`, with the sharding of `indices`."""
    mesh = get_mesh((table, indices))
    if not get_mesh_axes(mesh, AxisType.Explicit):
        return table.at[indices].get(mode="clip")
    spec = PartitionSpec(*jax.typeof(indices).sharding.spec, *jax.typeof(table).sharding.spec[1:])
    return table.at[indices].get(mode="clip", out_sharding=NamedSharding(mesh, spec))


def gather_along_axis(array: Array, indices: Array, axis: int) -> Array:
    """Gather each row's elements at its `indices`. An index that is out of range gives 0."""
    axis %= array.ndim
    batch_axes = tuple(index for index in range(array.ndim) if index != axis)
    dimension_numbers = lax.GatherDimensionNumbers((), (axis,), (axis,), batch_axes, batch_axes)

    def gather_values(array: Array, indices: Array) -> Array:
        row_indices, slice_sizes = (
            _broadcast_indices(indices, array, axis),
            tuple(int(size != 0) for size in array.shape),
        )
        values = lax.gather(array, row_indices[..., None], dimension_numbers, slice_sizes, mode="clip")
        return jnp.where((row_indices >= 0) & (row_indices < array.shape[axis]), values, 0)

    return _call_with_auto_axes(gather_values, array, indices, replicated_axis=axis)


def scatter_along_axis(array: Array, indices: Array, values: Array, axis: int) -> Array:
    """Write each row's `values` into `array` at its `indices`, dropping those that are out of range."""
    axis %= array.ndim
    batch_axes = tuple(index for index in range(array.ndim) if index != axis)
    dimension_numbers = lax.ScatterDimensionNumbers((), (axis,), (axis,), batch_axes, batch_axes)

    def scatter_values(array: Array, indices: Array, values: Array) -> Array:
        return lax.scatter(
            array, _broadcast_indices(indices, array, axis)[..., None], values, dimension_numbers, mode="drop"
        )

    return _call_with_auto_axes(scatter_values, array, indices, values)


def gather_columns(matrices: Array, indices: Array) -> Array:
    """Gather [..., rows, k] from `matrices` [..., rows, width] at `indices` [..., k].

    On a CPU this is much faster than `gather_along_axis`.
    """
    gather = _vmap_leading_axes(lambda matrix, columns: matrix.at[:, columns].get(mode="clip"), indices)
    return _call_with_auto_axes(gather, matrices, indices, replicated_axis=matrices.ndim - 1)


def scatter_add_columns(matrices: Array, indices: Array, values: Array) -> Array:
    scatter_add = _vmap_leading_axes(
        lambda matrix, columns, updates: matrix.at[:, columns].add(updates, mode="clip"), indices
    )
    return _call_with_auto_axes(scatter_add, matrices, indices, values)


def _vmap_leading_axes(function: Callable[..., Array], indices: Array) -> Callable[..., Array]:
    for _ in indices.shape[:-1]:
        function = jax.vmap(function)
    return function


def flatten_and_replicate(array: Array) -> Array:
    """Reshape `array` to a matrix of its rows, replicated over Explicit mesh axes."""
    mesh = get_mesh(array)
    if get_mesh_axes(mesh, AxisType.Explicit):
        array = jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec()))
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def unflatten_like(rows: Array, reference: Array) -> Array:
    """The inverse of `flatten_and_replicate`."""
    return shard_like(rows.reshape(reference.shape), reference)


def get_flat_row_indices(array: Array) -> Array:
    """Return the index of each row of `array` in `flatten_and_replicate(array)`."""
    return jnp.arange(math.prod(array.shape[:-1]), dtype=jnp.int32).reshape(array.shape[:-1])


def _broadcast_indices(indices: Array, array: Array, axis: int) -> Array:
    return jnp.broadcast_to(indices, (*array.shape[:axis], indices.shape[axis], *array.shape[axis + 1 :]))


def _call_with_auto_axes(
    function: Callable[..., Array], *arrays: Array, replicated_axis: int | None = None
) -> Array:
    """Call `function` with Auto mesh axes, because JAX cannot infer its sharding under Explicit axes.

    The result has the sharding of the first array, except that `replicated_axis` is replicated.
    """
    mesh, arrays = get_mesh(arrays), compat.cast_to_varying(arrays)
    if not (explicit_axes := get_mesh_axes(mesh, AxisType.Explicit)):
        return function(*arrays)
    spec = (
        None if axis == replicated_axis else mesh_axes
        for axis, mesh_axes in enumerate(jax.typeof(arrays[0]).sharding.spec)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=explicit_axes, out_sharding=PartitionSpec(*spec))(
            *arrays
        )
