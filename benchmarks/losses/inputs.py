"""Random inputs, in addition to those of `jaxloss.bench.inputs`."""

import jax
import jax.numpy as jnp
from jax import Array
from numpy.random import Generator

from jaxloss.bench.inputs import (
    InputConfig,
    sample_binary_targets,
    sample_labels,
    sample_reals,
)


def sample_nothing(rng: Generator, config: InputConfig) -> tuple[()]:
    return ()


def sample_real_arrays(count: int, rng: Generator, config: InputConfig) -> tuple[Array, ...]:
    return tuple(sample_reals(rng, config) for _ in range(count))


def sample_labels_with_outlier(rng: Generator, config: InputConfig) -> Array:
    return sample_labels(rng, config).at[config.shape[0] // 2].set(0)


def sample_logits_with_outlier(rng: Generator, config: InputConfig) -> Array:
    """With `sample_labels_with_outlier`, one row has a loss of about 100."""
    return sample_reals(rng, config).at[config.shape[0] // 2, 0].set(-100)


def sample_one_hot(rng: Generator, config: InputConfig) -> Array:
    return jax.nn.one_hot(sample_labels(rng, config), config.shape[-1], dtype=config.dtype)


def sample_probabilities(rng: Generator, config: InputConfig) -> Array:
    return jnp.asarray(rng.uniform(0.01, 0.99, config.shape), jnp.float32)


def sample_signs(rng: Generator, config: InputConfig) -> Array:
    return sample_binary_targets(rng, config, negative_label=-1)


def sample_counts(rng: Generator, config: InputConfig) -> Array:
    return jnp.asarray(rng.poisson(rng.exponential(5, config.shape)), config.dtype)
