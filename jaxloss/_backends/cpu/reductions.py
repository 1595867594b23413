"""Reductions that XLA's CPU backend compiles to one loop for each pass. Other platforms get plain ones.

On a CPU, XLA hands a sum and the arithmetic before it to a library, and first materializes every operand
that the library does not support or that has another use. For a loss that is several arrays of the input's
size, which cost more than the loss itself.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax import compat
from jaxloss._jax.placement import dispatch_on_single_cpu, is_local
from jaxloss._numerics.barriers import add_barrier
from jaxloss._numerics.dtypes import is_float

_FOLD_COUNT = 4  # with more, LLVM stops vectorizing the loop
VECTOR_WIDTH = 8  # float32 numbers in a vector
_MAX_UNFOLDED_WIDTH = 64  # up to this length, a fold saves little memory
_MAX_SHORT_WIDTH = 32  # up to this width, a product with ones or a plain loop beats the library
_LIBRARY_WIDTHS = range(17, 2**15 + 1)  # it has a cost for each row, and is slow on very long ones
_MAX_UNROLLED_WIDTH = 8  # up to this width, LLVM unrolls a row and vectorizes across rows
MAX_REUSED_BUFFER_SIZE = 2**21
"""In elements. A few larger temporaries are mapped anew, and their pages fault on every call."""
MIN_TUNED_ELEMENT_COUNT = 2**12
"""XLA sums fewer elements in the loop that computes them, so tuning gains nothing."""


def sum_plain(values: Array, axis: int | None) -> Array:
    """XLA's own sum of everything, or along a kept axis."""
    return jnp.sum(values, axis, keepdims=axis is not None)


def sum_fused(values: Array, axis: int | None, local: bool | None = None, fold: bool = True) -> Array:
    """`sum_plain`, in one loop with what computes `values` if they are whole on a CPU.

    `local` says whether they are whole, if the caller knows. `fold` adds a few slices in that loop,
    so that only a fraction is materialized. It gains nothing for values that are materialized anyway.
    """
    reduce_plain = partial(sum_plain, axis=axis)
    local = is_local(values) if local is None else local
    if local is False or values.size < MIN_TUNED_ELEMENT_COUNT:
        return reduce_plain(values)

    def reduce_on_cpu(values: Array) -> Array:
        if axis is None:
            return _block_library_fusion(_fold_slices(values.reshape(-1), 0) if fold else values).sum()
        values = _fold_slices(values, axis % values.ndim) if fold else values
        if is_last_axis(values, axis) and values.shape[axis] <= _MAX_SHORT_WIDTH:
            ones = jnp.ones(values.shape[axis], values.dtype)
            return jnp.matmul(values, ones, precision="highest")[..., None]
        return _block_library_fusion(reduce_plain(_block_library_fusion(values) if fold else values))

    return _attach_sum_jvp(
        lambda array: dispatch_on_single_cpu(
            local, partial(reduce_on_cpu, array), partial(reduce_plain, array)
        ),
        values,
        axis,
    )


def sum_cheap(values: Array, axis: int, local: bool | None, fallback: Callable[[Array], Array]) -> Array:
    """For values of a few operations each. On a short row, a scalar loop beats materializing them."""
    local = is_local(values) if local is None else local
    is_short = is_last_axis(values, axis) and values.shape[axis] <= _MAX_SHORT_WIDTH
    if local is False or values.size < MIN_TUNED_ELEMENT_COUNT or not is_short:
        return fallback(values)
    return _sum_unrolled(values, axis, local)


def _sum_unrolled(values: Array, axis: int, local: bool | None) -> Array:
    def compute_sum(array: Array) -> Array:
        return _reduce_unrolled(array, local, lambda a, b: a - -b, 0, partial(sum_plain, array, axis))

    return _attach_sum_jvp(compute_sum, values, axis)


def _attach_sum_jvp(compute_sum: Callable[[Array], Array], values: Array, axis: int | None) -> Array:
    """`add_up(values)`, with the derivative of a plain sum."""
    total = jax.custom_jvp(compute_sum)
    total.defjvps(lambda tangent, *_: jnp.sum(tangent, axis, keepdims=axis is not None))
    return total(values)


def sum_branchless(values: Array, axis: int, local: bool | None = None, has_logs: bool = False) -> Array:
    """`sum_fused` of values made only by what the library takes, which then materializes nothing.

    It takes arithmetic, exp, log, tanh, abs, floor, minimum and maximum, but no select or comparison.
    A constant that two such sums share is materialized at their size, so pass it through `apart`.
    """
    local = is_local(values) if local is None else local
    if local is False or values.size < MIN_TUNED_ELEMENT_COUNT:
        return sum_plain(values, axis)
    if is_unrolled(values, axis):
        return _sum_unrolled(values, axis, local)
    if _is_library_faster(values, axis, has_logs):
        return sum_plain(values, axis)
    if not is_last_axis(values, axis) or values.shape[axis] > _MAX_UNFOLDED_WIDTH:
        return sum_fused(values, axis, local)
    # In slices this short, XLA's own exp and log are not vectorized.
    return sum_fused(
        _block_library_fusion(values) if values.shape[axis] > _MAX_SHORT_WIDTH else values,
        axis,
        local,
        fold=False,
    )


def compute_max(values: Array, axis: int, local: bool | None = None) -> Array:
    """The maximum along a kept axis. It has no derivative."""
    reduce_plain = partial(jnp.max, values, axis, keepdims=True)
    local = is_local(values) if local is None else local
    if (
        local is False
        or values.size < MIN_TUNED_ELEMENT_COUNT
        or not is_unrolled(values, axis)
        or not is_float(values)
    ):
        return reduce_plain()
    return _reduce_unrolled(
        values, local, lambda a, b: jnp.where((a > b) | (a != a), a, b), -jnp.inf, reduce_plain
    )


def _is_library_faster(values: Array, axis: int, has_logs: bool = False) -> bool:
    width = values.shape[axis]
    if compat.CPU_MAX_DROPS_NAN:
        return False
    if not is_last_axis(values, axis) and width > _MAX_UNFOLDED_WIDTH:  # Across rows, a fold is faster.
        return False
    if (
        _MAX_UNROLLED_WIDTH < width < _LIBRARY_WIDTHS[0]
    ):  # A loop would materialize the terms, and take logs one by one.
        return has_logs or values.size > MAX_REUSED_BUFFER_SIZE
    return width in _LIBRARY_WIDTHS


def round_up_to_thread_count(count: int) -> int:
    """`count`, rounded up for XLA's threads. If their ranges differ in size, a loop tests every index."""
    return count + -count % compat.get_cpu_thread_count()


def is_last_axis(values: Array, axis: int) -> bool:
    return axis % values.ndim == values.ndim - 1


def is_unrolled(values: Array, axis: int) -> bool:
    return is_last_axis(values, axis) and values.shape[axis] <= _MAX_UNROLLED_WIDTH


def _reduce_unrolled(
    values: Array, local: bool | None, combine: Callable, initial: float, reduce_plain: Callable
) -> Array:
    """The library has a cost for each row, so `combine` must be a form that it does not match."""

    def reduce_on_cpu() -> Array:
        initial_value = compat.cast_to_varying(
            jnp.asarray(initial, values.dtype), compat.get_varying_axes(values)
        )
        return lax.reduce(values, initial_value, combine, (values.ndim - 1,))[..., None]

    return dispatch_on_single_cpu(local, reduce_on_cpu, reduce_plain)


def _fold_slices(values: Array, axis: int) -> Array:
    """The sum of a few slices. The last overlaps the one before it, so that they can have any length."""
    size = values.shape[axis]
    length = -(-size // _FOLD_COUNT)
    if values.ndim == 1:
        length = round_up_to_thread_count(length)
    elif axis == values.ndim - 1:
        # Whole vectors, since a loop takes what is left of a row one element at a time.
        length = max(length + -length % VECTOR_WIDTH, 2 * VECTOR_WIDTH)
    elif size <= _MAX_UNFOLDED_WIDTH:
        return values
    if length >= size:
        return values
    starts = (*range(0, size - length, length), size - length)
    *slices, last = (lax.slice_in_dim(values, start, start + length, axis=axis) for start in starts)
    if overlap := len(starts) * length - size:
        # Without the barrier LLVM would peel an overlap of 1 from the loop, and break its vectors.
        is_repeated = lax.broadcasted_iota(jnp.int32, last.shape, axis) < add_barrier(jnp.int32(overlap))
        last = jnp.where(is_repeated, 0, last)
    return sum(slices, last)


def _block_library_fusion(values: Array) -> Array:
    """The same values, behind a select, which the library does not take."""
    return jnp.where(jnp.isnan(values), jnp.nan, values)
