"""Margin losses, and the error rate that they bound."""

from typing import Annotated, Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._api import checks
from jaxloss._api.checks import register_check
from jaxloss._api.compilation import compile_loss
from jaxloss._api.elementwise import evaluate_elementwise
from jaxloss._api.inputs import Data, convert_tree
from jaxloss._api.logits_loss import LogitsLoss
from jaxloss._api.options import Converter, Keywords, MaskKeywords, NonNegative
from jaxloss._api.reduction import Reducer
from jaxloss._api.shapes import check_same_shape
from jaxloss._api.targets import get_exact_integer_limit
from jaxloss._backends.class_axis import INVALID_LABEL, ClassAxis
from jaxloss._numerics.dtypes import get_compute_dtype, is_float
from jaxloss._numerics.integers import subtract_exactly
from jaxloss._numerics.limits import set_nan_unless
from jaxloss._numerics.masking import apply_mask
from jaxloss._ops.hinge import MULTICLASS_HINGE, compute_hinge

type Scores = Annotated[Data, "... | ... classes"]


@compile_loss
def hinge(scores: Scores, targets: Annotated[Data, "..."], **keywords: Unpack[Keywords]) -> Array:
    """Hinge loss: max(0, 1 - margin). The gradient at a margin of exactly 1 is 0.

    For binary targets, the margin is target · score. For class labels, it is the label's score minus the
    largest other score (Crammer-Singer).

    Args:
        scores: Binary scores of any shape, or class scores with the classes on the last axis.
        targets: Binary targets with the shape of `scores`, as ±1 or 0/1, where 0 means -1; or class indices
            without the last axis.

    Returns:
        A scalar, or with `reduction="none"` one loss per target.

    Examples:
        >>> print(hinge([3.0, 0.5], [0, 1], reduction="none"))
        [4. 0.5]
        >>> print(hinge([[2.0, 1.5, -1.0]], [0]))
        0.5
    """
    if jnp.asarray(scores).ndim != jnp.asarray(targets).ndim + 1:
        return evaluate_elementwise(_compute_binary_hinge, (scores, targets), keywords, fill_value=1)
    row_loss = LogitsLoss((scores,), keywords, targets=targets)
    return row_loss.compute_loss(MULTICLASS_HINGE, labels=row_loss.check_labels(targets))


def _compute_binary_hinge(scores: Array, targets: Array) -> Array:
    message = (
        "binary targets must be ±1 or 0/1, but hold {}. Class labels have one axis fewer than the scores."
    )
    is_binary = register_check((abs(targets) == 1) | (targets == 0), targets, message)
    return compute_hinge(set_nan_unless(is_binary, jnp.where(targets > 0, scores, -scores)))


@compile_loss
def svm_cost(
    params: Annotated[Any, "pytree", Converter(convert_tree)],
    scores: Scores,
    targets: Annotated[Data, "..."],
    *,
    C: NonNegative = 1.0,
    **keywords: Unpack[MaskKeywords],
) -> Array:
    """Soft-margin SVM objective: ‖params‖² + C · Σ hinge(scores, targets).

    Args:
        params: Pytree of the parameters to regularize. Omit a bias that should not be penalized.
        scores: Binary scores or class scores, as for `hinge`.
        targets: Binary targets or class indices, as for `hinge`.
        C: Non-negative coefficient of the summed hinge loss.

    Returns:
        The objective, as a scalar.

    Examples:
        >>> print(svm_cost({"w": [3.0, 4.0]}, [0.5, -2.0], [1, -1], C=2.0))
        26.0
    """
    hinge_sum = hinge(scores, targets, reduction="sum", **keywords)
    dtype = get_compute_dtype(hinge_sum, params)
    squared_norm = sum(jnp.square(leaf.astype(dtype)).sum() for leaf in jax.tree.leaves(params))
    return squared_norm + jnp.asarray(C).astype(dtype) * hinge_sum.astype(dtype)


@compile_loss
def zero_one(predictions: Scores, targets: Annotated[Data, "..."], **keywords: Unpack[Keywords]) -> Array:
    """Zero-one loss: 1 where prediction ≠ target and 0 elsewhere, so the mean is the error rate.

    The gradient is 0.

    Args:
        predictions: Whole-number labels with the shape of `targets`, or class scores with one more, last
            axis, where the first largest score is the predicted class.
        targets: Whole-number labels.

    Returns:
        A scalar, or with `reduction="none"` one loss per target.

    Examples:
        >>> print(zero_one([0, 2, 1, 1], [0, 1, 1, 1]))
        0.25
        >>> print(zero_one([[0.1, 0.9], [0.8, 0.2]], [1, 1]))
        0.5
    """
    predictions, targets = jnp.asarray(predictions), jnp.asarray(targets)
    if predictions.ndim == targets.ndim + 1:
        row_loss = LogitsLoss((predictions,), keywords, targets=targets)
        labels, predicted_labels = row_loss.check_labels(targets), ClassAxis(-1).argmax(predictions)
        is_valid = (predicted_labels != INVALID_LABEL) & (labels != INVALID_LABEL)
        scores = apply_mask(row_loss.expand_mask(-1), predictions)
        return row_loss.reduce(
            _convert_errors_to_losses(is_valid, predicted_labels != labels, scores, row_loss).squeeze(-1)
        )
    reducer = Reducer(
        check_same_shape(predictions.shape, targets.shape), get_compute_dtype(predictions, targets), keywords
    )
    with checks.mask_checks(reducer.mask):
        is_valid = _check_whole_numbers(predictions, "predictions") & _check_whole_numbers(targets, "targets")
    if is_float(predictions) or is_float(targets):
        is_wrong = predictions.astype(reducer.dtype) != targets.astype(reducer.dtype)
    else:
        is_wrong = subtract_exactly(predictions, targets, reducer.dtype) != 0
    return reducer.reduce(
        _convert_errors_to_losses(is_valid, is_wrong, apply_mask(reducer.mask, predictions), reducer)
    )


def _check_whole_numbers(labels: Array, name: str) -> Array:
    if not is_float(labels):
        return jnp.asarray(True)
    limit, values = get_exact_integer_limit(labels), labels.astype(get_compute_dtype(labels))
    message = (
        f"{name} must be whole-number labels below {limit}, which {labels.dtype} represents exactly, but "
        "hold {}. Threshold probabilities, as in p > 0.5, or pass class scores against labels that lack the "
        "class axis."
    )
    return register_check((values == jnp.floor(values)) & (abs(values) < float(limit)), values, message)


def _convert_errors_to_losses(
    is_valid: Array, is_wrong: Array, predictions: Array, reducer: Reducer
) -> Array:
    """Convert `is_wrong` to floats, with NaN in the value and the gradient where `is_valid` is false."""
    return _attach_zero_gradient(
        jnp.where(is_valid, is_wrong.astype(reducer.dtype), jnp.nan), predictions.astype(reducer.dtype)
    )


@jax.custom_jvp
def _attach_zero_gradient(losses: Array, predictions: Array) -> Array:
    return losses


@_attach_zero_gradient.defjvp
def _attach_zero_gradient_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    losses, products = primals[0], 0 * primals[0] * tangents[1]
    return _attach_zero_gradient(*primals), products if products.shape == losses.shape else products.sum(
        -1, keepdims=True
    )
