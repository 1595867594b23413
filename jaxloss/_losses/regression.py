"""Losses on real values."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._api.compilation import compile_loss
from jaxloss._api.elementwise import evaluate_on_error
from jaxloss._api.inputs import Data
from jaxloss._api.options import FRACTION, Keywords, Positive, Values
from jaxloss._api.shapes import check_broadcast
from jaxloss._jax.tangents import apply_chain_rule
from jaxloss._numerics import logarithms
from jaxloss._numerics.limits import multiply_no_nan

type Quantile = Annotated[Data, "broadcast to ...", replace(FRACTION, is_scalar=False)]


@compile_loss
def mse(predictions: Values, targets: Values, **keywords: Unpack[Keywords]) -> Array:
    """Squared error: (prediction - target)².

    Args:
        predictions: Predicted values, of any shape.
        targets: Target values, with the shape of `predictions`.

    Returns:
        A scalar, or with `reduction="none"` one loss per element.

    Examples:
        >>> print(mse([2.5, 3.8, 5.1, 7.2], [2, 4, 5, 7]))
        0.085
    """
    return evaluate_on_error(jnp.square, (predictions, targets), keywords, cost="light")


@compile_loss
def mae(predictions: Values, targets: Values, **keywords: Unpack[Keywords]) -> Array:
    """Absolute error: |prediction - target|. The gradient at an error of 0 is 0.

    Args:
        predictions: Predicted values, of any shape.
        targets: Target values, with the shape of `predictions`.

    Returns:
        A scalar, or with `reduction="none"` one loss per element.

    Examples:
        >>> print(mae([1.0, 2.0], [0.0, 4.0]))
        1.5
    """
    return evaluate_on_error(_compute_absolute_error, (predictions, targets), keywords, cost="light")


@compile_loss
def huber(
    predictions: Values, targets: Values, *, delta: Positive = 1.0, **keywords: Unpack[Keywords]
) -> Array:
    """Huber loss of e = prediction - target: e² / 2 if |e| ≤ delta, else delta · (|e| - delta / 2).

    Args:
        predictions: Predicted values, of any shape.
        targets: Target values, with the shape of `predictions`.
        delta: Positive absolute error at which the loss changes from quadratic to linear.

    Returns:
        A scalar, or with `reduction="none"` one loss per element.

    Examples:
        >>> print(huber([0.5, 3.0], [0.0, 0.0], reduction="none"))
        [0.125 2.5  ]
    """
    return evaluate_on_error(_compute_huber, (predictions, targets), keywords, delta)


@compile_loss
def log_cosh(predictions: Values, targets: Values, **keywords: Unpack[Keywords]) -> Array:
    """Log-cosh loss: log(cosh(prediction - target)).

    Args:
        predictions: Predicted values, of any shape.
        targets: Target values, with the shape of `predictions`.

    Returns:
        A scalar, or with `reduction="none"` one loss per element.

    Examples:
        >>> print(log_cosh([1e-4, 200.0], [0.0, 0.0], reduction="none"))
        [5.00000e-09 1.99307e+02]
    """
    return evaluate_on_error(logarithms.log_cosh, (predictions, targets), keywords)


@compile_loss
def pinball(
    predictions: Values, targets: Values, *, quantile: Quantile = 0.5, **keywords: Unpack[Keywords]
) -> Array:
    """Quantile loss of e = prediction - target: max(-τ · e, (1 - τ) · e).

    The τ-quantile of the targets minimizes it. The gradient at e = 0 is 0.

    Args:
        predictions: Predicted quantiles, of any shape.
        targets: Target values, with the shape of `predictions`. For several quantiles of one target, repeat
            it in each column.
        quantile: τ in [0, 1], which broadcasts against `predictions`: a scalar, one per column, or one per
            element.

    Returns:
        A scalar, or with `reduction="none"` one loss per element.

    Examples:
        >>> print(pinball([1.0, 1.0], [3.0, 3.0], quantile=[0.1, 0.9], reduction="none"))
        [0.2 1.8]
    """

    def compute_losses(error: Array, quantile: Array) -> Array:
        return multiply_no_nan(jnp.where(error > 0, 1 - quantile, quantile), _compute_absolute_error(error))

    return evaluate_on_error(
        compute_losses, (predictions, targets), keywords, check_broadcast(quantile, predictions, "quantile")
    )


@jax.custom_jvp
def _compute_absolute_error(error: Array) -> Array:
    return jnp.abs(error)


_compute_absolute_error.defjvps(lambda tangent, _, error: jnp.sign(error) * tangent)


@jax.custom_jvp
def _compute_huber(error: Array, delta: Array) -> Array:
    absolute_error = jnp.abs(error)
    clipped_error = jnp.minimum(absolute_error, delta)
    return clipped_error * (absolute_error - 0.5 * clipped_error)


@partial(_compute_huber.defjvp, symbolic_zeros=True)
def _compute_huber_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    error, delta = primals
    clipped_error = jnp.clip(error, -delta, delta)
    return _compute_huber(error, delta), apply_chain_rule(
        tangents, lambda: clipped_error, lambda: jnp.abs(error - clipped_error)
    )
