"""Each row's `SoftmaxStats`, from launches of the linear kernel on one device's classes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._backends.class_axis import INVALID_LABEL, ClassAxis
from jaxloss._backends.linear_interface import LinearCall
from jaxloss._backends.mosaic_gpu import launch
from jaxloss._backends.mosaic_gpu.linear.interface import KernelInputs, KernelResults, KernelSpec, TokenInputs
from jaxloss._jax import compat
from jaxloss._jax.sharding import MeshAxes
from jaxloss._numerics.barriers import add_barrier
from jaxloss._numerics.limits import clamp_positive_infinity, set_nan_unless
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.softmax_stats import MAX_SUM_EXP, SoftmaxStats, create_label_stats, subtract_shift

_LOWEST_FLOAT = float(np.finfo(np.float32).min)


class RowStatistics(NamedTuple):
    """Each array but `exp` is [tokens, 1]."""

    stats: SoftmaxStats
    label_logit: Array
    """Before the transform."""
    predictions: Any
    exp: Any
    """That of `KernelResults`, from this device's own shift."""
    local_sum: Array
    """Its sum."""
    exp_unit: Array
    """The factor from that shift to `stats.shift`."""
    local_label: Array
    has_label: Array
    """Whether the label is among this device's classes."""


def compute_statistics(
    spec: KernelSpec, call: LinearCall, hidden: Array, weights: Array, bias: Array | None
) -> RowStatistics:
    mesh_axes, transform = call.class_axis.mesh_axes, LogitTransform.from_data(call.data)
    labels = jnp.broadcast_to(call.data["targets"], (len(hidden), 1))
    first_class = lax.axis_index(mesh_axes) * call.class_count if mesh_axes else 0
    has_label = (labels >= first_class) & (labels < first_class + call.class_count)
    local_label = jnp.where(has_label, labels - first_class, INVALID_LABEL)

    label_logit = _compute_label_logits(spec, hidden, weights, bias, local_label[:, 0])[:, None]
    label_logit = lax.psum(apply_mask(has_label, label_logit), mesh_axes)
    label_logit = set_nan_unless(labels != INVALID_LABEL, label_logit)

    # A masked row's exponentials must be finite, since only its scale is 0.
    first_shift = apply_mask(call.mask, jnp.maximum(label_logit, _LOWEST_FLOAT), np.inf)
    softcap, temperature = jax.tree.map(lambda option: apply_mask(call.mask, option, 1), transform)
    tokens = TokenInputs(local_label, first_shift, temperature, softcap)
    tokens = jax.tree.map(lambda array: jnp.broadcast_to(array.ravel(), len(hidden)), tokens)
    inputs = KernelInputs(launch.require_cuda(hidden), weights, bias, tokens)
    local_shift, results = _launch_until_finite(spec, inputs)

    shift = lax.pmax(local_shift, mesh_axes) if mesh_axes else local_shift
    shift_value = transform.apply(shift)

    def transform_logit(logit: Array) -> Array:
        """XLA may round tanh differently in each loop, so a logit at the shift takes the shift's value."""
        return jnp.where(logit == shift, shift_value, transform.apply(logit))

    exp_unit = jnp.exp(subtract_shift(transform_logit(local_shift), clamp_positive_infinity(shift_value)))
    sum_exp_others = lax.psum(results.sums * exp_unit, mesh_axes)
    # A row of only -inf has no softmax.
    sum_exp_others = set_nan_unless((label_logit > -np.inf) | (sum_exp_others > 0), sum_exp_others)
    stats = create_label_stats(shift_value, transform_logit(label_logit), sum_exp_others)
    predictions = _find_predictions(results, mesh_axes, first_class) if spec.with_argmax else None
    return RowStatistics(
        stats, label_logit, predictions, results.exp, results.sums, exp_unit, local_label, has_label
    )


def _compute_label_logits(
    spec: KernelSpec, hidden: Array, weights: Array, bias: Array | None, labels: Array
) -> Array:
    rows = jnp.take(weights, labels, 0 if spec.is_tied else 1, mode="clip")
    logits = (hidden.astype(np.float32) * (rows if spec.is_tied else rows.T).astype(np.float32)).sum(1)
    # Every use must see the same rounding.
    return add_barrier(logits if bias is None else logits + jnp.take(bias, labels, mode="clip"))


def _launch_until_finite(spec: KernelSpec, inputs: KernelInputs) -> tuple[Array, KernelResults]:
    """Each row's shift, and the results with their sums added up, both as [tokens, 1].

    If a row's sum is too large, the kernel runs once more, with that row's maximum as its shift.
    """
    from jaxloss._backends.mosaic_gpu.linear import kernel  # Pallas is slow to import, and experimental.

    def launch_kernel(shift: Array) -> tuple[Array, KernelResults]:
        results = kernel.run_kernel(spec, inputs._replace(tokens=inputs.tokens._replace(shift=shift)))
        results = results._replace(sums=results.sums.sum(0))
        return compat.cast_to_varying((shift, results), compat.get_varying_axes(inputs))

    def relaunch_kernel(_: Array, carry: tuple[Array, KernelResults]) -> tuple[Array, KernelResults]:
        shift, results = carry
        return launch_kernel(jnp.where(results.sums > MAX_SUM_EXP, results.maxima.max(0), shift))

    # XLA would copy the exponentials through a `cond`, but a loop keeps its carry in place.
    first = launch_kernel(inputs.tokens.shift)
    retry_count = (first[1].sums > MAX_SUM_EXP).any().astype(np.int32)
    shift, results = lax.fori_loop(np.int32(0), retry_count, relaunch_kernel, first)
    return shift[:, None], results._replace(sums=results.sums[:, None])


def _find_predictions(results: KernelResults, mesh_axes: MeshAxes, first_class: Any) -> Array:
    tile_axis = ClassAxis(0, mesh_axes, local=False)
    return tile_axis.find_first_max(results.maxima, results.argmaxima + first_class).T
