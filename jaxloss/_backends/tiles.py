"""An input of a softmax op, and the elementwise view of it that the op's functions get."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._backends.class_axis import ClassAxis, has_label_dtype
from jaxloss._numerics.exponential import exp
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.softmax_stats import SoftmaxStats, subtract_shift

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SoftmaxInput:
    """Logits, and which of their `SoftmaxStats` are needed. Each array has their rank."""

    logits: Array
    transform: LogitTransform
    targets: Any
    """Integer labels, float distributions, or None."""
    mask: Array | None
    class_axis: ClassAxis = field(metadata=_STATIC)
    dtype: np.dtype = field(metadata=_STATIC)
    """Of the arithmetic."""
    with_smoothing: bool = field(default=False, metadata=_STATIC)
    with_entropy: bool = field(default=False, metadata=_STATIC)
    with_small_sum: bool = field(default=True, metadata=_STATIC)
    """False if only `sum_exp` is used, so that a tiny `sum_exp_others` may be lost in rounding."""

    @property
    def has_labels(self) -> bool:
        return self.targets is not None and has_label_dtype(self.targets)

    @property
    def has_distributions(self) -> bool:
        return self.targets is not None and not has_label_dtype(self.targets)

    def upcast_logits(self) -> Array:
        return self.logits.astype(self.dtype)

    def compute_max(self) -> Array:
        """The largest transformed logit, with one transform a row."""
        return self.transform.apply(self.class_axis.max(self.upcast_logits()))

    def transform_logits(self, row_max: Array) -> Array:
        """Where a tiny result depends on the largest logit, that is made exactly `row_max`."""
        if self.has_labels and not self.with_entropy:
            return self.transform.apply(self.upcast_logits())
        return self.transform.apply_and_snap(self.upcast_logits(), row_max)


class Tile:
    """Part or all of a row. Each property is traced when it is first read."""

    def __init__(self, softmax_input: SoftmaxInput, stats: SoftmaxStats, cached_exp: Array | None = None):
        """With labels, `cached_exp` may hold anything at the label."""
        self.input, self._stats, self._cached_exp = softmax_input, stats, cached_exp

    @cached_property
    def values(self) -> Array:
        """The transformed logits."""
        return self.input.transform_logits(self._stats.shift)

    @cached_property
    def shifted(self) -> Array:
        """`values - stats.shift`."""
        return subtract_shift(self.values, self._stats.shift)

    @cached_property
    def exp(self) -> Array:
        """exp(`shifted`)."""
        if self._cached_exp is None:
            return exp(self.shifted)
        return (
            self.select(self._stats.target_exp, self._cached_exp)
            if self.input.has_labels
            else self._cached_exp
        )

    @cached_property
    def is_masked(self) -> Array:
        """Whether each class's transformed logit is -inf."""
        return self.input.transform.divide_unless_capped(self.input.upcast_logits()) == -np.inf

    @cached_property
    def targets(self) -> Array:
        """For distributions."""
        return self.input.targets.astype(self.input.dtype)

    @cached_property
    def _is_label(self) -> Array:
        return self.input.class_axis.is_label(self.input.logits, self.input.targets)

    def select(self, at_label: Any, elsewhere: Any) -> Array:
        """For labels."""
        return jnp.where(self._is_label, at_label, elsewhere)

    def pull_back(self, gradient: Array) -> Array:
        """The gradient for the logits, from the `gradient` for `values`."""
        return self.input.transform.pull_back(self.input.upcast_logits(), gradient)
