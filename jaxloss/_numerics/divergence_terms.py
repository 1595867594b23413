"""Each class's term in a divergence between p, the student's softmax, and q, the target's.

No term is negative, so nothing cancels in their sum. Where p is near q, a series avoids cancellation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxloss._numerics.logarithms import log1p
from jaxloss._numerics.series import SERIES_BOUND, compute_exp_remainder, evaluate_series_from_square
from jaxloss._numerics.softmax_stats import subtract_shift


class DivergenceTerms(NamedTuple):
    loss: Array
    student: Array
    """An input's gradient is its term, minus its softmax times the sum of its terms."""
    target: Array
    """`student + target` is `loss`."""


def subtract_logits(values: Sequence[Array], offsets: Sequence[Array]) -> Array:
    """The student's logits minus the target's, each after subtracting its offset."""
    return subtract_shift(values[0], offsets[0]) - subtract_shift(values[1], offsets[1])


def split_max_difference(maxima: Sequence[Array]) -> tuple[list[Array], Array]:
    """The offsets for `subtract_logits`, and the part of the maxima's difference that they leave in."""
    # Close logits subtract exactly as they are. Distant ones are shifted by their own maxima first.
    is_close = abs(maxima[0] - maxima[1]) < 1
    offsets = [jnp.where(is_close, 0, row_max) for row_max in maxima]
    return offsets, jnp.where(is_close, maxima[0] - maxima[1], 0)


def compute_divergence_terms(p: Array, q: Array, log_ratio: Array, beta: Array | None) -> DivergenceTerms:
    """Of the JS divergence, or with no `beta` of the KL. `log_ratio` is log(p / q), or 0 where q is 0."""
    is_near = (abs(log_ratio) < SERIES_BOUND) & (q > 0)
    small_ratio = jnp.where(is_near, log_ratio, 0)
    remainder = q * compute_exp_remainder(small_ratio)
    difference = jnp.where(is_near, q * small_ratio + remainder, p - q)
    if beta is None:
        return DivergenceTerms(
            jnp.where(is_near, remainder, p - q - q * log_ratio), difference, -q * log_ratio
        )

    # With the mixture m and u = (p - q) / m, p / m is 1 + β u and q / m is 1 - (1 - β) u.
    alpha = 1 - beta
    mixture = alpha * p + beta * q
    divisor = jnp.maximum(mixture, jnp.finfo(mixture.dtype).tiny)
    u = difference / divisor
    # Their logs differ by log_ratio. The smaller is computed directly, so that the other does not cancel.
    log_ratio = jnp.where(p == 0, 0, log_ratio)
    # Decided without u, which XLA on a GPU may materialize if it has more uses.
    is_p_closer = jnp.where(beta < 0.5, -2 * beta * difference < divisor, 2 * alpha * difference >= divisor)
    smaller_log = log1p(jnp.where(is_p_closer, beta, -alpha) * u)
    student = alpha * p * jnp.where(is_p_closer, smaller_log, smaller_log + log_ratio)
    target = beta * q * jnp.where(is_p_closer, smaller_log - log_ratio, smaller_log)
    powers = range(2, 11 if u.dtype == jnp.float32 else 27)
    coefficients = [(beta * alpha**n + alpha * (-beta) ** n) / (n * (n - 1)) for n in powers]
    loss = jnp.where(is_near, mixture * evaluate_series_from_square(coefficients, u), student + target)
    return DivergenceTerms(loss, student, target)
