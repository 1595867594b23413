"""Prevent masked elements from affecting any value or derivative."""

import jax.numpy as jnp
from jax import Array, lax

MASK_FILL_VALUE = 0.5
"""The input of a formula at a masked element. Unlike 0, it is valid in a log, a norm and a divisor, and as a
probability.
"""


def apply_mask(mask: Array | None, values: Array, fill: float = 0) -> Array:
    """Return `values` with `fill` where `mask` is false."""
    return values if mask is None else jnp.where(mask, values, jnp.asarray(fill, values.dtype))


def stop_masked_gradient(mask: Array | None, values: Array) -> Array:
    """Stop the gradient where `mask` is false, so that a broadcast value gets no NaN from there."""
    return values if mask is None else jnp.where(mask, values, lax.stop_gradient(values))
