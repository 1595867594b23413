"""The softmax of CTC's frames: the log-probabilities that the recursions take, and the logits' gradient."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.interface import Backend
from jaxloss._backends.tiles import SoftmaxInput
from jaxloss._numerics.barriers import add_dependency
from jaxloss._numerics.ctc_steps import LOG_ZERO, mask_padding_frames
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.exponential import exp
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.softmax_stats import subtract_shift

_MAX_DOMINANT_SUM = 1 / 3
"""Below this `sum_exp_others`, the largest logit has no tie, and its 1 - p would cancel."""


class FrameSoftmax:
    def __init__(self, backend: Backend, logits: Array, symbol_logits: Array, is_frame: Array) -> None:
        """`symbol_logits` are the columns of `logits` that the recursions read, with the blank first."""
        self._logits, self._is_frame = logits, is_frame[..., None]
        self._shift, self._sum_exp_others = _compute_normalizer(backend, logits, self._is_frame)
        self._shifted_symbols = self._subtract_shift(symbol_logits)

    def compute_log_probs(self) -> Array:
        """Of the symbols."""
        log_probs = self._shifted_symbols - jnp.log1p(self._sum_exp_others)
        return mask_padding_frames(self._is_frame, jnp.where(log_probs < LOG_ZERO, LOG_ZERO, log_probs))

    def compute_gradient(
        self, log_likelihood: Array, posteriors: Array, add_to_symbols: Callable[[Array, Array], Array]
    ) -> Array:
        """`add_to_symbols(array, values)` adds each symbol's column of `values` to its class's column."""
        sum_exp_others = self._sum_exp_others
        has_gradient = self._is_frame & _is_feasible(log_likelihood)[..., None, None]
        # A dominant class's gradient is minus the sum of the others'. No logit equals NaN.
        dominant_value = jnp.where(sum_exp_others < _MAX_DOMINANT_SUM, 0, jnp.nan)
        posteriors = apply_mask(has_gradient & (self._shifted_symbols != dominant_value), posteriors)
        at_dominant = ClassAxis(-1).sum_branchless(posteriors) - sum_exp_others / (1 + sum_exp_others)
        shifted = self._subtract_shift(add_dependency(log_likelihood, self._logits))
        dense = jnp.where(shifted == dominant_value, at_dominant, exp(shifted) * (1 / (1 + sum_exp_others)))
        return add_to_symbols(apply_mask(has_gradient, dense), -posteriors)

    def _subtract_shift(self, logits: Array) -> Array:
        return subtract_shift(apply_mask(self._is_frame, logits.astype(self._shift.dtype)), self._shift)


def convert_to_loss(log_likelihood: Array) -> Array:
    loss = jnp.where(log_likelihood > 0, 0, 0 - log_likelihood)
    return jnp.where(_is_feasible(log_likelihood), loss, jnp.inf)


def _is_feasible(log_likelihood: Array) -> Array:
    return ~(log_likelihood < LOG_ZERO / 2)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_normalizer(backend: Backend, logits: Array, is_frame: Array) -> tuple[Array, Array]:
    """Each frame's `shift` and `sum_exp_others`."""
    softmax_input = SoftmaxInput(
        logits, LogitTransform(), None, None, ClassAxis(-1), get_compute_dtype(logits)
    )
    stats = backend.compute_stats(softmax_input)
    return apply_mask(is_frame, stats.shift), apply_mask(is_frame, stats.sum_exp_others)


@_compute_normalizer.defjvp
def _compute_normalizer_jvp(
    backend: Backend, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple, tuple]:
    (logits, is_frame), (shift, sum_exp_others) = primals, _compute_normalizer(backend, *primals)
    shifted = subtract_shift(apply_mask(is_frame, logits.astype(shift.dtype)), shift)
    tangent = apply_mask(is_frame, tangents[0].astype(shift.dtype))
    d_shift = jnp.where((shifted == 0) & (sum_exp_others < _MAX_DOMINANT_SUM), tangent, 0).sum(
        -1, keepdims=True
    )
    return (shift, sum_exp_others), (d_shift, (exp(shifted) * (tangent - d_shift)).sum(-1, keepdims=True))
