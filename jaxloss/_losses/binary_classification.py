"""Cross-entropy for independent binary outcomes."""

from functools import partial
from typing import Annotated, Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._api.checks import check_values
from jaxloss._api.compilation import compile_loss
from jaxloss._api.elementwise import evaluate_elementwise
from jaxloss._api.inputs import Data
from jaxloss._api.options import FRACTION, NON_NEGATIVE_ARRAY, FocalGamma, Keywords, Smoothing
from jaxloss._api.shapes import check_broadcast
from jaxloss._jax.tangents import apply_chain_rule
from jaxloss._numerics.exponential import exp
from jaxloss._numerics.limits import is_probability, multiply_no_nan
from jaxloss._numerics.logarithms import compute_power, compute_softplus_of_negative, compute_weighted_log
from jaxloss._numerics.softmax_stats import EXP_UNDERFLOW_BOUND

type PosWeight = Annotated[Data | None, "broadcast to ...", NON_NEGATIVE_ARRAY]

_INVALID_PROBABILITY_MESSAGE = (
    "predictions must lie in [0, 1], but hold {}. "
    "For logits, use sigmoid_cross_entropy, or softmax_cross_entropy if the classes are exclusive."
)


@compile_loss
def binary_cross_entropy(
    predictions: Annotated[Data, "..."],
    targets: Annotated[Data, "..."],
    *,
    label_smoothing: Smoothing = 0.0,
    pos_weight: PosWeight = None,
    **keywords: Unpack[Keywords],
) -> Array:
    """Binary cross-entropy of probabilities: -pos_weight · t · log(p) - (1 - t) · log(1 - p).

    Args:
        predictions: Probabilities p in [0, 1], of any shape. For logits, use `sigmoid_cross_entropy`.
        targets: Targets t in [0, 1], with the shape of `predictions`.

    Returns:
        A scalar, or with `reduction="none"` one loss per element.

    Examples:
        >>> print(binary_cross_entropy([0.9, 0.1, 0.8, 0.3, 0.7], [1, 0, 1, 0, 1]))
        0.229443
    """
    input_dtype = jnp.asarray(predictions).dtype

    def compute_losses(probabilities: Array, *args: Any) -> Array:
        probabilities = check_values(
            probabilities, is_probability(probabilities), _INVALID_PROBABILITY_MESSAGE
        )
        positive_weight, negative_weight = _compute_outcome_weights(*args)
        return 0 - compute_weighted_log(positive_weight, probabilities, input_dtype, negative_weight)

    return evaluate_elementwise(
        compute_losses,
        (predictions, targets),
        keywords,
        label_smoothing,
        _check_pos_weight(pos_weight, targets),
    )


@compile_loss
def sigmoid_cross_entropy(
    logits: Annotated[Data, "..."],
    targets: Annotated[Data, "..."],
    *,
    label_smoothing: Smoothing = 0.0,
    pos_weight: PosWeight = None,
    **keywords: Unpack[Keywords],
) -> Array:
    """Binary cross-entropy of logits: -pos_weight · t · log(p) - (1 - t) · log(1 - p).

    Here p = sigmoid(logits). The result is accurate for logits of any magnitude.

    Args:
        logits: Logits of any shape.
        targets: Targets t in [0, 1], with the shape of `logits`.

    Returns:
        A scalar, or with `reduction="none"` one loss per element.

    Examples:
        >>> print(sigmoid_cross_entropy([-20.0, 0.0], [0, 1], reduction="none"))
        [2.06115e-09 6.93147e-01]
    """

    def compute_losses(logits: Array, *args: Any) -> Array:
        return _compute_logistic_loss(logits, *_compute_outcome_weights(*args))

    return evaluate_elementwise(
        compute_losses, (logits, targets), keywords, label_smoothing, _check_pos_weight(pos_weight, targets)
    )


@compile_loss
def sigmoid_focal(
    logits: Annotated[Data, "..."],
    targets: Annotated[Data, "..."],
    *,
    gamma: FocalGamma = 2.0,
    alpha: Annotated[Data | None, FRACTION] = None,
    **keywords: Unpack[Keywords],
) -> Array:
    """Binary focal loss: (t · (1 - p) + (1 - t) · p)^gamma · sigmoid_cross_entropy(logits, t).

    Here p = sigmoid(logits).

    Args:
        logits: Logits of any shape.
        targets: Targets t in [0, 1], with the shape of `logits`.
        gamma: Non-negative focusing exponent. Larger values reduce the loss of easy examples more.
        alpha: If not None, a value in [0, 1]. Each loss is multiplied by alpha · t + (1 - alpha) · (1 - t),
            which does not change the mean's divisor.

    Returns:
        A scalar, or with `reduction="none"` one loss per element.

    Examples:
        >>> print(sigmoid_focal([0.0, float("inf")], [1, 1], reduction="none"))
        [0.173287 0.      ]
    """

    def compute_losses(logits: Array, targets: Array, gamma: Array | None, alpha: Array | None) -> Array:
        positive_weight, negative_weight = _compute_outcome_weights(targets, None, None)
        losses = _compute_focal_loss(logits, positive_weight, gamma)
        return (
            losses
            if alpha is None
            else multiply_no_nan(alpha * positive_weight + (1 - alpha) * negative_weight, losses)
        )

    return evaluate_elementwise(compute_losses, (logits, targets), keywords, gamma, alpha, cost="heavy")


def _check_pos_weight(pos_weight: Data | None, targets: Data) -> Array | None:
    return None if pos_weight is None else check_broadcast(pos_weight, targets, "pos_weight")


def _compute_outcome_weights(
    targets: Array, smoothing: Array | None, pos_weight: Array | None
) -> tuple[Array, Array]:
    """Validate `targets`, and return the weights of the positive and the negative log term."""
    message = "targets must lie in [0, 1], but hold {}. Map -1/+1 labels with (t + 1) / 2."
    targets = check_values(targets, is_probability(targets), message)
    positive_weight, negative_weight = targets, 1 - targets
    if smoothing is not None:
        positive_weight, negative_weight = (
            (1 - smoothing) * weight + smoothing / 2 for weight in (positive_weight, negative_weight)
        )
    return positive_weight if pos_weight is None else positive_weight * pos_weight, negative_weight


@jax.custom_jvp
def _compute_logistic_loss(logits: Array, positive_weight: Array, negative_weight: Array) -> Array:
    """positive · softplus(-logits) + negative · softplus(logits)."""
    wrong_outcome_weight, margin = jnp.where(logits > 0, negative_weight, positive_weight), jnp.abs(logits)
    return (positive_weight + negative_weight) * compute_softplus_of_negative(margin) + jnp.where(
        wrong_outcome_weight == 0, 0, wrong_outcome_weight * margin
    )


@partial(_compute_logistic_loss.defjvp, symbolic_zeros=True)
def _compute_logistic_loss_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    logits, positive_weight, negative_weight = primals
    # Use two comparisons, because XLA on a GPU would materialize one that both lines shared.
    odds = exp(jnp.where(logits <= 0, logits, -logits))
    dlogits_numerator = jnp.where(
        logits > 0, negative_weight - positive_weight * odds, negative_weight * odds - positive_weight
    )
    one, zero = jnp.ones_like(logits), jnp.zeros_like(logits)
    return _compute_logistic_loss(*primals), apply_chain_rule(
        tangents,
        lambda: dlogits_numerator / (1 + odds),
        lambda: _compute_logistic_loss(logits, one, zero),
        lambda: _compute_logistic_loss(logits, zero, one),
    )


def _compute_error_and_variance(logits: Array, targets: Array) -> tuple[Array, Array]:
    """Return the probability of the wrong outcome, and p · (1 - p), for p = sigmoid(logits)."""
    odds = exp(jnp.where(logits <= 0, logits, -logits))
    max_probability = 1 / (1 + odds)
    error_probability = (
        jnp.where(logits > 0, (1 - targets) + targets * odds, targets + (1 - targets) * odds)
        * max_probability
    )
    return error_probability, odds * max_probability * max_probability


@jax.custom_jvp
def _compute_focal_loss(logits: Array, targets: Array, gamma: Array | None) -> Array:
    return compute_power(_compute_error_and_variance(logits, targets)[0], gamma) * _compute_logistic_loss(
        logits, targets, 1 - targets
    )


@partial(_compute_focal_loss.defjvp, symbolic_zeros=True)
def _compute_focal_loss_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    logits, targets, gamma = primals
    # Clamp, so that an infinite logit does not produce inf · 0.
    logits = jnp.where(
        abs(logits) > EXP_UNDERFLOW_BOUND,
        jnp.where(logits > 0, EXP_UNDERFLOW_BOUND, -EXP_UNDERFLOW_BOUND),
        logits,
    )
    error_probability, variance = _compute_error_and_variance(logits, targets)
    error_probability = jnp.where(
        error_probability < jnp.finfo(error_probability.dtype).tiny,
        jnp.finfo(error_probability.dtype).tiny,
        error_probability,
    )
    factor, exponent = compute_power(error_probability, gamma), 2 if gamma is None else gamma

    def compute_cross_entropy(logits: Array) -> Array:
        return _compute_logistic_loss(logits, targets, 1 - targets)

    def compute_dlogits() -> Array:
        value, derivative = jax.jvp(compute_cross_entropy, (logits,), (jnp.ones_like(logits),))
        return factor * (derivative + exponent * value * (1 - 2 * targets) * (variance / error_probability))

    return _compute_focal_loss(*primals), apply_chain_rule(
        tangents,
        compute_dlogits,
        lambda: (
            -factor
            * (
                primals[0]
                + exponent * jnp.tanh(logits / 2) * (compute_cross_entropy(primals[0]) / error_probability)
            )
        ),
        lambda: jnp.where(
            error_probability == 1, 0, factor * jnp.log(error_probability) * compute_cross_entropy(primals[0])
        ),
    )
