"""The backend for XLA on an NVIDIA GPU: each set of reductions takes one read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxloss._backends import xla_stats
from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.cpu.reductions import is_last_axis
from jaxloss._backends.interface import CallSpec, RowCall, RowOp
from jaxloss._backends.tiles import SoftmaxInput
from jaxloss._backends.xla import XlaBackend, is_worth_tuning
from jaxloss._numerics.barriers import add_dependency
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.online_softmax import (
    Accumulator,
    combine_shards,
    compute_weighted_gaps,
    compute_weights,
    create_stats,
    reduce_online,
    reduce_variadic,
    sum_pair,
)
from jaxloss._numerics.softmax_stats import SoftmaxStats

_WARP_SIZE = 32


class GpuBackend(XlaBackend):
    def find_unsupported_reason(self, op: RowOp, call_spec: CallSpec) -> str | None:
        if call_spec.platform != "cuda" or call_spec.has_split_classes:
            return "it needs whole rows on an NVIDIA GPU"
        return None if is_worth_tuning(op, call_spec) else "the call is too small, or the op has no fast path"

    def compute_stats(self, softmax_input: SoftmaxInput) -> SoftmaxStats:
        if softmax_input.with_entropy and not _supports_three_sums(softmax_input):
            return super().compute_stats(softmax_input)
        accumulator = _reduce_rows(softmax_input)
        stats = create_stats(accumulator, softmax_input.has_distributions, softmax_input.with_smoothing)
        return xla_stats.add_label(softmax_input, stats, accumulator.row_max)

    def sum_terms(
        self, call: RowCall, trace_terms: Callable[[Any], dict[str, Array]]
    ) -> tuple[dict[str, Array], Array | None]:
        terms = trace_terms(())
        if len(terms) != 2:
            return {name: call.class_axis.sum(term) for name, term in terms.items()}, None
        first, second = terms.values()
        return dict(zip(terms, sum_pair(first, second, call.class_axis.sum), strict=True)), None

    def find_max_ties(self, class_axis: ClassAxis, values: Array) -> tuple[Array, Array, Array | None]:
        def combine_ties(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
            row_max = jnp.maximum(left[0], right[0])
            return row_max, jnp.where(left[0] == row_max, left[1], 0) + jnp.where(
                right[0] == row_max, right[1], 0
            )

        upcast = values.astype(get_compute_dtype(values))
        elements = upcast, jnp.ones_like(upcast)
        row_max, tie_count = reduce_variadic(elements, (-jnp.inf, 0), combine_ties, class_axis.axis)
        return row_max.astype(values.dtype), tie_count, None


GPU_BACKEND = GpuBackend()


def _supports_three_sums(softmax_input: SoftmaxInput) -> bool:
    """Along a long axis other than the last, a third sum overflows shared memory, so XLA materializes all."""
    logits, axis = softmax_input.logits, softmax_input.class_axis.axis
    return is_last_axis(logits, axis) or (
        isinstance(logits.shape[axis], int) and logits.shape[axis] < _WARP_SIZE
    )


def _compute_weights(softmax_input: SoftmaxInput) -> tuple[Array, ...]:
    logits, targets, is_masked = softmax_input.upcast_logits(), None, None
    if softmax_input.has_distributions:
        targets = jnp.broadcast_to(softmax_input.targets.astype(logits.dtype), logits.shape)
    if softmax_input.with_smoothing:
        is_masked = softmax_input.transform.divide_unless_capped(logits) == -jnp.inf
    return compute_weights(targets, is_masked, logits.dtype)


def _reduce_rows(softmax_input: SoftmaxInput) -> Accumulator:
    """Only the online reduction reads the transformed logits. With a second use, XLA materializes them."""
    axis, transform = softmax_input.class_axis.axis, softmax_input.transform
    values, weight_arrays = transform.apply(softmax_input.upcast_logits()), _compute_weights(softmax_input)
    if _supports_three_sums(softmax_input):
        result = reduce_online(values, axis, weight_arrays, softmax_input.with_entropy)
        return combine_shards(result, softmax_input.class_axis.mesh_axes)
    result = reduce_online(values, axis, (), with_entropy=False)
    for weights in weight_arrays:
        row_max, transform = add_dependency(result, (result.row_max, transform))
        values = transform.apply_and_snap(softmax_input.upcast_logits(), row_max)
        gaps = compute_weighted_gaps(weights, values, row_max)
        weight_sum, gap_sum = sum_pair(weights, gaps, partial(jnp.sum, axis=axis, keepdims=True))
        result = result._replace(
            weight_sums=(*result.weight_sums, weight_sum),
            weighted_gap_sums=(*result.weighted_gap_sums, gap_sum),
        )
    return result
