"""`SoftmaxStats` for logits that are whole on one CPU device.

Two things cost most there: each pass over memory, and each large temporary, whose pages fault on every
call. So a sum's terms are materialized in the gradient's buffer, or are written with no select, in which
form XLA's library materializes nothing. A row is shifted by its label's logit, which needs no pass for the
maximum. A row that overflows or holds an infinity is recomputed with its neighbors.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxloss._backends import xla_stats
from jaxloss._backends.class_axis import INVALID_LABEL
from jaxloss._backends.cpu.blocking import map_over_row_blocks
from jaxloss._backends.cpu.buffers import materialize_and_sum
from jaxloss._backends.cpu.recompute import recompute_failed_rows, recompute_if
from jaxloss._backends.cpu.reductions import is_unrolled
from jaxloss._backends.tiles import SoftmaxInput, Tile
from jaxloss._numerics.barriers import add_dependency, prevent_cse_on_cpu
from jaxloss._numerics.exponential import MAX_EXP_ARGUMENT, exp
from jaxloss._numerics.limits import clamp_positive_infinity, get_factor_bound, is_probability
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.means import SUM_SCALE
from jaxloss._numerics.softmax_stats import MAX_SUM_EXP, SoftmaxStats, create_max_stats, subtract_shift

_MAX_SHORT_CLASS_COUNT = 64  # On a longer row, overwriting one element is faster than comparing them all.
_MIN_ACCURATE_LOSS = 0.25  # Below this loss, Σ e - 1 has lost significant bits.


def supports_targets(softmax_input: SoftmaxInput) -> bool:
    # The library's tanh could put the largest logit an ulp from the maximum, which is all of a tiny loss.
    is_uncapped_distribution = softmax_input.has_distributions and softmax_input.transform.softcap is None
    return not softmax_input.with_entropy and (softmax_input.has_labels or is_uncapped_distribution)


def compute_target_stats(
    softmax_input: SoftmaxInput, with_gradient: bool
) -> tuple[SoftmaxStats, Array | None]:
    """The statistics and, if they fit in the gradient's buffer, the exponentials."""
    logits, axis, unmasked = (
        softmax_input.logits,
        softmax_input.class_axis.axis,
        replace(softmax_input, mask=None),
    )
    caches_exp = with_gradient and logits.dtype.itemsize >= 4 and not is_unrolled(logits, axis)
    if not caches_exp and softmax_input.has_labels and logits.shape[axis] > _MAX_SHORT_CLASS_COUNT:
        stats = map_over_row_blocks(lambda block: _compute_fast_stats(block, True)[0], axis, unmasked)
        exp_logits = None
    else:
        stats, exp_logits = _compute_fast_stats(softmax_input, caches_exp)
    is_finite = jnp.isfinite(stats.smoothing_sum if softmax_input.with_smoothing else stats.shift)
    has_failed = ~((stats.sum_exp_others < MAX_SUM_EXP) & is_finite)
    if softmax_input.has_labels:
        has_failed &= softmax_input.targets != INVALID_LABEL

    def recompute_block(block: SoftmaxInput) -> tuple[SoftmaxStats, Array | None]:
        stats = xla_stats.compute_stats(block)
        return stats, None if exp_logits is None else Tile(block, stats).exp

    has_failed = apply_mask(softmax_input.mask, has_failed)
    return recompute_failed_rows(has_failed, (stats, exp_logits), recompute_block, axis, unmasked)


def compute_entropy_stats(softmax_input: SoftmaxInput) -> SoftmaxStats:
    """The exponentials of a block of rows are computed once, and stay in the cache."""
    class_axis = softmax_input.class_axis

    def compute_block_stats(block: SoftmaxInput) -> SoftmaxStats:
        row_max = block.compute_max()

        def start_pass(previous: Array) -> Array:
            shift = clamp_positive_infinity(row_max)
            return subtract_shift(add_dependency(previous, block).transform_logits(shift), shift)

        shifted = start_pass(row_max)
        exp_logits = exp(jnp.where(shifted == 0, -jnp.inf, shifted))
        exp_logits, sum_below_max = materialize_and_sum(exp_logits, class_axis.axis)
        tie_count = class_axis.sum_cheap((start_pass(sum_below_max) == 0).astype(block.dtype), False)
        gap_sum = 0 - class_axis.sum_cheap(
            jnp.where(exp_logits == 0, 0, exp_logits * start_pass(tie_count)), False
        )
        return create_max_stats(row_max, sum_below_max + (tie_count - 1), gap_sum)

    return map_over_row_blocks(compute_block_stats, class_axis.axis, replace(softmax_input, mask=None))


class _LogitReader:
    """Reads the logits through a new barrier for each pass. XLA would materialize what two passes share."""

    def __init__(self, softmax_input: SoftmaxInput) -> None:
        self.input, self.logits = softmax_input, softmax_input.logits

    def read_shifted(self, shift: Array, is_materialized: bool = False) -> Array:
        """The transformed logits minus `shift`, with no select. A logit of +inf fails its row."""
        limits, transform = jnp.finfo(shift.dtype), self.input.transform
        lowest, highest = jnp.asarray(limits.min), jnp.asarray(limits.max)
        if not is_materialized:
            operands = self.logits, shift, transform, lowest, highest
            self.logits, shift, transform, lowest, highest = prevent_cse_on_cpu(operands)
        values, softcap = self.logits.astype(self.input.dtype), transform.softcap
        if softcap is not None:
            values = softcap * jnp.tanh(values * (1 / softcap)) + (values - jnp.maximum(values, lowest))
        if transform.temperature is not None:
            # Fused with the subtraction, the product would not round as the shift did.
            values = jnp.minimum(transform.divide_by_temperature(values), highest)
        return values - shift


def _compute_fast_stats(softmax_input: SoftmaxInput, caches_exp: bool) -> tuple[SoftmaxStats, Array | None]:
    reader, class_axis, shifted = _LogitReader(softmax_input), softmax_input.class_axis, None
    if softmax_input.has_labels:
        stats, shifted, exp_logits = _compute_label_stats(reader, caches_exp)
    else:
        stats, exp_logits = _compute_distribution_stats(reader, caches_exp)
    if not softmax_input.with_smoothing:
        return stats, exp_logits
    if softmax_input.transform.softcap is None:
        gap_sum = -class_axis.sum_cheap(reader.read_shifted(stats.shift))
    else:
        # Materializing the capped logits costs less than computing their tanh again.
        gap_sum = -class_axis.sum_branchless(reader.read_shifted(stats.shift) if shifted is None else shifted)
    class_count = jnp.full_like(gap_sum, softmax_input.logits.shape[class_axis.axis])
    return stats._replace(smoothing_sum=gap_sum * SUM_SCALE, unmasked_count=class_count), exp_logits


def _compute_label_stats(
    reader: _LogitReader, caches_exp: bool
) -> tuple[SoftmaxStats, Array | None, Array | None]:
    """The statistics. If `caches_exp`, also the shifted logits and their exponentials, 0 at the label."""
    logits, labels, class_axis = reader.logits, reader.input.targets, reader.input.class_axis
    is_label, is_narrow = class_axis.is_label(logits, labels), is_unrolled(logits, class_axis.axis)
    if is_narrow:
        label_logit = class_axis.sum_branchless(jnp.where(is_label, reader.input.upcast_logits(), 0))
        label_logit = jnp.where(labels == INVALID_LABEL, jnp.nan, label_logit)
    else:
        label_logit = class_axis.select(logits, labels)
    shift = reader.input.transform.apply(label_logit)
    shifted = reader.read_shifted(shift, is_materialized=caches_exp)
    exponents = jnp.where(shifted > MAX_EXP_ARGUMENT, MAX_EXP_ARGUMENT, shifted)
    ones, zeros = jnp.ones_like(shift), jnp.zeros_like(shift)
    if not caches_exp:
        sum_rows = class_axis.sum_branchless if is_narrow else class_axis.sum
        return SoftmaxStats(shift, ones, sum_rows(jnp.where(is_label, 0, exp(exponents))), zeros), None, None
    if logits.shape[class_axis.axis] <= _MAX_SHORT_CLASS_COUNT:
        exp_logits = jnp.where(is_label, 0, exp(exponents))
    else:
        exp_logits = class_axis.scatter(exp(exponents), labels, zeros)
    exp_logits, sum_exp_others = materialize_and_sum(exp_logits, class_axis.axis)
    return SoftmaxStats(shift, ones, sum_exp_others, zeros), shifted, exp_logits


def _compute_distribution_stats(reader: _LogitReader, caches_exp: bool) -> tuple[SoftmaxStats, Array | None]:
    softmax_input, class_axis, dtype = reader.input, reader.input.class_axis, reader.input.dtype
    row_max, mask = softmax_input.compute_max(), softmax_input.mask

    def recompute_gap(softmax_input: SoftmaxInput, row_max: Array) -> Array:
        """A target of 0 adds nothing, even on a masked class."""
        targets, gaps = (
            softmax_input.targets.astype(dtype),
            -_LogitReader(softmax_input).read_shifted(row_max),
        )
        return class_axis.sum_cheap(targets * jnp.minimum(gaps, get_factor_bound(targets)))

    def recompute_small_sum(
        softmax_input: SoftmaxInput, row_max: Array, rounded: Array, cached: Array | None
    ) -> Array:
        """Where Σ e is below 2, only one class has e above 1/2."""
        exp_logits = jnp.exp(_LogitReader(softmax_input).read_shifted(row_max)) if cached is None else cached
        sum_rows = class_axis.sum_branchless if cached is None else class_axis.sum_cheap
        exact = sum_rows(jnp.minimum(exp_logits, jnp.maximum(0.5 - exp_logits, 0) * 8))
        return jnp.where(rounded < _MIN_ACCURATE_LOSS, exact, rounded)

    targets = softmax_input.targets
    gap = 0 - class_axis.sum_cheap(prevent_cse_on_cpu(targets).astype(dtype) * reader.read_shifted(row_max))
    gap = recompute_if(apply_mask(mask, jnp.isnan(gap)).any(), gap, recompute_gap, softmax_input, row_max)
    if caches_exp:
        # This pass also checks the targets' range, so that their sum is a plain one.
        is_valid = is_probability(prevent_cse_on_cpu(targets).astype(dtype))
        exp_logits = exp(jnp.where(is_valid, reader.read_shifted(row_max), jnp.nan))
        cached, sum_exp = materialize_and_sum(exp_logits, class_axis.axis)
        target_sum = class_axis.sum_cheap(targets.astype(dtype))
    else:
        cached, target_sum = None, class_axis.sum_probabilities(targets, dtype)
        sum_exp = class_axis.sum_branchless(jnp.exp(reader.read_shifted(row_max)))
    rounded = sum_exp - 1
    is_inaccurate = apply_mask(mask, rounded + gap < _MIN_ACCURATE_LOSS).any()
    sum_exp_others = recompute_if(
        is_inaccurate, rounded, recompute_small_sum, softmax_input, row_max, rounded, cached
    )
    return SoftmaxStats(row_max, jnp.ones_like(row_max), sum_exp_others).add_distribution(
        gap, target_sum
    ), cached
