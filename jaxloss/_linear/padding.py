"""Pad a linear call to its backend's alignment, and remove that padding from the results."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.linear_interface import Alignment, LinearCall, LinearOperands, MatmulConfig
from jaxloss._numerics.barriers import add_barrier
from jaxloss._numerics.masking import apply_mask


def pad_layers(call: LinearCall, alignment: Alignment) -> LinearCall:
    """Pad the features and the classes. `class_mask` also covers XLA's padding of an uneven shard."""
    layers, class_mask = call.layers, None
    if "class" in call.shard.unpadded_sizes:
        class_mask = call.shard.get_padding_mask("class", call.class_count)[None]
        # A NaN in a kernel's padding would reach the gradient for the hidden states.
        layers = tuple(
            layer._replace(kernel=apply_mask(class_mask.T if config.is_tied else class_mask, layer.kernel))
            for layer, config in zip(layers, call.configs, strict=True)
        )
    if call.class_count % alignment.class_count:
        class_mask = jnp.ones((1, call.class_count), bool) if class_mask is None else class_mask
        class_mask = pad_to_multiples(class_mask, 1, alignment.class_count)

    def pad_layer(layer: LinearOperands, config: MatmulConfig) -> LinearOperands:
        kernel_multiples = alignment.feature_count, alignment.class_count
        return LinearOperands(
            pad_to_multiples(layer.hidden, 1, alignment.feature_count),
            pad_to_multiples(layer.kernel, *kernel_multiples[:: -1 if config.is_tied else 1]),
            None if layer.bias is None else pad_to_multiples(layer.bias, alignment.class_count),
        )

    return call._replace(layers=tuple(map(pad_layer, layers, call.configs)), class_mask=class_mask)


def pad_to_multiples(array: Array, *multiples: int) -> Array:
    """With zeros, at the end of each axis."""
    padding = [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)]
    return jnp.pad(array, padding) if any(size != 0 for _, size in padding) else array


def slice_like(padded: Any, template: Any) -> Any:
    """Each array of `padded`, which may be None, with the shape of that in `template`."""

    def slice_array(array: Array | None, original: Array) -> Array | None:
        if array is None or array.shape == original.shape:
            return array
        # XLA would move the slice through the matmul, and so copy the logits' gradient.
        return lax.slice(add_barrier(array), (0,) * array.ndim, original.shape)

    return jax.tree.map(slice_array, padded, template, is_leaf=lambda leaf: leaf is None)
