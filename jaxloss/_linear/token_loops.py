"""Loops over chunks of tokens. Each collects the per-token results and accumulates the shared ones."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax import compat

type EvaluateChunk = Callable[[Any, Array], tuple[Any, Any]]
"""From a pytree of [tokens, width] arrays and their mask to (per-token results, terms to accumulate)."""
type Accumulate = Callable[[Any, Any], Any]
"""From the totals so far, or None, and a chunk's terms, to the new totals."""

_TAIL_DIVISOR = 4  # The last unmasked tokens go in chunks this many times smaller.
_MIN_TAIL_SIZE = 32
_SIZE_MULTIPLE = 128


def evaluate_single_chunk(
    fractions: Sequence[float],
    evaluate: EvaluateChunk,
    accumulate: Accumulate,
    chunk_size: int,
    per_token: Any,
    mask: Array | None,
) -> tuple[Any, Any]:
    """With no totals to zero or add to. Unmasked tokens take the first of `fractions` that holds them."""
    evaluate_totals = partial(_evaluate_totals, evaluate, accumulate)
    if mask is None:
        return evaluate_totals(*compat.cast_to_varying((per_token, jnp.ones((chunk_size, 1), bool))))
    rounded_sizes = {
        math.ceil(fraction * chunk_size / _SIZE_MULTIPLE) * _SIZE_MULTIPLE for fraction in fractions
    }
    sizes = sorted(size for size in rounded_sizes if size < chunk_size)
    order = _list_unmasked_tokens(mask)

    def run_chunk(size: int) -> tuple[Any, Any]:
        results, totals = evaluate_totals(*_gather_chunk(per_token, order[:size]))
        zeros = jax.tree.map(lambda array: _create_token_zeros(chunk_size, jax.typeof(array)), results)
        return _scatter_results(zeros, results, order[:size]), totals

    count = mask.sum(dtype=jnp.int32)
    branch = sum((count > size).astype(jnp.int32) for size in sizes)
    return lax.switch(branch, [partial(run_chunk, size) for size in (*sizes, chunk_size)])


def loop_over_contiguous_chunks(
    evaluate: EvaluateChunk, accumulate: Accumulate, chunk_size: int, per_token: Any, mask: Array | None
) -> tuple[Any, Any]:
    """Visit every token, in slices. There must be no `mask`, and no fewer tokens than `chunk_size`."""
    token_count, evaluate = _count_tokens(per_token), jax.jit(evaluate)
    chunk_count = -(-token_count // chunk_size)

    def run_chunk(step: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        # The last chunk is moved back to fit, and masks the overlap, which the next step overwrites.
        first_token = jnp.int32(chunk_count - 1 - step) * chunk_size
        start = jnp.minimum(first_token, token_count - chunk_size)
        chunk = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, chunk_size), per_token)
        is_new = start + jnp.arange(chunk_size, dtype=jnp.int32) >= first_token
        results, terms = evaluate(*compat.cast_to_varying((chunk, is_new[:, None])))
        write_results = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write_results, carry[0], results), accumulate(carry[1], terms)

    carry = _create_carry(partial(_evaluate_totals, evaluate, accumulate), chunk_size, per_token)
    return lax.fori_loop(0, chunk_count, run_chunk, carry)


def loop_over_unmasked_chunks(
    evaluate: EvaluateChunk, accumulate: Accumulate, chunk_size: int, per_token: Any, mask: Array | None
) -> tuple[Any, Any]:
    """Visit only the unmasked tokens. JAX cannot transpose this loop, nor XLA partition its tokens."""
    token_count, evaluate = _count_tokens(per_token), jax.jit(evaluate)
    order = None if mask is None else _list_unmasked_tokens(mask)

    def run_chunk(size: int, start: Any, index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        indices = jnp.int32(start + index * size) + jnp.arange(size, dtype=jnp.int32)
        if order is not None:
            indices = jnp.where(
                indices < token_count, order.at[indices].get(mode="clip"), token_count
            ).astype(jnp.int32)
        results, terms = evaluate(*_gather_chunk(per_token, indices))
        return _scatter_results(carry[0], results, indices), accumulate(carry[1], terms)

    carry = _create_carry(partial(_evaluate_totals, evaluate, accumulate), chunk_size, per_token)
    if token_count == 0:
        return carry
    count, tail_size = token_count if mask is None else mask.sum(dtype=jnp.int32), chunk_size // _TAIL_DIVISOR
    if mask is None or tail_size < _MIN_TAIL_SIZE:
        return lax.fori_loop(0, -(-count // chunk_size), partial(run_chunk, chunk_size, 0), carry)
    full_count = (count + tail_size - 1) // chunk_size
    carry = lax.fori_loop(0, full_count, partial(run_chunk, chunk_size, 0), carry)
    tail_start = full_count * chunk_size
    return lax.fori_loop(
        0, -((tail_start - count) // tail_size), partial(run_chunk, tail_size, tail_start), carry
    )


def scan_over_strided_chunks(
    evaluate: EvaluateChunk, accumulate: Accumulate, chunk_size: int, per_token: Any, mask: Array | None
) -> tuple[Any, Any]:
    """Visit every token, in a loop that JAX can differentiate and XLA can partition."""
    token_count = _count_tokens(per_token)
    chunk_count = (token_count + chunk_size - 1) // chunk_size
    evaluate_totals = partial(_evaluate_totals, jax.jit(evaluate), accumulate)

    def split_tokens(array: Array) -> Array:
        # Every chunk takes tokens from all along the axis, so it stays sharded as they are.
        padding = [(0, chunk_size * chunk_count - token_count, 0), (0, 0, 0)]
        padded = lax.pad(array, jnp.zeros((), array.dtype), padding)
        return padded.reshape(chunk_size, chunk_count, array.shape[1]).swapaxes(0, 1)

    def run_chunk(totals: Any, chunk: tuple[Any, Array]) -> tuple[Any, Any]:
        results, chunk_totals = jax.checkpoint(evaluate_totals)(*chunk)
        return jax.tree.map(jnp.add, totals, chunk_totals), results

    def merge_tokens(results: Array) -> Array:
        merged = results.swapaxes(0, 1).reshape(chunk_size * chunk_count, results.shape[2])
        return lax.slice_in_dim(merged, 0, token_count)

    mask = jnp.ones((token_count, 1), bool) if mask is None else mask
    chunks = jax.tree.map(split_tokens, compat.cast_to_varying((per_token, mask)))
    totals, results = lax.scan(run_chunk, _create_carry(evaluate_totals, chunk_size, per_token)[1], chunks)
    return jax.tree.map(merge_tokens, results), totals


def _count_tokens(per_token: Any) -> int:
    return jax.tree.leaves(per_token)[0].shape[0]


def _list_unmasked_tokens(mask: Array) -> Array:
    """Their indices, and then the token count as padding."""
    return jnp.nonzero(mask[:, 0], size=mask.shape[0], fill_value=mask.shape[0])[0]


def _gather_chunk(per_token: Any, indices: Array) -> tuple[Any, Array]:
    """The chunk and its mask. An index past the end reads zeros, and is masked."""
    chunk = jax.tree.map(lambda array: array.at[indices].get(mode="fill", fill_value=0), per_token)
    mask = (indices < _count_tokens(per_token))[:, None]
    return compat.cast_to_varying((chunk, mask), compat.get_varying_axes((indices, per_token)))


def _scatter_results(outputs: Any, results: Any, indices: Array) -> Any:
    def scatter_values(output: Array, values: Array) -> Array:
        return output.at[indices].set(values, mode="drop", indices_are_sorted=True)

    return jax.tree.map(scatter_values, outputs, results)


def _create_token_zeros(token_count: int, aval: Any) -> Array:
    return compat.create_zeros_like_aval(aval, (token_count, aval.shape[1]))


def _evaluate_totals(
    evaluate: EvaluateChunk, accumulate: Accumulate, chunk: Any, mask: Array
) -> tuple[Any, Any]:
    results, terms = evaluate(chunk, mask)
    return results, accumulate(None, terms)


def _create_carry(evaluate_totals: EvaluateChunk, chunk_size: int, per_token: Any) -> tuple[Any, Any]:
    """Zeros for the results and the totals. The chunk's function is jitted, so the loop reuses this trace."""
    token_count = _count_tokens(per_token)
    chunk = jax.tree.map(lambda array: jnp.zeros((chunk_size, array.shape[1]), array.dtype), per_token)
    args = compat.cast_to_varying(
        (chunk, jnp.zeros((chunk_size, 1), bool)), compat.get_varying_axes(per_token)
    )
    jaxpr, shapes = jax.make_jaxpr(evaluate_totals, return_shape=True)(*args)
    results, totals = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.out_avals)
    return (
        jax.tree.map(partial(_create_token_zeros, token_count), results),
        jax.tree.map(lambda aval: compat.create_zeros_like_aval(aval, aval.shape), totals),
    )
