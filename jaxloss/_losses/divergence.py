"""Entropy and divergences of softmax distributions, from logits or fused with linear layers."""

from typing import Annotated, Unpack

from jax import Array

from jaxloss._api.compilation import compile_loss
from jaxloss._api.inputs import Data
from jaxloss._api.linear_loss import LinearLoss
from jaxloss._api.logits_loss import LogitsLoss
from jaxloss._api.options import Bias, Hidden, Kernel, LinearKeywords, LogitKeywords, Logits, Range, Softcap
from jaxloss._backends.interface import RowOp
from jaxloss._backends.linear_interface import LinearOperands
from jaxloss._ops.divergence import JS_DIVERGENCE, KL_DIVERGENCE
from jaxloss._ops.entropy import ENTROPY

type Beta = Annotated[
    Data,
    Range(lambda value: (value > 0) & (value < 1), "above 0 and below 1 (for 0 or 1, use kl_divergence)"),
]


class _LinearDivergenceKeywords(LinearKeywords, total=False):
    target_bias: Bias
    target_softcap: Softcap


@compile_loss
def softmax_entropy(logits: Logits, **keywords: Unpack[LogitKeywords]) -> Array:
    """Entropy of a softmax: -Σ p · log(p), with p = softmax(logits).

    Args:
        logits: Logits with at least two classes on `axis`. A logit of -inf masks its class.

    Returns:
        A scalar, or with `reduction="none"` one entropy per row.

    Examples:
        >>> print(softmax_entropy([[0.0, 0.0], [25.0, 0.0]], reduction="none"))
        [6.93147e-01 3.61087e-10]
    """
    return _compute_logits_loss(ENTROPY, (logits,), keywords)


@compile_loss
def kl_divergence(logits: Logits, target_logits: Logits, **keywords: Unpack[LogitKeywords]) -> Array:
    """Kullback-Leibler divergence: KL(q ‖ p) = Σ q · log(q / p).

    Args:
        logits: Logits of p = softmax(logits), with at least two classes on `axis`.
        target_logits: Logits of q = softmax(target_logits), with the shape of `logits`.

    Returns:
        A scalar, or with `reduction="none"` one divergence per row.

    Examples:
        >>> from numpy import inf, log
        >>> print(kl_divergence([-inf, 0, log(3)], [-inf, 0, 0]))
        0.143841
    """
    return _compute_logits_loss(KL_DIVERGENCE, (logits, target_logits), keywords)


@compile_loss
def js_divergence(
    logits: Logits, target_logits: Logits, *, beta: Beta = 0.5, **keywords: Unpack[LogitKeywords]
) -> Array:
    """Jensen-Shannon divergence: β · KL(q ‖ m) + (1 - β) · KL(p ‖ m), with m = β · q + (1 - β) · p.

    Args:
        logits: Logits of p = softmax(logits), with at least two classes on `axis`.
        target_logits: Logits of q = softmax(target_logits), with the shape of `logits`.
        beta: The weight β of q in the mixture, strictly between 0 and 1.

    Returns:
        A scalar, or with `reduction="none"` one divergence per row.

    Examples:
        >>> print(js_divergence([0.0, 1.0, -120.0], [1.0, 0.0, -130.0]))
        0.110944
    """
    return _compute_logits_loss(JS_DIVERGENCE, (logits, target_logits), keywords, beta=beta)


@compile_loss
def linear_kl_divergence(
    hidden: Hidden,
    kernel: Kernel,
    target_hidden: Hidden,
    target_kernel: Kernel,
    **keywords: Unpack[_LinearDivergenceKeywords],
) -> Array:
    """Fused `kl_divergence(hidden @ kernel + bias, target_hidden @ target_kernel + target_bias)`.

    The tokens are processed in chunks, so the full logits are never materialized. Both layers are
    differentiable, so swapping them gives the reverse KL divergence.

    Args:
        hidden: Hidden states of shape [..., H].
        kernel: Weights of shape [H, V].
        target_hidden: Hidden states of the target, of shape [..., G]. G may differ from H.
        target_kernel: Weights of the target, of shape [G, V].

    Returns:
        A scalar, or with `reduction="none"` one divergence per token.

    Examples:
        >>> print(linear_kl_divergence([[1.0, 2.0]], [[1.0, 0.0], [0.0, 1.0]], [[0.0]], [[1.0, 1.0]]))
        0.120115
    """
    return _compute_linear_loss(KL_DIVERGENCE, (hidden, kernel), (target_hidden, target_kernel), keywords)


@compile_loss
def linear_js_divergence(
    hidden: Hidden,
    kernel: Kernel,
    target_hidden: Hidden,
    target_kernel: Kernel,
    *,
    beta: Beta = 0.5,
    **keywords: Unpack[_LinearDivergenceKeywords],
) -> Array:
    """Fused `js_divergence(hidden @ kernel + bias, target_hidden @ target_kernel + target_bias)`.

    The tokens are processed in chunks, so the full logits are never materialized.

    Args:
        hidden: Hidden states of shape [..., H].
        kernel: Weights of shape [H, V].
        target_hidden: Hidden states of the target, of shape [..., G]. G may differ from H.
        target_kernel: Weights of the target, of shape [G, V].
        beta: The weight of the target distribution in the mixture, strictly between 0 and 1.

    Returns:
        A scalar, or with `reduction="none"` one divergence per token.

    Examples:
        >>> print(linear_js_divergence([[1.0, 2.0]], [[1.0, 0.0], [0.0, 1.0]], [[0.0]], [[1.0, 1.0]]))
        0.028535
    """
    return _compute_linear_loss(
        JS_DIVERGENCE, (hidden, kernel), (target_hidden, target_kernel), keywords, beta=beta
    )


def _compute_logits_loss(op: RowOp, logits: tuple[Data, ...], keywords: LogitKeywords, **data: Data) -> Array:
    return LogitsLoss(logits, keywords, keywords["axis"]).compute_loss(op, **data)


def _compute_linear_loss(
    op: RowOp,
    student: tuple[Data, Data],
    target: tuple[Data, Data],
    keywords: _LinearDivergenceKeywords,
    **data: Data,
) -> Array:
    row_loss = LinearLoss(
        (LinearOperands(*student, keywords["bias"]), LinearOperands(*target, keywords["target_bias"])),
        keywords,
    )
    return row_loss.compute_loss(op, **data)
