"""The Poisson negative log-likelihood, without the cancellation of large terms at a large count."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax.tangents import apply_chain_rule
from jaxloss._numerics.exponential import LOG_2_HIGH, LOG_2_LOW, exp
from jaxloss._numerics.series import SERIES_BOUND, compute_exp_remainder, evaluate_polynomial

_STIRLING_COEFFICIENTS = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def compute_poisson_nll(log_rate: Array, count: Array, full: bool) -> Array:
    """Compute rate - count · log(rate), plus log(count!) if `full`."""
    rate = exp(log_rate, may_overflow=True)
    partial_nll = rate - count * jnp.where((count == 0) | (rate == jnp.inf), 0, log_rate)
    return _add_log_factorial(partial_nll, log_rate, rate, count) if full else partial_nll


@partial(compute_poisson_nll.defjvp, symbolic_zeros=True)
def _compute_poisson_nll_jvp(
    full: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple:
    log_rate, count = primals
    return compute_poisson_nll(log_rate, count, full), apply_chain_rule(
        tangents,
        lambda: exp(log_rate, may_overflow=True) - count,
        lambda: (lax.digamma(count + 1) if full else 0 * count) - log_rate,
    )


def _add_log_factorial(partial_nll: Array, log_rate: Array, rate: Array, count: Array) -> Array:
    # Stirling's series needs a large argument, so shift a small count up and divide the extra factors out.
    shift, term_count = (4, 3) if count.dtype == jnp.float32 else (8, 7)
    is_small = count < shift
    n = jnp.where(is_small, count + shift, count)
    factors = math.prod(count + offset for offset in range(1, shift + 1))
    # log(n) = log_high + log_low, where log_high is exact.
    mantissa, exponent = _split_float(n)
    log_high, log_low = exponent * LOG_2_HIGH, exponent * LOG_2_LOW + jnp.log(mantissa)
    inverse = 1 / n
    series = evaluate_polynomial(_STIRLING_COEFFICIENTS[term_count - 1 :: -1], inverse * inverse)
    remainder = (log_high + log_low + math.log(2 * math.pi)) / 2 + series * inverse

    small_count_nll = partial_nll + jnp.where(
        count == 0, 0, n * (log_high + log_low - 1) + remainder - jnp.log(factors)
    )
    log_ratio = (log_rate - log_high) - log_low
    direct_deviance = jnp.where(rate == jnp.inf, rate, (rate - count) - count * log_ratio)
    large_count_nll = (
        jnp.where(abs(log_ratio) < SERIES_BOUND, count * compute_exp_remainder(log_ratio), direct_deviance)
        + remainder
    )
    return jnp.where(is_small, small_count_nll, large_count_nll)


def _split_float(n: Array) -> tuple[Array, Array]:
    """Return `(mantissa, exponent)` such that n = mantissa · 2^exponent, with `mantissa` in [1, 2)."""
    dtype_info = jnp.finfo(n.dtype)
    bits = lax.bitcast_convert_type(n, f"int{dtype_info.bits}")
    exponent = (bits >> dtype_info.nmant) - (dtype_info.maxexp - 1)
    return lax.bitcast_convert_type(bits - (exponent << dtype_info.nmant), n.dtype), exponent.astype(n.dtype)
