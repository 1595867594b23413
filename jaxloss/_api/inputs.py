"""Convert user inputs to arrays."""

import sys
import textwrap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from jaxloss._jax import compat
from jaxloss._numerics.integers import WideInteger

type Data = jax.typing.ArrayLike | npt.ArrayLike
"""A JAX or NumPy array, a number, a nested list or a pandas column."""


class Transposed(NamedTuple):
    """A matrix that is represented by its transpose."""

    transpose: Array


def abbreviate_value(value: Any) -> str:
    """Format `value` for an error message, truncated to a bounded length."""
    return textwrap.shorten(str(value), 130, placeholder=" ...")


def convert_to_array(value: Any, name: str) -> Any:
    """Convert `value` to an argument that `jit` accepts without changing its value."""
    if isinstance(value, Array):
        return value
    array = _convert_numeric(value, name)
    return array.astype(np.float64) if _would_overflow(array) else array


def convert_exactly(value: Any, name: str) -> Any:
    """Like `convert_to_array`, but integers that overflow JAX's integer dtype become a `WideInteger`."""
    if isinstance(value, (Array, WideInteger)):
        return value
    array = _convert_numeric(value, name)
    return WideInteger.from_array(array) if _would_overflow(array) else array


def convert_tree(tree: Any, name: str) -> Any:
    return jax.tree.map(lambda leaf: convert_to_array(leaf, name), tree)


def convert_kernel(value: Any, name: str) -> Any:
    """Convert a kernel, and undo a transpose that produced it. This affects the layout, never the result.

    XLA folds a transpose into an adjacent matmul, but copies a transposed array that enters a loop. A second
    transpose cancels the first.
    """
    if isinstance(value, Transposed):
        return value
    is_transpose = _is_transpose(value) and value.ndim == 2
    return Transposed(value.T) if is_transpose else convert_to_array(value, name)


def _is_transpose(value: Any) -> bool:
    """Whether `value` is traced, and is the result of a transpose or of a cast of one."""
    if (producer := compat.find_producer(value)) is None:
        return False
    name, operands = producer[0].primitive.name, producer[0].invars
    return _is_transpose(operands[0]) if name == "convert_element_type" else name == "transpose"


def _convert_numeric(value: Any, name: str) -> Any:
    if isinstance(value, float | bool):
        return value
    if hasattr(value, "__jax_array__") or _contains_jax_arrays(value):
        return jnp.asarray(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    if value is None:
        raise TypeError(f"{name} must be numbers, but is None.")
    if (
        (torch := sys.modules.get("torch"))
        and isinstance(value, torch.Tensor)
        and value.dtype == torch.bfloat16
    ):
        # NumPy cannot read this dtype from PyTorch.
        return _convert_numeric(value.float(), name).astype(jnp.bfloat16)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise TypeError(f"{name} must be numbers in rows of equal length: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be converted to a NumPy array: {error}") from None
    if array.dtype == object:
        array = _convert_object_array(array)
    if array.dtype == object and (item_type := _find_non_scalar_type(array)):
        raise TypeError(
            f"{name} must be numbers, but holds a {item_type.__name__}. Pass the array itself: for a "
            "layer, its weights, as in layer.kernel[...]; for a dict, one entry; for a column of arrays, "
            "their stack."
        )
    if array.dtype.kind in "USMmO":
        raise TypeError(
            f"{name} must be numbers, but holds {array.dtype}. "
            "Encode class names as integers first, for example with numpy.unique(..., return_inverse=True)."
        )
    if array.dtype == np.longdouble:
        return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _convert_object_array(array: np.ndarray) -> np.ndarray:
    """Convert an object array to numbers, with NaN for missing values. Return it unchanged on failure."""
    # An array can contain pd.NA only if pandas is already imported.
    if pandas := sys.modules.get("pandas"):
        array = np.where(pandas.isna(array), np.nan, array)
    try:
        inferred = np.array(array.tolist()).reshape(array.shape)
        return inferred if inferred.dtype.kind in "biufc" else array.astype(float)
    except (TypeError, ValueError):
        return array


def _find_non_scalar_type(array: np.ndarray) -> type | None:
    return next((type(item) for item in array.flat if not np.isscalar(item) and item is not None), None)


def _contains_jax_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))


def _would_overflow(array: Any) -> bool:
    """Without x64, JAX truncates integers to 32 bits, so label 2**32 would become class 0."""
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.kind not in "iu"
        or array.itemsize < 8
        or not array.size
    ):
        return False
    dtype_info = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return bool(array.min() < dtype_info.min or array.max() > dtype_info.max)
