"""Euclidean norms of vectors whose squares may overflow or underflow."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class ScaledNorm(NamedTuple):
    """The norm of each row is `scaled_norm / scale`."""

    scale: Array
    scaled_norm: Array

    @property
    def value(self) -> Array:
        return self.scaled_norm / self.scale

    def normalize(self, vectors: Array) -> Array:
        """`vectors` divided by the norm, or 0 where that is 0."""
        return (vectors * self.scale) * jnp.where(self.scaled_norm == 0, 0, 1 / self.scaled_norm)


def get_square_sum_bound(vectors: Array) -> float:
    """Between this and its reciprocal, a sum of squares has neither overflowed nor lost precision."""
    return 2.0 ** (jnp.finfo(vectors.dtype).maxexp * 5 // 8)


def compute_scaled_norm(vectors: Array, sum_rows: Callable[[Array], Array]) -> ScaledNorm:
    """From three sums of squares in one read, at scales of which one is in range. It has no derivative."""
    bound = get_square_sum_bound(vectors)
    reduced, unscaled, enlarged = (sum_rows(jnp.square(vectors * scale)) for scale in (1 / bound, 1, bound))
    is_large, is_small = unscaled > bound, unscaled < 1 / bound
    return ScaledNorm(
        jnp.where(is_large, 1 / bound, jnp.where(is_small, bound, jnp.ones_like(unscaled))),
        jnp.sqrt(jnp.where(is_large, reduced, jnp.where(is_small, enlarged, unscaled))),
    )
