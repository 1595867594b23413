"""Differentiable norms of vectors whose squares may overflow or underflow."""

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.class_axis import ClassAxis


def _divide_by_max(feature_axis: ClassAxis, vectors: Array) -> tuple[Array, Array, Array]:
    """The vectors divided by a constant near their largest element, that constant, and which are 0."""
    row_max, tiny = feature_axis.max_or_nan(abs(vectors)), jnp.finfo(vectors.dtype).tiny
    is_zero, divisor = row_max == 0, jnp.clip(row_max, tiny, 1 / tiny)
    return jnp.where(is_zero, 1, vectors * (1 / divisor)), divisor, is_zero


def normalize_vectors(feature_axis: ClassAxis, vectors: Array) -> tuple[Array, Array]:
    """The unit vectors, and which inputs are 0. Those stay 0, with a derivative of 0."""
    scaled, _, is_zero = _divide_by_max(feature_axis, vectors)
    return jnp.where(is_zero, 0, scaled / jnp.sqrt(feature_axis.sum(scaled * scaled))), is_zero


def compute_norm(feature_axis: ClassAxis, vectors: Array, order: float) -> Array:
    """(Σ |x|^order)^(1 / order). Its derivative for an element that is 0 is 0."""
    scaled, divisor, is_zero = _divide_by_max(feature_axis, vectors)
    magnitudes = abs(jnp.where(scaled == 0, 1, scaled))
    if order == jnp.inf:
        is_max = (abs(scaled) == feature_axis.max(abs(scaled))).astype(magnitudes.dtype)
        norm = feature_axis.sum(is_max * magnitudes) / feature_axis.sum(is_max)
    elif order == 2:
        norm = jnp.sqrt(feature_axis.sum(scaled * scaled))
    else:
        exponent = int(order) if order == int(order) else order
        norm = feature_axis.sum(jnp.where(scaled == 0, 0, magnitudes**exponent)) ** (1 / order)
    return jnp.where(is_zero, 0, norm * divisor)
