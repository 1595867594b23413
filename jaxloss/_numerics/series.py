"""Polynomials, and power series for where a closed form would cancel."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

SERIES_BOUND = 0.25
"""The largest |x| for `compute_exp_remainder`."""


def evaluate_series_from_square(coefficients: Sequence[Array | float], x: Array, step: int = 1) -> Array:
    """The polynomial with these coefficients for x², x^(2 + step) and so on."""
    return evaluate_polynomial(coefficients[::-1], x if step == 1 else x**step) * x * x


def compute_exp_remainder(x: Array) -> Array:
    """exp(x) - 1 - x."""
    powers = range(2, 8 if x.dtype == jnp.float32 else 14)
    return evaluate_series_from_square([1 / math.factorial(power) for power in powers], x)


def evaluate_polynomial(coefficients: Sequence[Array | float], x: Array) -> Array:
    """Horner's method, with the highest power first."""
    return jnp.asarray(functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients))
