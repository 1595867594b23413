"""A softmax op with labels in Pallas Mosaic GPU: read each row once, and write its gradient once.

One block, or a cluster of them, takes one row. Its warpgroups sum exp(logit - label's logit) tile by tile,
with no running maximum to rescale by, and keep the tiles in shared memory for the gradient. A row whose sum
overflows, which takes a loss above 46, is summed again from its maximum.
"""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.class_axis import INVALID_LABEL
from jaxloss._backends.interface import RowOp, RowState
from jaxloss._backends.mosaic_gpu import elementary, hardware
from jaxloss._backends.mosaic_gpu.grid import map_over_rows
from jaxloss._backends.mosaic_gpu.labels.reduction import (
    MAX,
    SUM,
    ReductionScratch,
    get_block_totals_type,
    get_scratch_types,
    reduce_row,
)
from jaxloss._backends.mosaic_gpu.labels.row_view import RowView, Source, TileIndex
from jaxloss._backends.mosaic_gpu.labels.tiling import Tiling
from jaxloss._numerics.limits import clamp_positive_infinity
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.softmax_stats import (
    MAX_SUM_EXP,
    SoftmaxStats,
    compute_smoothing_terms,
    create_label_stats,
    subtract_shift,
)

MASKED_LABEL = -2
"""The label of a row that is not to be read."""


class KernelInputs(NamedTuple):
    """`logits` is [rows, classes], and every other array is [rows]."""

    logits: Any
    labels: Any
    scale: Any
    data: dict[str, Any]
    transform: LogitTransform


class _KernelTile:
    """A `Tile` in registers. It is the label's logit alone, or is treated as if it held no label."""

    def __init__(
        self, logits: Array, transform: elementary.RowTransform, shift: Array, is_label: bool = False
    ) -> None:
        self._logits, self._shift, self._is_label = logits, shift, is_label
        self.values, self._derivative = transform.apply(logits)

    @cached_property
    def shifted(self) -> Array:
        # A capped logit is never +inf.
        return (
            subtract_shift(self.values, self._shift)
            if self._derivative is None
            else self.values - self._shift
        )

    @cached_property
    def exp(self) -> Array:
        return elementary.exp(self.shifted)

    @property
    def is_masked(self) -> Array:
        return (self.values if self._derivative is None else self._logits) == -np.inf

    def select(self, at_label: Any, elsewhere: Any) -> Array:
        return at_label if self._is_label else elsewhere

    def pull_back(self, gradient: Array) -> Array:
        return gradient if self._derivative is None else gradient * self._derivative


def _compute_row_stats(
    row: RowView,
    scratch: ReductionScratch,
    label: Array,
    label_logit: Array,
    transform: elementary.RowTransform,
    with_smoothing: bool,
) -> SoftmaxStats:
    label_value = jnp.where(label == INVALID_LABEL, np.float32(np.nan), transform.apply(label_logit)[0])

    def compute_stats(shift: Array, source: Source) -> SoftmaxStats:
        finite_shift = clamp_positive_infinity(shift)

        def compute_terms(index: TileIndex, logits: Array) -> list[Array]:
            tile = _KernelTile(logits, transform, finite_shift)
            exp_others = row.mask_column(index, label) * tile.exp
            return (
                [exp_others, *compute_smoothing_terms(tile.values, shift)] if with_smoothing else [exp_others]
            )

        sums = reduce_row(row, scratch, SUM, source, compute_terms, 3 if with_smoothing else 1)
        return create_label_stats(shift, label_value, *sums)

    def recompute_from_max() -> SoftmaxStats:
        (row_max,) = reduce_row(row, scratch, MAX, Source.CACHE, lambda _, logits: [logits], 1)
        return compute_stats(transform.apply(row_max)[0], Source.CACHE)

    stats = compute_stats(label_value, Source.MEMORY)
    return lax.cond(
        (stats.sum_exp_others < MAX_SUM_EXP) | (label == INVALID_LABEL), lambda: stats, recompute_from_max
    )


def _run_block(
    tiling: Tiling,
    with_smoothing: bool,
    op: RowOp | None,
    refs: KernelInputs,
    output_refs: tuple,
    cache: Any,
    scratch: ReductionScratch,
) -> None:
    stats_refs, gradient_ref, block_totals = output_refs
    scratch = scratch._replace(block_totals=block_totals)
    label = refs.labels[lax.axis_index("row")]
    row = RowView(tiling, refs.logits, cache, zero=jnp.maximum(MASKED_LABEL - label, 0))  # No label is lower.

    def store_stats(values: list[Array]) -> None:
        @pl.when(row.worker == 0)
        def _() -> None:
            for ref, value in zip(jax.tree.leaves(stats_refs), values, strict=True):
                ref[row.index] = value

    @pl.when(label == MASKED_LABEL)
    def _() -> None:
        store_stats([jnp.float32(1)] * len(jax.tree.leaves(stats_refs)))
        if gradient_ref is not None:
            row.fold(Source.ZEROS, lambda index, zeros, _: row.store_tile(gradient_ref, index, zeros), None)

    @pl.when(label != MASKED_LABEL)
    def _() -> None:
        if tiling.prefetch:
            hardware.prefetch_to_l2(row.get_prefetch_window())
        data, logit_transform, scale = jax.tree.map(
            lambda ref: ref[row.index], (refs.data, refs.transform, refs.scale)
        )
        transform = elementary.create_row_transform(logit_transform)
        column = jnp.maximum(label, 0)
        label_logit = refs.logits[row.get_offset(column)].astype(np.float32)
        stats = _compute_row_stats(row, scratch, label, label_logit, transform, with_smoothing)
        store_stats(jax.tree.leaves(stats))
        if op is None or op.create_gradient is None:
            return
        compute_gradient = op.create_gradient(
            RowState((stats,), data, {}, (True,)), {"loss": transform.divide_by_temperature(scale)}
        )

        def compute_dlogits(logits: Array, is_label: bool = False) -> Array:
            tile = _KernelTile(logits, transform, stats.shift, is_label)
            return tile.pull_back(compute_gradient(tile)[0])

        row.fold(
            Source.CACHE,
            lambda index, logits, _: row.store_tile(gradient_ref, index, compute_dlogits(logits)),
            None,
        )

        # Overwriting one element is cheaper than comparing every column with the label.
        @pl.when(row.owns_column(column))
        def _() -> None:
            gradient_ref[row.get_offset(column)] = compute_dlogits(label_logit, is_label=True).astype(
                gradient_ref.dtype
            )


def run_kernel(
    tiling: Tiling, inputs: KernelInputs, with_smoothing: bool, op: RowOp | None, gradient_dtype: Any
) -> tuple[SoftmaxStats, Array | None]:
    """The statistics and, with an `op`, the gradient of `inputs.scale` times its loss."""
    logits, row_count = inputs.logits, len(inputs.labels)
    stats_types: list[Any] = [jax.ShapeDtypeStruct((row_count,), np.float32)] * (6 if with_smoothing else 4)
    gradient_type = None if op is None else jax.ShapeDtypeStruct((logits.size,), gradient_dtype)
    out_types, out_tree = jax.tree.flatten(
        (SoftmaxStats(*stats_types), gradient_type, get_block_totals_type(tiling, row_count))
    )
    operands, in_tree = jax.tree.flatten(inputs._replace(logits=logits.reshape(-1)))

    def softmax_rows(*refs: Any) -> None:
        input_refs, output_refs = (
            jax.tree.unflatten(in_tree, refs[: len(operands)]),
            jax.tree.unflatten(out_tree, refs[len(operands) : -2]),
        )
        _run_block(tiling, with_smoothing, op, input_refs, output_refs, *refs[-2:])

    scratch_types = [plgpu.SMEM((tiling.block_cache_size,), logits.dtype), get_scratch_types(tiling)]
    grid = row_count, tiling.block_count, tiling.warpgroup_count
    results = map_over_rows(softmax_rows, out_types, scratch_types, *grid)(*operands)
    stats, gradient, _ = jax.tree.unflatten(out_tree, results)
    return stats, None if gradient is None else gradient.reshape(logits.shape)
