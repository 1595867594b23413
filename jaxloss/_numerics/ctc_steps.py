"""One frame of each of CTC's two recursions, for XLA arrays and for a kernel's registers alike.

A path at index j has emitted j labels, and is either in the blank state or still in the last label's.
The indices are interleaved over a list of n tiles: element i of tile k is index i · n + k. A shift by one
index then moves the elements of only one tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

LOG_ZERO = -1e30
"""Represents log(0). It is finite, so that the difference of two such values is not NaN."""


class LogProbability(NamedTuple):
    """A log-probability as an integer plus a fraction.

    With a single float, rounding over a long sequence would make the gradient inaccurate.
    """

    integer: Array
    fraction: Array


type ForwardState = tuple[LogProbability, LogProbability]
"""Of the blank state and the label state."""
type Posteriors = tuple[Array, Array]
"""Of the blank state and the label state. They do not need log space."""
type LogRatios = tuple[Array, Array]
"""Of the blank state to the label state, and of the label's self-loop to the advance from the index below."""


def mask_padding_frames(is_frame: Array, log_probs: Array) -> Array:
    """Give a padding frame a blank with probability 1, which changes no result. The blank is column 0."""
    is_blank = lax.broadcasted_iota(jnp.int32, log_probs.shape, log_probs.ndim - 1) == 0
    return jnp.where(is_frame, log_probs, jnp.where(is_blank, 0, LOG_ZERO))


def create_initial_state(is_start: Array, zeros: Array) -> ForwardState:
    blank_state = LogProbability(jnp.where(is_start, zeros, LOG_ZERO), zeros)
    return blank_state, LogProbability(zeros + LOG_ZERO, zeros)


class CtcSteps(ABC):
    """The recursions. A subclass gives the elementary functions and the shift."""

    def __init__(self, is_repeat: Sequence[Array]) -> None:
        """`is_repeat` is true at each index where the next label is the same, and so requires a blank."""
        self.is_repeat = is_repeat

    @abstractmethod
    def compute_log_increment(self, log_ratio: Array) -> Array:
        """log(1 + exp(-|log_ratio|))."""

    @abstractmethod
    def compute_term_fractions(self, log_ratio: Array) -> tuple[Array, Array]:
        """Return the fraction of a sum that each of its two terms contributes, given their `log_ratio`."""

    @abstractmethod
    def round_to_integer(self, values: Array) -> Array:
        """Its derivative is 0."""

    @abstractmethod
    def shift_tiles(self, tiles: Sequence[Array], offset: int, fills: Sequence[float]) -> list[Array]:
        """Move the elements of each tile along its last axis by `offset`, which is 1 or -1."""

    def run_forward_step(
        self, states: Sequence[ForwardState], blank_log_prob: Array, label_log_probs: Sequence[Array]
    ) -> tuple[list[ForwardState], list[LogRatios]]:
        merged = [self._add_probabilities(*state) for state in states]
        advancing = [
            _select(is_repeat, blank_state, either_state)
            for is_repeat, (blank_state, _), (either_state, _) in zip(
                self.is_repeat, states, merged, strict=True
            )
        ]
        arriving = [LogProbability(*self.shift_tiles(advancing[-1], 1, (LOG_ZERO, 0))), *advancing[:-1]]
        next_states, log_ratios = [], []
        for (_, label_state), (either_state, blank_log_ratio), arriving_state, label_log_prob in zip(
            states, merged, arriving, label_log_probs, strict=True
        ):
            label_state, self_loop_log_ratio = self._add_probabilities(label_state, arriving_state)
            next_states.append(
                (
                    self._multiply_probability(either_state, blank_log_prob),
                    self._multiply_probability(label_state, label_log_prob),
                )
            )
            log_ratios.append((blank_log_ratio, self_loop_log_ratio))
        return next_states, log_ratios

    def finish_forward(self, state: ForwardState, is_end: Array, zeros: Array) -> tuple[Array, Posteriors]:
        """Return one tile's log-likelihood and its last frame's posteriors, which are 0 unless `is_end`."""
        (integer, fraction), log_ratio = self._add_probabilities(*state)
        from_blank, from_label = self.compute_term_fractions(log_ratio)
        posteriors = jnp.where(is_end, from_blank, zeros), jnp.where(is_end, from_label, zeros)
        return jnp.where(is_end, integer + fraction, zeros), posteriors

    def run_backward_step(
        self, states: Sequence[Posteriors], log_ratios: Sequence[LogRatios]
    ) -> list[Posteriors]:
        """Return the previous frame's posteriors."""
        fractions = [tuple(map(self.compute_term_fractions, pair)) for pair in log_ratios]
        arrived = [
            label_state * from_advance
            for (_, label_state), (_, (_, from_advance)) in zip(states, fractions, strict=True)
        ]
        advancing = [*arrived[1:], *self.shift_tiles(arrived[:1], -1, (0,))]
        previous_states = []
        for is_repeat, (blank_state, label_state), advancing_state, tile_fractions in zip(
            self.is_repeat, states, advancing, fractions, strict=True
        ):
            (from_blank, from_label), (from_self_loop, _) = tile_fractions
            either_state = blank_state + jnp.where(is_repeat, 0, advancing_state)
            previous_states.append(
                (
                    either_state * from_blank + jnp.where(is_repeat, advancing_state, 0),
                    either_state * from_label + label_state * from_self_loop,
                )
            )
        return previous_states

    def _add_probabilities(
        self, first: LogProbability, second: LogProbability
    ) -> tuple[LogProbability, Array]:
        """Return the sum of the two probabilities, and the log of their ratio."""
        log_ratio = (first.integer - second.integer) + (first.fraction - second.fraction)
        integer, fraction = _select(log_ratio > 0, first, second)
        return LogProbability(integer, fraction + self.compute_log_increment(log_ratio)), log_ratio

    def _multiply_probability(self, probability: LogProbability, log_factor: Array) -> LogProbability:
        fraction = probability.fraction + log_factor
        carry = self.round_to_integer(fraction)
        return LogProbability(probability.integer + carry, fraction - carry)


def _select(condition: Array, first: LogProbability, second: LogProbability) -> LogProbability:
    return jax.tree.map(partial(jnp.where, condition), first, second)
