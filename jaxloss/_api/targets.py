"""Validation of classification targets: labels or distributions."""

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._api import checks
from jaxloss._api.checks import register_check
from jaxloss._api.reduction import Reducer
from jaxloss._backends.class_axis import INVALID_LABEL
from jaxloss._numerics.barriers import add_barrier
from jaxloss._numerics.dtypes import convert_to_float, is_float
from jaxloss._numerics.limits import is_probability, is_unit_sum
from jaxloss._numerics.masking import apply_mask


def get_exact_integer_limit(labels: Array) -> int:
    """Return the smallest integer that the float dtype of `labels` cannot distinguish from the next."""
    return 2 ** (jnp.finfo(labels.dtype).nmant + 1)


def check_labels(
    mask: Array | None,
    labels: Array,
    class_count: int,
    padding_hint: str = "To skip padding or missing labels, mask them, as in where=labels != -100.",
) -> Array:
    """Return `labels` as int32: 0 where they are masked, and `INVALID_LABEL` where they are invalid."""
    # Without the barrier, XLA would constant-fold labels into a one-hot array of the logits' size.
    original_labels = labels = apply_mask(mask, add_barrier(lax.stop_gradient(labels)))
    if labels.dtype.itemsize < 4:
        labels = labels.astype(jnp.float32 if is_float(labels) else jnp.int32)
    expected = f"labels must be whole numbers from 0 to {class_count - 1}, but one is {{}}."
    is_valid = register_check(
        labels >= 0,
        labels,
        f"{expected} {padding_hint}",
    ) & register_check(
        labels < class_count,
        labels,
        f"{expected} Subtract 1 from labels that count from 1, or give the model more classes.",
    )
    if is_float(labels):
        message = f"{expected} Soft targets have the shape of the predictions."
        is_valid &= register_check(labels == jnp.floor(labels), labels, message)
        if class_count > (limit := get_exact_integer_limit(original_labels)) + 1:
            message = (
                f"{original_labels.dtype} labels cannot name every one of {class_count} classes, so "
                "label {} may have been rounded. Keep labels as integers."
            )
            is_valid &= register_check(labels < limit, labels, message)
    return jnp.where(is_valid, labels.astype(jnp.int32), INVALID_LABEL)


def check_distributions(reducer: Reducer, targets: Array, axis: int, name: str = "targets") -> Array:
    """Register the checks on `targets`. The `RowOp` produces the NaN, so that no extra pass is needed."""
    values = targets.astype(reducer.dtype)
    row_sums = values.sum(axis, keepdims=True)
    with checks.mask_checks(reducer.expand_mask(axis)):
        message = f"distributions in {name} must lie in [0, 1], but hold {{}}. Labels have no class axis."
        register_check(is_probability(values), values, message)
        message = (
            f"each row of {name} must sum to 1, but one sums to {{}}. Mask an empty row with where. "
            "For independent labels, use sigmoid_cross_entropy or binary_cross_entropy. "
            "Otherwise divide each row by its sum, and pass the sums as weights."
        )
        register_check(is_unit_sum(row_sums), row_sums, message)
    return convert_to_float(targets, reducer.dtype)
