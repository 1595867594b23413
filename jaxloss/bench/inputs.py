"""Random inputs for the benchmarked losses."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator


class InputConfig(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    feature_count: int
    class_axis: int = -1

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(np.delete(self.shape, self.class_axis))


class Inputs(NamedTuple):
    primals: Any  # the leading arguments of the loss, which are differentiated
    constants: Any
    mask: Array | None


class LinearOperands(NamedTuple):
    hidden: Array
    kernel: Array


def is_linear_operands(argument: object) -> bool:
    return isinstance(argument, LinearOperands)


def materialize_logits(arguments: Any) -> list[Any]:
    """Flatten `arguments`, replacing `LinearOperands` with logits. `torch.compile` can trace this."""
    if is_linear_operands(arguments):
        return [arguments.hidden @ arguments.kernel]
    if isinstance(arguments, tuple):
        return [array for argument in arguments for array in materialize_logits(argument)]
    return [arguments]


def sample_normal(rng: Generator, *shape: int, scale: float = 2.0) -> Array:
    if jax.default_backend() == "cpu":
        return jnp.asarray(scale * rng.standard_normal(shape, np.float32))
    return scale * jax.random.normal(jax.random.key(rng.integers(2**31)), shape)


def sample_reals(rng: Generator, config: InputConfig) -> Array:
    return sample_normal(rng, *config.shape).astype(config.dtype)


def sample_linear_operands(rng: Generator, config: InputConfig) -> LinearOperands:
    hidden = sample_normal(rng, *config.batch_shape, config.feature_count)
    kernel = sample_normal(rng, config.feature_count, config.shape[-1], scale=config.feature_count**-0.5)
    return LinearOperands(hidden.astype(config.dtype), kernel.astype(config.dtype))


def sample_labels(rng: Generator, config: InputConfig) -> Array:
    return jnp.asarray(rng.integers(0, config.shape[config.class_axis], config.batch_shape), jnp.int32)


def sample_distributions(rng: Generator, config: InputConfig) -> Array:
    return jax.nn.softmax(sample_normal(rng, *config.shape), config.class_axis)


def sample_transcripts(rng: Generator, config: InputConfig, label_count: int) -> tuple[Array, ...]:
    """Return the labels, frame lengths and label lengths. Lengths are 70% to 100% of the maximum."""
    sequence_count, frame_count, class_count = config.shape
    labels = rng.integers(1, class_count, (sequence_count, label_count))
    fractions = rng.uniform(0.7, 1, sequence_count)
    lengths = ((fractions / fractions.max() * size).round() for size in (frame_count, label_count))
    return tuple(jnp.asarray(array, jnp.int32) for array in (labels, *lengths))


def sample_binary_targets(rng: Generator, config: InputConfig, negative_label: int = 0) -> Array:
    return jnp.asarray(np.where(rng.random(config.shape) < 0.5, negative_label, 1), config.dtype)
