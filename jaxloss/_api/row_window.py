"""Read logits from the array that the caller sliced or cast them from, so that a kernel needs no copy."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax import compat
from jaxloss._jax.compat import UnaryOperation
from jaxloss._jax.jaxprs import bind_equation
from jaxloss._jax.sharding import shard_leading_axes_like
from jaxloss._numerics.barriers import add_barrier
from jaxloss._ops.row_sharding import is_uniform

MIN_ROW_FRACTION = 0.75
"""A kernel writes a gradient for every row, so an array that is cut into several slices is left to XLA."""


class RowWindow(NamedTuple):
    """The rows of a source array that the logits hold."""

    operations: tuple[UnaryOperation, ...] = ()
    """The slices and reshapes from the source to the logits. None of them changes the last axis."""

    def expand_rows(self, array: Array) -> Array:
        """Per-row data of the logits as that of the source, with 0 in the other rows."""
        if not self.operations:
            return array
        if is_uniform(array):
            return array.reshape(*(1,) * (self.operations[0].operand.ndim - 1), array.shape[-1])
        return self._pad_rows(array)

    def expand_mask(self, mask: Array | None) -> Array | None:
        """The same for a mask. The other rows are masked."""
        if not self.operations:
            return mask
        # Without the barrier, XLA would constant-fold a mask into an array of the logits' size.
        return add_barrier(self._pad_rows(jnp.ones(1, bool) if mask is None else mask))

    def select_rows(self, array: Array) -> Array:
        """A per-row output of the source as that of the logits."""
        for equation, operand, result in self.operations:
            array = shard_leading_axes_like(array, operand, operand.ndim - 1)
            if equation.primitive is lax.slice_p:
                limits = *equation.params["limit_indices"][:-1], array.shape[-1]
                array = lax.slice(array, equation.params["start_indices"], limits)
            else:
                array = _reshape_rows_like(array, result)
        return array

    def _pad_rows(self, array: Array) -> Array:
        for equation, operand, result in reversed(self.operations):
            array = jnp.broadcast_to(array, (*result.shape[:-1], array.shape[-1]))
            array = shard_leading_axes_like(array, result, result.ndim - 1)
            if equation.primitive is lax.slice_p:
                starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
                bounds = zip(starts, limits, operand.shape, strict=True)
                array = jnp.pad(array, [(start, size - limit) for start, limit, size in bounds])
            else:
                array = _reshape_rows_like(array, operand)
        return array


def find_sources(arrays: Sequence[Array]) -> tuple[list[Array], RowWindow] | None:
    """What `arrays` are a slice or a float32 cast of, if any is and they all take the same rows."""
    chains = list(map(_list_operations, arrays))
    if not any(_is_copy(operation) for chain in chains for operation in chain):
        return None
    sources, windows = zip(*map(_remove_copies, arrays, chains), strict=True)
    keys = [
        [(operand.shape, equation.params.get("start_indices")) for equation, operand, _ in window.operations]
        for window in windows
    ]
    if any(key != keys[0] for key in keys) or arrays[0].size < MIN_ROW_FRACTION * sources[0].size:
        return None
    return list(sources), windows[0]


def _list_operations(array: Array) -> list[UnaryOperation]:
    """The longest chain of operations that ends in `array` and keeps each row's values, in program order."""
    chain: list[UnaryOperation] = []
    while (operation := compat.find_unary_operation(array)) and _preserves_rows(operation):
        chain.insert(0, operation)
        array = operation.operand
    return chain


def _preserves_rows(operation: UnaryOperation) -> bool:
    equation, operand, result = operation
    if operand.shape[-1:] != result.shape[-1:] or not isinstance(operand.size, int):
        return False
    match equation.primitive.name:
        case "slice":
            return set(equation.params["strides"] or [1]) == {1}
        case "reshape":
            return equation.params["dimensions"] is None
        case "convert_element_type":
            return operand.dtype in (jnp.bfloat16, jnp.float16) and result.dtype == jnp.float32
    return equation.primitive.name == "stop_gradient"


def _is_copy(operation: UnaryOperation) -> bool:
    return operation.equation.primitive in (lax.slice_p, lax.convert_element_type_p)


def _remove_copies(array: Array, chain: list[UnaryOperation]) -> tuple[Array, RowWindow]:
    """Skip the casts, move the operations on rows from the first slice on to a window, and apply the rest."""
    source = chain[0].operand if chain else array
    row_operations: list[UnaryOperation] = []
    for operation in chain:
        primitive = operation.equation.primitive
        if primitive is lax.slice_p or (row_operations and primitive is lax.reshape_p):
            row_operations.append(operation)
        elif not _is_copy(operation):
            (source,) = bind_equation(operation.equation, [source])
    return source, RowWindow(tuple(row_operations))


def _reshape_rows_like(array: Array, template: Array) -> Array:
    return array.reshape(*template.shape[:-1], array.shape[-1])
