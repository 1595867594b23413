"""Whether arrays are whole on one device, and dispatch on that."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from jaxloss._jax import compat
from jaxloss._jax.platforms import dispatch_on_platform


def get_mesh(tree: Any) -> AbstractMesh:
    types = map(jax.typeof, jax.tree.leaves(tree))
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in types)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def get_mesh_axes(mesh: AbstractMesh, expected_type: AxisType) -> tuple[str, ...]:
    return tuple(
        name
        for name, axis_type in zip(mesh.axis_names, mesh.axis_types, strict=True)
        if axis_type == expected_type
    )


def count_auto_devices(mesh: AbstractMesh) -> int:
    """The most devices that the compiler may split an array over."""
    if mesh.empty:
        return jax.device_count()
    return math.prod(mesh.shape[name] for name in get_mesh_axes(mesh, AxisType.Auto))


def is_local(tree: Any) -> bool | None:
    """Whether the arrays are whole on one device, with known sizes. None if only `jit` can tell."""
    if not all(isinstance(size, int) for array in jax.tree.leaves(tree) for size in array.shape):
        return False
    mesh = get_mesh(tree)
    if count_auto_devices(mesh) == 1:
        return not get_mesh_axes(mesh, AxisType.Explicit)
    return None if mesh.empty else False


def is_axis_sharded(array: Any, axis: int) -> bool:
    """Whether the array's type says that this axis is sharded."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return bool((*spec, *[None] * array.ndim)[axis % array.ndim])


def get_shard_shape(array: Any) -> tuple[int, ...]:
    """The shape of a device's part, as far as the array's type says. Auto axes may split it further."""
    sharding = jax.typeof(array).sharding
    return sharding.shard_shape(array.shape) if any(tuple(sharding.spec)) else array.shape


def has_hidden_shards(tree: Any) -> bool:
    """Whether `map_over_shards` leaves the Auto axes to XLA, as it must beside an axis of another type."""
    mesh = get_mesh(tree)
    return count_auto_devices(mesh) > 1 and set(mesh.axis_types) - {AxisType.Auto} != set()


def dispatch_on_locality[Result](
    local: bool | None, if_local: Callable[[], Result], if_sharded: Callable[[], Result]
) -> Result:
    """Dispatch on the result of `is_local`. XLA removes the branch that is not taken."""
    if local is None:
        return lax.cond(_one_device.bind(), if_local, if_sharded)
    return if_local() if local else if_sharded()


def dispatch_on_single_cpu[Result](
    local: bool | None, tuned: Callable[[], Result], portable: Callable[[], Result]
) -> Result:
    """`tuned()` in a program for one CPU device, and `portable()` in any other."""
    if local is False:
        return portable()
    return dispatch_on_platform(portable, cpu=lambda: dispatch_on_locality(local, tuned, portable))


# On a host with several devices, a type without a mesh may yet be sharded by the jit around it.
_one_device = Primitive("jaxloss_one_device")
_one_device.def_abstract_eval(lambda: jax.typeof(np.True_))
_one_device.def_impl(jax.jit(_one_device.bind))
mlir.register_lowering(
    _one_device, lambda context: [mlir.ir_constant(np.bool(compat.is_lowering_for_one_device(context)))]
)
