"""`SoftmaxStats` from one pass for the maximum and plain sums, for any device and sharding."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.tiles import SoftmaxInput
from jaxloss._numerics.barriers import add_barrier, prevent_cse_on_cpu
from jaxloss._numerics.exponential import exp
from jaxloss._numerics.limits import clamp_positive_infinity, is_probability, set_nan_unless
from jaxloss._numerics.softmax_stats import (
    EXP_UNDERFLOW_BOUND,
    SoftmaxStats,
    compute_smoothing_terms,
    create_label_stats,
    create_max_stats,
    subtract_shift,
)


def compute_stats(softmax_input: SoftmaxInput) -> SoftmaxStats:
    row_max = softmax_input.compute_max()
    if softmax_input.targets is not None and not softmax_input.with_entropy:
        return _compute_target_stats(softmax_input, row_max)
    return add_label(softmax_input, _compute_branchless_stats(softmax_input, row_max), row_max)


def add_label(softmax_input: SoftmaxInput, stats: SoftmaxStats, row_max: Array) -> SoftmaxStats:
    """The result of `create_max_stats`, with any label's fields."""
    if not softmax_input.has_labels:
        return stats
    label_logit = softmax_input.class_axis.gather(softmax_input.logits, softmax_input.targets)
    return stats.add_label(row_max, softmax_input.transform.apply_and_snap(label_logit, row_max))


def _compute_target_stats(softmax_input: SoftmaxInput, row_max: Array) -> SoftmaxStats:
    class_axis, targets = softmax_input.class_axis, softmax_input.targets
    shift, logits = clamp_positive_infinity(row_max), prevent_cse_on_cpu(softmax_input.logits)
    values = replace(softmax_input, logits=logits).transform_logits(row_max)
    exp_logits = exp(subtract_shift(values, shift))
    if softmax_input.has_labels:
        sum_exp_others = class_axis.sum(jnp.where(class_axis.is_label(logits, targets), 0, exp_logits))
        if class_axis.local:
            label_logit = softmax_input.transform.apply(class_axis.select(logits, targets))
        else:
            # Depending on the maximum puts this sum in the same pass as `sum_exp_others`.
            labels = targets if class_axis.mesh_axes else add_barrier((targets, row_max))[0]
            label_logit = class_axis.select(values, labels)
        stats = create_label_stats(row_max, label_logit, sum_exp_others)
    else:
        targets, is_max = targets.astype(values.dtype), values == row_max
        targets = jnp.where(is_probability(targets), targets, jnp.nan)
        tie_count = class_axis.sum(is_max.astype(values.dtype))
        sum_exp_others = set_nan_unless(row_max > -jnp.inf, class_axis.sum(jnp.where(is_max, 0, exp_logits)))
        has_no_gap = is_max | ((targets == 0) & (row_max - values == jnp.inf))
        gap = class_axis.sum(targets * jnp.where(has_no_gap, 0, row_max - values))
        stats = SoftmaxStats(shift, tie_count, sum_exp_others).add_distribution(gap, class_axis.sum(targets))
    if not softmax_input.with_smoothing:
        return stats
    smoothing_sum, unmasked_count = map(class_axis.sum, compute_smoothing_terms(values, row_max))
    return stats._replace(smoothing_sum=smoothing_sum, unmasked_count=unmasked_count)


def _compute_branchless_stats(softmax_input: SoftmaxInput, row_max: Array) -> SoftmaxStats:
    """No sum has a select, so on a CPU none materializes its terms."""
    constants = (jnp.asarray(value, softmax_input.dtype) for value in (EXP_UNDERFLOW_BOUND, 2.0**126, 1))
    operands: tuple = (
        softmax_input.logits,
        softmax_input.transform,
        clamp_positive_infinity(row_max),
        *constants,
    )

    def sum_terms(compute_terms: Callable[[Array, Array, Array], Array]) -> Array:
        """`compute_terms` gets x - row_max, a number that is 0 at the maximum and else at least 1, and 1."""
        nonlocal operands
        logits, transform, shift, bound, huge, one = operands = prevent_cse_on_cpu(operands)
        values = transform.apply_and_snap(logits.astype(softmax_input.dtype), shift)
        shifted = jnp.maximum(jnp.minimum(values, shift) - shift, -bound)
        return softmax_input.class_axis.sum_branchless(compute_terms(shifted, abs(shifted) * huge, one))

    if not softmax_input.with_small_sum:
        return create_max_stats(row_max, sum_terms(lambda shifted, *_: jnp.exp(shifted)) - 1)
    sum_below_max = sum_terms(lambda shifted, is_below, _: jnp.minimum(jnp.exp(shifted), is_below))
    tie_count = sum_terms(lambda _, is_below, one: one - jnp.minimum(is_below, one))
    gap_sum = (
        0 - sum_terms(lambda shifted, *_: shifted * jnp.exp(shifted)) if softmax_input.with_entropy else None
    )
    return create_max_stats(row_max, sum_below_max + (tie_count - 1), gap_sum)
