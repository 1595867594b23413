"""Cross-entropy over exclusive classes, from probabilities."""

from typing import Annotated, Unpack

import jax.numpy as jnp
from jax import Array

from jaxloss._api import checks
from jaxloss._api.checks import register_check
from jaxloss._api.compilation import compile_loss
from jaxloss._api.inputs import Data
from jaxloss._api.logits_loss import LogitsLoss
from jaxloss._api.options import Axis, ClassWeights, Keywords, Smoothing
from jaxloss._backends.class_axis import ClassAxis, has_label_dtype
from jaxloss._numerics.barriers import prevent_cse_on_cpu
from jaxloss._numerics.limits import is_probability, is_unit_sum, set_nan_unless
from jaxloss._numerics.logarithms import compute_weighted_log
from jaxloss._numerics.masking import MASK_FILL_VALUE, apply_mask


@compile_loss
def cross_entropy(
    predictions: Annotated[Data, "... classes"],
    targets: Annotated[Data, "... | ... classes"],
    *,
    axis: Axis = -1,
    label_smoothing: Smoothing = 0.0,
    class_weights: ClassWeights = None,
    **keywords: Unpack[Keywords],
) -> Array:
    """Cross-entropy of probabilities: -Σ target · log(prediction).

    Args:
        predictions: Probabilities with at least two classes on `axis`. Each row must sum to 1, within 2%. For
            logits, use `softmax_cross_entropy`.
        targets: Labels without the class axis, or distributions with the shape of `predictions`.

    Returns:
        A scalar, or with `reduction="none"` one loss per row.

    Examples:
        >>> print(cross_entropy([0.0, 0.25, 0.75], 2))
        0.287682
    """
    row_loss = LogitsLoss((predictions,), keywords, axis, targets)
    targets, input_dtype = row_loss.check_targets(targets), jnp.asarray(predictions).dtype
    (predictions,) = row_loss.operands
    class_axis, mask = ClassAxis(row_loss.axis), row_loss.expand_mask(row_loss.axis)
    row_loss.apply_class_weights(class_weights, targets)

    def sum_weighted_logs(probabilities: Array, weights: Array) -> Array:
        weights = jnp.broadcast_to(weights, probabilities.shape)
        return class_axis.sum_branchless(
            compute_weighted_log(weights, probabilities, input_dtype), has_logs=True
        )

    with checks.mask_checks(mask):
        is_valid = _check_distributions(
            predictions, class_axis.sum_probabilities(predictions, row_loss.dtype)
        )
    if has_label_dtype(targets):
        label_probabilities = apply_mask(mask, class_axis.select(predictions, targets), MASK_FILL_VALUE)
        log_likelihoods = compute_weighted_log(
            jnp.ones_like(label_probabilities), label_probabilities, input_dtype
        )
    else:
        log_likelihoods = row_loss.apply_formula(
            sum_weighted_logs, (predictions, targets), axis=row_loss.axis
        )
        is_valid &= is_unit_sum(class_axis.sum_probabilities(targets, row_loss.dtype))
    if label_smoothing is not None:
        smoothing = jnp.asarray(label_smoothing).astype(row_loss.dtype)
        smoothing_term = row_loss.apply_formula(
            sum_weighted_logs,
            (prevent_cse_on_cpu(predictions),),
            smoothing / row_loss.class_count,
            axis=row_loss.axis,
        )
        log_likelihoods = (1 - smoothing) * apply_mask(mask, log_likelihoods) + smoothing_term
    return row_loss.reduce(
        set_nan_unless(apply_mask(mask, is_valid, True), 0 - log_likelihoods).squeeze(row_loss.axis)
    )


def _check_distributions(predictions: Array, row_sums: Array) -> Array:
    hint = "For logits, use softmax_cross_entropy."
    register_check(
        is_probability(predictions), predictions, f"predictions must lie in [0, 1], but hold {{}}. {hint}"
    )
    message = f"each row of predictions must sum to 1, but one sums to {{}}. {hint} For independent "
    return register_check(is_unit_sum(row_sums), row_sums, message + "labels, use binary_cross_entropy.")
