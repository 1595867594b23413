"""The chunk loop: a linear backend on one chunk of tokens at a time, and the matmuls for the gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.interface import Cotangents, Outputs, RowOp
from jaxloss._backends.linear_interface import LinearBackend, LinearCall, LinearOperands, MatmulConfig
from jaxloss._jax import compat
from jaxloss._linear import matmuls, padding, token_loops
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.optionals import sum_optional
from jaxloss._ops.row_sharding import is_uniform

type _Chunk = tuple[list[Array], dict[str, Array], Cotangents]
"""Each layer's hidden states, and the data and cotangents that differ between tokens."""


def evaluate_in_chunks(
    backend: LinearBackend, op: RowOp, unpadded_call: LinearCall, requested_chunk_size: int | None
) -> tuple[Outputs, tuple[LinearOperands, ...]]:
    """The outputs, which are 0 for a masked token, and this shard's part of each needed gradient."""
    call = padding.pad_layers(unpadded_call, backend.alignment)
    call = _upcast_layers(call) if backend.is_differentiable else call
    dtype, chunk_size = (
        get_compute_dtype(call.layers[0][:2]),
        _get_chunk_size(backend, call, requested_chunk_size),
    )
    loop, evaluate_backend = _select_loop(backend, call, chunk_size), backend.create_chunk_evaluator(op, call)
    uniform_data = {name: array for name, array in call.data.items() if is_uniform(array)}

    def evaluate_chunk(chunk: _Chunk, mask: Array) -> tuple[Any, Any]:
        token_count = mask.shape[0]
        (hidden_states, data, cotangents), mask = jax.tree.map(
            lambda array: padding.pad_to_multiples(array, backend.alignment.token_count, 1), (chunk, mask)
        )
        if loop is token_loops.scan_over_strided_chunks:
            hidden_states = [apply_mask(mask, hidden) for hidden in hidden_states]
        layers = tuple(
            layer._replace(hidden=hidden) for layer, hidden in zip(call.layers, hidden_states, strict=True)
        )
        cotangents = {
            name: mask.astype(dtype) if value is None else value for name, value in cotangents.items()
        }
        outputs, dlogits = evaluate_backend(
            call._replace(layers=layers, data=data | uniform_data, mask=mask, cotangents=cotangents)
        )
        gradients = list(map(matmuls.compute_gradients, call.configs, layers, dlogits, call.needs_grad))
        results = jax.tree.map(
            lambda array: array[:token_count], (outputs, [layer.hidden for layer in gradients])
        )
        return results, [layer[1:] for layer in gradients]

    is_single = loop is token_loops.evaluate_single_chunk
    run_loop = partial(loop, backend.masked_fractions) if is_single else loop
    is_final = is_single and not _sums_across_devices(call)
    accumulate_layer = partial(_accumulate_layer, is_final, call.shard.platform == "cpu")

    def accumulate_layers(totals: list | None, terms: list) -> list:
        return list(map(accumulate_layer, call.configs, totals or [(None, None)] * len(terms), terms))

    data = {name: array for name, array in call.data.items() if name not in uniform_data}
    per_token = [layer.hidden for layer in call.layers], data, call.cotangents
    per_token = compat.cast_to_varying(per_token, compat.get_varying_axes((call.data, call.mask)))
    (outputs, dhidden), totals = run_loop(evaluate_chunk, accumulate_layers, chunk_size, per_token, call.mask)
    gradients = tuple(LinearOperands(hidden, *shared) for hidden, shared in zip(dhidden, totals, strict=True))
    gradients = padding.slice_like(gradients, unpadded_call.layers)
    return outputs, jax.tree.map(lambda array: array.astype(get_compute_dtype(array)), gradients)


def _upcast_layers(call: LinearCall) -> LinearCall:
    """So that the gradients of these gradients accumulate in float32, and on each device alone."""
    layers = jax.tree.map(lambda array: array.astype(get_compute_dtype(call.layers[0][:2])), call.layers)
    axes = compat.get_varying_axes((layers, call.data, call.mask))
    return call._replace(
        layers=tuple(
            LinearOperands(layer.hidden, *compat.cast_to_varying(layer[1:], axes)) for layer in layers
        )
    )


def _accumulate_layer(
    is_final: bool, is_cpu: bool, config: MatmulConfig, totals: tuple, terms: tuple
) -> tuple:
    """If nothing is added to a bfloat16 kernel's gradient later, its matmul rounds it."""
    (kernel, bias), (factors, bias_term) = totals, terms
    if factors is not None and kernel is None:
        is_rounded = is_final and factors[1].dtype == jnp.bfloat16
        kernel = matmuls.multiply_factors(
            config, factors[0], factors[1], jnp.bfloat16 if is_rounded else None
        )
    elif factors is not None:
        kernel = matmuls.accumulate_kernel_gradient(config, kernel, factors[0], factors[1], is_cpu)
    return kernel, sum_optional(bias, bias_term)


def _sums_across_devices(call: LinearCall) -> bool:
    """Whether other devices have other tokens."""
    axes = compat.get_varying_axes((call.layers, call.data, call.mask)).union(*call.shard.axes.values())
    return bool(axes - set(call.class_axis.mesh_axes))


def _select_loop(backend: LinearBackend, call: LinearCall, chunk_size: int) -> Callable[..., tuple[Any, Any]]:
    shard, token_count = call.shard, call.layers[0].hidden.shape[0]
    if backend.is_differentiable or (shard.device_count > 1 and not shard.is_manual):
        return token_loops.scan_over_strided_chunks
    if shard.platform == "cpu" or not isinstance(token_count, int) or token_count == 0:
        return token_loops.loop_over_unmasked_chunks
    # With a mask a single chunk is compiled at several sizes, which is worth it only to save an accumulator.
    if chunk_size == token_count and (call.mask is None or any(flags.kernel for flags in call.needs_grad)):
        return token_loops.evaluate_single_chunk
    return (
        token_loops.loop_over_contiguous_chunks
        if call.mask is None
        else token_loops.loop_over_unmasked_chunks
    )


def _get_chunk_size(backend: LinearBackend, call: LinearCall, requested_size: int | None) -> int:
    """The chunks are as equal as their alignment allows."""
    token_count, max_size = call.layers[0].hidden.shape[0], requested_size or backend.get_chunk_size(call)
    if not isinstance(token_count, int):
        return min(max_size, 4096)
    multiple = requested_size or (8 if call.shard.platform == "cpu" else 128)
    even_size = -(-token_count // max(1, -(-token_count // max(1, max_size))))
    return max(1, min(-(-even_size // multiple) * multiple, token_count))
