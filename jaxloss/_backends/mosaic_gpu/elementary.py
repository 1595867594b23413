"""exp and the soft cap, in few enough instructions that the kernel stays memory-bound."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._backends.mosaic_gpu import hardware
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.series import evaluate_polynomial

LOG2_E = math.log2(math.e)
_SERIES_LIMIT = 1.625
# A minimax fit of tanh(u) / u in z², where z = 2u · log2(e) is up to that limit. Highest power first.
_COEFFICIENTS = (3.3764509e-06, -9.1079586e-05, 0.0019215557, -0.040037196, 1.0)


def exp(values: Array) -> Array:
    return hardware.exp2(values * LOG2_E)


class Softcap(NamedTuple):
    limit: Array
    rate: Array
    """2 · log2(e) / limit, so that a row divides once."""


def create_softcap(softcap: Array) -> Softcap:
    return Softcap(softcap, 2 * LOG2_E / softcap)


def apply_softcap(logits: Array, softcap: Softcap) -> tuple[Array, Array]:
    """The soft cap and its derivative, from one exponential and one reciprocal."""
    z = logits * softcap.rate
    exp_2u = hardware.exp2(z)
    one_minus_tanh = hardware.reciprocal(0.5 * exp_2u + 0.5)
    one_plus_tanh = exp_2u * one_minus_tanh  # Neither cancels, so a saturated cap keeps its derivative.
    one_plus_tanh = jnp.where(one_plus_tanh < 2, one_plus_tanh, 2)  # NaN too, where `exp_2u` overflows

    # Near 0, 1 - one_minus_tanh cancels. The series also takes a masked class, which it leaves at -inf.
    series = evaluate_polynomial(_COEFFICIENTS, z * z)
    is_outside_series = (abs(z) > _SERIES_LIMIT) & (logits != -np.inf)
    return jnp.where(
        is_outside_series, softcap.limit - softcap.limit * one_minus_tanh, logits * series
    ), one_minus_tanh * one_plus_tanh


class RowTransform(NamedTuple):
    """A `LogitTransform`, with its divisions done once a row."""

    softcap: Softcap | None
    inverse_temperature: Array | None

    def apply(self, logits: Array) -> tuple[Array, Array | None]:
        """Also the soft cap's derivative. The temperature's goes into the row's scale."""
        if self.softcap is None:
            return self.divide_by_temperature(logits), None
        values, derivative = apply_softcap(logits, self.softcap)
        return self.divide_by_temperature(values), derivative

    def divide_by_temperature(self, values: Array) -> Array:
        return values if self.inverse_temperature is None else values * self.inverse_temperature


def create_row_transform(transform: LogitTransform) -> RowTransform:
    softcap, temperature = transform
    return RowTransform(
        None if softcap is None else create_softcap(softcap), None if temperature is None else 1 / temperature
    )
