"""Operations along a class axis, whether it is whole or split between devices."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.cpu.reductions import compute_max, sum_branchless, sum_cheap, sum_fused, sum_plain
from jaxloss._jax import compat, indexing
from jaxloss._jax.placement import dispatch_on_locality, dispatch_on_single_cpu, is_local
from jaxloss._numerics.barriers import prevent_cse_on_cpu
from jaxloss._numerics.dtypes import get_compute_dtype, is_float
from jaxloss._numerics.exponential import exp
from jaxloss._numerics.limits import clamp_positive_infinity, is_probability, set_nan_unless

INVALID_LABEL = -1
"""The label of a row whose loss and gradient must be NaN."""


def has_label_dtype(targets: Array) -> bool:
    return jnp.issubdtype(targets.dtype, jnp.integer)


class ClassAxis(NamedTuple):
    """The axis of the classes, and how it is sharded. Every reduction keeps the axis, with size 1."""

    axis: int
    mesh_axes: tuple[Hashable, ...] = ()
    """Manual mesh axes that the classes are split over."""
    local: bool | None = None
    """Whether the arrays are whole on this device, so that indexing is cheap. None infers that from them."""

    def get_indices(self, scores: Array) -> Array:
        """The class of each position, in a shape that broadcasts against `scores`."""
        shape = [1] * scores.ndim
        shape[self.axis] = scores.shape[self.axis]
        return lax.broadcasted_iota(jnp.int32, shape, self.axis % scores.ndim) + self._get_first_index(scores)

    def is_label(self, scores: Array, labels: Array) -> Array:
        """Whether each position holds its row's label."""

        def compare_as(dtype: Any) -> Array:
            return self.get_indices(scores).astype(dtype) == labels.astype(dtype)

        # As integers, a CPU would compare the labels with its loop's counter, in 64 bits.
        uses_floats = bool(self.local) and scores.shape[self.axis] <= 2**24
        return dispatch_on_single_cpu(
            uses_floats, partial(compare_as, jnp.float32), partial(compare_as, jnp.int32)
        )

    def _get_first_index(self, scores: Array) -> Array | int:
        return lax.axis_index(self.mesh_axes) * scores.shape[self.axis] if self.mesh_axes else 0

    def sum(self, values: Array) -> Array:
        if self.mesh_axes:
            return lax.psum(sum_plain(values, self.axis), self.mesh_axes)
        return sum_fused(values, self.axis, self.local)

    def sum_branchless(self, values: Array, has_logs: bool = False) -> Array:
        """The sum of values that were made with no select or comparison."""
        return lax.psum(sum_branchless(values, self.axis, self.local, has_logs), self.mesh_axes)

    def sum_cheap(self, values: Array, is_branchless: bool = True) -> Array:
        """The sum of values that take a few operations each."""
        fallback = self.sum_branchless if is_branchless else self.sum
        return fallback(values) if self.mesh_axes else sum_cheap(values, self.axis, self.local, fallback)

    def sum_probabilities(self, probabilities: Array, dtype: Any) -> Array:
        """Each row's sum, as a constant. It is infinite if an element is outside [0, 1]."""
        values = prevent_cse_on_cpu(lax.stop_gradient(probabilities)).astype(dtype)
        return self.sum_cheap(jnp.where(is_probability(values), values, jnp.inf), is_branchless=False)

    def max(self, values: Array) -> Array:
        """The largest value, as a constant."""
        row_max = compute_max(lax.stop_gradient(values), self.axis, self.local)
        return lax.pmax(row_max, self.mesh_axes) if self.mesh_axes else row_max

    def max_or_nan(self, values: Array) -> Array:
        """`max`, which is always NaN in a row that holds one, for callers with no sum to show that."""
        row_max = self.max(values)
        if not compat.CPU_MAX_DROPS_NAN or not is_float(values):
            return row_max
        return jnp.where(self.sum(jnp.isnan(values).astype(jnp.float32)) > 0, jnp.nan, row_max)

    def argmax(self, values: Array) -> Array:
        """The first class with the largest value; INVALID_LABEL in a row that holds NaN."""
        return self.find_first_max(values, self.get_indices(values))

    def find_first_max(self, values: Array, indices: Array) -> Array:
        """`argmax`, where `indices` are the classes of the `values`."""
        # Two plain reductions, since XLA gathers a sharded axis for argmax and is slow at it on a CPU.
        negated_indices = jnp.where(values == self.max_or_nan(values), -indices, jnp.iinfo(jnp.int32).min)
        first = self.max(negated_indices)
        return jnp.where(first == jnp.iinfo(jnp.int32).min, INVALID_LABEL, -first)

    def one_hot(self, scores: Array, labels: Array) -> Array:
        """1 at each label and 0 elsewhere, in the dtype of `scores`; NaN for INVALID_LABEL."""
        return jnp.where(labels == INVALID_LABEL, jnp.nan, self.is_label(scores, labels).astype(scores.dtype))

    def select(self, scores: Array, labels: Array) -> Array:
        """Each label's score, or NaN for INVALID_LABEL."""
        clipped_labels = jnp.maximum(labels, 0)
        selected = dispatch_on_locality(
            is_local((scores, labels)) if self.local is None else self.local,
            lambda: jnp.take_along_axis(scores, clipped_labels, self.axis, mode="clip"),
            lambda: self.sum(jnp.where(self.is_label(scores, clipped_labels), scores, 0)),
        )
        return set_nan_unless(labels != INVALID_LABEL, selected.astype(get_compute_dtype(scores)))

    def gather(self, scores: Array, labels: Array) -> Array:
        """`select` for any number of labels a row, by indexing."""
        selected = indexing.gather_along_axis(
            scores, labels - self._get_first_index(scores), self.axis
        ).astype(get_compute_dtype(scores))
        return set_nan_unless(labels != INVALID_LABEL, lax.psum(selected, self.mesh_axes))

    def scatter(self, scores: Array, labels: Array, values: Array) -> Array:
        """`scores`, with `values` at the labels."""
        return indexing.scatter_along_axis(scores, labels - self._get_first_index(scores), values, self.axis)

    def log_softmax(self, logits: Array) -> Array:
        """It and its derivatives avoid cancellation where one class has nearly all the probability."""
        return _compute_log_softmax(self, logits)[0]

    def logsumexp(self, logits: Array) -> Array:
        return _compute_log_softmax(self, logits)[1]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_log_softmax(class_axis: ClassAxis, logits: Array) -> tuple[Array, Array]:
    row_max = class_axis.max(logits)
    is_max = logits == row_max
    shifted = jnp.where(is_max & (row_max == jnp.inf), 0, logits - row_max)
    extra_tie_count = class_axis.sum(is_max.astype(logits.dtype)) - 1
    log_sum_exp = jnp.log1p(class_axis.sum(jnp.where(is_max, 0, exp(shifted))) + extra_tie_count)
    return shifted - log_sum_exp, clamp_positive_infinity(row_max) + log_sum_exp


@_compute_log_softmax.defjvp
def _compute_log_softmax_jvp(
    class_axis: ClassAxis, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple, tuple]:
    log_probabilities, logsumexp = _compute_log_softmax(class_axis, *primals)
    probabilities = exp(log_probabilities)

    def sum_linear(values: Array) -> Array:  # The sums that control fusion cannot be transposed.
        return lax.psum(values.sum(class_axis.axis, keepdims=True), class_axis.mesh_axes)

    # Relative to a dominant class, whose own 1 - p would round to 0.
    is_dominant = probabilities > 0.75
    dominant_tangent = sum_linear(jnp.where(is_dominant, tangents[0], 0))
    relative_tangent = jnp.where(is_dominant, 0, tangents[0] - dominant_tangent)
    mean_tangent = sum_linear(probabilities * relative_tangent)
    return (log_probabilities, logsumexp), (relative_tangent - mean_tangent, dominant_tangent + mean_tangent)
