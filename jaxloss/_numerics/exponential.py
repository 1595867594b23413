"""exp(x) for x up to 88, as accurate as XLA's and faster on a CPU, where it bounds cross-entropy."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax.platforms import dispatch_on_platform
from jaxloss._numerics.series import evaluate_polynomial

# A least-squares fit of (exp(r) - 1 - r) / r² for |r| up to log(2) / 2, highest power first.
_COEFFICIENTS = (0.00137511503, 0.00836898723, 0.0416695443, 0.166665179, 0.499999885)
LOG_2_HIGH = 355 / 512  # so few bits that its product with any exponent is exact
LOG_2_LOW = -2.1219444005469058e-4  # the remainder
_MIN_EXP_ARGUMENT = -88.0  # its power of 2 has no bits set
MAX_EXP_ARGUMENT = 88.0


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def exp(x: Array, may_overflow: bool = False) -> Array:
    """If it `may_overflow`, x has no limit. Above 88 the error is then that of rounding x."""
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    return dispatch_on_platform(lambda: jnp.exp(x), cpu=lambda: _compute_exp_series(x, may_overflow))


@exp.defjvp
def _compute_exp_jvp(
    may_overflow: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    value = exp(*primals, may_overflow)
    return value, value * tangents[0]


@partial(jax.jit, static_argnums=1)
def _compute_exp_series(x: Array, may_overflow: bool) -> Array:
    """A power of 2, times the series for a small remainder."""
    x = jnp.where(x < _MIN_EXP_ARGUMENT, _MIN_EXP_ARGUMENT, x)
    exponent = lax.round(x * math.log2(math.e), lax.RoundingMethod.TO_NEAREST_EVEN)
    if may_overflow:
        exponent = jnp.where(exponent > 127, 127, exponent)
    # Adding 2²³ leaves the biased exponent in the low bits.
    bits = lax.bitcast_convert_type(exponent + (2.0**23 + 127), jnp.int32) << 23
    r = (x - exponent * LOG_2_HIGH) - exponent * LOG_2_LOW
    return evaluate_polynomial((*_COEFFICIENTS, 1, 1), r) * lax.bitcast_convert_type(bits, jnp.float32)
