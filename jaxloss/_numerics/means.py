"""Divisions by a sum, with no overflow in an intermediate result."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._jax.platforms import dispatch_on_platform
from jaxloss._jax.tangents import apply_chain_rule, is_perturbed
from jaxloss._numerics.barriers import add_barrier

SUM_SCALE = 2.0**-32
"""A sum of finite terms cannot overflow once each is multiplied by this. The product is exact."""


@jax.custom_jvp
def divide_sum(terms: Array, scaled_terms: Array, divisor: Array) -> Array:
    """Compute `terms.sum() / divisor`. If the sum overflows, use `scaled_terms = SUM_SCALE · terms`."""
    stacked = jnp.stack([terms, scaled_terms])  # One reduction is one kernel.
    # On a GPU, XLA would merge it with a sum over classes before it, and materialize that sum's terms.
    stacked = dispatch_on_platform(lambda: add_barrier(stacked), cpu=lambda: stacked)
    total, scaled_total = stacked.sum(range(1, stacked.ndim))
    return jnp.where(jnp.isinf(total), scaled_total / (divisor * SUM_SCALE), total / divisor)


@partial(divide_sum.defjvp, symbolic_zeros=True)
def _divide_sum_jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    quotient, divisor = divide_sum(*primals), primals[2]
    sum_tangent = tangents[0].sum() if is_perturbed(tangents[0]) else tangents[0]
    return quotient, apply_chain_rule(
        (sum_tangent, tangents[2]), lambda: 1 / divisor, lambda: -quotient / divisor
    )


@jax.custom_jvp
def compute_fraction(part: Array, remainder: Array) -> Array:
    """`part / (part + remainder)` for arguments that are not negative, where 0 / 0 is 0."""
    total = part + remainder
    return part / jnp.where(total == 0, jnp.inf, total)


@partial(compute_fraction.defjvp, symbolic_zeros=True)
def _compute_fraction_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """JAX's default JVP of a quotient squares the divisor, which underflows."""
    part, remainder = primals
    total, fraction = part + remainder, compute_fraction(part, remainder)
    # Multiply by the reciprocal, because XLA would rewrite (a / total) / total as a / total².
    inverse = 1 / jnp.where(total == 0, jnp.inf, jnp.maximum(total, jnp.finfo(total.dtype).tiny))
    return fraction, apply_chain_rule(
        tangents, lambda: compute_fraction(remainder, part) * inverse, lambda: -fraction * inverse
    )
