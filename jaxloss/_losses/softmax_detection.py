"""Distinguish a softmax from independent sigmoids by their values.

Sigmoids can sum to nearly 1: calibrated ones do whenever there is one positive. A row sum therefore indicates
a softmax only if it equals 1 within rounding error, or if it is nearly 1 in rows that differ.
"""

import math
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._api.checks import register_check
from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.cpu.recompute import recompute_if
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.limits import SUM_TOLERANCE, is_unit_sum

# The float32 error of exp(x - logsumexp(x)), for logits of a few hundred.
_SOFTMAX_ROUNDING_ERROR = 2e-5
# The probability below which row sums of 1 are not considered a coincidence.
_COINCIDENCE_PROBABILITY = 1e-9
_DECIMAL_DIGIT_COUNTS = (2, 3, 4)


def are_exclusive(predictions: Array, targets: Array) -> tuple[Array, Array]:
    """Return whether the last axis contains exclusive classes, and whether that is unambiguous."""
    dtype, class_axis = get_compute_dtype(predictions, targets), ClassAxis(-1)
    rows, targets = lax.stop_gradient((predictions, targets))
    max_sum_error = abs(class_axis.sum_probabilities(rows, dtype) - 1).max(initial=0)
    has_distributions = is_unit_sum(class_axis.sum_probabilities(targets, dtype)).all()
    rounding_error = _SOFTMAX_ROUNDING_ERROR + math.sqrt(rows.shape[-1]) * float(jnp.finfo(jnp.float32).eps)
    is_exact_softmax = (max_sum_error <= rounding_error) & has_distributions
    is_close = ~is_exact_softmax & (max_sum_error <= SUM_TOLERANCE)
    classify_rows = partial(_classify_rows, rounding_error)
    is_exclusive, is_unambiguous = recompute_if(
        is_close, (is_exact_softmax, ~is_close), classify_rows, rows, max_sum_error, has_distributions
    )
    message = (
        "the row sums differ from 1 by up to {}, so the rows may or may not be exclusive classes. Call "
        "cross_entropy if they are, or binary_cross_entropy if they are independent labels."
    )
    return is_exclusive, register_check(is_unambiguous, max_sum_error, message)


def _classify_rows(
    rounding_error: float, rows: Array, max_sum_error: Array, has_distributions: Array
) -> tuple[Array, Array]:
    rows = rows.astype(max_sum_error.dtype)
    *batch_shape, class_count = rows.shape
    tolerance = jnp.asarray(rounding_error, rows.dtype)
    for half_dtype in (jnp.float16, jnp.bfloat16):
        # Values computed in half precision remain representable in it after an upcast.
        dtype_info = jnp.finfo(half_dtype)
        is_representable = (lax.reduce_precision(rows, 8, dtype_info.nmant) == rows).all()
        half_precision_error = (
            2 * float(dtype_info.eps) + class_count * float(dtype_info.smallest_subnormal) / 2
        )
        tolerance = jnp.where(
            is_representable, jnp.maximum(tolerance, rounding_error + half_precision_error), tolerance
        )
    is_within_tolerance = max_sum_error <= tolerance

    batch_axes = tuple(range(len(batch_shape)))
    max_class_range = (rows.max(batch_axes, initial=0) - rows.min(batch_axes, initial=1)).max()
    max_one_hot_distance = (1 - rows.max(-1)).max(initial=0)
    # The row sums of sigmoids vary as much as the rows do, unless every output is saturated.
    is_softmax = is_within_tolerance | (
        max_sum_error <= SUM_TOLERANCE * jnp.minimum(max_class_range, max_one_hot_distance)
    )
    # A certain softmax goes to cross_entropy for any targets, so that its error names the invalid row.
    is_unlikely = jnp.log(tolerance) * (1.0 * math.prod(batch_shape)) <= math.log(_COINCIDENCE_PROBABILITY)
    is_certain = is_within_tolerance & is_unlikely & (max_class_range > jnp.minimum(0.1, 100 * tolerance))

    is_rounded_decimal = jnp.asarray(False)
    for digit_count in _DECIMAL_DIGIT_COUNTS:
        scaled = rows * 10**digit_count
        is_representable = (
            abs(scaled - jnp.round(scaled)) <= scaled * float(jnp.finfo(jnp.float32).eps)
        ).all()
        is_rounded_decimal |= is_representable & (max_sum_error <= class_count * 10**-digit_count / 2)
    is_exclusive = jnp.where(has_distributions, is_softmax, is_certain)
    return is_exclusive, is_softmax | ~(is_rounded_decimal & has_distributions)
