"""Cross-entropy over exclusive classes, from logits or fused with the linear layer that computes them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal, TypedDict, Unpack, overload

import jax.numpy as jnp
from jax import Array

from jaxloss._api.compilation import compile_loss
from jaxloss._api.inputs import Data
from jaxloss._api.linear_loss import LinearLoss
from jaxloss._api.logits_loss import LogitsLoss
from jaxloss._api.options import (
    ClassWeights,
    Default,
    FocalGamma,
    Hidden,
    Inline,
    Kernel,
    Labels,
    LinearKeywords,
    LogitKeywords,
    Logits,
    Penalty,
    Smoothing,
    Softcap,
)
from jaxloss._api.row_loss import RowLoss
from jaxloss._backends.linear_interface import LinearOperands
from jaxloss._losses.auxiliary import Aux, evaluate_with_aux
from jaxloss._numerics.logarithms import compute_power
from jaxloss._numerics.softmax_stats import EXP_UNDERFLOW_BOUND
from jaxloss._ops.cross_entropy import CROSS_ENTROPY
from jaxloss._ops.sparse_cross_entropy import SPARSE_CROSS_ENTROPY

_FOCAL_CROSS_ENTROPY = replace(CROSS_ENTROPY, name="focal_cross_entropy")
"""It has its own entries in the tuning tables, since its gradient takes another pass."""

type Targets = Annotated[Data, "... | ... classes | ... k"]


class _CrossEntropyKeywords(TypedDict, total=False):
    label_smoothing: Annotated[Smoothing, Default(0.0)]
    class_weights: ClassWeights
    z_loss: Annotated[Penalty, Default(0.0)]
    label_probabilities: Annotated[Data | None, "... k", Inline()]


class _SoftmaxCrossEntropyKeywords(LogitKeywords, _CrossEntropyKeywords, total=False):
    softcap: Softcap


class _LinearCrossEntropyKeywords(LinearKeywords, _CrossEntropyKeywords, total=False):
    pass


@overload
def softmax_cross_entropy(
    logits: Logits,
    targets: Targets,
    *,
    return_aux: Literal[False] = False,
    **keywords: Unpack[_SoftmaxCrossEntropyKeywords],
) -> Array: ...
@overload
def softmax_cross_entropy(
    logits: Logits,
    targets: Targets,
    *,
    return_aux: Literal[True],
    **keywords: Unpack[_SoftmaxCrossEntropyKeywords],
) -> tuple[Array, Aux]: ...
@compile_loss
def softmax_cross_entropy(
    logits: Logits,
    targets: Targets,
    *,
    return_aux: bool = False,
    **keywords: Unpack[_SoftmaxCrossEntropyKeywords],
) -> Array | tuple[Array, Aux]:
    """Cross-entropy of logits: -Σ target · log_softmax(logits) + z_loss · logsumexp(logits)².

    Args:
        logits: Logits with at least two classes on `axis`. A logit of -inf masks its class.
        targets: Labels without the class axis, distributions with the shape of `logits`, or k labels per row
            if `label_probabilities` is given.

    Returns:
        A scalar, or with `reduction="none"` one loss per row. With `return_aux=True`, the tuple `(loss,
        aux)`.

    Examples:
        >>> print(softmax_cross_entropy([2.0, 1.0, 0.1], 0))
        0.417030
        >>> print(softmax_cross_entropy([20.0, 0.0, 0.0], [1, 0, 0]))
        4.12231e-09
    """
    dense_targets = targets if keywords["label_probabilities"] is None else None
    row_loss = LogitsLoss((logits,), keywords, keywords["axis"], dense_targets)
    return _compute_cross_entropy(row_loss, row_loss.check_targets, targets, keywords, return_aux)


@overload
def linear_cross_entropy(
    hidden: Hidden,
    kernel: Kernel,
    labels: Labels,
    *,
    return_aux: Literal[False] = False,
    **keywords: Unpack[_LinearCrossEntropyKeywords],
) -> Array: ...
@overload
def linear_cross_entropy(
    hidden: Hidden,
    kernel: Kernel,
    labels: Labels,
    *,
    return_aux: Literal[True],
    **keywords: Unpack[_LinearCrossEntropyKeywords],
) -> tuple[Array, Aux]: ...
@compile_loss
def linear_cross_entropy(
    hidden: Hidden,
    kernel: Kernel,
    labels: Labels,
    *,
    return_aux: bool = False,
    **keywords: Unpack[_LinearCrossEntropyKeywords],
) -> Array | tuple[Array, Aux]:
    """Fused `softmax_cross_entropy(hidden @ kernel + bias, labels)`.

    The tokens are processed in chunks, so the full logits are never materialized. Masked tokens are skipped.

    Args:
        hidden: Hidden states of shape [..., H].
        kernel: Weights of shape [H, V]. For tied embeddings, pass `embedding.T`.
        labels: Class indices of shape [...], or [..., k] if `label_probabilities` is given.

    Returns:
        A scalar, or with `reduction="none"` one loss per token. With `return_aux=True`, the tuple `(loss,
        aux)`.

    Examples:
        >>> print(linear_cross_entropy([[1.0, 2.0]], [[1.0, 0.0, 1.0], [0.0, 1.0, 1.0]], [0]))
        2.40761
    """
    row_loss = LinearLoss((LinearOperands(hidden, kernel, keywords["bias"]),), keywords)
    return _compute_cross_entropy(row_loss, row_loss.check_labels, labels, keywords, return_aux)


@compile_loss
def softmax_focal(
    logits: Logits,
    labels: Labels,
    *,
    gamma: FocalGamma = 2.0,
    class_weights: ClassWeights = None,
    **keywords: Unpack[LogitKeywords],
) -> Array:
    """Multiclass focal loss: -(1 - p)^gamma · log(p), where p is softmax(logits) at the label.

    Args:
        logits: Logits with at least two classes on `axis`. A logit of -inf masks its class.
        labels: Class indices, with the shape of `logits` without the class axis.
        gamma: Non-negative focusing exponent. Larger values reduce the loss of easy examples more.

    Returns:
        A scalar, or with `reduction="none"` one loss per row.

    Examples:
        >>> print(softmax_focal([2.0, 1.0, 0.1], 0))
        0.048492
    """
    if (shape := jnp.asarray(logits).shape) and jnp.asarray(labels).shape == shape:
        raise ValueError(
            f"The logits and the labels both have shape {shape}, but labels lack the class axis. "
            "Take the argmax of one-hot targets, or use sigmoid_focal for independent labels."
        )
    row_loss = LogitsLoss((logits,), keywords, keywords["axis"], labels)
    targets = row_loss.check_labels(labels)
    row_loss.apply_class_weights(class_weights, targets)

    def compute_losses(nll: Array, gamma: Array | None) -> Array:
        # Clamp, because an infinite loss would produce inf · 0 in the gradient.
        is_saturated = nll > EXP_UNDERFLOW_BOUND
        clamped_nll = jnp.where(is_saturated, EXP_UNDERFLOW_BOUND, nll)
        return jnp.where(is_saturated, nll, compute_power(-jnp.expm1(-clamped_nll), gamma) * clamped_nll)

    return row_loss.reduce(
        row_loss.apply_formula(
            compute_losses, (row_loss.evaluate_per_row(_FOCAL_CROSS_ENTROPY, targets=targets),), gamma
        )
    )


def _compute_cross_entropy(
    row_loss: RowLoss,
    check_targets: Callable[[Data], Array],
    raw_targets: Data,
    options: _CrossEntropyKeywords,
    return_aux: bool,
) -> Array | tuple[Array, Aux]:
    """`check_targets` validates the targets if there are no `label_probabilities`."""
    raw_probabilities = options["label_probabilities"]
    targets, probabilities = (
        (check_targets(raw_targets), None)
        if raw_probabilities is None
        else row_loss.check_sparse_targets(raw_targets, raw_probabilities)
    )
    row_loss.apply_class_weights(options["class_weights"], targets, probabilities)
    data = {
        "targets": targets,
        "probabilities": probabilities,
        "smoothing": options["label_smoothing"],
        "z_loss": options["z_loss"],
    }
    op = CROSS_ENTROPY if raw_probabilities is None else SPARSE_CROSS_ENTROPY
    return evaluate_with_aux(row_loss, op, data, return_aux)
