"""Logarithms that avoid cancellation near 0, with 0 · log 0 defined as 0 in every derivative."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._jax.platforms import dispatch_on_platform
from jaxloss._jax.primitive import call_elementwise_linear
from jaxloss._jax.tangents import apply_chain_rule, is_perturbed
from jaxloss._numerics.exponential import exp
from jaxloss._numerics.series import evaluate_polynomial, evaluate_series_from_square

_SQRT_HALF_BITS = 0x3F3504F3
# Replaces a probability of 0 in a gradient. Its reciprocal leaves float32 range for a loss scale and weights.
_PROBABILITY_FLOOR = 2.0**-100


def log1p(x: Array) -> Array:
    """log(1 + x) for finite x ≥ -1/2. On a CPU it is twice as fast as XLA's. It is not differentiable."""
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    return dispatch_on_platform(lambda: jnp.log1p(x), cpu=lambda: log1p_with_range_reduction(x))


def log1p_with_range_reduction(x: Array) -> Array:
    """Write 1 + x as 2^exponent · (1 + reduced), with the second factor between √½ and √2."""
    exponent = (lax.bitcast_convert_type(1 + x, jnp.int32) - _SQRT_HALF_BITS) >> 23
    scale = lax.bitcast_convert_type((127 - exponent) << 23, jnp.float32)
    reduced = x * scale + (scale - 1)
    return exponent.astype(x.dtype) * math.log(2) + _compute_twice_atanh(reduced / (2 + reduced), 4)


def _compute_twice_atanh(s: Array, term_count: int) -> Array:
    return s * evaluate_polynomial([2 / power for power in range(2 * term_count - 1, 0, -2)], s * s)


def log1p_up_to_one(x: Array) -> Array:
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    # 2 · atanh(s) with s at most 1/3: seven terms reach float32's precision, at half the cost of log1p.
    return _compute_twice_atanh(x / (2 + x), 7)


def compute_softplus_of_negative(margin: Array) -> Array:
    """log(1 + exp(-margin)) for a margin that is not negative."""
    return log1p_up_to_one(exp(-margin))


@jax.custom_jvp
def log_cosh(x: Array) -> Array:
    magnitude = abs(x)
    powers = range(2, 12 if x.dtype == jnp.float32 else 20, 2)
    cosh_minus_one = evaluate_series_from_square([1 / math.factorial(power) for power in powers], x, step=2)
    log = log1p_up_to_one(jnp.where(magnitude < 1, cosh_minus_one, exp(-2 * magnitude)))
    return log + jnp.where(magnitude < 1, 0, magnitude - math.log(2))


log_cosh.defjvps(lambda tangent, _, x: jnp.tanh(x) * tangent)


def compute_power(base: Array, exponent: Array | None) -> Array:
    """Compute `base ** exponent` for `base` in [0, 1], with finite derivatives at 0. None means 2."""
    if exponent is None:
        return base * base
    tiny = jnp.finfo(base.dtype).tiny
    return exp(exponent * jnp.log(jnp.where(base < tiny, tiny, base)))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def compute_weighted_log(
    weight: Array, probability: Array, input_dtype: np.dtype, complement: Array | None = None
) -> Array:
    """Compute weight · log(probability) + complement · log(1 - probability).

    `input_dtype` is the dtype of `probability` before it was cast to the compute dtype.
    """
    weighted_log = weight * _clamp_log(jnp.log(probability))
    return (
        weighted_log
        if complement is None
        else weighted_log + complement * _clamp_log(jnp.log1p(-probability))
    )


def _clamp_log(log: Array) -> Array:
    return jnp.maximum(log, math.log(jnp.finfo(log.dtype).tiny))


@partial(compute_weighted_log.defjvp, symbolic_zeros=True)
def _compute_weighted_log_jvp(input_dtype: np.dtype, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (weight, probability, complement), (d_weight, d_probability, d_complement) = primals, tangents
    # The gradient is returned in `input_dtype`, which therefore bounds its range.
    dtype_info = jnp.finfo(input_dtype if jnp.issubdtype(input_dtype, jnp.floating) else probability.dtype)
    floor, ceiling = max(_PROBABILITY_FLOOR, float(dtype_info.tiny)), float(dtype_info.max) / 2
    if is_perturbed(d_probability):
        bound = jnp.full((1,) * probability.ndim, ceiling, probability.dtype)
        if input_dtype == jnp.float16:
            # Clip only at a saturated probability: dynamic loss scaling must detect any other overflow.
            is_saturated = (probability < floor) & (weight > 0)
            if complement is not None:
                is_saturated |= (1 - probability < floor) & (complement > 0)
            bound = jnp.where(is_saturated, bound, jnp.inf)
        d_probability = call_elementwise_linear(_pass_tangent, _clip_gradient, bound, d_probability)

    def replace_zero(argument: Array) -> Array:
        return jnp.where(argument < jnp.finfo(argument.dtype).tiny, floor, argument)

    def compute_probability_derivative() -> Array:
        # A select would use the ratio twice, so XLA would materialize it.
        positive_term = jnp.minimum(
            _divide(weight, replace_zero(probability)), jnp.finfo(probability.dtype).max
        )
        return (
            positive_term
            if complement is None
            else positive_term - _divide(complement, replace_zero(1 - probability))
        )

    one, zero = jnp.ones_like(weight), jnp.zeros_like(weight)
    return compute_weighted_log(weight, probability, input_dtype, complement), apply_chain_rule(
        (d_weight, d_probability, d_complement),
        lambda: compute_weighted_log(one, probability, input_dtype),
        compute_probability_derivative,
        lambda: compute_weighted_log(zero, probability, input_dtype, one),
    )


def _pass_tangent(_: Array, tangent: Array) -> Array:
    return tangent


def _clip_gradient(bound: Array, gradient: Array) -> Array:
    """Clip `gradient`, because inf would become NaN in a preceding saturated sigmoid or softmax."""
    return jnp.clip(gradient, jnp.negative(bound), bound)


@jax.custom_jvp
def _divide(numerator: Array, denominator: Array) -> Array:
    return numerator / denominator


@partial(_divide.defjvp, symbolic_zeros=True)
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's default JVP squares the denominator, which underflows and gives 0 / 0.
    numerator, denominator = primals
    ratio = _divide(numerator, denominator)
    return ratio, apply_chain_rule(tangents, lambda: 1 / denominator, lambda: -ratio / denominator)
