"""An identity primitive that records the total weight of a mean in the jaxpr, where `train` reads it.

Unlike a Python side effect, it is still there when a caller's `jit` reuses a cached trace.
"""

from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

MEAN_MARKER = Primitive("jaxloss_mean")


def mark_mean(mean: Array, total_weight: Array) -> Array:
    return MEAN_MARKER.bind(mean, total_weight)


def _differentiate_marker(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Any]:
    return mark_mean(*primals), tangents[0]


def _batch_marker(axis_data: Any, operands: tuple[Array, Array], axes: tuple) -> tuple[Array, int | None]:
    """The means of mapped examples have equal weight, so a mapped `total_weight` is dropped."""
    mean, total_weight = operands
    if axes[1] is not None:
        return mean, axes[0]
    return mark_mean(mean, total_weight if axes[0] is None else total_weight * axis_data.size), axes[0]


MEAN_MARKER.def_impl(lambda mean, _: mean)
MEAN_MARKER.def_abstract_eval(lambda mean, _: mean)
mlir.register_lowering(MEAN_MARKER, lambda _, mean, total_weight: [mean])
ad.primitive_jvps[MEAN_MARKER] = _differentiate_marker
batching.fancy_primitive_batchers[MEAN_MARKER] = _batch_marker
