"""The linear kernel's epilogue: from a tile of logits in float32 accumulators, to exponentials and sums."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu import elementary, hardware
from jaxloss._backends.mosaic_gpu.linear.interface import KernelInputs, KernelResults, KernelSpec, TokenInputs
from jaxloss._backends.mosaic_gpu.linear.tiling import OUTPUT_BUFFER_COUNT

_MAX_FLOAT = float(np.finfo(np.float32).max)
_ARGMAX_WIDTH = 8


class TokenValues(NamedTuple):
    """`TokenInputs`, with their divisions done."""

    label: Array
    shift: Array
    rate: Array
    """log2(e) / temperature."""
    softcap: elementary.Softcap | None


def precompute_token_values(tokens: TokenInputs) -> TokenValues:
    label, shift, temperature, softcap = tokens
    rate = jnp.full_like(shift, elementary.LOG2_E) / (1 if temperature is None else temperature)
    return TokenValues(label, shift, rate, None if softcap is None else elementary.create_softcap(softcap))


class _Part(NamedTuple):
    """Some columns of a tile. They are all in range, or else all past the last class."""

    first_class: Array
    logits: Array


@dataclass(frozen=True)
class Epilogue:
    """`inputs` has `TokenValues`. It and `results` hold references to device memory."""

    spec: KernelSpec
    class_count: int
    inputs: KernelInputs
    results: KernelResults
    buffers: Any
    """Shared memory for each consumer's exponentials."""

    def start_tile(self, first_token: Array, class_tile: Array) -> Callable[[Array], None]:
        """A `CreateEpilogue`."""
        (row_count, width), tile_width = self.spec.part_shape, self.spec.config.tile_class_count
        rows, first_class = pl.ds(first_token, row_count), class_tile * tile_width
        tokens = jax.tree.map(partial(_load_vector, rows, 1), self.inputs.tokens)
        starts = range(0, tile_width, width)
        biases = [
            jax.tree.map(partial(_load_vector, pl.ds(first_class + start, width), 0), self.inputs.bias)
            for start in starts
        ]

        def finish_tile(logits: Array) -> None:
            parts = [
                _Part(first_class + start, _add_bias(logits[:, start : start + width], bias))
                for start, bias in zip(starts, biases, strict=True)
            ]
            self._store_maxima((class_tile, rows), parts)
            sums = jnp.zeros_like(tokens.shift)
            for index, part in enumerate(parts):
                # The branch also keeps ptxas from computing every part before it stores one, which spills.
                add_part = partial(self._add_part, tokens, rows, part, index % OUTPUT_BUFFER_COUNT)
                sums = lax.cond(part.first_class < self.class_count, add_part, lambda sums: sums, sums)
                if self.results.exp is not None:
                    # A skipped part commits an empty group, since the wait for a buffer counts the groups.
                    plgpu.commit_smem_to_gmem_group()
            self.results.sums[class_tile, rows] = sums

        return finish_tile

    def _store_maxima(self, window: tuple, parts: list[_Part]) -> None:
        def compute_maxima(part: _Part) -> Array:
            padding = jnp.where(part.first_class < self.class_count, np.float32(0), np.float32(-np.inf))
            return part.logits.max(1) + padding

        maxima = reduce(jnp.maximum, map(compute_maxima, parts))
        self.results.maxima[window] = maxima
        if self.results.argmaxima is not None:
            self.results.argmaxima[window] = parts[0].first_class + _find_first_equal(parts, maxima)

    def _add_part(self, tokens: TokenValues, rows: Any, part: _Part, buffer_index: int, sums: Array) -> Array:
        """Add its exponentials to `sums`, and start to store them."""
        shape, tokens = part.logits.shape, tokens._replace(label=tokens.label - part.first_class)
        label, shift, rate, softcap = jax.tree.map(
            lambda array: lax.broadcast_in_dim(array, shape, (0,)), tokens
        )
        # The shift takes the logits' own instructions, so that a logit equal to it has the exponent 0.
        (values, derivative), (shift, _) = _bound_logits(part.logits, softcap), _bound_logits(shift, softcap)
        exp = jnp.where(_get_columns(shape) == label, np.float32(0), hardware.exp2((values - shift) * rate))
        if self.results.exp is not None:
            buffer = self.buffers.at[lax.axis_index("warpgroup"), buffer_index]
            plgpu.wait_smem_to_gmem(OUTPUT_BUFFER_COUNT - 1, wait_read_only=True)
            buffer[...] = (exp if derivative is None else exp * derivative).astype(buffer.dtype)
            plgpu.commit_smem()
            window = self.results.exp.at[rows, pl.ds(part.first_class, shape[1])]
            plgpu.copy_smem_to_gmem(buffer, window, commit_group=False)
        return sums + exp.sum(1)


def _add_bias(logits: Array, bias: Array | None) -> Array:
    return logits if bias is None else logits + lax.broadcast_in_dim(bias, logits.shape, (1,))


def _find_first_equal(parts: list[_Part], targets: Array) -> Array:
    """The column in each row of the tile. An index for every element would not fit in the registers."""
    shape, width = (len(targets), _ARGMAX_WIDTH), parts[0].logits.shape[1]
    targets, starts = (
        lax.broadcast_in_dim(targets, shape, (0,)),
        jnp.full(shape, len(parts) * width, np.int32),
    )
    for start in reversed(range(0, len(parts) * width, _ARGMAX_WIDTH)):
        logits = parts[start // width].logits[:, start % width : start % width + _ARGMAX_WIDTH]
        starts = jnp.where(logits == targets, np.int32(start), starts)
    return (starts + _get_columns(shape)).min(1)


def _get_columns(shape: tuple[int, ...]) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=plgpu.Layout.WGMMA)


def _load_vector(window: Any, reduced_axis: int, ref: Any) -> Array:
    return plgpu.load(ref.at[window], layout=plgpu.Layout.WGMMA.reduce(reduced_axis), optimized=False)


def _bound_logits(logits: Array, softcap: elementary.Softcap | None) -> tuple[Array, Array | None]:
    """The logits, capped or else with no +inf, and the soft cap's derivative."""
    return (
        (jnp.minimum(logits, _MAX_FLOAT), None)
        if softcap is None
        else elementary.apply_softcap(logits, softcap)
    )
