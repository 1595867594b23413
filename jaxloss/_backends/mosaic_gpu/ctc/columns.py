"""Read and update the symbols' columns of [..., frames, classes] in operations that XLA fuses on a GPU."""

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._jax import indexing


def gather_symbols(matrices: Array, symbols: Array) -> Array:
    return indexing.gather_along_axis(matrices, symbols[..., None, :], -1)


def add_to_symbols(symbols: Array, matrices: Array, values: Array) -> Array:
    """`scatter_add_columns` as a matmul and a gather. A scatter would materialize `matrices` in float32."""
    class_count, symbol_count = matrices.shape[-1], symbols.shape[-1]

    def sum_by_class(classes: Array) -> Array:
        is_match = symbols[..., :, None] == classes[..., None, :]
        return jnp.matmul(values, is_match.astype(values.dtype), precision=lax.Precision.HIGHEST)

    classes = lax.broadcasted_iota(jnp.int32, (*symbols.shape[:-1], class_count), symbols.ndim - 1)
    if class_count <= symbol_count:
        return matrices + sum_by_class(classes)
    # Equal symbols have equal sums, so any one's column will do. A class with no symbol gathers 0.
    columns = lax.broadcasted_iota(jnp.int32, symbols.shape, symbols.ndim - 1)
    class_columns = indexing.scatter_along_axis(jnp.full_like(classes, -1), symbols, columns, -1)
    return matrices + gather_symbols(sum_by_class(symbols), class_columns)
