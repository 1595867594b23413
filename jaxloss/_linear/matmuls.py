"""The three matmuls of a linear layer: for its logits, and for the gradients of its two operands."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.linear_interface import LinearOperands, LogitsGradient, MatmulConfig, get_dlogits_dtype
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.masking import apply_mask

_FEATURE_BLOCK_SIZE = 256  # With fewer features, a matmul on a CPU runs below full speed.


def compute_logits(config: MatmulConfig, layer: LinearOperands) -> Array:
    logits = _multiply(config, "th,vh->tv" if config.is_tied else "th,hv->tv", layer.hidden, layer.kernel)
    return logits if layer.bias is None else logits + layer.bias.astype(logits.dtype)[None]


def compute_gradients(
    config: MatmulConfig, layer: LinearOperands, dlogits: LogitsGradient | None, needs_grad: LinearOperands
) -> LinearOperands:
    """In float32 or wider. The kernel's is left as its two factors, for `accumulate_kernel_gradient`."""
    if dlogits is None:
        return LinearOperands(None, None, None)
    (values, row_scale), dtype = dlogits, get_compute_dtype(layer[:2])
    rounded, subscripts = (
        values.astype(get_dlogits_dtype(layer)),
        "tv,vh->th" if config.is_tied else "tv,hv->th",
    )

    def scale_rows(array: Array, result_dtype: Any = dtype) -> Array:
        return array if row_scale is None else (array * row_scale).astype(result_dtype)

    return LinearOperands(
        scale_rows(_multiply(config, subscripts, rounded, layer.kernel)) if needs_grad.hidden else None,
        (scale_rows(layer.hidden, rounded.dtype), rounded) if needs_grad.kernel else None,
        scale_rows(values).sum(0, dtype=dtype) if needs_grad.bias else None,
    )


def multiply_factors(config: MatmulConfig, hidden: Array, dlogits: Array, result_dtype: Any = None) -> Array:
    """hiddenᵀ · dlogits, in the kernel's layout."""
    if config.is_tied:
        return _multiply(config, "tv,th->vh", dlogits, hidden, result_dtype)
    return _multiply(config, "th,tv->hv", hidden, dlogits, result_dtype)


def accumulate_kernel_gradient(
    config: MatmulConfig, total: Array, hidden: Array, dlogits: Array, is_cpu: bool
) -> Array:
    """`total` plus hiddenᵀ · dlogits. A CPU would materialize the whole product, so it takes blocks."""
    feature_count, axis = hidden.shape[1], int(config.is_tied)
    if not is_cpu or (block_count := -(-feature_count // _FEATURE_BLOCK_SIZE)) < 2:
        return total + multiply_factors(config, hidden, dlogits)
    size = -(-feature_count // block_count)

    def add_block(index: Array, total: Array) -> Array:
        # The last block is moved back to fit, and leaves out what the one before it has added.
        start = jnp.minimum(index * size, feature_count - size)
        is_new = start + jnp.arange(size, dtype=start.dtype) >= index * size
        features = apply_mask(is_new[None], lax.dynamic_slice_in_dim(hidden, start, size, 1))
        product = multiply_factors(config, features, dlogits)
        block = lax.dynamic_slice_in_dim(total, start, size, axis) + product
        return lax.dynamic_update_slice_in_dim(total, block, start, axis)

    return lax.fori_loop(0, block_count, add_block, total)


def _multiply(
    config: MatmulConfig, subscripts: str, left: Array, right: Array, result_dtype: Any = None
) -> Array:
    dtype = get_compute_dtype(left, right)
    if left.dtype != right.dtype:
        left, right = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(
        subscripts, left, right, precision=config.precision, preferred_element_type=result_dtype or dtype
    )
