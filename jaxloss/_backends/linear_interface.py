"""The interface of a linear backend, which maps a chunk of tokens to outputs and the logits' gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.interface import Cotangents, Outputs, RowOp, Selectable
from jaxloss._jax.sharding import ShardInfo
from jaxloss._numerics.dtypes import get_compute_dtype

_CHUNK_MULTIPLE = 1024


class LinearOperands(NamedTuple):
    """The operands of `hidden @ kernel + bias`, or one value for each of them."""

    hidden: Any
    kernel: Any
    bias: Any = None


class MatmulConfig(NamedTuple):
    is_tied: bool
    """Whether the kernel is stored as [classes, features]."""
    precision: lax.PrecisionLike

    @property
    def class_axis(self) -> int:
        return -2 if self.is_tied else -1


class LinearCall(NamedTuple):
    """A `RowCall` on one device's shard, whose logits are not computed yet. Tokens are on one axis."""

    class_axis: ClassAxis
    layers: tuple[LinearOperands, ...]
    configs: tuple[MatmulConfig, ...]
    data: dict[str, Array]
    """Each array is [tokens, width], or [1, width] if every token has the same."""
    mask: Array | None
    outputs: tuple[str, ...]
    cotangents: Cotangents
    needs_grad: tuple[LinearOperands, ...]
    shard: ShardInfo
    class_count: int
    """On this shard, without the padding for `LinearBackend.alignment`."""
    class_mask: Array | None = None
    """[1, classes]: False at each class that is only padding."""


class Alignment(NamedTuple):
    """The chunk loop pads each size to a multiple of these, with zeros."""

    token_count: int = 1
    feature_count: int = 1
    class_count: int = 1


class LogitsGradient(NamedTuple):
    """The gradient for a chunk's logits is `values * row_scale`. It is 0 at a masked token or class."""

    values: Array
    row_scale: Array | None = None


type EvaluateChunk = Callable[[LinearCall], tuple[Outputs, tuple[LogitsGradient | None, ...]]]
"""Gives the outputs, which are 0 for a masked token, and the gradient of each layer that needs one."""


class LinearBackend(Selectable, ABC):
    """The first matmul and the row op. The chunk loop around it does the two matmuls for the gradients."""

    alignment = Alignment()
    masked_fractions: tuple[float, ...] = (1 / 4, 1 / 2, 3 / 4)
    """Of a single chunk, at which it is also compiled so that it can skip masked tokens."""

    @property
    def is_differentiable(self) -> bool:
        return False

    @abstractmethod
    def get_chunk_size(self, call: LinearCall) -> int:
        """The most tokens that one chunk should have."""

    @abstractmethod
    def create_chunk_evaluator(self, op: RowOp, call: LinearCall) -> EvaluateChunk:
        """It is called before the loop, so it can prepare the kernels once."""


def round_chunk_size(token_count: int) -> int:
    """For a GPU: enough tokens that the matmuls run at full speed, and adding to a gradient is cheap."""
    return max(1, token_count // _CHUNK_MULTIPLE) * _CHUNK_MULTIPLE


def get_dlogits_dtype(layer: LinearOperands) -> Any:
    """What the logits' gradient is rounded to for its matmuls. In float16 it would underflow."""
    is_bfloat16 = layer.hidden.dtype == layer.kernel.dtype == jnp.bfloat16
    return jnp.bfloat16 if is_bfloat16 else get_compute_dtype(layer[:2])
