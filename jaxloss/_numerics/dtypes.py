"""Selection of the compute dtype."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def get_compute_dtype(*trees: Any) -> np.dtype:
    """Return float32, or float64 under x64 if an input is float64 or no input is a float."""
    item_sizes = [array.dtype.itemsize for array in jax.tree.leaves(trees) if is_float(array)]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(item_sizes, default=8) == 8 else np.float32)


def convert_to_float(array: Array, dtype: np.dtype) -> Array:
    """Cast a non-float `array` to `dtype`. A float array is unchanged, so no wider copy is materialized."""
    return array if is_float(array) else array.astype(dtype)
