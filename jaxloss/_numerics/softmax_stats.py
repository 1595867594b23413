"""The sums over a row from which every softmax loss follows. Each backend computes them in its own way."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._numerics.limits import clamp_positive_infinity, is_unit_sum, set_nan_unless
from jaxloss._numerics.logarithms import log1p
from jaxloss._numerics.means import SUM_SCALE

EXP_UNDERFLOW_BOUND = 1e3
"""exp(-x) is 0 here in every dtype, so it can replace any larger x in a product with exp(-x)."""
MAX_SUM_EXP = 1e20
"""The largest Σ e to accept from a shift below the maximum. With it, scale / Σ e is a normal float32."""


class SoftmaxStats(NamedTuple):
    """Of a row of transformed logits x with targets t, where e = exp(x - shift). An unused field is None."""

    shift: Array
    """The row's maximum, made finite. With labels, a backend may use the label's logit."""
    target_exp: Array
    """e at the label. Without labels, Σ e over one or all of the largest logits."""
    sum_exp_others: Array
    """Σ e over the other classes. As a separate sum, it avoids cancellation in a tiny loss."""
    shift_minus_target: Any = None
    """Σ t · (shift - x). For distributions it includes Σ t · log Σ e, which saves XLA a pass."""
    smoothing_sum: Any = None
    """SUM_SCALE · Σ (shift - x) over the unmasked classes."""
    unmasked_count: Any = None
    target_sum: Any = None
    """Σ t, for distributions; NaN if it is too far from 1."""
    mean_shift_gap: Any = None
    """Σ softmax · (shift - x)."""
    entropy: Any = None

    @property
    def sum_exp(self) -> Array:
        return self.target_exp + self.sum_exp_others

    @property
    def log_sum_exp(self) -> Array:
        """log Σ e."""
        return log1p(self.sum_exp_others + (self.target_exp - 1))

    @property
    def nll(self) -> Array:
        """-Σ t · log softmax."""
        return (
            self.shift_minus_target + self.log_sum_exp if self.target_sum is None else self.shift_minus_target
        )

    def add_distribution(self, shift_minus_target: Array, target_sum: Array) -> "SoftmaxStats":
        """With the fields for distributions, from Σ t · (shift - x) and Σ t."""
        target_sum = set_nan_unless(is_unit_sum(target_sum), target_sum)
        nll = shift_minus_target + target_sum * self.log_sum_exp
        return self._replace(shift_minus_target=nll, target_sum=target_sum)

    def add_label(self, row_max: Array, label_logit: Array) -> "SoftmaxStats":
        """The result of `create_max_stats`, with a label. A tiny loss has its label at the maximum."""
        at_label = create_label_stats(row_max, label_logit, self.sum_exp_others)
        return self._replace(
            target_exp=at_label.target_exp,
            sum_exp_others=self.sum_exp_others + (1 - at_label.target_exp),
            shift_minus_target=at_label.shift_minus_target,
        )


def create_max_stats(row_max: Array, sum_exp_others: Array, gap_sum: Array | None = None) -> SoftmaxStats:
    """For no targets. `sum_exp_others` leaves out one largest logit, and `gap_sum` is Σ e · (row_max - x)."""
    sum_exp_others = set_nan_unless(row_max > -jnp.inf, sum_exp_others)
    stats = SoftmaxStats(clamp_positive_infinity(row_max), jnp.ones_like(row_max), sum_exp_others)
    if gap_sum is None:
        return stats
    mean_gap = gap_sum / stats.sum_exp
    return stats._replace(mean_shift_gap=mean_gap, entropy=jnp.log1p(sum_exp_others) + mean_gap)


def create_label_stats(
    shift: Array, label_logit: Array, sum_exp_others: Array, *smoothing: Array
) -> SoftmaxStats:
    """`shift` may be +inf. `smoothing` are the sums of `compute_smoothing_terms`."""
    gap = jnp.where(label_logit == shift, 0, shift - label_logit)
    return SoftmaxStats(clamp_positive_infinity(shift), jnp.exp(-gap), sum_exp_others, gap, *smoothing)


def subtract_shift(values: Array, shift: Array) -> Array:
    """The exponents of e."""
    return clamp_positive_infinity(values) - shift


def compute_smoothing_terms(values: Array, shift: Array) -> tuple[Array, Array]:
    """The terms of `smoothing_sum` and `unmasked_count`. `shift` may be +inf."""
    gaps = jnp.where(abs(values) == np.inf, 0, shift - values)
    return gaps * SUM_SCALE, (values != -np.inf).astype(values.dtype)
