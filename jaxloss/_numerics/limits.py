"""Arithmetic with infinities, and with the NaN that marks an invalid value."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._jax.tangents import apply_chain_rule

SUM_TOLERANCE = 0.02
"""The maximum difference between 1 and the sum of a valid distribution."""


def is_probability(values: Array) -> Array:
    return (values >= 0) & (values <= 1)


def is_unit_sum(sums: Array) -> Array:
    return abs(sums - 1) <= SUM_TOLERANCE


def set_nan_unless(is_valid: Array, values: Array) -> Array:
    """Return `values` with NaN where `is_valid` is false. Multiplying makes the gradient NaN too."""
    return values * jnp.where(is_valid, 1.0, jnp.nan).astype(values.dtype)


def get_factor_bound(magnitudes: Array) -> Array:
    """Return the largest float where `magnitudes` is 0, and inf elsewhere, without a select.

    Clamping a factor to this bound avoids 0 · inf.
    """
    dtype_info = jnp.finfo(magnitudes.dtype)
    return (1 + jax.lax.stop_gradient(magnitudes) * (1 / dtype_info.tiny)) * dtype_info.max


def clamp_positive_infinity(values: Array) -> Array:
    """Replace +inf by the largest float, so that a row that contains it has the limit of its softmax."""
    largest = float(jnp.finfo(values.dtype).max)
    return jnp.where(values > largest, largest, values)


@jax.custom_jvp
def multiply_no_nan(weight: Array, value: Array) -> Array:
    """Return `weight · value`, with 0 · inf defined as 0."""
    return weight * _zero_unweighted_infinity(weight, value)


@partial(multiply_no_nan.defjvp, symbolic_zeros=True)
def _multiply_no_nan_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's default JVP reads `value` to compute the gradient for `value`, so a GPU would materialize it.
    return multiply_no_nan(*primals), apply_chain_rule(
        tangents, lambda: _zero_unweighted_infinity(*primals), lambda: primals[0]
    )


def _zero_unweighted_infinity(weight: Array, value: Array) -> Array:
    return jnp.where((weight == 0) & (value == np.inf), 0, value)
