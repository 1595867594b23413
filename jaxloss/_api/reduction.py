"""Masking, weighting and reduction of per-example losses."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._api import checks
from jaxloss._api.checks import check_values, register_check
from jaxloss._api.inputs import Data
from jaxloss._api.options import Keywords
from jaxloss._api.shapes import Shape, is_broadcastable
from jaxloss._backends.cpu.reductions import sum_fused
from jaxloss._jax.mean_marker import mark_mean
from jaxloss._jax.tangents import compute_sparse_jvp
from jaxloss._numerics.barriers import add_barrier, prevent_cse_on_cpu
from jaxloss._numerics.limits import multiply_no_nan, set_nan_unless
from jaxloss._numerics.masking import MASK_FILL_VALUE, apply_mask, stop_masked_gradient
from jaxloss._numerics.means import SUM_SCALE, divide_sum

type ArithmeticCost = Literal["light", "medium", "heavy"]
"""The cost of an elementwise formula, which selects how it is summed on a CPU.

A light formula has no select, so XLA's reduction library accepts it. A heavy one is materialized first,
because LLVM does not vectorize a loop that contains several copies of it.
"""


class Reducer:
    """Applies `where`, `weights` and `reduction` to per-example losses of the given `shape`."""

    def __init__(self, shape: Shape, dtype: np.dtype, keywords: Keywords) -> None:
        self.shape, self.dtype, self.reduction = shape, dtype, keywords["reduction"]
        self.mask: Array | None = None
        self.weights: Array | None = None
        if (where := keywords["where"]) is not None:
            # Without the barrier, XLA would constant-fold a mask into an array of the logits' size.
            flags = add_barrier(self.check_rank(where, "where"))
            self.mask = flags.astype(bool)
            if flags.dtype != bool:
                message = "where must be boolean or 0/1, but holds {}. Pass other values as weights."
                is_flag = register_check((flags == 0) | (flags == 1), flags, message)
                self.weights = apply_mask(self.mask, set_nan_unless(is_flag, jnp.ones((), dtype)))
        if (weights := keywords["weights"]) is not None:
            factors = apply_mask(self.mask, self.check_rank(weights, "weights").astype(dtype))
            message = "weights must be finite and not negative, but holds {}. To exclude losses, use where."
            self.apply_weights(check_values(factors, (factors >= 0) & (factors < jnp.inf), message))

    def check_rank(self, value: Data, name: str) -> Array:
        """Check that `value` broadcasts to the unreduced loss, and return it with that rank."""
        array = jnp.asarray(value)
        if array.ndim == 0:
            return array.reshape((1,) * len(self.shape))
        if array.ndim != len(self.shape) or not is_broadcastable(array.shape, self.shape):
            raise ValueError(
                f"{name} has shape {array.shape}, but the unreduced loss has shape {self.shape}. Pass a "
                f"scalar or an array of the same rank; an axis of size 1 broadcasts, as in {name}[:, None]."
            )
        return array

    def expand_mask(self, axis: int | None) -> Array | None:
        """Return the mask with a class axis of size 1 inserted at `axis`."""
        return self.mask if self.mask is None or axis is None else jnp.expand_dims(self.mask, axis)

    def apply_formula(
        self,
        formula: Callable[..., Array],
        data: tuple[Array, ...],
        *options: Data | None,
        axis: int | None = None,
        fill_value: float = MASK_FILL_VALUE,
    ) -> Array:
        """Evaluate `formula(*data, *options)` in float32 or wider. It may register checks.

        `formula` need not handle the mask: in a derivative, masked data is replaced by `fill_value` and
        contributes no gradient to `options`. The value and the derivatives are computed separately, so that
        neither materializes an array for the other.
        """
        options = jax.tree.map(lambda option: jnp.asarray(option).astype(self.dtype), options)

        def compute_value(mask: Array | None, data: tuple[Array, ...], options: tuple) -> Array:
            # The result must depend on the mask, as its tangent does, in case `vmap` maps only the mask.
            return apply_mask(mask, formula(*(array.astype(self.dtype) for array in data), *options))

        if checks.is_diagnosing():
            with checks.mask_checks(self.expand_mask(axis)):
                return compute_value(None, data, options)

        def compute_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
            mask, data, options = primals

            def compute_masked(data: tuple[Array, ...], options: Any) -> Array:
                data = tuple(apply_mask(mask, array.astype(self.dtype), fill_value) for array in data)
                return compute_value(
                    None, data, jax.tree.map(lambda option: stop_masked_gradient(mask, option), options)
                )

            return masked_formula(*primals), compute_sparse_jvp(
                compute_masked, (prevent_cse_on_cpu(data), options), tangents[1:]
            )[1]

        masked_formula: Any = jax.custom_jvp(compute_value)
        masked_formula.defjvp(compute_jvp, symbolic_zeros=True)
        return masked_formula(self.expand_mask(axis), data, options)

    def apply_weights(self, weights: Array) -> None:
        weights = apply_mask(self.mask, weights)
        self.weights = weights if self.weights is None else self.weights * weights

    @property
    def total_weight(self) -> Array:
        weights = self.mask if self.weights is None else self.weights
        if weights is None:
            return self._count_repeats(())
        return weights.sum(dtype=self.dtype) * self._count_repeats(weights.shape)

    def _count_repeats(self, shape: Shape) -> Array:
        """Count the losses that each element of an array of this `shape` broadcasts to."""
        sizes = shape or (1,) * len(self.shape)
        repeat_count = math.prod(
            full_size for size, full_size in zip(sizes, self.shape, strict=True) if size == 1
        )
        return jnp.asarray(1.0 * repeat_count).astype(self.dtype)

    def _rescale_weights(self, weights: Array, total: Array) -> tuple[Array, Array]:
        """Scale `weights` and their `total` by a power of 2, so that `total` and 1 / `total` are finite."""
        limit = 2.0 ** (jnp.finfo(weights.dtype).maxexp // 2)
        scaled_total = sum_fused(weights * (1 / limit), None) * self._count_repeats(weights.shape)
        factor = jnp.where(
            total > limit, 1 / limit, jnp.where(total < limit**-0.5, limit, jnp.ones_like(total))
        )
        return weights * factor, jnp.where(total > limit, scaled_total, total * factor)

    def _compute_mean_factors(self) -> tuple[Array | None, Array]:
        """Return the weights and the divisor of the mean. The divisor is inf if the total weight is 0."""
        weights, total = self.weights, self.total_weight
        if weights is not None:
            weights, total = self._rescale_weights(weights, total)
        return weights, jnp.where(total == 0, jnp.inf, total)

    @property
    def scale(self) -> Array:
        """The factor by which each unmasked loss is multiplied in a sum or mean."""
        if self.reduction != "mean":
            return jnp.ones((), self.dtype) if self.weights is None else self.weights
        weights, divisor = self._compute_mean_factors()
        return (1 if weights is None else weights) / divisor

    def mark_if_mean(self, loss: Array) -> Array:
        return mark_mean(loss, self.total_weight) if self.reduction == "mean" else loss

    def reduce(self, losses: Array, cost: ArithmeticCost | None = None) -> Array:
        """Mask, weight and reduce `losses`. With a `cost`, they are summed without being materialized."""
        weights, divisor = self._compute_mean_factors() if self.reduction == "mean" else (self.weights, None)
        unweighted = apply_mask(self.mask, losses)
        losses = unweighted if weights is None else multiply_no_nan(weights, unweighted)
        if self.reduction == "none":
            return losses
        if cost is None and divisor is not None:
            scaled = jax.lax.stop_gradient(unweighted) * SUM_SCALE
            scaled = scaled if weights is None else multiply_no_nan(jax.lax.stop_gradient(weights), scaled)
            return self.mark_if_mean(divide_sum(losses, scaled, divisor))
        use_library_sum = cost == "light" and self.mask is None
        total = losses.sum() if use_library_sum else sum_fused(losses, None, fold=cost != "heavy")
        return total if divisor is None else self.mark_if_mean(total / divisor)
