"""The layout of a tile in a warpgroup's registers: each thread holds vectors of adjacent elements."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu.launch import WARPGROUP_SIZE
from jaxloss._jax import compat


def get_layout(vector_size: int) -> Any:
    return plgpu.Layout.WG_STRIDED((WARPGROUP_SIZE * vector_size,), vec_size=vector_size)


def get_default_layout(shape: tuple[int, ...]) -> Any:
    """For a scalar, a tile, or a matrix from the tensor cores."""
    if len(shape) == 2:
        return plgpu.Layout.WGMMA
    return get_layout(shape[0] // WARPGROUP_SIZE) if shape else plgpu.Layout.WG_SPLAT(())


def set_layout(values: Array, vector_size: int) -> Array:
    """The interpreter needs no layout, and that of JAX 0.11.1 cannot run the cast."""
    return values if compat.is_mosaic_interpreted() else plgpu.layout_cast(values, get_layout(vector_size))


def create_filled_tile(vector_size: int, value: float, dtype: Any = np.float32) -> Array:
    return set_layout(jnp.full(WARPGROUP_SIZE * vector_size, value, dtype), vector_size)
