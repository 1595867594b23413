"""The Kullback-Leibler and Jensen-Shannon divergences between a student's softmax p and a target's q."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.interface import Cotangents, Outputs, RowOp, RowState
from jaxloss._backends.tiles import Tile
from jaxloss._numerics.divergence_terms import (
    DivergenceTerms,
    compute_divergence_terms,
    split_max_difference,
    subtract_logits,
)
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.softmax_stats import EXP_UNDERFLOW_BOUND


def _compute_log_softmaxes(
    class_axis: ClassAxis, logits: tuple[Array, ...], data: dict[str, Array]
) -> list[Array]:
    return [
        class_axis.log_softmax(LogitTransform.from_data(data, index).apply_differentiably(array))
        for index, array in enumerate(logits)
    ]


def _compute_reference_kl(class_axis: ClassAxis, *logits: Array, **data: Array) -> Outputs:
    log_p, log_q = _compute_log_softmaxes(class_axis, logits, data)
    q = jnp.exp(log_q)
    return {"loss": class_axis.sum(q * jnp.where(q == 0, 0, log_q - log_p))}


def _compute_reference_js(class_axis: ClassAxis, *logits: Array, beta: Array, **data: Array) -> Outputs:
    log_p, log_q = (
        jnp.where(logs < -EXP_UNDERFLOW_BOUND, -EXP_UNDERFLOW_BOUND, logs)
        for logs in _compute_log_softmaxes(class_axis, logits, data)
    )
    log_m = jnp.logaddexp(jnp.log(beta) + log_q, jnp.log1p(-beta) + log_p)
    terms = beta * jnp.exp(log_q) * (log_q - log_m) + (1 - beta) * jnp.exp(log_p) * (log_p - log_m)
    return {"loss": class_axis.sum(terms)}


def _expand_tiles(state: RowState, *tiles: Tile) -> tuple[Array, Array, DivergenceTerms]:
    """p, q and each class's terms."""
    student, target = state.stats
    p, q = (tile.exp * (1 / stats.sum_exp) for tile, stats in zip(tiles, state.stats, strict=True))
    offsets, max_difference = split_max_difference((student.shift, target.shift))
    log_normalizer_ratio = max_difference + jnp.log(student.sum_exp / target.sum_exp)
    log_ratio = jnp.where(
        q == 0, 0, subtract_logits([tile.values for tile in tiles], offsets) - log_normalizer_ratio
    )
    # A maximum of +inf was made finite. Every finite logit is then infinitely far below it.
    highest = float(jnp.finfo(log_ratio.dtype).max)
    log_ratio = jnp.where(
        log_ratio < jnp.where(student.shift == highest, -highest / 4, -jnp.inf), -jnp.inf, log_ratio
    )
    return p, q, compute_divergence_terms(p, q, log_ratio, state.data.get("beta"))


def _compute_loss_terms(state: RowState, *tiles: Tile) -> dict[str, Array]:
    """For the KL, the sum of "gradient" is 0 except for the rounding error that all the ratios share."""
    terms = _expand_tiles(state, *tiles)[2]
    return {"loss": terms.loss, "gradient": terms.student} if any(state.needs_grad) else {"loss": terms.loss}


def _compute_target_gradient(
    state: RowState, q: Array, terms: DivergenceTerms, at_dominant_class: Any
) -> Array:
    """A dominant class's own gradient would cancel, so it is computed as minus the sum of the others'."""
    return jnp.where(
        q > 0.75, at_dominant_class, terms.target - q * (state.sums["loss"] - state.sums["gradient"])
    )


def _compute_target_terms(state: RowState, *tiles: Tile) -> dict[str, Array]:
    if not state.needs_grad[1]:
        return {}
    return {"target_others": _compute_target_gradient(state, *_expand_tiles(state, *tiles)[1:], 0)}


def _create_gradient(state: RowState, cotangents: Cotangents) -> Callable[..., list[Any]]:
    def compute_gradients(*tiles: Tile) -> list[Any]:
        p, q, terms = _expand_tiles(state, *tiles)
        student = (terms.student if state.gradient_term is None else state.gradient_term) - p * state.sums[
            "gradient"
        ]
        if not state.needs_grad[1]:
            return [student * cotangents["loss"], None]
        target = _compute_target_gradient(state, q, terms, -state.sums["target_others"])
        return [student * cotangents["loss"], target * cotangents["loss"]]

    return compute_gradients


KL_DIVERGENCE = RowOp(
    "kl_divergence",
    _compute_reference_kl,
    lambda state: {"loss": state.sums["loss"]},
    _create_gradient,
    (_compute_loss_terms, _compute_target_terms),
)
JS_DIVERGENCE = replace(KL_DIVERGENCE, name="js_divergence", reference=_compute_reference_js)
