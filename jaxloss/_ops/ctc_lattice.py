"""The CTC forward-backward algorithm as two scans: the sum over all alignments of frames with labels."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax import compat
from jaxloss._numerics.ctc_steps import CtcSteps, ForwardState, LogRatios, Posteriors, create_initial_state
from jaxloss._numerics.exponential import exp
from jaxloss._numerics.logarithms import compute_softplus_of_negative


class ScanSteps(CtcSteps):
    """The steps on XLA arrays. JAX can differentiate them."""

    def compute_log_increment(self, log_ratio: Array) -> Array:
        return compute_softplus_of_negative(jnp.where(log_ratio > 0, log_ratio, -log_ratio))

    def compute_term_fractions(self, log_ratio: Array) -> tuple[Array, Array]:
        odds = exp(jnp.where(log_ratio > 0, -log_ratio, log_ratio))
        larger_fraction = 1 / (1 + odds)
        first_fraction = jnp.where(log_ratio > 0, 1, odds) * larger_fraction
        return first_fraction, jnp.where(log_ratio > 0, odds, 1) * larger_fraction

    def round_to_integer(self, values: Array) -> Array:
        return lax.round(lax.stop_gradient(values), lax.RoundingMethod.TO_NEAREST_EVEN)

    def shift_tiles(self, tiles: Sequence[Array], offset: int, fills: Sequence[float]) -> list[Array]:
        padding = [(0, 0, 0)] * (tiles[0].ndim - 1) + [(offset, -offset, 0)]
        return [
            lax.pad(tile, jnp.asarray(fill, tile.dtype), padding)
            for tile, fill in zip(tiles, fills, strict=True)
        ]


def sum_over_alignments(log_probs: Array, steps: CtcSteps, label_count: Array) -> tuple[Array, Array]:
    """Return the log-likelihood of the first `label_count` labels, and its gradient for `log_probs`.

    `log_probs` is [frames, ..., 1 + labels]: each frame's log-probability of the blank, then of each label.
    `steps` has all the indices in one tile. If there is no path, the log-likelihood is below `LOG_ZERO / 2`.
    """
    (is_repeat,) = steps.is_repeat
    indices = lax.broadcasted_iota(jnp.int32, is_repeat.shape, is_repeat.ndim - 1)
    zeros = compat.cast_to_varying(
        jnp.zeros_like(is_repeat, log_probs.dtype),
        compat.get_varying_axes((log_probs, is_repeat, label_count)),
    )

    def run_forward_step(state: ForwardState, frame: Array) -> tuple[ForwardState, LogRatios]:
        (next_state,), (log_ratios,) = steps.run_forward_step([state], frame[..., :1], [frame])
        return next_state, log_ratios

    def run_backward_step(state: Posteriors, log_ratios: LogRatios) -> tuple[Posteriors, Array]:
        (previous_state,) = steps.run_backward_step([state], [log_ratios])
        blank_state, label_state = state
        return previous_state, jnp.where(indices == 0, blank_state.sum(-1, keepdims=True), label_state)

    final_state, log_ratios = lax.scan(run_forward_step, create_initial_state(indices == 0, zeros), log_probs)
    log_likelihoods, posteriors = steps.finish_forward(final_state, indices == label_count[..., None], zeros)
    _, gradient = lax.scan(run_backward_step, posteriors, log_ratios, reverse=True)
    return log_likelihoods.sum(-1), gradient
