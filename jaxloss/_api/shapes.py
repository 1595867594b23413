"""Shape arithmetic and shape validation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._api.inputs import Data

type Shape = tuple[int, ...]


def remove_axis(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis:][1:]


def is_broadcastable(shape: Shape, full_shape: Shape) -> bool:
    """Whether `shape` broadcasts to `full_shape` under NumPy's rules."""
    size_pairs = zip(shape[::-1], full_shape[::-1], strict=False)
    return len(shape) <= len(full_shape) and all(size in (1, full_size) for size, full_size in size_pairs)


def check_broadcast(value: Data, reference: Any, name: str) -> Array:
    """Check that `value` broadcasts to the shape of `reference`, and return it with that rank."""
    array, shape = jnp.asarray(value), jax.tree.leaves(reference)[0].shape
    if not is_broadcastable(array.shape, shape):
        raise ValueError(
            f"{name} has shape {array.shape}, which does not broadcast to the predictions' {shape}. "
            "Pass a scalar, one value for each index of the last axis, or one for each element."
        )
    return lax.broadcast_to_rank(array, len(shape))


def check_same_shape(shape: Shape, *other_shapes: Shape) -> Shape:
    for other_shape in other_shapes:
        if other_shape != shape:
            hint = (
                "Use targets.reshape(predictions.shape), or squeeze the axis of size 1."
                if math.prod(shape) == math.prod(other_shape)
                else "Pass one target for each prediction."
            )
            raise ValueError(
                f"The predictions have shape {shape} and the targets {other_shape}. "
                f"They must be equal, because jaxloss never broadcasts them. {hint}"
            )
    return shape
