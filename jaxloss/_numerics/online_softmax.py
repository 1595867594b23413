"""A row's maximum and its sums relative to that maximum, in one variadic reduction.

XLA's CPU backend does not vectorize such a reduction.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax import compat
from jaxloss._numerics.limits import is_probability
from jaxloss._numerics.means import SUM_SCALE
from jaxloss._numerics.softmax_stats import EXP_UNDERFLOW_BOUND, SoftmaxStats, create_max_stats


class Accumulator(NamedTuple):
    """The reduction's state for a slice of a row x."""

    row_max: Array
    sum_exp_others: Array
    """Σ exp(x - row_max), minus the 1 of one largest element."""
    weight_sums: tuple[Array, ...]
    """Σ w, for each array of weights."""
    weighted_gap_sums: tuple[Array, ...]
    """Σ w · (row_max - x), for each array of weights. A weight of 0 adds nothing."""
    exp_gap_sum: Array | None
    """Σ exp(x - row_max) · (row_max - x)."""


def create_identity(weight_count: int, with_entropy: bool) -> Accumulator:
    """The state of an empty slice, as Python numbers."""
    fields: Any = -jnp.inf, -1, (0,) * weight_count, (0,) * weight_count, 0 if with_entropy else None
    return Accumulator(*fields)


def compute_weights(distributions: Array | None, is_masked: Array | None, dtype: Any) -> tuple[Array, ...]:
    """Those of the distributions, and those of smoothing. None leaves either out."""
    weights = []
    if distributions is not None:
        weights.append(jnp.where(is_probability(distributions), distributions, jnp.nan))
    if is_masked is not None:
        weights.append(jnp.where(is_masked, 0, jnp.asarray(SUM_SCALE, dtype)))
    return tuple(weights)


def compute_weighted_gaps(weights: Array, values: Array, row_max: Array) -> Array:
    return jnp.where((weights == 0) | (values == row_max), 0, weights * (row_max - values))


def create_stats(accumulator: Accumulator, has_distributions: bool, with_smoothing: bool) -> SoftmaxStats:
    """From the reduction of a whole row with the weights of `compute_weights`. It has no label yet."""
    row_max, sum_exp_others, weight_sums, gap_sums, exp_gap_sum = accumulator
    stats = create_max_stats(row_max, sum_exp_others, exp_gap_sum)
    if has_distributions:
        stats = stats.add_distribution(gap_sums[0], weight_sums[0])
    if with_smoothing:
        stats = stats._replace(smoothing_sum=gap_sums[-1], unmasked_count=weight_sums[-1] / SUM_SCALE)
    return stats


def reduce_online(values: Array, axis: int, weights: tuple[Array, ...], with_entropy: bool) -> Accumulator:
    zeros = jnp.zeros_like(values)
    elements = Accumulator(values, zeros, weights, (zeros,) * len(weights), zeros if with_entropy else None)
    return _reduce_accumulators(elements, axis)


def combine_shards(accumulator: Accumulator, mesh_axes: tuple[Hashable, ...]) -> Accumulator:
    """Merge the states of the devices that split the rows' classes along `mesh_axes`."""
    if not mesh_axes:
        return accumulator
    is_own_index = jnp.arange(lax.axis_size(mesh_axes)) == lax.axis_index(mesh_axes)
    is_own_index = jnp.expand_dims(is_own_index, range(accumulator.row_max.ndim))
    parts = jax.tree.map(lambda array: jnp.where(is_own_index, array[..., None], 0), accumulator)
    return jax.tree.map(lambda array: array[..., 0], _reduce_accumulators(lax.psum(parts, mesh_axes), -1))


def _reduce_accumulators(elements: Accumulator, axis: int) -> Accumulator:
    identity = create_identity(len(elements.weight_sums), elements.exp_gap_sum is not None)
    return reduce_variadic(elements, identity, combine_accumulators, axis)


def sum_pair(first: Array, second: Array, sum_values: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Two sums as one complex sum. For two real sums, XLA would materialize what their terms share."""
    total = sum_values(lax.complex(first, second))
    return total.real, total.imag


def reduce_variadic[Tree](
    elements: Tree, identity: Any, combine: Callable[[Tree, Tree], Tree], axis: int
) -> Tree:
    """Reduce several arrays at once along `axis`, which is kept. `identity` has a number for each."""
    identity = jax.tree.map(lambda value, array: jnp.asarray(value, array.dtype), identity, elements)
    elements, identity = compat.cast_to_varying((elements, identity))
    results = lax.reduce(elements, identity, combine, (axis % jax.tree.leaves(elements)[0].ndim,))
    return jax.tree.map(lambda result: jnp.expand_dims(result, axis), results)


def combine_accumulators(left: Accumulator, right: Accumulator) -> Accumulator:
    """Online softmax update: merge the states of two disjoint slices of a row."""
    is_left_max = left.row_max >= right.row_max
    # Equal infinite maxima would give inf - inf = NaN.
    max_difference = jnp.where(left.row_max == right.row_max, 0, abs(left.row_max - right.row_max))

    def order_by_max(left_value: Array, right_value: Array) -> tuple[Array, Array]:
        return jnp.where(is_left_max, left_value, right_value), jnp.where(
            is_left_max, right_value, left_value
        )

    def combine_gaps(left_weight: Array, right_weight: Array, left_gap: Array, right_gap: Array) -> Array:
        lower_weight = jnp.where(is_left_max, right_weight, left_weight)
        return left_gap + right_gap + jnp.where(lower_weight == 0, 0, lower_weight * max_difference)

    unscaled_sum, sum_to_rescale = order_by_max(left.sum_exp_others, right.sum_exp_others)
    decay, exp_gap_sum = jnp.exp(-max_difference), None
    if left.exp_gap_sum is not None and right.exp_gap_sum is not None:
        unscaled_gaps, gaps_to_rescale = order_by_max(left.exp_gap_sum, right.exp_gap_sum)
        gaps_to_rescale += (1 + sum_to_rescale) * jnp.minimum(max_difference, EXP_UNDERFLOW_BOUND)
        exp_gap_sum = unscaled_gaps + gaps_to_rescale * decay
    gap_operands = left.weight_sums, right.weight_sums, left.weighted_gap_sums, right.weighted_gap_sums
    return Accumulator(
        jnp.where(is_left_max, left.row_max, right.row_max),
        unscaled_sum + (1 + sum_to_rescale) * decay,
        tuple(map(jnp.add, left.weight_sums, right.weight_sums)),
        tuple(map(combine_gaps, *gap_operands)),
        exp_gap_sum,
    )
