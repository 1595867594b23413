"""Specs of the losses for forecasting, detection, embeddings, segmentation and speech recognition."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from numpy.random import Generator

import jaxloss
from benchmarks.losses import inputs
from benchmarks.losses.spec import ExtendedLossSpec
from jaxloss.bench.inputs import (
    InputConfig,
    sample_binary_targets,
    sample_labels,
    sample_reals,
)
from jaxloss.bench.losses import create_ctc_spec

QUANTILE, ALPHA, GAMMA, TEMPERATURE = 0.9, 0.25, 1.5, 0.1
FRAMES_PER_LABEL = 5


def _create_poisson_spec(full: bool) -> ExtendedLossSpec:
    def compute_loss(x: Array, counts: Array) -> Array:
        return jnp.exp(x) - counts * x + (jax.lax.lgamma(counts + 1) if full else 0)

    return ExtendedLossSpec(
        functools.partial(jaxloss.poisson_nll, full=full),
        sample_reals,
        inputs.sample_counts,
        formulations={"default": compute_loss},
        # PyTorch's own `full` is an approximation.
        torch_loss=lambda torch, x, y, mask: (x.exp() - y * x + ((y + 1).lgamma() if full else 0)).mean(),
    )


def _compute_torch_sigmoid_focal(torch: Any, x: Any, y: Any, mask: Any, **options: float) -> Any:
    p = x.sigmoid()
    error = p + y - 2 * p * y
    cross_entropy = torch.nn.functional.binary_cross_entropy_with_logits(x, y, reduction="none")
    weight = error**GAMMA * (ALPHA * y + (1 - ALPHA) * (1 - y)) if options else error**2
    return (cross_entropy * weight).mean()


def _apply_focal_weight(library: Any, cross_entropy: Any) -> Any:
    return (1 - library.exp(-cross_entropy)) ** 2 * cross_entropy


def _compute_pinball(library: Any, error: Any) -> Any:
    return library.maximum(-QUANTILE * error, (1 - QUANTILE) * error)


def _sample_embeddings(rng: Generator, config: InputConfig) -> tuple[Array, Array]:
    """Return queries, and keys that are correlated with them."""
    queries = sample_reals(rng, config)
    return queries, queries + 3 * sample_reals(rng, config)


def _create_info_nce_spec(symmetric: bool) -> ExtendedLossSpec:
    def compute_logits(queries: Array, keys: Array) -> Array:
        queries, keys = (array / jnp.linalg.norm(array, axis=-1, keepdims=True) for array in (queries, keys))
        return queries / TEMPERATURE @ keys.T

    def compute_with_labels(*pair: Array) -> Array:
        x = compute_logits(*pair)
        cross_entropy = functools.partial(
            optax.softmax_cross_entropy_with_integer_labels, x, jnp.arange(len(x))
        )
        return (cross_entropy(axis=1) + cross_entropy(axis=0)) / 2 if symmetric else cross_entropy(axis=1)

    def compute_with_logsumexp(*pair: Array) -> Array:
        x = compute_logits(*pair)
        log_normalizer = jax.nn.logsumexp(x, 1)
        return ((log_normalizer + jax.nn.logsumexp(x, 0)) / 2 if symmetric else log_normalizer) - x.diagonal()

    def compute_torch_loss(torch: Any, queries: Any, keys: Any, mask: Any) -> Any:
        normalize, cross_entropy = torch.nn.functional.normalize, torch.nn.functional.cross_entropy
        x, labels = (
            normalize(queries) / TEMPERATURE @ normalize(keys).T,
            torch.arange(len(keys), device=keys.device),
        )
        return (
            (cross_entropy(x, labels) + cross_entropy(x.T, labels)) / 2
            if symmetric
            else cross_entropy(x, labels)
        )

    return ExtendedLossSpec(
        functools.partial(jaxloss.info_nce, symmetric=symmetric),
        _sample_embeddings,
        inputs.sample_nothing,
        formulations={"integer labels": compute_with_labels, "logsumexp": compute_with_logsumexp},
        torch_loss=compute_torch_loss,
        has_class_axis=True,
        has_independent_rows=False,
    )


def _compute_dice(p: Any, t: Any) -> Any:
    spatial_axes = tuple(range(1, p.ndim - 1))
    return 1 - (2 * (p * t).sum(spatial_axes) + 1) / ((p + t).sum(spatial_axes) + 1)


def _compute_optax_dice(x: Array, labels: Array) -> Array:
    return optax.losses.dice_loss(x, jax.nn.one_hot(labels, x.shape[-1]), smooth=0.5, reduction="none")


_COSINE = ExtendedLossSpec(
    jaxloss.cosine_distance,
    sample_reals,
    sample_reals,
    formulations={"default": optax.cosine_distance},
    torch_loss=lambda torch, x, y, mask: 1 - torch.nn.functional.cosine_similarity(x, y, -1).mean(),
    has_class_axis=True,
)
LOSS_SPECS = {
    "log_cosh": ExtendedLossSpec(
        jaxloss.log_cosh,
        sample_reals,
        sample_reals,
        formulations={"default": optax.log_cosh},
        torch_loss=lambda torch, x, y, mask: (x - y).cosh().log().mean(),
    ),
    "pinball": ExtendedLossSpec(
        functools.partial(jaxloss.pinball, quantile=QUANTILE),
        sample_reals,
        sample_reals,
        formulations={"default": lambda x, y: _compute_pinball(jnp, x - y)},
        torch_loss=lambda torch, x, y, mask: _compute_pinball(torch, x - y).mean(),
        has_continuous_gradient=False,
    ),
    "gaussian_nll": ExtendedLossSpec(
        lambda means, log_variances, y, **keywords: jaxloss.gaussian_nll(
            means, y, log_variances=log_variances, **keywords
        ),
        functools.partial(inputs.sample_real_arrays, 2),
        sample_reals,
        formulations={
            "default": lambda x, log_variances, y: (
                (log_variances + (x - y) ** 2 * jnp.exp(-log_variances)) / 2
            )
        },
        torch_loss=lambda torch, x, log_variances, y, mask: (
            (log_variances + (x - y) ** 2 * (-log_variances).exp()).mean() / 2
        ),
    ),
    "poisson_nll": _create_poisson_spec(full=False),
    "poisson_nll, full": _create_poisson_spec(full=True),
    "sigmoid_focal": ExtendedLossSpec(
        jaxloss.sigmoid_focal,
        sample_reals,
        sample_binary_targets,
        formulations={"default": optax.sigmoid_focal_loss},
        torch_loss=_compute_torch_sigmoid_focal,
        options={"alpha": ALPHA, "gamma": GAMMA},
    ),
    "softmax_focal": ExtendedLossSpec(
        jaxloss.softmax_focal,
        sample_reals,
        sample_labels,
        formulations={
            "integer labels": lambda x, y: _apply_focal_weight(
                jnp, optax.softmax_cross_entropy_with_integer_labels(x, y)
            ),
            "one_hot": lambda x, y: _apply_focal_weight(
                jnp, optax.softmax_cross_entropy(x, jax.nn.one_hot(y, x.shape[-1]))
            ),
        },
        torch_loss=lambda torch, x, y, mask: _apply_focal_weight(
            torch, torch.nn.functional.cross_entropy(x, y, reduction="none")
        ).mean(),
        has_class_axis=True,
    ),
    "cosine_distance": _COSINE,
    "triplet": replace(
        _COSINE,
        function=jaxloss.triplet,
        sample_primals=functools.partial(inputs.sample_real_arrays, 3),
        sample_constants=inputs.sample_nothing,
        formulations={"default": optax.losses.triplet_margin_loss},
        torch_loss=lambda torch, *tensors, mask: torch.nn.functional.triplet_margin_loss(*tensors),
        has_continuous_gradient=False,
    ),
    "info_nce": _create_info_nce_spec(symmetric=False),
    "info_nce, symmetric": _create_info_nce_spec(symmetric=True),
    "dice of a softmax": ExtendedLossSpec(
        lambda x, labels: jaxloss.dice(jax.nn.softmax(x.astype(jnp.float32)), labels),
        sample_reals,
        sample_labels,
        formulations={
            "default": _compute_optax_dice,
            "two sums": lambda x, y: _compute_dice(jax.nn.softmax(x), jax.nn.one_hot(y, x.shape[-1])),
        },
        torch_loss=lambda torch, x, y, mask: _compute_dice(
            x.softmax(-1), torch.nn.functional.one_hot(y, x.shape[-1])
        ).mean(),
        has_class_axis=True,
    ),
    "ctc": ExtendedLossSpec(
        **vars(create_ctc_spec(lambda frame_count: frame_count // FRAMES_PER_LABEL)),
        torch_loss=lambda torch, x, *tensors, mask: torch.nn.functional.ctc_loss(
            x.log_softmax(-1).transpose(0, 1), *tensors, reduction="none"
        ).mean(),
    ),
}
