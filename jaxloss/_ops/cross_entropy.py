"""Softmax cross-entropy against labels or distributions, with smoothing and a z-loss."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.class_axis import ClassAxis, has_label_dtype
from jaxloss._backends.interface import Cotangents, Outputs, RowOp, RowState
from jaxloss._backends.tiles import Tile
from jaxloss._numerics.limits import is_probability, is_unit_sum, multiply_no_nan, set_nan_unless
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.means import SUM_SCALE
from jaxloss._numerics.optionals import sum_optional
from jaxloss._numerics.softmax_stats import SoftmaxStats
from jaxloss._ops.entropy import ENTROPY, compute_reference_entropy, create_statistics_gradient


def _compute_reference(class_axis: ClassAxis, logits: Array, *, targets: Array, **data: Array) -> Outputs:
    values = LogitTransform.from_data(data).apply_differentiably(logits)
    log_probabilities, logsumexp = class_axis.log_softmax(values), class_axis.logsumexp(values)
    if "probabilities" in data:
        label_nlls = class_axis.gather(-log_probabilities, targets)
        nll = _compute_expectation(ClassAxis(class_axis.axis, local=False), data["probabilities"], label_nlls)
    elif has_label_dtype(targets):
        nll = class_axis.select(-log_probabilities, targets)
    else:
        nll = _compute_expectation(class_axis, targets, -log_probabilities)

    def compute_uniform_nll() -> Array:
        is_unmasked = values != -jnp.inf
        unmasked_count = class_axis.sum(is_unmasked.astype(values.dtype))
        return class_axis.sum(jnp.where(is_unmasked, -log_probabilities, 0) / unmasked_count)

    return {
        "loss": _apply_options(data, nll, compute_uniform_nll, logsumexp),
        "logsumexp": logsumexp,
        "predictions": class_axis.argmax(logits),
        "entropy": compute_reference_entropy(class_axis, log_probabilities),
        "log_prob": -nll,
    }


def _compute_expectation(class_axis: ClassAxis, distribution: Array, values: Array) -> Array:
    total = class_axis.sum(
        multiply_no_nan(set_nan_unless(is_probability(distribution), distribution), values)
    )
    return set_nan_unless(is_unit_sum(class_axis.sum(distribution)), total)


def _apply_options(
    data: dict[str, Array], loss: Array, compute_uniform_nll: Callable[[], Array], logsumexp: Array
) -> Array:
    if (smoothing := data.get("smoothing")) is not None:
        loss = multiply_no_nan(1 - smoothing, loss) + multiply_no_nan(smoothing, compute_uniform_nll())
    return loss + multiply_no_nan(data["z_loss"], jnp.square(logsumexp)) if "z_loss" in data else loss


def _compute_outputs(state: RowState) -> Outputs:
    (stats,) = state.stats
    nll, log_sum_exp = stats.nll, stats.log_sum_exp

    def compute_uniform_nll() -> Array:
        return log_sum_exp + stats.smoothing_sum / (stats.unmasked_count * SUM_SCALE)

    logsumexp = stats.shift + log_sum_exp
    loss = _apply_options(state.data, nll, compute_uniform_nll, logsumexp)
    return {"loss": loss, "logsumexp": logsumexp, "log_prob": 0 - nll}


def create_loss_gradient(
    stats: SoftmaxStats, data: dict[str, Array], scale: Array | float
) -> Callable[[Tile], list[Array]]:
    """The gradient of `scale` times the loss with the options in `data`."""
    smoothing, sum_exp = data.get("smoothing"), stats.sum_exp
    # The loss is target_weight · nll plus terms whose gradient is softmax_weight · softmax, minus `uniform`.
    target_weight, softmax_weight = (1.0, None) if smoothing is None else (1 - smoothing, smoothing)
    if "z_loss" in data:
        # Mosaic has no log1p, so the rounding error of `sum_exp` is added back explicitly.
        log_sum_exp = jnp.log(sum_exp) + (stats.sum_exp_others - (sum_exp - stats.target_exp)) / sum_exp
        softmax_weight = sum_optional(softmax_weight, 2 * data["z_loss"] * (stats.shift + log_sum_exp))
    factor = scale / sum_exp
    uniform = None if smoothing is None else smoothing / stats.unmasked_count * scale
    if softmax_weight is None:
        exp_factor, at_label = factor, -stats.sum_exp_others * factor
    else:
        exp_factor = (target_weight + softmax_weight) * factor
        at_label = (softmax_weight * stats.target_exp - target_weight * stats.sum_exp_others) * factor

    def compute_gradient(tile: Tile) -> list[Array]:
        if stats.target_sum is None:
            gradient = tile.select(at_label, tile.exp * exp_factor)
        else:
            # In this order a one-hot target cancels exactly, and a tiny gradient is not lost.
            gradient = stats.target_sum * tile.exp - tile.targets * stats.target_exp
            gradient -= tile.targets * stats.sum_exp_others
            if softmax_weight is not None:
                gradient = target_weight * gradient + softmax_weight * tile.exp
            gradient *= factor
        return [gradient if uniform is None else jnp.where(tile.is_masked, gradient, gradient - uniform)]

    return compute_gradient


def _create_gradient(state: RowState, cotangents: Cotangents) -> Callable[[Tile], list[Array]]:
    (stats,), parts = state.stats, []
    if "loss" in cotangents:
        parts.append(create_loss_gradient(stats, state.data, cotangents["loss"]))
    if "log_prob" in cotangents:
        parts.append(create_loss_gradient(stats, {}, -cotangents["log_prob"]))
    if "logsumexp" in cotangents:
        parts.append(create_statistics_gradient(stats, {"logsumexp": cotangents["logsumexp"]}))
    return lambda tile: [sum_optional(*(compute_part(tile)[0] for compute_part in parts))]


CROSS_ENTROPY = RowOp(
    "cross_entropy",
    _compute_reference,
    _compute_outputs,
    _create_gradient,
    outputs=("loss", "logsumexp", "log_prob"),
    delegate=ENTROPY,
    has_gradient_proportional_to_exp=True,
)
