"""The losses of the packaged benchmark. The repository's `benchmarks/losses/` has all the others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from numpy.random import Generator

import jaxloss
from jaxloss.bench import inputs


@dataclass(frozen=True)
class LossSpec:
    function: Callable[..., Any]  # receives `LinearOperands` as two arrays
    sample_primals: Callable[[Generator, inputs.InputConfig], Any]
    sample_constants: Callable[[Generator, inputs.InputConfig], Any]
    formulations: dict[str, Callable[..., Array]]
    """Unreduced baselines in optax or JAX, on materialized logits. The first is the float64 reference."""
    has_class_axis: bool = False
    has_continuous_gradient: bool = True
    has_independent_rows: bool = True
    reduction: Literal["mean", "sum"] = "mean"


def compute_one_hot_cross_entropy(logits: Array, labels: Array, axis: int = -1) -> Array:
    targets = jax.nn.one_hot(labels, logits.shape[axis], dtype=logits.dtype, axis=axis)
    return optax.softmax_cross_entropy(logits, targets, axis=axis)


def _compute_optax_ctc(x: Array, labels: Array, lengths: Array, label_lengths: Array) -> Array:
    def get_padding_mask(array: Array, lengths: Array) -> Array:
        return (jnp.arange(array.shape[1]) >= lengths[:, None]).astype(x.dtype)

    return optax.ctc_loss(x, get_padding_mask(x, lengths), labels, get_padding_mask(labels, label_lengths))


def create_ctc_spec(get_label_count: Callable[[int], int]) -> LossSpec:
    """`get_label_count` receives the number of frames."""
    return LossSpec(
        lambda x, labels, lengths, label_lengths, **keywords: jaxloss.ctc(
            x, labels, lengths=lengths, label_lengths=label_lengths, **keywords
        ),
        inputs.sample_reals,
        lambda rng, config: inputs.sample_transcripts(rng, config, get_label_count(config.shape[1])),
        {"default": _compute_optax_ctc},
        has_class_axis=True,
    )


_SOFTMAX = LossSpec(
    jaxloss.softmax_cross_entropy,
    inputs.sample_reals,
    inputs.sample_labels,
    {
        "integer labels": optax.softmax_cross_entropy_with_integer_labels,
        "one_hot": compute_one_hot_cross_entropy,
    },
    has_class_axis=True,
)
LOSS_SPECS = {
    "softmax_cross_entropy": _SOFTMAX,
    "linear_cross_entropy": replace(
        _SOFTMAX, function=jaxloss.linear_cross_entropy, sample_primals=inputs.sample_linear_operands
    ),
    "sigmoid_cross_entropy": LossSpec(
        jaxloss.sigmoid_cross_entropy,
        inputs.sample_reals,
        inputs.sample_binary_targets,
        {"default": optax.sigmoid_binary_cross_entropy},
    ),
    "mse": LossSpec(jaxloss.mse, inputs.sample_reals, inputs.sample_reals, {"default": optax.squared_error}),
    "huber": LossSpec(jaxloss.huber, inputs.sample_reals, inputs.sample_reals, {"default": optax.huber_loss}),
}
