"""Specs of the distillation and reinforcement learning losses. Their baselines materialize the logits."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from numpy.random import Generator

import jaxloss
from benchmarks.losses import inputs
from benchmarks.losses.spec import ExtendedLossSpec, compute_torch_mean
from jaxloss.bench.inputs import (
    InputConfig,
    sample_labels,
    sample_linear_operands,
    sample_normal,
    sample_reals,
)

CLIP_EPSILON, KL_PENALTY, ENTROPY_BONUS, TOP_K = 0.2, 0.04, 0.01, 32


def get_sequence_length(token_count: int) -> int:
    return math.gcd(token_count, 1024)


def _sample_rollouts(rng: Generator, config: InputConfig) -> tuple[Array, ...]:
    """Return the labels, their log-probabilities under the old and reference policies, and the advantages."""
    token_count, class_count = config.shape
    old_log_prob, reference_log_prob = (
        sample_normal(rng, token_count, scale=0.5) - math.log(class_count) - 2 for _ in range(2)
    )
    length = get_sequence_length(token_count)
    return (
        sample_labels(rng, config),
        old_log_prob,
        reference_log_prob,
        sample_normal(rng, token_count // length).repeat(length),
    )


def _sample_top_k(rng: Generator, config: InputConfig) -> tuple[Array, Array]:
    shape = *config.batch_shape, min(TOP_K, config.shape[-1])
    labels = jnp.asarray(rng.integers(0, config.shape[-1], shape), jnp.int32)
    return labels, jax.nn.softmax(sample_normal(rng, *shape))


def compute_grpo_loss(
    library: Any, log_prob: Any, old_log_prob: Any, reference_log_prob: Any, advantage: Any
) -> Any:
    ratio, log_ratio = library.exp(log_prob - old_log_prob), reference_log_prob - log_prob
    surrogate = library.minimum(ratio * advantage, ratio.clip(1 - CLIP_EPSILON, 1 + CLIP_EPSILON) * advantage)
    return KL_PENALTY * (library.exp(log_ratio) - log_ratio - 1) - surrogate


def _gather_labels(values: Array, labels: Array) -> Array:
    return jnp.take_along_axis(values, labels[..., None], -1)[..., 0]


def _compute_log_softmax_entropy(x: Array) -> Array:
    log_probs = jax.nn.log_softmax(x)
    return -(jnp.exp(log_probs) * log_probs).sum(-1)


def _compute_logsumexp_entropy(x: Array) -> Array:
    return jax.nn.logsumexp(x, -1) - (jax.nn.softmax(x) * x).sum(-1)


def _compute_torch_entropy(x: Any) -> Any:
    log_probs = x.log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1)


def _create_grpo_spec(entropy_bonus: float) -> ExtendedLossSpec:
    def compute_token_loss(token: jaxloss.Token, *data: Array) -> Array:
        loss = compute_grpo_loss(jnp, token.log_prob, *data)
        return loss - entropy_bonus * token.entropy if entropy_bonus else loss

    def compute_with_log_softmax(x: Array, labels: Array, *data: Array) -> Array:
        loss = compute_grpo_loss(jnp, _gather_labels(jax.nn.log_softmax(x), labels), *data)
        return loss - entropy_bonus * _compute_log_softmax_entropy(x) if entropy_bonus else loss

    def compute_with_logsumexp(x: Array, labels: Array, *data: Array) -> Array:
        loss = compute_grpo_loss(jnp, _gather_labels(x, labels) - jax.nn.logsumexp(x, -1), *data)
        return loss - entropy_bonus * _compute_logsumexp_entropy(x) if entropy_bonus else loss

    def compute_torch_loss(torch: Any, x: Any, labels: Any, *data: Any, mask: Any) -> Any:
        loss = compute_grpo_loss(torch, x.log_softmax(-1).gather(-1, labels[..., None])[..., 0], *data)
        return compute_torch_mean(
            loss - entropy_bonus * _compute_torch_entropy(x) if entropy_bonus else loss, mask
        )

    return ExtendedLossSpec(
        functools.partial(jaxloss.linear_token_loss, compute_token_loss),
        sample_linear_operands,
        _sample_rollouts,
        formulations={"log_softmax": compute_with_log_softmax, "logsumexp": compute_with_logsumexp},
        torch_loss=compute_torch_loss,
        has_class_axis=True,
        has_continuous_gradient=False,
        # Neither Liger's GRPO loss nor the linear kernel computes the entropy.
        kernels=() if entropy_bonus else ("mosaic", "liger grpo"),
    )


def _compute_log_target_kl(x: Array, y: Array) -> Array:
    return optax.losses.kl_divergence_with_log_targets(jax.nn.log_softmax(x), jax.nn.log_softmax(y))


def _compute_torch_kl(torch: Any, x: Any, y: Any, mask: Any) -> Any:
    terms = torch.nn.functional.kl_div(
        x.log_softmax(-1), y.log_softmax(-1), reduction="none", log_target=True
    )
    return compute_torch_mean(terms.sum(-1), mask)


def _compute_js(library: Any, log_p: Any, log_q: Any, use_logaddexp: bool) -> Any:
    p, q = library.exp(log_p), library.exp(log_q)
    log_m = library.logaddexp(log_p, log_q) - math.log(2) if use_logaddexp else library.log((p + q) / 2)
    return (p * (log_p - log_m) + q * (log_q - log_m)).sum(-1) / 2


def _compute_jax_js(x: Array, y: Array, use_logaddexp: bool) -> Array:
    return _compute_js(jnp, jax.nn.log_softmax(x), jax.nn.log_softmax(y), use_logaddexp)


def _compute_top_k_loss(x: Array, labels: Array, probabilities: Array) -> Array:
    return jax.nn.logsumexp(x, -1) - (probabilities * jnp.take_along_axis(x, labels, -1)).sum(-1)


def _compute_log1p_cross_entropy(hidden: Array, kernel: Array, labels: Array) -> Array:
    return jnp.log1p(jaxloss.linear_cross_entropy(hidden, kernel, labels, reduction="none")).mean()


_KL = ExtendedLossSpec(
    jaxloss.kl_divergence,
    sample_reals,
    sample_reals,
    formulations={
        "log targets": _compute_log_target_kl,
        "targets": lambda x, y: optax.kl_divergence(jax.nn.log_softmax(x), jax.nn.softmax(y)),
    },
    torch_loss=_compute_torch_kl,
    has_class_axis=True,
)
_JS = replace(
    _KL,
    function=jaxloss.js_divergence,
    formulations={
        "logaddexp": functools.partial(_compute_jax_js, use_logaddexp=True),
        "log of the mean": functools.partial(_compute_jax_js, use_logaddexp=False),
    },
    torch_loss=lambda torch, x, y, mask: compute_torch_mean(
        _compute_js(torch, x.log_softmax(-1), y.log_softmax(-1), False), mask
    ),
)
_TOP_K = ExtendedLossSpec(
    lambda *arrays, **keywords: jaxloss.softmax_cross_entropy(
        *arrays[:-1], label_probabilities=arrays[-1], **keywords
    ),
    sample_reals,
    _sample_top_k,
    formulations={"default": _compute_top_k_loss},
    torch_loss=lambda torch, x, labels, probabilities, mask: compute_torch_mean(
        x.logsumexp(-1) - (probabilities * x.gather(-1, labels)).sum(-1), mask
    ),
    has_class_axis=True,
)
_LINEAR_SAMPLERS: dict[str, Any] = {
    "sample_primals": sample_linear_operands,
    "sample_constants": sample_linear_operands,
}

LOSS_SPECS = {
    "softmax_entropy": ExtendedLossSpec(
        jaxloss.softmax_entropy,
        sample_reals,
        inputs.sample_nothing,
        formulations={"log_softmax": _compute_log_softmax_entropy, "logsumexp": _compute_logsumexp_entropy},
        torch_loss=lambda torch, x, mask: compute_torch_mean(_compute_torch_entropy(x), mask),
        has_class_axis=True,
    ),
    "kl_divergence": _KL,
    "js_divergence": _JS,
    "softmax_cross_entropy, top-k": _TOP_K,
    "linear_kl_divergence": replace(
        _KL, function=jaxloss.linear_kl_divergence, kernels=("liger kl",), **_LINEAR_SAMPLERS
    ),
    "linear_js_divergence": replace(
        _JS, function=jaxloss.linear_js_divergence, kernels=("liger js",), **_LINEAR_SAMPLERS
    ),
    "linear_token_loss, GRPO": _create_grpo_spec(0),
    "linear_token_loss, GRPO with entropy": _create_grpo_spec(ENTROPY_BONUS),
    "linear_cross_entropy, top-k": replace(
        _TOP_K,
        function=lambda *arrays, **keywords: jaxloss.linear_cross_entropy(
            *arrays[:-1], label_probabilities=arrays[-1], **keywords
        ),
        sample_primals=sample_linear_operands,
    ),
    "linear_cross_entropy, per token, frozen kernel": ExtendedLossSpec(
        _compute_log1p_cross_entropy,
        sample_linear_operands,
        sample_labels,
        formulations={
            "default": lambda x, y: jnp.log1p(optax.softmax_cross_entropy_with_integer_labels(x, y))
        },
        torch_loss=lambda torch, x, y, mask: (
            torch.nn.functional.cross_entropy(x, y, reduction="none").log1p().mean()
        ),
        has_class_axis=True,
        has_frozen_kernel=True,
    ),
}
