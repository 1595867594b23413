"""CTC's steps on one warpgroup's registers, in few dependent instructions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxloss._backends.mosaic_gpu import elementary, hardware
from jaxloss._backends.mosaic_gpu.launch import WARPGROUP_SIZE
from jaxloss._backends.mosaic_gpu.layouts import set_layout
from jaxloss._numerics.ctc_steps import CtcSteps
from jaxloss._numerics.series import evaluate_polynomial

EXCHANGE_SIZE = 2 * WARPGROUP_SIZE + 2
"""Two tiles, and an element at each end that is read but not used."""
# A minimax fit of log(1 + x) / x on [0, 1], with a relative error of 3.4e-8. Highest power first.
_COEFFICIENTS = (
    0.0053654225, -0.0300683, 0.07920883, -0.13754188, 0.19153848, -0.24857217, 0.3332133, -0.49999648, 1.0,
)  # fmt: skip


def create_thread_indices() -> Array:
    return set_layout(lax.iota(np.int32, WARPGROUP_SIZE), 1)


class KernelSteps(CtcSteps):
    """A tile has one element in each thread."""

    def __init__(self, is_repeat: Sequence[Array], exchange: Any) -> None:
        """`exchange` is shared memory of `EXCHANGE_SIZE`."""
        super().__init__(is_repeat)
        self._exchange = exchange

    def compute_log_increment(self, log_ratio: Array) -> Array:
        # `lg2.approx` has an absolute error near 1, which would lose a tiny loss.
        odds = elementary.exp(-abs(log_ratio))
        return odds * evaluate_polynomial(_COEFFICIENTS, odds)

    def compute_term_fractions(self, log_ratio: Array) -> tuple[Array, Array]:
        odds = elementary.exp(-abs(log_ratio))
        smaller = odds * hardware.reciprocal(1 + odds)
        # The two add up to 1, so a bias in the reciprocal does not compound over the frames.
        larger = 1 - smaller
        return jnp.where(log_ratio > 0, larger, smaller), jnp.where(log_ratio > 0, smaller, larger)

    def round_to_integer(self, values: Array) -> Array:
        return lax.round(values, lax.RoundingMethod.TO_NEAREST_EVEN)

    def shift_tiles(self, tiles: Sequence[Array], offset: int, fills: Sequence[float]) -> list[Array]:
        # One store for all the tiles, because Pallas puts a barrier on each side of every store.
        self._exchange[pl.ds(1, len(tiles) * WARPGROUP_SIZE)] = jnp.concatenate(list(tiles))
        is_edge = create_thread_indices() == (0 if offset == 1 else WARPGROUP_SIZE - 1)
        windows = (pl.ds(1 - offset + index * WARPGROUP_SIZE, WARPGROUP_SIZE) for index in range(len(tiles)))
        return [
            jnp.where(is_edge, np.float32(fill), set_layout(self._exchange[window], 1))
            for window, fill in zip(windows, fills, strict=True)
        ]
