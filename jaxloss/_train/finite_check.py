"""Detect whether a sequence of steps has made the training state non-finite.

NaN and infinity persist in parameters and running sums, so one check after many steps detects them all,
and the steps themselves contain no checks.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._train.learner import Learner
from jaxloss._train.steps import Leaves
from jaxloss._train.tracing import call_jitted, trace_function


class FiniteChecker:
    def __init__(self, learner: Learner, learning_rate: float | None) -> None:
        self._learner, self._learning_rate = learner, learning_rate
        self._skips_nan: bool | None = None

    def is_valid(self, before: Leaves, after: Leaves, losses: np.ndarray) -> bool:
        if not np.isfinite(losses).all() and not self._skips_nan_gradients(before):
            return False
        return not self.find_diverged_leaves(before, after).any()

    def find_diverged_leaves(self, before: Leaves, after: Leaves) -> np.ndarray:
        """For each leaf, whether the steps have added non-finite values that will persist."""
        if np.asarray(_are_sums_finite(after)):
            return np.zeros(len(after), bool)
        # A parameter may be infinite on purpose, as the bias of a masked class is.
        initial_counts = np.asarray(_count_non_finite(before))
        has_diverged = np.asarray(_count_non_finite(after)) > initial_counts
        model_leaf_count = len(after) - len(jax.tree.leaves(self._learner.unflatten_carry(after).opt_state))
        if has_diverged.any() and not has_diverged[:model_leaf_count].any():
            # The next step overwrites some of an optimizer's state, such as the last gradient's norm.
            has_diverged &= self._count_after_update(after, 0.0) > initial_counts
        return has_diverged

    def _skips_nan_gradients(self, leaves: Leaves) -> bool:
        """Whether the parameters stay finite after a NaN gradient, as under `optax.apply_if_finite`."""
        if self._skips_nan is None:
            has_diverged = self._count_after_update(leaves, np.nan) > np.asarray(_count_non_finite(leaves))
            self._skips_nan = not has_diverged[
                : self._learner.unflatten_carry(leaves).trained_leaf_count
            ].any()
        return self._skips_nan

    def _count_after_update(self, leaves: Leaves, fill_value: float) -> np.ndarray:
        """`_count_non_finite` after one update in which the loss and the gradient are `fill_value`."""

        def update_and_count(leaves: Leaves, value: Array) -> Array:
            carry = self._learner.unflatten_carry(leaves)
            gradient = jax.tree.map(lambda leaf: jnp.full_like(leaf, value), carry.fast_params)
            carry = self._learner.update_carry(self._learning_rate, carry, value, gradient, lambda _: value)
            return _count_non_finite(jax.tree.leaves(carry))

        return np.asarray(
            call_jitted(trace_function(update_and_count, leaves, fill_value), leaves, fill_value)
        )


def _is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


@jax.jit
def _are_sums_finite(leaves: Leaves) -> Array:
    """The fastest pass that detects every non-finite value. It is also False if a sum overflows."""
    sums = [
        leaf.sum(dtype=jnp.float32 if leaf.dtype.itemsize < 4 else None)
        for leaf in filter(_is_inexact, leaves)
    ]
    return functools.reduce(jnp.logical_and, map(jnp.isfinite, sums))


@jax.jit
def _count_non_finite(leaves: Leaves) -> Array:
    """For each leaf, the number of infinities plus twice the number of NaNs."""

    def count_leaf(leaf: Array) -> Array:
        return (~jnp.isfinite(leaf)).sum(dtype=jnp.uint32) + jnp.isnan(leaf).sum(dtype=jnp.uint32)

    return jnp.stack([count_leaf(leaf) if _is_inexact(leaf) else jnp.uint32(0) for leaf in leaves])
