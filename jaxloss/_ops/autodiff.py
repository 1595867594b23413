"""The derivative rule of every row op, whether its logits are given or come from linear layers.

The backend gives first derivatives for the operands. All else comes from JAX differentiating the
reference: higher orders, and derivatives for options and targets. `vmap` adds to the rows, so a backend is
selected, and a chunk is sized, for the shape that really runs.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxloss._backends.interface import Cotangents, Gradients, Outputs, RowData
from jaxloss._jax import compat
from jaxloss._jax.primitive import (
    BroadcastBatch,
    TransformRules,
    call_elementwise_linear,
    call_linear,
    call_with_rules,
)
from jaxloss._jax.sharding import shard_like
from jaxloss._jax.tangents import compute_sparse_jvp, is_perturbed
from jaxloss._numerics.dtypes import get_compute_dtype, is_float
from jaxloss._numerics.limits import multiply_no_nan
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.optionals import fill_missing, select_by_flags, sum_optional
from jaxloss._ops.evaluator import Evaluator, Operands


def apply_op(evaluator: Evaluator, operands: Operands, rows: RowData, scale: Array | None = None) -> Outputs:
    """The evaluator's outputs, under every JAX transform.

    With a `scale`, the "loss" is Σ scale · loss, whose gradients are final in the forward pass.
    """

    def create_rules(evaluator: Evaluator) -> TransformRules:
        def row_op(
            operands: Operands, rows: RowData, scale: Array | None, evaluator: Evaluator = evaluator
        ) -> Outputs:
            outputs = evaluator.compute_outputs(operands, rows, uses_reference=False)
            return _reduce_loss(evaluator, outputs, scale)

        def apply_vmap(
            broadcast_batch: BroadcastBatch, operands: Operands, rows: RowData, scale: Any
        ) -> Outputs:
            batched, (operands,) = evaluator.add_batch_axis(broadcast_batch, operands)
            if batched.group_rank:
                return apply_op(batched, operands, rows, scale)
            return _reduce_loss(replace(batched, group_rank=1), apply_op(batched, operands, rows), scale)

        types = evaluator.infer_result_types(operands, rows, {}, (False,) * len(operands))
        output_types = types and jax.eval_shape(partial(_reduce_loss, evaluator), types[0], scale)
        apply_jvp, fallback = partial(_compute_jvp, evaluator), evaluator.create_fallback(row_op)
        return TransformRules(row_op, apply_jvp, apply_vmap, output_types, evaluator, fallback)

    rules, *pruned = map(create_rules, (evaluator, *evaluator.list_pruned_evaluators({})))
    return call_with_rules(rules, operands, rows, scale, pruned=pruned)


def _reduce_loss(evaluator: Evaluator, outputs: Outputs, scale: Array | None) -> Outputs:
    if scale is None:
        return outputs
    return outputs | {"loss": evaluator.sum_groups(multiply_no_nan(scale, outputs["loss"]))}


def _compute_jvp(evaluator: Evaluator, primals: tuple, tangents: tuple) -> tuple[Outputs, Outputs]:
    (operands, rows, scale), (d_operands, d_rows, d_scale) = primals, tangents
    needs_grad = tuple(map(is_perturbed, d_operands))
    nonzero_tangents = select_by_flags(d_operands, needs_grad)
    if evaluator.implementation == "auto":
        evaluator = replace(evaluator, backward_needs_grad=needs_grad)
    # A row's own gradient can be scaled later. One that rows share needs their cotangents first.
    needs_cotangents = evaluator.needs_cotangents or any(select_by_flags(needs_grad, evaluator.is_shared))
    is_fused = any(needs_grad) and (scale is not None or not needs_cotangents)
    request = ({"loss": scale}, needs_grad) if is_fused else ({}, (False,) * len(needs_grad))
    outputs, gradients = _evaluate_backend(evaluator, operands, rows, *request)

    float_outputs = {name: output for name, output in outputs.items() if is_float(output)}
    deferred = {name: output for name, output in float_outputs.items() if not (is_fused and name == "loss")}
    parts: list[dict[str, Any]] = []
    if deferred and any(needs_grad):
        parts.append(_defer_tangents(evaluator, operands, rows, nonzero_tangents, deferred))
    if is_perturbed(d_rows):
        evaluate_rows = partial(evaluator.compute_outputs, operands, uses_reference=True)
        parts.append(compute_sparse_jvp(evaluate_rows, (rows,), (d_rows,))[1])
    d_outputs = {name: sum_optional(*(part.get(name) for part in parts)) for name in float_outputs}
    if scale is None:
        products = _multiply_tangents(evaluator, rows, gradients, nonzero_tangents)
        d_fused = sum_optional(
            *(product.sum(evaluator.call_spec.axis, keepdims=True) for product in products)
        )
        d_outputs["loss"] = sum_optional(d_outputs["loss"], evaluator.sum_across_class_shards(d_fused))
    else:
        constants = operands, rows, scale, gradients
        d_fused = _compute_total_tangent(evaluator, constants, nonzero_tangents) if is_fused else None
        d_outputs["loss"] = sum_optional(
            evaluator.sum_across_class_shards(d_fused),
            None if d_outputs["loss"] is None else evaluator.sum_groups(scale * d_outputs["loss"]),
            evaluator.sum_groups(outputs["loss"] * d_scale) if is_perturbed(d_scale) else None,
        )
    outputs = _reduce_loss(evaluator, outputs, scale)
    return outputs, {
        name: zero_from_primal(output, symbolic_zeros=True)
        if d_outputs.get(name) is None
        else d_outputs[name]
        for name, output in outputs.items()
    }


def _multiply_tangents(
    evaluator: Evaluator, rows: RowData, gradients: Gradients, tangents: Gradients
) -> list[Array]:
    def mask_tangent(tangent: Array, is_shared: bool) -> Array:
        """A masked row's tangent may be NaN. Its gradient is 0 already, so reverse mode needs no pass."""
        if is_shared or rows.mask is None:
            return tangent
        mask, tangent = compat.cast_to_varying((rows.mask, tangent))
        return call_elementwise_linear(apply_mask, lambda _, gradient: gradient, mask, tangent)

    dtype = get_compute_dtype(gradients)
    return [
        gradient.astype(dtype) * mask_tangent(tangent, is_shared).astype(dtype)
        for gradient, tangent, is_shared in zip(gradients, tangents, evaluator.is_shared, strict=True)
        if gradient is not None
    ]


def _compute_total_tangent(evaluator: Evaluator, constants: tuple, tangents: Gradients) -> Array:
    """`constants` are the operands, rows, scale and gradients."""

    def compute_tangent(constants: tuple, tangents: Gradients) -> Any:
        products = _multiply_tangents(evaluator, constants[1], constants[3], tangents)
        return sum_optional(*map(evaluator.sum_groups, products))

    def apply_transpose(constants: tuple, cotangent: Array) -> Gradients:
        """Scaling a gradient of logits takes as many passes as writing it, so it is written only now."""
        operands, rows, scale, gradients = constants
        needs_grad = tuple(gradient is not None for gradient in gradients)
        if not compat.is_literal_one(cotangent):
            scale *= jnp.expand_dims(cotangent, range(cotangent.ndim, scale.ndim))
            gradients = _evaluate_backend(evaluator, operands, rows, {"loss": scale}, needs_grad)[1]
        return jax.tree.map(_convert_to_cotangent, gradients, select_by_flags(operands, needs_grad))

    def apply_vmap(broadcast_batch: BroadcastBatch, *args: Any) -> Array:
        return jax.vmap(compute_tangent)(*jax.tree.map(broadcast_batch, args))

    tangent = compute_tangent(constants, tangents)
    if any(evaluator.is_shared):
        return tangent
    return call_linear(compute_tangent, apply_transpose, constants, tangents, like=tangent, vmap=apply_vmap)


def _evaluate_backend(
    evaluator: Evaluator,
    operands: Operands,
    rows: RowData,
    cotangents: Cotangents,
    needs_grad: tuple[bool, ...],
) -> tuple[Outputs, Gradients]:
    """The backend's results, with the reference's derivatives."""

    def create_rules(evaluator: Evaluator, needs_grad: tuple[bool, ...]) -> TransformRules:
        def row_op_with_gradients(
            operands: Operands, rows: RowData, cotangents: Cotangents, evaluator: Evaluator = evaluator
        ) -> Any:
            return evaluator.evaluate(operands, rows, cotangents, needs_grad, uses_reference=False)

        def apply_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
            evaluate = partial(evaluator.evaluate, needs_grad=needs_grad, uses_reference=True)
            d_results = compute_sparse_jvp(evaluate, primals, tangents)[1]
            return _evaluate_backend(evaluator, primals[0], primals[1], primals[2], needs_grad), d_results

        def apply_vmap(
            broadcast_batch: BroadcastBatch, operands: Operands, rows: RowData, cotangents: Cotangents
        ) -> Any:
            needs_group = any(select_by_flags(needs_grad, evaluator.is_shared))
            batched, (operands,) = evaluator.add_batch_axis(
                broadcast_batch, operands, needs_group=needs_group
            )
            return _evaluate_backend(batched, operands, rows, cotangents, needs_grad)

        types = evaluator.infer_result_types(operands, rows, cotangents, needs_grad)
        key, fallback = (evaluator, needs_grad), evaluator.create_fallback(row_op_with_gradients)
        return TransformRules(row_op_with_gradients, apply_jvp, apply_vmap, types, key, fallback)

    # XLA drops a gradient that is not used, unless a kernel writes it.
    may_prune = evaluator.implementation != "xla" and any(needs_grad)
    rules, *pruned = (
        create_rules(variant, flags)
        for flags in (needs_grad, *[(False,) * len(needs_grad)] * may_prune)
        for variant in (evaluator, *evaluator.list_pruned_evaluators(cotangents))
    )
    return call_with_rules(rules, operands, rows, cotangents, pruned=pruned)


def _defer_tangents(
    evaluator: Evaluator, operands: Operands, rows: RowData, tangents: Gradients, outputs: Outputs
) -> Outputs:
    """The tangents of `outputs`. Reverse mode evaluates the op again, once it has their cotangents."""
    needs_grad, names = tuple(tangent is not None for tangent in tangents), tuple(outputs)

    def compute_tangents(constants: tuple, tangents: Gradients) -> Outputs:
        operands, rows, _ = constants

        def compute_outputs(differentiated: Gradients) -> Outputs:
            outputs = evaluator.compute_outputs(
                fill_missing(differentiated, operands), rows, uses_reference=True
            )
            return {name: outputs[name] for name in names}

        return jax.jvp(compute_outputs, (select_by_flags(operands, needs_grad),), (tangents,))[1]

    def apply_transpose(constants: tuple, cotangents: Cotangents) -> Gradients:
        operands, rows, _ = constants
        nonzero = {name: cotangent for name, cotangent in cotangents.items() if cotangent is not None}
        nonzero = evaluator.sum_across_class_shards(nonzero)
        gradients = _evaluate_backend(evaluator, operands, rows, nonzero, needs_grad)[1]
        return jax.tree.map(_convert_to_cotangent, gradients, select_by_flags(operands, needs_grad))

    def apply_vmap(broadcast_batch: BroadcastBatch, constants: tuple, tangents: Gradients) -> Outputs:
        (operands, rows, outputs), pairs = constants, []
        for pair in zip(operands, tangents, strict=True):
            is_matched = pair[1] is None or pair[1].shape == pair[0].shape
            pairs.append(pair if is_matched else tuple(map(broadcast_batch, pair)))
        batched, (operands, tangents) = evaluator.add_batch_axis(broadcast_batch, *zip(*pairs, strict=True))
        return _defer_tangents(batched, operands, rows, tangents, jax.tree.map(broadcast_batch, outputs))

    constants = operands, rows, outputs
    return call_linear(compute_tangents, apply_transpose, constants, tangents, like=outputs, vmap=apply_vmap)


def _convert_to_cotangent(gradient: Array, operand: Array) -> Array:
    """Sum the gradients of the groups and the devices that share `operand`, and give that its type."""
    axes = tuple(axis for axis in range(operand.ndim) if gradient.shape[axis] != operand.shape[axis])
    gradient = jnp.sum(gradient, axes, keepdims=True)
    shared_axes = compat.get_varying_axes(gradient) - compat.get_varying_axes(operand)
    return shard_like(lax.psum(gradient, tuple(sorted(shared_axes, key=str))), operand).astype(operand.dtype)
