"""Give each device its own rows, on one axis, with XLA's padding masked."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.interface import Cotangents, Gradients, Outputs, RowData
from jaxloss._jax import compat
from jaxloss._jax.sharding import DimensionNames, ShardInfo, map_over_shards, shard_like
from jaxloss._numerics.optionals import fill_missing, select_by_flags
from jaxloss._ops.evaluator import Evaluator, Operands


def is_uniform(array: Array) -> bool:
    """Whether every row has the same data, which is then not copied for each."""
    return all(size == 1 for size in array.shape[:-1])


def map_over_row_shards(
    function: Callable[[ShardInfo, Operands, RowData, Cotangents], tuple[Outputs, Gradients]],
    evaluator: Evaluator,
    dimensions: Sequence[DimensionNames],
    args: tuple[Operands, RowData, Cotangents],
    needs_grad: tuple[bool, ...],
    is_differentiable: bool = False,
) -> tuple[Outputs, Gradients]:
    """`function` on each shard of each group. It gets every array that is not shared as [rows, width].

    `dimensions` names each operand's axes after those of its rows or groups. The first operand has rows.
    """
    shared_flags, (operands, rows, cotangents) = evaluator.is_shared, args
    row_shape, group_rank = operands[0].shape[:-1], evaluator.group_rank if any(shared_flags) else 0
    row_names = [f"row{axis}" for axis in range(len(row_shape))]

    def broadcast_rows(array: Array) -> Array:
        return jnp.broadcast_to(array, (*row_shape, array.shape[-1]))

    def name_operand(
        last: DimensionNames, is_shared: bool = False, operand: Array | None = None
    ) -> DimensionNames:
        names = row_names[:group_rank] if is_shared else row_names
        if is_shared and operand is not None:
            names = [
                "whole_group" * (size == 1) + name for name, size in zip(names, operand.shape, strict=False)
            ]
        return " ".join([*names, last])

    def name_data(array: Array, last: DimensionNames | None = None) -> DimensionNames:
        prefix = "" if array.shape[:-1] == row_shape else "whole_"
        return " ".join([*(prefix + name for name in row_names), last or f"whole_{array.shape[-1]}"])

    def evaluate_shard(shard: ShardInfo, operands: Operands, rows: RowData, cotangents: Cotangents) -> Any:
        rows = rows._replace(mask=_mask_padding(shard, row_names, operands[0].shape[:-1], rows.mask))
        outputs, gradients = _map_over_groups(
            group_rank, partial(evaluate_group, shard), (operands, rows, cotangents)
        )
        # Reduced once, and before the gradients are rounded to their operands' dtypes.
        row_axes = tuple(axis for name in row_names[group_rank:] for axis in shard.axes.get(name, ()))
        return outputs, fill_missing(lax.psum(select_by_flags(gradients, shared_flags), row_axes), gradients)

    def evaluate_group(shard: ShardInfo, operands: Operands, rows: RowData, cotangents: Cotangents) -> Any:
        local_shape = operands[0].shape[:-1]

        def flatten_rows(array: Array) -> Array:
            return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])

        operands = fill_missing(select_by_flags(operands, shared_flags), jax.tree.map(flatten_rows, operands))
        outputs, gradients = function(shard, operands, *jax.tree.map(flatten_rows, (rows, cotangents)))
        per_row = outputs, select_by_flags(gradients, [not flag for flag in shared_flags])
        outputs, row_gradients = jax.tree.map(
            lambda array: array.reshape(*local_shape, array.shape[-1]), per_row
        )
        return outputs, fill_missing(row_gradients, gradients)

    data = {name: array if is_uniform(array) else broadcast_rows(array) for name, array in rows.data.items()}
    mask, cotangents = jax.tree.map(broadcast_rows, (rows.mask, cotangents))
    row_args = compat.cast_to_varying((RowData(data, mask), cotangents), compat.get_varying_axes(args))
    is_present = [operand is not None for operand in operands]
    row_data_names, cotangent_names = jax.tree.map(name_data, row_args)
    if "distributions" in evaluator.call_spec.options:
        row_data_names.data["targets"] = name_data(data["targets"], "class")
    in_names = (
        select_by_flags(tuple(map(name_operand, dimensions, shared_flags, operands)), is_present),
        row_data_names,
        cotangent_names,
    )
    out_names = (
        dict.fromkeys(evaluator.outputs, name_operand("whole_1")),
        select_by_flags(tuple(map(name_operand, dimensions, shared_flags)), needs_grad),
    )
    outputs, gradients = map_over_shards(
        evaluate_shard, (operands, *row_args), in_names, out_names, is_differentiable
    )
    differentiated = select_by_flags(operands, needs_grad)
    return outputs, jax.tree.map(partial(shard_like, leading_rank=group_rank), gradients, differentiated)


def _mask_padding(
    shard: ShardInfo, names: list[str], shape: tuple[int, ...], mask: Array | None
) -> Array | None:
    for axis, (name, size) in enumerate(zip(names, shape, strict=True)):
        if name in shard.unpadded_sizes:
            padding_mask = lax.broadcast_in_dim(shard.get_padding_mask(name, size), (*shape, 1), (axis,))
            mask = padding_mask if mask is None else mask & padding_mask
    return mask


def _map_over_groups(group_rank: int, function: Callable[..., Any], args: tuple) -> Any:
    """One group after another, each with its own shared operands or its own gradients for them."""
    if not group_rank:
        return function(*args)

    def evaluate_group(index: Array) -> Any:
        group = jax.tree.map(lambda array: array[0] if len(array) == 1 else array[index], args)
        return _map_over_groups(group_rank - 1, function, group)

    return lax.map(evaluate_group, jnp.arange(len(args[0][0])))
