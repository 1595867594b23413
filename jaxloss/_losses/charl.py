"""The two loss functions of the Charl language's manual, under their own names."""

import math
from functools import partial
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._api import checks
from jaxloss._api.compilation import compile_loss
from jaxloss._api.inputs import Data
from jaxloss._backends.cpu.recompute import recompute_if
from jaxloss._jax.mean_marker import mark_mean
from jaxloss._jax.tangents import compute_sparse_jvp
from jaxloss._losses.binary_classification import binary_cross_entropy
from jaxloss._losses.probabilities import cross_entropy
from jaxloss._losses.regression import Values, mse
from jaxloss._losses.softmax_detection import are_exclusive
from jaxloss._numerics.barriers import prevent_primal_cse_on_cpu
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.limits import set_nan_unless
from jaxloss._numerics.logarithms import compute_weighted_log


@compile_loss
def nn_mse_loss(predictions: Values, targets: Values) -> Array:
    """Mean squared error: mean((predictions - targets)²). This is `mse` under its Charl name.

    Args:
        predictions: Predicted values, of any shape.
        targets: Target values, with the shape of `predictions`.

    Returns:
        The mean over all elements, as a scalar.

    Examples:
        >>> print(nn_mse_loss([2.5, 3.8, 5.1, 7.2], [2, 4, 5, 7]))
        0.085
    """
    return mse(predictions, targets)


@compile_loss
def nn_cross_entropy_loss(
    predictions: Annotated[Data, "... classes"], targets: Annotated[Data, "... | ... classes"]
) -> Array:
    """Mean cross-entropy of probabilities, categorical or binary depending on the inputs.

    It is `cross_entropy`, -Σ t · log(p), for class indices, or if the predictions are a softmax and every row
    of targets sums to 1. For other inputs of equal shape it is `binary_cross_entropy`, -t · log(p) - (1 - t)
    · log(1 - p). Ambiguous values raise `InvalidValueError`. Sigmoid outputs whose rows sum to 1 can be
    classified as a softmax, so call one of those two functions if you know which applies.

    Args:
        predictions: Probabilities p in [0, 1], with the classes or independent outcomes on the last axis.
        targets: Class indices without the last axis, or targets t in [0, 1] with the shape of `predictions`.

    Returns:
        A scalar: the mean over rows for `cross_entropy`, or over elements for `binary_cross_entropy`.

    Examples:
        >>> print(nn_cross_entropy_loss([0.9, 0.1, 0.8, 0.3, 0.7], [1, 0, 1, 0, 1]))
        0.229443
        >>> print(nn_cross_entropy_loss([0.25, 0.25, 0.5], [0, 0, 1]))
        0.693147
    """
    predictions, targets = jnp.asarray(predictions), jnp.asarray(targets)
    if predictions.ndim != targets.ndim or (predictions.shape != targets.shape and predictions.shape[-1] > 1):
        return cross_entropy(predictions, targets)
    if predictions.ndim == 0 or predictions.shape[-1] <= 1:
        return binary_cross_entropy(predictions, targets)
    is_exclusive, is_unambiguous = are_exclusive(predictions, targets)
    compute_loss = _add_masked_losses if checks.is_diagnosing() else _compute_selected_loss
    loss = set_nan_unless(is_unambiguous, compute_loss(is_exclusive, predictions, targets))
    return mark_mean(loss, jnp.asarray(1.0 * math.prod(predictions.shape[:-1])).astype(loss.dtype))


def _add_masked_losses(is_exclusive: Array, *data: Array) -> Array:
    """Add both losses, with one fully masked. A fully masked loss is 0 for any inputs."""
    return binary_cross_entropy(*data, where=~is_exclusive) + cross_entropy(*data, where=is_exclusive)


@jax.custom_jvp
def _compute_selected_loss(is_exclusive: Array, predictions: Array, targets: Array) -> Array:
    """Like `_add_masked_losses`, but skip an unused binary loss and compute one gradient for both."""
    zero = jnp.zeros((), get_compute_dtype(predictions, targets))
    binary_loss = recompute_if(~is_exclusive, zero, binary_cross_entropy, predictions, targets)
    return binary_loss + cross_entropy(predictions, targets, where=is_exclusive)


@partial(_compute_selected_loss.defjvp, symbolic_zeros=True)
def _compute_selected_loss_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    loss = _compute_selected_loss(*primals)

    def compute_unchecked_loss(is_exclusive: Array, predictions: Array, targets: Array) -> Array:
        p, t = (prevent_primal_cse_on_cpu(array).astype(loss.dtype) for array in (predictions, targets))
        is_binary = ~is_exclusive
        if p.shape[-1] == 2:
            is_binary |= _can_use_binary_gradient(p, t, predictions.dtype)
        weighted_logs = compute_weighted_log(t, p, predictions.dtype, (1 - t) * is_binary.astype(t.dtype))
        loss_count = jnp.where(is_binary, 1.0 * p.size, 1.0 * math.prod(p.shape[:-1])).astype(loss.dtype)
        return set_nan_unless(~jnp.isnan(loss), -(weighted_logs / jnp.maximum(loss_count, 1)).sum())

    return loss, compute_sparse_jvp(compute_unchecked_loss, primals, tangents)[1]


def _can_use_binary_gradient(probabilities: Array, targets: Array, dtype: jnp.dtype) -> Array:
    """Whether to use the binary gradient for a row of two probabilities that sum to 1.

    Both formulas have the same value there. The row may come from two sigmoids or from a softmax, and the
    binary gradient is correct for both. However, cancellation in a softmax's backward pass gives it a
    relative error of eps / p, so a row with a small target probability p uses the categorical gradient.
    """
    eps = float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else probabilities.dtype).eps)
    min_probability = min(2**15 * eps, 0.25)
    return ((probabilities >= min_probability) | (targets == 0)).all(-1, keepdims=True)
