"""A row op on logits that the caller holds."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.interface import Backend, CallSpec, Cotangents, Gradients, Outputs, RowCall, RowData
from jaxloss._jax import compat
from jaxloss._jax.placement import dispatch_on_locality, is_axis_sharded, is_local
from jaxloss._jax.platforms import PLATFORMS, Platform, call_with_platform
from jaxloss._jax.sharding import ShardInfo
from jaxloss._numerics.barriers import add_barrier
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.optionals import select_by_flags
from jaxloss._ops.evaluation import evaluate_op
from jaxloss._ops.evaluator import Evaluator, Operands
from jaxloss._ops.row_sharding import map_over_row_shards
from jaxloss._ops.selection import select_backend


@dataclass(frozen=True, kw_only=True)
class LogitsEvaluator(Evaluator):
    def needs_scale(self) -> bool:
        # A float16 gradient would underflow before the caller's loss scale could reach it.
        return self._materializes_gradient() and self.call_spec.dtype != jnp.float16

    def get_gradient_dtype(self, operands: Operands, cotangents: Cotangents) -> Any:
        is_final = self._materializes_gradient() and cotangents.get("loss") is not None
        is_rounded = is_final and all(operand.dtype == jnp.bfloat16 for operand in operands)
        return jnp.bfloat16 if is_rounded else super().get_gradient_dtype(operands, cotangents)

    def evaluate(
        self,
        operands: Operands,
        rows: RowData,
        cotangents: Cotangents,
        needs_grad: tuple[bool, ...],
        uses_reference: bool,
    ) -> tuple[Outputs, Gradients]:
        args, axis = compat.cast_to_varying((operands, rows, cotangents)), self.call_spec.axis
        locality = not self.class_mesh_axes and is_local(args)
        call_spec = self.call_spec._replace(
            shape=operands[0].shape,
            is_local=locality is not False,
            has_split_classes=bool(self.class_mesh_axes),
        )
        gradient_dtype = self.get_gradient_dtype(operands, cotangents)

        def evaluate_rows(
            backend: Backend | None,
            class_axis: ClassAxis,
            logits: Operands,
            rows: RowData,
            cotangents: Cotangents,
        ) -> tuple[Outputs, Gradients]:
            call = RowCall(class_axis, logits, *rows, self.outputs, cotangents, needs_grad)
            if backend and not backend.is_kernel and any(self.backward_needs_grad):
                call = _match_backward_pass(call, self.backward_needs_grad)
            outputs, gradients = evaluate_op(self.op, backend, call)
            gradients = select_by_flags(gradients, needs_grad)
            return outputs, jax.tree.map(lambda gradient: gradient.astype(gradient_dtype), gradients)

        def evaluate_shard(
            shard: ShardInfo, logits: Operands, rows: RowData, cotangents: Cotangents
        ) -> tuple[Outputs, Gradients]:
            mesh_axes = shard.axes.get("class", ())
            shard_spec = call_spec._replace(shape=logits[0].shape)
            backend = self._select_backend(
                shard_spec._replace(has_split_classes=bool(mesh_axes) or shard.device_count > 1)
            )
            if mesh_axes:  # Only the partitioner knew. This is the backend that it would have partitioned.
                backend = self._select_backend(shard_spec._replace(is_materialized=False))
                logits, rows = _mask_padded_classes(shard, call_spec, logits, rows)
            class_axis = ClassAxis(-1, mesh_axes, backend.is_kernel)
            return evaluate_rows(backend, class_axis, logits, rows, cotangents)

        def evaluate_with(backend: Backend | None, locality: bool | None) -> tuple[Outputs, Gradients]:
            evaluate = partial(evaluate_rows, backend, ClassAxis(axis, self.class_mesh_axes, locality))
            if backend is None:
                return evaluate(*args)
            if backend.is_kernel:
                return map_over_row_shards(evaluate_shard, self, ["class"] * len(operands), args, needs_grad)
            return backend.call_on_rows(evaluate, axis, *args)

        if uses_reference:
            return evaluate_with(None, False)
        if self.implementation == "xla" and is_axis_sharded(operands[0], axis):
            call_spec = call_spec._replace(has_split_classes=True)
        backends = {name: self._select_backend(call_spec._replace(platform=name)) for name in PLATFORMS}
        if self.implementation == "mosaic" or len(set(backends.values())) == 1:
            return evaluate_with(backends["cuda"], locality)

        def evaluate_on_platform(platform: Platform) -> tuple[Outputs, Gradients]:
            if platform != "cpu":
                return evaluate_with(backends[platform], False)
            on_one_device = partial(evaluate_with, backends["cpu"], True)
            return dispatch_on_locality(
                locality, on_one_device, partial(evaluate_with, backends["other"], False)
            )

        return call_with_platform(evaluate_on_platform)

    def _materializes_gradient(self) -> bool:
        return self.implementation != "xla" or self.op.materializes_gradient

    def _select_backend(self, call_spec: CallSpec) -> Backend:
        backend = select_backend(self.op, call_spec, self.implementation)
        assert isinstance(backend, Backend)
        return backend


def _match_backward_pass(call: RowCall, needs_grad: tuple[bool, ...]) -> RowCall:
    """A kernel's call runs in both passes. If XLA runs it instead, equal sums let it compute them once."""
    # Only one of the passes may see that an option is a constant, and would be simplified differently.
    data = {name: add_barrier(array) if array.size == 1 else array for name, array in call.data.items()}
    if any(call.needs_grad):
        return call._replace(data=data)
    return call._replace(data=data, cotangents={"loss": None}, needs_grad=needs_grad)


def _mask_padded_classes(
    shard: ShardInfo, call_spec: CallSpec, logits: Operands, rows: RowData
) -> tuple[Operands, RowData]:
    if "class" not in shard.unpadded_sizes:
        return logits, rows
    mask = shard.get_padding_mask("class", logits[0].shape[-1])[None]
    if "distributions" in call_spec.options:
        rows = rows._replace(data=rows.data | {"targets": apply_mask(mask, rows.data["targets"])})
    return tuple(apply_mask(mask, array, -jnp.inf) for array in logits), rows
