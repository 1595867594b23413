"""Specs of the basic regression and classification losses."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxloss
from benchmarks.losses import inputs
from benchmarks.losses.spec import ExtendedLossSpec, compute_torch_mean, extend_spec, mask_torch_labels
from jaxloss.bench.inputs import sample_binary_targets, sample_distributions, sample_labels, sample_reals
from jaxloss.bench.losses import compute_one_hot_cross_entropy

LABEL_SMOOTHING, Z_LOSS, SOFTCAP, POS_WEIGHT = 0.1, 1e-4, 30.0, 2.0


def _compute_smoothed_loss(logits: Array, labels: Array) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return (1 - LABEL_SMOOTHING) * losses + LABEL_SMOOTHING * (jax.nn.logsumexp(logits, -1) - logits.mean(-1))


def _compute_smoothed_one_hot_loss(logits: Array, labels: Array) -> Array:
    targets = optax.smooth_labels(
        jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype), LABEL_SMOOTHING
    )
    return optax.softmax_cross_entropy(logits, targets)


def _compute_softmax_loss(
    cross_entropy: Callable, logits: Array, targets: Array, axis: int = -1, **options: float
) -> Array:
    if not options:
        return cross_entropy(logits, targets, axis=axis)
    logits = SOFTCAP * jnp.tanh(logits / SOFTCAP)
    log_normalizer = jax.nn.logsumexp(logits, axis)
    return (
        (1 - LABEL_SMOOTHING) * cross_entropy(logits, targets, axis=axis)
        + LABEL_SMOOTHING * (log_normalizer - logits.mean(axis))
        + Z_LOSS * log_normalizer**2
    )


def _compute_one_hot_softmax_loss(logits: Array, labels: Array, axis: int = -1, **options: float) -> Array:
    if not options:
        return compute_one_hot_cross_entropy(logits, labels, axis)
    class_count = logits.shape[axis]
    targets = jax.nn.one_hot(labels, class_count, dtype=logits.dtype, axis=axis)
    logits = SOFTCAP * jnp.tanh(logits / SOFTCAP)
    targets = (1 - LABEL_SMOOTHING) * targets + LABEL_SMOOTHING / class_count
    return (
        optax.softmax_cross_entropy(logits, targets, axis=axis) + Z_LOSS * jax.nn.logsumexp(logits, axis) ** 2
    )


def _compute_torch_softmax_loss(
    torch: Any, logits: Any, targets: Any, mask: Any, axis: int = 1, **options: float
) -> Any:
    """PyTorch's class axis is always 1, so `axis` is ignored."""
    targets = mask_torch_labels(targets, mask)
    if not options:
        return torch.nn.functional.cross_entropy(logits, targets)
    logits = SOFTCAP * torch.tanh(logits / SOFTCAP)
    z_loss = compute_torch_mean(logits.logsumexp(1) ** 2, mask)
    return (
        torch.nn.functional.cross_entropy(logits, targets, label_smoothing=LABEL_SMOOTHING) + Z_LOSS * z_loss
    )


def _compute_sigmoid_loss(logits: Array, targets: Array, **options: float) -> Array:
    if not options:
        return optax.sigmoid_binary_cross_entropy(logits, targets)
    targets = targets * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / 2
    return -POS_WEIGHT * targets * jax.nn.log_sigmoid(logits) - (1 - targets) * jax.nn.log_sigmoid(-logits)


def _compute_torch_sigmoid_loss(torch: Any, logits: Any, targets: Any, mask: Any, **options: float) -> Any:
    cross_entropy = torch.nn.functional.binary_cross_entropy_with_logits
    if not options:
        return cross_entropy(logits, targets)
    targets = targets * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / 2
    return cross_entropy(logits, targets, pos_weight=logits.new_tensor(POS_WEIGHT))


_MSE = extend_spec(
    "mse",
    torch_loss=lambda torch, x, y, mask: (
        torch.nn.functional.mse_loss(x, y) if mask is None else compute_torch_mean((x - y) ** 2, mask)
    ),
)
_CROSS_ENTROPY = ExtendedLossSpec(
    jaxloss.cross_entropy,
    sample_distributions,
    sample_labels,
    {"default": lambda x, y: -jnp.log(jnp.take_along_axis(x, y[..., None], -1)[..., 0])},
    soft_formulations={"default": lambda x, y: -(y * jnp.log(x)).sum(-1)},
    torch_loss=lambda torch, x, y, mask: (
        -(y * x.log()).sum(-1).mean() if y.is_floating_point() else -x.gather(-1, y[..., None]).log().mean()
    ),
    has_class_axis=True,
)
_SOFTMAX_FIELDS: dict[str, Any] = {
    "formulations": {
        "integer labels": partial(_compute_softmax_loss, optax.softmax_cross_entropy_with_integer_labels),
        "one_hot": _compute_one_hot_softmax_loss,
    },
    "soft_formulations": {"soft targets": partial(_compute_softmax_loss, optax.softmax_cross_entropy)},
    "torch_loss": _compute_torch_softmax_loss,
    "options": {"label_smoothing": LABEL_SMOOTHING, "z_loss": Z_LOSS, "softcap": SOFTCAP},
}
_SOFTMAX = extend_spec("softmax_cross_entropy", **_SOFTMAX_FIELDS, kernels=("mosaic", "liger"))
_HINGE = ExtendedLossSpec(
    jaxloss.hinge,
    sample_reals,
    inputs.sample_signs,
    {"default": optax.hinge_loss},
    torch_loss=lambda torch, x, y, mask: (1 - x * y).relu().mean(),
    has_continuous_gradient=False,
)

LOSS_SPECS = {
    "mse": _MSE,
    "nn_mse_loss": replace(_MSE, function=jaxloss.nn_mse_loss),
    "mae": ExtendedLossSpec(
        jaxloss.mae,
        sample_reals,
        sample_reals,
        {"default": lambda x, y: jnp.abs(x - y)},
        torch_loss=lambda torch, x, y, mask: torch.nn.functional.l1_loss(x, y),
        has_continuous_gradient=False,
    ),
    "huber": extend_spec("huber", torch_loss=lambda torch, x, y, mask: torch.nn.functional.huber_loss(x, y)),
    "binary_cross_entropy": ExtendedLossSpec(
        jaxloss.binary_cross_entropy,
        inputs.sample_probabilities,
        sample_binary_targets,
        {"default": lambda x, y: -y * jnp.log(x) - (1 - y) * jnp.log1p(-x)},
        torch_loss=lambda torch, x, y, mask: torch.nn.functional.binary_cross_entropy(x, y),
    ),
    "sigmoid_cross_entropy": extend_spec(
        "sigmoid_cross_entropy",
        formulations={"default": _compute_sigmoid_loss},
        torch_loss=_compute_torch_sigmoid_loss,
        options={"label_smoothing": LABEL_SMOOTHING, "pos_weight": POS_WEIGHT},
    ),
    "cross_entropy": _CROSS_ENTROPY,
    "nn_cross_entropy_loss": replace(_CROSS_ENTROPY, function=jaxloss.nn_cross_entropy_loss),
    "softmax_cross_entropy": _SOFTMAX,
    "softmax_cross_entropy, one outlier": replace(
        _SOFTMAX,
        sample_primals=inputs.sample_logits_with_outlier,
        sample_constants=inputs.sample_labels_with_outlier,
    ),
    "softmax_cross_entropy, smoothed": extend_spec(
        "softmax_cross_entropy",
        function=partial(jaxloss.softmax_cross_entropy, label_smoothing=LABEL_SMOOTHING),
        formulations={"integer labels": _compute_smoothed_loss, "one_hot": _compute_smoothed_one_hot_loss},
        torch_loss=lambda torch, x, y, mask: torch.nn.functional.cross_entropy(
            x, y, label_smoothing=LABEL_SMOOTHING
        ),
        kernels=("mosaic",),
    ),
    "nn_cross_entropy_loss of a softmax": ExtendedLossSpec(
        lambda x, y: jaxloss.nn_cross_entropy_loss(jax.nn.softmax(x), y),
        sample_reals,
        inputs.sample_one_hot,
        {"default": lambda x, y: -(y * jnp.log(jax.nn.softmax(x))).sum(-1)},
        torch_loss=lambda torch, x, y, mask: -(y * x.softmax(-1).log()).sum(-1).mean(),
        has_class_axis=True,
    ),
    "linear_cross_entropy": extend_spec(
        "linear_cross_entropy",
        **_SOFTMAX_FIELDS,
        kernels=("mosaic", "torch fused", "tokamax", "liger linear"),
    ),
    "hinge": _HINGE,
    "svm_cost": replace(
        _HINGE,
        function=partial(jaxloss.svm_cost, ()),
        torch_loss=lambda torch, x, y, mask: (1 - x * y).relu().sum(),
        reduction="sum",
    ),
    "multiclass_hinge": ExtendedLossSpec(
        jaxloss.hinge,
        sample_reals,
        sample_labels,
        {"default": optax.losses.multiclass_hinge_loss},
        torch_loss=lambda torch, x, y, mask: (
            (x + 1 - torch.nn.functional.one_hot(y, x.shape[-1])).amax(-1)
            - x.gather(-1, y[..., None])[..., 0]
        ).mean(),
        has_class_axis=True,
        has_continuous_gradient=False,
    ),
    "zero_one": ExtendedLossSpec(
        jaxloss.zero_one,
        sample_reals,
        sample_labels,
        {"default": lambda x, y: (x.argmax(-1) != y).astype(x.dtype)},
        torch_loss=lambda torch, x, y, mask: (x.argmax(-1) != y).float().mean(),
        has_class_axis=True,
        has_gradient=False,
    ),
}
