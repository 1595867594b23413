"""Cross-entropy against a few labels a row, each with a probability, from the statistics of one label."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.class_axis import INVALID_LABEL
from jaxloss._backends.interface import Backend, Gradients, Outputs, RowCall, RowState
from jaxloss._backends.tiles import Tile
from jaxloss._backends.xla import create_softmax_inputs, finish_op
from jaxloss._numerics.limits import is_probability, multiply_no_nan
from jaxloss._numerics.masking import apply_mask
from jaxloss._ops.cross_entropy import CROSS_ENTROPY


def _evaluate(backend: Backend, call: RowCall) -> tuple[Outputs, Gradients]:
    (softmax_input,), class_axis = create_softmax_inputs(CROSS_ENTROPY, call), call.class_axis
    logits, labels, probabilities = softmax_input.logits, softmax_input.targets, call.data["probabilities"]
    axis = class_axis.axis % labels.ndim
    probabilities = jnp.where(
        is_probability(probabilities) & (labels != INVALID_LABEL), probabilities, jnp.nan
    )
    if call.cotangents:
        labels, probabilities = lax.sort(
            jnp.broadcast_arrays(labels, probabilities), axis, is_stable=False, num_keys=1
        )
    # If the loss is tiny, its terms are at the most probable label.
    is_top = probabilities == probabilities.max(axis, keepdims=True)
    top_label = jnp.where(is_top, labels, INVALID_LABEL).max(axis, keepdims=True)
    stats = backend.compute_stats(replace(softmax_input, targets=top_label))

    label_logits = class_axis.gather(logits, labels)
    values = softmax_input.transform.apply(label_logits)
    shift = jnp.where(stats.shift == jnp.finfo(stats.shift.dtype).max, jnp.inf, stats.shift)
    gaps = jnp.where(
        labels == top_label, stats.shift_minus_target, jnp.where(values == shift, 0, shift - values)
    )
    gap, target_sum = (
        terms.sum(axis, keepdims=True) for terms in (multiply_no_nan(probabilities, gaps), probabilities)
    )
    stats = stats.add_distribution(gap, target_sum)
    # The gradient is that for a distribution of zeros, overwritten at the labels.
    dense_input = replace(softmax_input, targets=jnp.zeros_like(target_sum))
    outputs, (dense,) = backend.evaluate_from_stats(CROSS_ENTROPY, call, [dense_input], [stats])
    if dense is None:
        return outputs, (None,)

    labels, targets = _merge_equal_labels(labels, probabilities, axis)
    tile = Tile(replace(softmax_input, logits=label_logits, targets=targets), stats, jnp.exp(-gaps))
    (at_labels,) = finish_op(CROSS_ENTROPY, call, RowState((stats,), call.data, {}, call.needs_grad), [tile])[
        1
    ]
    # A scatter's operand is materialized. In float16 it would underflow before the loss is scaled.
    dtype = logits.dtype if logits.dtype == jnp.bfloat16 else dense.dtype
    return outputs, (class_axis.scatter(dense.astype(dtype), labels, at_labels.astype(dtype)),)


def _merge_equal_labels(sorted_labels: Array, probabilities: Array, axis: int) -> tuple[Array, Array]:
    """A label may repeat, as in a mixup within one class. Its last entry gets the total probability, and
    its other entries become INVALID_LABEL, which a scatter drops."""

    def add_within_segment(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], right[1] + apply_mask(left[0] == right[0], left[1])

    totals = lax.associative_scan(add_within_segment, (sorted_labels, probabilities), axis=axis)[1]
    padding = [(-1, 1, 0) if index == axis else (0, 0, 0) for index in range(sorted_labels.ndim)]
    next_labels = lax.pad(sorted_labels, jnp.int32(INVALID_LABEL), padding)
    return apply_mask(next_labels != sorted_labels, sorted_labels, INVALID_LABEL), totals


SPARSE_CROSS_ENTROPY = replace(
    CROSS_ENTROPY, name="sparse_cross_entropy", evaluate=_evaluate, materializes_gradient=True
)
