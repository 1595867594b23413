"""A row op, with the way from its operands to its logits. It is static, and the key of what it computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.interface import (
    CallSpec,
    Cotangents,
    Gradients,
    Implementation,
    Outputs,
    RowData,
    RowOp,
)
from jaxloss._jax import compat
from jaxloss._jax.placement import get_mesh
from jaxloss._jax.primitive import BroadcastBatch
from jaxloss._jax.sharding import MeshAxes
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.optionals import select_by_flags

type Operands = tuple[Any, ...]
"""The logits, or the arrays that they are computed from. An absent one is None."""


@dataclass(frozen=True, kw_only=True)
class Evaluator(ABC):
    op: RowOp
    outputs: tuple[str, ...]
    call_spec: CallSpec
    implementation: Implementation
    """"auto" only if that selects a kernel on a GPU."""
    needs_cotangents: bool
    """That of the backend on a GPU."""
    is_shared: tuple[bool, ...]
    """Which operands are shared by all the rows, as a layer's kernel is. The others have the rows' rank."""
    class_mesh_axes: MeshAxes = ()
    """The caller's manual axes that split the classes. Along them, each device has its own copy of the
    outputs, and its own part of every gradient."""
    group_rank: int = 0
    """The number of leading axes from `vmap` along which each slice has its own total and shared operands."""
    backward_needs_grad: tuple[bool, ...] = ()
    """The gradients that a backward pass may evaluate the op again for, if "auto" planned on a kernel."""

    @abstractmethod
    def evaluate(
        self,
        operands: Operands,
        rows: RowData,
        cotangents: Cotangents,
        needs_grad: tuple[bool, ...],
        uses_reference: bool,
    ) -> tuple[Outputs, Gradients]:
        """The outputs, and the gradients of Σ cotangent · output."""

    def needs_scale(self) -> bool:
        """Whether it saves a pass to know each row's factor in a sum or mean before the backward pass."""
        return True

    def get_gradient_dtype(self, operands: Operands, cotangents: Cotangents) -> Any:
        return get_compute_dtype(operands, jax.ShapeDtypeStruct((), self.call_spec.compute_dtype))

    def infer_result_types(
        self, operands: Operands, rows: RowData, cotangents: Cotangents, needs_grad: tuple[bool, ...]
    ) -> tuple[dict[str, Any], Gradients] | None:
        """Those of `evaluate`, or None where only tracing it gives its sharding, shapes or effects."""
        may_use_kernel = self.implementation != "xla"
        has_effects = self.op.runs_user_code or (may_use_kernel and compat.is_mosaic_interpreted())
        # JAX passes the devices to a `custom_partitioning` only if it finds one in the jaxpr before lowering.
        may_partition = jax.device_count() > 1 and (may_use_kernel or self.call_spec.is_linear)
        has_mesh = not get_mesh((operands, rows, cotangents)).empty
        if has_effects or may_partition or has_mesh or (self.group_rank and any(self.is_shared)):
            return None
        shape = list(operands[0].shape)
        shape[self.call_spec.axis] = 1
        outputs = {
            name: jax.ShapeDtypeStruct(
                shape, jnp.int32 if name == "predictions" else self.call_spec.compute_dtype
            )
            for name in self.outputs
        }
        dtype = self.get_gradient_dtype(operands, cotangents)
        differentiated = select_by_flags(operands, needs_grad)
        return outputs, jax.tree.map(
            lambda operand: jax.ShapeDtypeStruct(operand.shape, dtype), differentiated
        )

    def create_fallback(self, function: Callable[..., Any]) -> Callable[..., Any] | None:
        """`function` with an `evaluator` that takes no kernel, if lowering may yet rule the kernel out."""
        if self.implementation != "auto" or self.call_spec.is_linear:
            return None
        call_spec = self.call_spec._replace(is_materialized=False)
        return partial(function, evaluator=replace(self, call_spec=call_spec))

    def list_pruned_evaluators(self, cotangents: Cotangents) -> list[Self]:
        """With ever fewer outputs, where XLA could not remove the cost of those that are not used."""
        return []

    def compute_outputs(self, operands: Operands, rows: RowData, uses_reference: bool) -> Outputs:
        return self.evaluate(operands, rows, {}, (False,) * len(operands), uses_reference)[0]

    def sum_groups(self, values: Array) -> Array:
        return values.sum(tuple(range(self.group_rank, values.ndim)))

    def sum_across_class_shards(self, parts: Any) -> Any:
        """The sum of every device's part, on each of them."""
        return compat.cast_to_varying(lax.psum(parts, self.class_mesh_axes), frozenset(self.class_mesh_axes))

    def add_batch_axis(
        self, broadcast_batch: BroadcastBatch, *operand_sets: Operands, needs_group: bool = False
    ) -> tuple[Self, list]:
        """This evaluator and its operands under `vmap`. Where possible, the new axis is just more rows."""
        shared = jax.tree.leaves([select_by_flags(operands, self.is_shared) for operands in operand_sets])
        is_group = (
            not shared or self.group_rank or needs_group or any(array.shape[0] != 1 for array in shared)
        )

        def batch_operand(operand: Array | None, is_shared: bool) -> Array | None:
            if operand is None or (is_shared and is_group):
                return operand
            return operand.squeeze(0) if is_shared else broadcast_batch(operand)

        batched_sets = [tuple(map(batch_operand, operands, self.is_shared)) for operands in operand_sets]
        return replace(self, group_rank=self.group_rank + bool(is_group)), batched_sets
