"""Run a function on each device's shard, under any type of mesh axis, with no mesh argument."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxloss._jax import compat
from jaxloss._jax.placement import count_auto_devices, dispatch_on_locality, get_mesh, get_mesh_axes
from jaxloss._jax.platforms import Platform, call_with_platform, dispatch_on_platform

type DimensionNames = str
"""A name for each axis of an array, separated by spaces. One that starts with "whole" is never split."""
type MeshAxes = tuple[Hashable, ...]


class ShardInfo(NamedTuple):
    axes: dict[str, MeshAxes]
    """The manual mesh axes that each dimension is split over."""
    unpadded_sizes: dict[str, int]
    """The size of each dimension that its devices do not divide. The padding may hold anything."""
    device_count: int
    """The number of devices that XLA may still split the arrays over."""
    is_manual: bool
    """Whether the arrays are shards already, and not the global arrays."""
    platform: Platform

    def get_padding_mask(self, name: str, size: int) -> Array:
        """True at each of this shard's `size` indices along dimension `name` that is not padding."""
        indices = lax.axis_index(self.axes[name]) * size + jnp.arange(size, dtype=jnp.int32)
        return indices < self.unpadded_sizes[name]


def map_over_shards(
    function: Callable[..., Any], args: tuple, inputs: tuple, outputs: Any, is_differentiable: bool = False
) -> Any:
    """`function(shard, *args)` on every device. It does its own sums over `shard.axes`.

    `inputs` and `outputs` are pytrees with the `DimensionNames` of each array. The first array to have a
    dimension decides how it is split. Explicit axes are read from the types. Auto axes are known only
    to the compiler, which calls back once it has chosen. Where it cannot, XLA partitions the function
    itself: on a TPU, within a `shard_map`, and if `is_differentiable`.
    """
    (operands, in_tree), (out_names, out_tree) = jax.tree.flatten(args), jax.tree.flatten(outputs)
    in_names, mesh = jax.tree.leaves(inputs), get_mesh(args)
    explicit_axes, device_count = get_mesh_axes(mesh, AxisType.Explicit), count_auto_devices(mesh)
    is_manual = bool(explicit_axes or get_mesh_axes(mesh, AxisType.Manual))

    def run_shard(shard: ShardInfo, *operands: Array) -> list[Array]:
        return jax.tree.leaves(function(shard, *jax.tree.unflatten(in_tree, operands)))

    def run_on_platform(axes: dict[str, MeshAxes], operands: Sequence[Array], platform: Platform) -> list:
        shard = ShardInfo(axes, {}, device_count, is_manual, platform)
        if is_differentiable or device_count == 1 or is_manual:
            return run_shard(shard, *operands)
        unsplit = shard._replace(device_count=1)
        return dispatch_on_platform(
            lambda: _create_partitioned_call(run_shard, mesh, unsplit, in_names, out_names)(*operands),
            tpu=lambda: dispatch_on_locality(
                None if mesh.empty else False,
                partial(run_shard, unsplit, *operands),
                partial(run_shard, shard, *operands),
            ),
        )

    def run_operands(axes: dict[str, MeshAxes], *operands: Array) -> list[Array]:
        if is_differentiable:  # Differentiating a branch on the platform would save every branch's residuals.
            return run_on_platform(axes, operands, "cpu" if jax.default_backend() == "cpu" else "other")
        return call_with_platform(partial(run_on_platform, axes, operands))

    if not explicit_axes or not (manual_axes := set(explicit_axes) - compat.get_vmapped_axes()):
        return jax.tree.unflatten(out_tree, run_operands({}, *operands))
    axes = _assign_mesh_axes(in_names, [jax.typeof(operand).sharding.spec for operand in operands])
    in_specs, out_specs = ([_create_spec(names, axes) for names in side] for side in (in_names, out_names))
    results = jax.shard_map(
        partial(run_operands, axes),
        mesh=mesh,
        in_specs=tuple(in_specs),
        out_specs=out_specs,
        axis_names=manual_axes,
    )(*map(partial(_reshard_array, mesh), operands, in_specs))
    return jax.tree.unflatten(out_tree, results)


def _create_partitioned_call(
    run_shard: Callable[..., list[Array]],
    traced_mesh: AbstractMesh,
    unsplit: ShardInfo,
    inputs: Sequence[DimensionNames],
    outputs: Sequence[DimensionNames],
) -> Callable[..., list[Array]]:
    def partition_call(mesh: Any, operands: Sequence[Any], results: Any) -> tuple:
        if mesh.empty:  # JAX passes no mesh if only constraints within the program have one.
            mesh = _create_prime_mesh(operands[0].sharding.num_devices) if traced_mesh.empty else traced_mesh
        axes = _assign_mesh_axes(inputs, [compat.get_partition_spec(mesh, operand) for operand in operands])
        unpadded_sizes = {
            name: size
            for names, operand in zip(inputs, operands, strict=True)
            for name, size in zip(names.split(), operand.shape, strict=True)
            if size % math.prod(mesh.shape[axis] for axis in axes.get(name, ()))
        }
        shard = unsplit._replace(axes=axes, unpadded_sizes=unpadded_sizes, is_manual=True)
        shardings = [
            tuple(NamedSharding(mesh, _create_spec(names, axes)) for names in side)
            for side in (outputs, inputs)
        ]
        return mesh, lambda *shards: tuple(run_shard(shard, *shards)), *shardings

    call = custom_partitioning(lambda *arrays: tuple(run_shard(unsplit, *arrays)))
    call.def_partition(partition_call, sharding_rule=f"{', '.join(inputs)} -> {', '.join(outputs)}")
    return lambda *operands: list(call(*operands))


def _create_prime_mesh(device_count: int) -> AbstractMesh:
    """An axis for each prime factor of `device_count`."""
    sizes: list[int] = []
    for factor in range(2, device_count + 1):
        while device_count % factor == 0:
            sizes, device_count = [*sizes, factor], device_count // factor
    return AbstractMesh(tuple(sizes), tuple(f"factor{index}" for index in range(len(sizes))))


def _assign_mesh_axes(
    dimensions: Sequence[DimensionNames], specs: Sequence[PartitionSpec]
) -> dict[str, MeshAxes]:
    """Give each mesh axis to one dimension at most."""
    axes: dict[str, MeshAxes] = {}
    for names, spec in zip(dimensions, specs, strict=True):
        for name, entry in zip(names.split(), spec, strict=False):
            assigned = {axis for mesh_axes in axes.values() for axis in mesh_axes}
            requested = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
            if not axes.get(name) and not name.startswith("whole"):
                axes[name] = tuple(axis for axis in requested if axis not in assigned)
    return axes


def _create_spec(names: DimensionNames, axes: dict[str, MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(axes.get(name) or None for name in names.split()))


def _reshard_array(mesh: AbstractMesh, array: Array, spec: PartitionSpec) -> Array:
    sharding = NamedSharding(mesh, spec)
    return array if jax.typeof(array).sharding == sharding else jax.sharding.reshard(array, sharding)


def shard_leading_axes_like(array: Array, template: Array, rank: int) -> Array:
    """Under Explicit axes, `array` split on its first `rank` axes as `template` is, and on no others."""
    mesh = get_mesh((array, template))
    if not get_mesh_axes(mesh, AxisType.Explicit):
        return array
    return _reshard_array(mesh, array, PartitionSpec(*tuple(jax.typeof(template).sharding.spec)[:rank]))


def shard_like(array: Array, template: Array, leading_rank: int = 0) -> Array:
    """Under Explicit axes, `array` sharded as `template` is, except on its first `leading_rank` axes."""
    if not get_mesh_axes(get_mesh(array), AxisType.Explicit):
        return array
    leading = tuple(jax.typeof(array).sharding.spec)[:leading_rank]
    trailing = (
        None if set(jax.tree.leaves(leading)) & set(jax.tree.leaves(entry)) else entry
        for entry in tuple(jax.typeof(template).sharding.spec)[leading_rank:]
    )
    return _reshard_array(get_mesh(array), array, PartitionSpec(*leading, *trailing))
