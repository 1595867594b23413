"""What is applied to logits before their softmax: a soft cap, and then a temperature."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._jax.tangents import apply_chain_rule

SOFTCAP_NAMES = "softcap", "target_softcap"
"""The soft cap's key in a row op's data, for each of its inputs."""
MAX_ROUNDING_DIFFERENCE = 4
"""Between two evaluations of one capped logit, relative to it and in units of its dtype's epsilon."""


class LogitTransform(NamedTuple):
    """None disables a step at trace time. Both preserve the order of the logits, and a class at -inf."""

    softcap: Array | None = None
    temperature: Array | None = None

    @classmethod
    def from_data(cls, data: Mapping[str, Array], input_index: int = 0) -> "LogitTransform":
        return cls(data.get(SOFTCAP_NAMES[input_index]), data.get("temperature"))

    def apply(self, logits: Array) -> Array:
        """For a backend."""
        return self.divide_by_temperature(
            logits if self.softcap is None else _apply_softcap(logits, self.softcap)
        )

    def apply_differentiably(self, logits: Array) -> Array:
        """For a reference. No derivative computes inf · 0."""
        values = logits if self.softcap is None else _apply_differentiable_softcap(logits, self.softcap)
        if self.temperature is None:
            return values
        # A class that is masked with the lowest float would overflow the temperature's derivative.
        is_huge, inverse = abs(values) > 1e30, 1 / self.temperature
        return values * jnp.where(is_huge, jax.lax.stop_gradient(inverse), inverse)

    def apply_and_snap(self, logits: Array, row_max: Array) -> Array:
        """`apply`, where the largest equals `row_max` though XLA may round tanh differently in each loop."""
        values = self.apply(logits)
        if self.softcap is None:
            return values
        is_max = abs(values - row_max) <= MAX_ROUNDING_DIFFERENCE * float(jnp.finfo(values.dtype).eps) * abs(
            row_max
        )
        return jnp.where(is_max, row_max, values)

    def divide_by_temperature(self, values: Array) -> Array:
        return values if self.temperature is None else values * (1 / self.temperature)

    def divide_unless_capped(self, logits: Array) -> Array:
        """-inf exactly where the transformed logits are, with no tanh. The division may overflow to -inf."""
        return self.divide_by_temperature(logits) if self.softcap is None else logits

    def pull_back(self, logits: Array, gradient: Array) -> Array:
        """The gradient for `logits`, from the `gradient` for the transformed logits."""
        if self.softcap is not None:
            gradient *= _compute_softcap_derivative(logits, self.softcap)
        return self.divide_by_temperature(gradient)


def _apply_softcap(logits: Array, softcap: Array) -> Array:
    is_masked = logits == -np.inf
    return jnp.where(is_masked, -np.inf, softcap * jnp.tanh(_clip_logits(logits, softcap) * (1 / softcap)))


def _clip_logits(logits: Array, softcap: Array) -> Array:
    """Finite logits with the same capped value and derivative."""
    return jnp.where(abs(logits) > 1e3 * softcap, jnp.where(logits > 0, 1e3, -1e3) * softcap, logits)


def _compute_softcap_derivative(logits: Array, softcap: Array) -> Array:
    """sech²(logits / softcap). 1 - tanh² would round to 0 where the cap saturates."""
    decay = jnp.exp(jnp.abs(_clip_logits(logits, softcap)) * (-2 / softcap))
    return 4 * decay / ((1 + decay) * (1 + decay))


_apply_differentiable_softcap = jax.custom_jvp(_apply_softcap)


@partial(_apply_differentiable_softcap.defjvp, symbolic_zeros=True)
def _compute_softcap_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    logits, softcap = primals
    derivative, clipped = _compute_softcap_derivative(logits, softcap), _clip_logits(logits, softcap)
    return _apply_differentiable_softcap(*primals), apply_chain_rule(
        tangents,
        lambda: derivative,
        lambda: (_apply_differentiable_softcap(clipped, softcap) - clipped * derivative) / softcap,
    )
