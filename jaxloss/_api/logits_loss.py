"""The wrapper for per-row losses of materialized logits."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxloss._api import targets as class_targets
from jaxloss._api.inputs import Data
from jaxloss._api.options import Keywords
from jaxloss._api.row_loss import RowLoss
from jaxloss._api.row_window import RowWindow, find_sources
from jaxloss._api.shapes import Shape, check_same_shape, remove_axis
from jaxloss._backends.interface import CallSpec, RowData, RowOp
from jaxloss._jax.fusibility import may_be_materialized
from jaxloss._jax.placement import get_shard_shape, has_hidden_shards, is_axis_sharded
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._ops.evaluator import Operands
from jaxloss._ops.logits_evaluator import LogitsEvaluator
from jaxloss._ops.selection import may_select_kernel, select_backend


class LogitsLoss(RowLoss):
    """A per-row loss of one or more logits arrays of equal shape. Soft `targets` may widen the dtype."""

    def __init__(
        self,
        logits: tuple[Data, ...],
        keywords: Keywords,
        axis: int | None = None,
        targets: Data | None = None,
    ) -> None:
        """`axis` is None if the loss has no `axis` keyword. The class axis is then the last one."""
        arrays, self._has_axis_keyword = tuple(map(jnp.asarray, logits)), axis is not None
        shape, axis = check_same_shape(*(array.shape for array in arrays)), -1 if axis is None else axis
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"The predictions have shape {shape}, which has no axis {axis}.")
        self.logits_shape, self.shape = shape, remove_axis(shape, axis)
        targets = None if targets is None else jnp.asarray(targets)
        # Check this before the mask, or a wrong `axis` would be reported as a wrong mask shape.
        if targets is not None and targets.shape not in (shape, self.shape) and shape[axis] != 1:
            raise ValueError(self._format_shape_error(targets.shape))
        self._check_axis_size(shape, axis)
        soft_targets = targets if targets is not None and targets.shape == shape else None
        super().__init__(arrays, shape, axis, get_compute_dtype(arrays, soft_targets), keywords)

    def check_targets(self, targets: Data) -> Array:
        """Validate `targets` as distributions if they have the shape of the logits, or else as labels."""
        targets = jnp.asarray(targets)
        if targets.shape == self.logits_shape:
            return class_targets.check_distributions(self, targets, self.axis)
        return self.check_labels(targets)

    def _check_axis_size(self, shape: Shape, axis: int) -> None:
        if shape[axis] < 2:
            raise ValueError(
                f"The predictions have shape {shape}, so fewer than two classes on axis {axis}. With "
                "one score per example, squeeze that axis so that the shapes are equal, and use an "
                "elementwise loss such as sigmoid_cross_entropy."
            )

    def _select_inputs(self, op: RowOp, row_data: RowData) -> tuple[Operands, RowData, RowWindow]:
        """Undo the caller's slice or float32 cast, if a kernel then runs."""
        unchanged = super()._select_inputs(op, row_data)
        if self.axis != -1 or not may_select_kernel(self._implementation):
            return unchanged
        distributions = _get_distributions(self.operands, row_data)
        if (found := find_sources([*self.operands, *distributions.values()])) is None:
            return unchanged
        sources, window = found
        operands = tuple(sources[: len(self.operands)])
        source_data = row_data.data | dict(zip(distributions, sources[len(operands) :], strict=True))
        call_spec = self._create_call_spec(operands, row_data._replace(data=source_data))
        if not select_backend(op, call_spec, self._implementation).is_kernel:
            return unchanged
        data = {
            name: array if name in distributions else window.expand_rows(array)
            for name, array in source_data.items()
        }
        return operands, RowData(data, window.expand_mask(row_data.mask)), window

    def _create_call_spec(self, operands: Operands, row_data: RowData) -> CallSpec:
        call_spec = super()._create_call_spec(operands, row_data)
        if not may_select_kernel(self._implementation):
            return call_spec
        inputs = [*operands, *_get_distributions(operands, row_data).values()]
        may_split_classes = has_hidden_shards(inputs) or any(
            is_axis_sharded(array, self.axis) for array in inputs
        )
        return call_spec._replace(
            shape=get_shard_shape(operands[0]),
            has_split_classes=call_spec.has_split_classes or may_split_classes,
            is_materialized=may_be_materialized(inputs),
        )

    def _create_evaluator(self, **settings: Any) -> LogitsEvaluator:
        return LogitsEvaluator(is_shared=(False,) * len(self.operands), **settings)

    def _format_shape_error(self, shape: Shape) -> str:
        logits_shape = self.logits_shape
        description = f"The predictions have shape {logits_shape} and the targets {shape}."
        for axis in range(len(logits_shape)):
            if remove_axis(logits_shape, axis) == shape:
                hint = (
                    f"pass axis={axis}"
                    if self._has_axis_keyword
                    else f"use jnp.moveaxis(predictions, {axis}, -1)"
                )
                return f"{description} If the classes are on axis {axis}, {hint}."
        return (
            f"{description} Pass labels of shape {self.shape} (squeeze an axis of size 1), "
            f"or distributions of shape {logits_shape}."
        )


class VectorLoss(LogitsLoss):
    """A per-row loss of feature vectors, which may have a single feature."""

    def _check_axis_size(self, shape: Shape, axis: int) -> None:
        if not shape[axis]:
            raise ValueError(f"The vectors have shape {shape}, so no features on axis {axis}.")


def _get_distributions(operands: Operands, row_data: RowData) -> dict[str, Array]:
    """The row data that is as large as the logits."""
    return {name: array for name, array in row_data.data.items() if array.shape == operands[0].shape}
