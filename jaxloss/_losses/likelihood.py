"""Negative log-likelihoods of real values and of counts."""

import math
from functools import partial
from typing import Annotated, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._api.checks import check_values
from jaxloss._api.compilation import compile_loss
from jaxloss._api.elementwise import evaluate_elementwise, evaluate_on_error
from jaxloss._api.inputs import Data
from jaxloss._api.options import Keywords, Values
from jaxloss._api.shapes import check_broadcast
from jaxloss._jax.tangents import apply_chain_rule
from jaxloss._numerics import poisson
from jaxloss._numerics.limits import get_factor_bound


@compile_loss
def gaussian_nll(
    means: Values,
    targets: Values,
    *,
    log_variances: Annotated[Data, "broadcast to ..."],
    full: bool = False,
    **keywords: Unpack[Keywords],
) -> Array:
    """Gaussian negative log-likelihood: (log(variance) + (mean - target)² / variance) / 2.

    Args:
        means: Predicted means, of any shape.
        targets: Observed values, with the shape of `means`.
        log_variances: Predicted log-variances, which broadcast against `means`: a scalar, one per column, or
            one per element.
        full: Whether to add the constant log(2π) / 2.

    Returns:
        A scalar, or with `reduction="none"` one loss per element.

    Examples:
        >>> print(gaussian_nll([1.0, 2.0], [0.0, 2.0], log_variances=[0.0, -4.0], reduction="none"))
        [ 0.5 -2. ]
    """

    def compute_losses(error: Array, log_variance: Array) -> Array:
        return _compute_gaussian_nll(error, log_variance) + (math.log(2 * math.pi) / 2 if full else 0)

    log_variances = check_broadcast(log_variances, means, "log_variances")
    shape = jax.tree.leaves(means)[0].shape
    return evaluate_on_error(
        compute_losses, (means, targets, jnp.broadcast_to(log_variances, shape)), keywords, cost="heavy"
    )


@compile_loss
def poisson_nll(
    log_rates: Annotated[Data, "..."],
    counts: Annotated[Data, "..."],
    *,
    full: bool = False,
    **keywords: Unpack[Keywords],
) -> Array:
    """Poisson negative log-likelihood: rate - count · log(rate).

    Args:
        log_rates: Logarithms of the predicted rates, of any shape.
        counts: Finite, non-negative observed counts, with the shape of `log_rates`.
        full: Whether to add the exact log(count!).

    Returns:
        A scalar, or with `reduction="none"` one loss per element.

    Examples:
        >>> print(poisson_nll([0.0, 1.0], [0, 3], full=True, reduction="none"))
        [1.      1.51004]
    """

    def compute_losses(log_rate: Array, count: Array) -> Array:
        message = "counts must be finite and not negative, but hold {}. To exclude losses, use where."
        return poisson.compute_poisson_nll(
            log_rate, check_values(count, (count >= 0) & (count < jnp.inf), message), full
        )

    return evaluate_elementwise(
        compute_losses, (log_rates, counts), keywords, cost="heavy" if full else "medium"
    )


def _standardize_error(error: Array, log_variance: Array) -> tuple[Array, Array]:
    """Return error / σ and 1 / σ. The variance and error² may both overflow where their ratio does not."""
    inverse_std = jnp.minimum(jnp.exp(-0.5 * log_variance), get_factor_bound(abs(error)))
    return error * inverse_std, inverse_std


@jax.custom_jvp
def _compute_gaussian_nll(error: Array, log_variance: Array) -> Array:
    squares = jnp.square(_standardize_error(error, log_variance)[0])
    return 0.5 * (squares + jnp.where(squares == jnp.inf, 0, log_variance))


@partial(_compute_gaussian_nll.defjvp, symbolic_zeros=True)
def _compute_gaussian_nll_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    z_score, inverse_std = _standardize_error(*primals)
    return _compute_gaussian_nll(*primals), apply_chain_rule(
        tangents, lambda: z_score * inverse_std, lambda: 0.5 * (1 - z_score * z_score)
    )
