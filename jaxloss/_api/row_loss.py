"""The base of the per-row loss wrappers: target validation, class weights and the call of a `RowOp`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._api import targets as class_targets
from jaxloss._api.inputs import Data
from jaxloss._api.options import Keywords
from jaxloss._api.reduction import Reducer
from jaxloss._api.row_window import RowWindow
from jaxloss._api.shapes import Shape, remove_axis
from jaxloss._backends.class_axis import ClassAxis, has_label_dtype
from jaxloss._backends.interface import CallSpec, Implementation, Outputs, RowData, RowOp
from jaxloss._backends.tuning import get_default_gpu
from jaxloss._jax import compat
from jaxloss._jax.indexing import gather_rows
from jaxloss._jax.placement import is_local
from jaxloss._numerics.dtypes import convert_to_float, is_float
from jaxloss._numerics.masking import apply_mask
from jaxloss._ops.autodiff import apply_op
from jaxloss._ops.evaluator import Evaluator, Operands
from jaxloss._ops.selection import select_backend


class _OpCall(NamedTuple):
    evaluator: Evaluator
    operands: Operands
    row_data: RowData
    window: RowWindow


class RowLoss(Reducer, ABC):
    is_linear = False

    def __init__(
        self, operands: Sequence[Any], shape: Shape, axis: int, dtype: np.dtype, keywords: Keywords
    ) -> None:
        """`shape` is the shape of the logits, and `axis` is their class axis."""
        super().__init__(remove_axis(shape, axis), dtype, keywords)
        self.operands = jax.tree.map(lambda operand: convert_to_float(operand, dtype), tuple(operands))
        self.logits_shape, self.axis = shape, axis % len(shape) - len(shape)
        self.class_axes = _check_manual_axes(keywords.get("class_axis_name"))
        self.class_count = shape[axis] * lax.axis_size(self.class_axes)
        options: dict[str, Any] = dict(keywords)
        self._implementation: Implementation = options.get("implementation", "auto")
        self._transform_options = {
            name: options.get(name) for name in ("softcap", "target_softcap", "temperature")
        }

    def check_labels(self, labels: Data) -> Array:
        """Validate `labels`, and return them as int32 with a class axis of size 1."""
        labels = jnp.asarray(labels)
        if labels.shape != self.shape:
            raise ValueError(self._format_shape_error(labels.shape))
        return jnp.expand_dims(class_targets.check_labels(self.mask, labels, self.class_count), self.axis)

    def check_sparse_targets(self, labels: Data, probabilities: Data) -> tuple[Array, Array]:
        """Validate k labels per row, along the class axis, and their probabilities."""
        labels, probabilities = jnp.asarray(labels), jnp.asarray(probabilities)
        has_row_shape = (
            labels.ndim == len(self.logits_shape) and remove_axis(labels.shape, self.axis) == self.shape
        )
        if not has_row_shape or labels.shape != probabilities.shape or not labels.shape[self.axis]:
            sizes = [*self.logits_shape[: self.axis], "k", *self.logits_shape[self.axis :][1:]]
            raise ValueError(
                f"The labels have shape {labels.shape} and label_probabilities {probabilities.shape}, "
                f"but both must be [{', '.join(map(str, sizes))}], for k labels per row."
            )
        return (
            class_targets.check_labels(self.expand_mask(self.axis), labels, self.class_count),
            class_targets.check_distributions(
                self, probabilities.astype(self.dtype), self.axis, "label_probabilities"
            ),
        )

    def check_row_data(self, values: Data, name: str) -> Array:
        """Validate per-row `values`, which may broadcast, and insert a class axis of size 1."""
        values = self.check_rank(values, name)
        return jnp.expand_dims(values.astype(self.dtype) if is_float(values) else values, self.axis)

    def apply_class_weights(
        self, class_weights: Data | None, targets: Array, probabilities: Array | None = None
    ) -> None:
        """Weight each row by its target: a label, labels with `probabilities`, or a distribution."""
        if class_weights is None:
            return
        table, mask = jnp.asarray(class_weights).astype(self.dtype), self.expand_mask(self.axis)
        if table.shape != (self.class_count,):
            raise ValueError(
                f"class_weights has shape {table.shape}, but there are {self.class_count} classes."
            )
        if has_label_dtype(targets):
            weights = gather_rows(table, targets)
            if probabilities is not None:
                weights *= apply_mask(mask, probabilities)
            self.apply_weights(weights.sum(self.axis))
            return
        class_axis = ClassAxis(self.axis, self.class_axes)
        if self.class_axes:
            table = table.reshape(-1, targets.shape[self.axis])[lax.axis_index(self.class_axes)]
        table = jnp.expand_dims(table, remove_axis(tuple(range(targets.ndim)), self.axis))
        self.apply_weights(
            class_axis.sum(apply_mask(mask, targets.astype(self.dtype)) * table).squeeze(self.axis)
        )

    def compute_loss(self, op: RowOp, **data: Data | None) -> Array:
        """Return the op's "loss", masked, weighted and reduced."""
        return self.evaluate(op, data)["loss"]

    def evaluate_per_row(self, op: RowOp, **data: Data | None) -> Array:
        """Return the op's "loss" for each row, to compute another loss from. It is 0 in a masked row."""
        return self._run_call(self._prepare_call(op, data))["loss"].squeeze(self.axis)

    def evaluate(
        self, op: RowOp, data: dict[str, Data | None], extra_outputs: tuple[str, ...] = ()
    ) -> Outputs:
        """Return the reduced "loss", and the per-row outputs that `extra_outputs` names."""
        call = self._prepare_call(op, data, extra_outputs)
        if self.reduction != "none" and call.evaluator.needs_scale():
            scale = self.scale
            scale = jnp.expand_dims(scale, self.axis) if scale.ndim else self._expand_scalar(scale)
            outputs = self._run_call(call, scale)
            loss = self.mark_if_mean(outputs["loss"])
        else:
            outputs = self._run_call(call)
            loss = self.reduce(outputs["loss"].squeeze(self.axis))
        return {"loss": loss} | {name: outputs[name].squeeze(self.axis) for name in extra_outputs}

    def _run_call(self, call: _OpCall, scale: Array | None = None) -> Outputs:
        """With a `scale`, the "loss" is Σ scale · loss."""
        evaluator, operands, row_data, window = call
        scale = None if scale is None else window.expand_rows(scale)
        outputs = self._mark_replicated(apply_op(evaluator, *self._mark_varying((operands, row_data, scale))))
        return {
            name: output if name == "loss" and scale is not None else window.select_rows(output)
            for name, output in outputs.items()
        }

    def _prepare_call(
        self, op: RowOp, data: dict[str, Data | None], extra_outputs: tuple[str, ...] = ()
    ) -> _OpCall:
        """`op` receives `data`, the soft caps and the temperature, except for values that are None."""
        items = (self._transform_options | data).items()
        row_data = RowData(
            {name: self._expand_scalar(value) for name, value in items if value is not None},
            self.expand_mask(self.axis),
        )
        operands, row_data, window = self._select_inputs(op, row_data)
        call_spec = self._create_call_spec(operands, row_data)
        backend = select_backend(op, call_spec, self._implementation)
        evaluator = self._create_evaluator(
            op=op,
            outputs=("loss", *extra_outputs),
            call_spec=call_spec,
            implementation=self._implementation if backend.is_kernel else "xla",
            needs_cotangents=backend.needs_cotangents,
            class_mesh_axes=self.class_axes,
        )
        return _OpCall(evaluator, operands, row_data, window)

    def _select_inputs(self, op: RowOp, row_data: RowData) -> tuple[Operands, RowData, RowWindow]:
        """The op's inputs, and which of their rows are those of the loss."""
        return self.operands, row_data, RowWindow()

    def _create_call_spec(self, operands: Operands, row_data: RowData) -> CallSpec:
        options = set(row_data.data) - {"targets"}
        if "targets" in row_data.data:
            options.add("labels" if has_label_dtype(row_data.data["targets"]) else "distributions")
        return CallSpec(
            shape=self.logits_shape,
            dtype=operands[0].dtype,
            compute_dtype=self.dtype,
            axis=self.axis,
            options=frozenset(options),
            is_linear=self.is_linear,
            is_local=bool(is_local((operands, row_data))),
            has_split_classes=bool(self.class_axes),
            is_materialized=True,
            gpu=get_default_gpu(),
        )

    def _mark_varying(self, arrays: Any) -> Any:
        return compat.cast_to_varying(arrays, frozenset(self.class_axes))

    def _mark_replicated(self, outputs: Outputs) -> Outputs:
        """Mark `outputs`, which are equal on all the devices that shard the classes, as replicated."""
        if not self.class_axes:
            return outputs
        return {
            name: (lax.pmean if is_float(output) else lax.pmax)(output, self.class_axes)
            for name, output in outputs.items()
        }

    def _expand_scalar(self, data: Data) -> Array:
        """Convert a scalar option to the compute dtype and the rank of the logits."""
        array = jnp.asarray(data)
        return array if array.ndim else array.astype(self.dtype).reshape((1,) * len(self.logits_shape))

    @abstractmethod
    def _create_evaluator(self, **settings: Any) -> Evaluator: ...

    @abstractmethod
    def _format_shape_error(self, shape: Shape) -> str:
        """Return the error message for targets of the invalid `shape`."""


def _check_manual_axes(names: Any) -> tuple[str, ...]:
    axes, manual_axes = tuple(jax.tree.leaves(names)), jax.sharding.get_abstract_mesh().manual_axes
    if not set(axes) <= set(manual_axes):
        raise ValueError(
            f"class_axis_name is {names!r}, but the manual axes here are {manual_axes}. It is for use inside "
            "jax.shard_map. Outside one, sharded classes need no keyword."
        )
    return axes
