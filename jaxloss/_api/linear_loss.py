"""The wrapper for fused linear losses, whose logits are `hidden @ kernel + bias`."""

from typing import Any

import jax

from jaxloss._api.inputs import Transposed
from jaxloss._api.options import ChunkKeywords
from jaxloss._api.row_loss import RowLoss
from jaxloss._api.shapes import Shape
from jaxloss._backends.interface import CallSpec, MatmulSpec, RowData
from jaxloss._backends.linear_interface import LinearOperands, MatmulConfig
from jaxloss._linear.evaluator import IS_SHARED, LinearEvaluator
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._ops.evaluator import Operands

_DEFAULT_PRECISIONS = None, "default", "tensorfloat32", jax.lax.Precision.DEFAULT


class LinearLoss(RowLoss):
    """A per-token loss of one linear layer, or of a student and a target layer with equal logits shapes."""

    is_linear = True

    def __init__(self, layers: tuple[LinearOperands, ...], keywords: ChunkKeywords) -> None:
        # Derivative rules are traced later, outside the caller's `default_matmul_precision` context.
        precision = keywords["precision"] or jax.config.jax_default_matmul_precision
        self._chunk_size = keywords["chunk_size"]
        self._matmul_configs = tuple(
            MatmulConfig(isinstance(layer.kernel, Transposed), precision) for layer in layers
        )
        shape, *other_shapes = map(_get_logits_shape, layers, ("", "target_"))
        if any(other_shape != shape for other_shape in other_shapes):
            raise ValueError(
                f"The linear layers produce logits of shape {shape} and {other_shapes[0]}. They must have "
                "the same tokens and the same classes. Slice a padded vocabulary, as in "
                "kernel[:, :class_count]."
            )
        operands = [
            operand.transpose if isinstance(operand, Transposed) else operand
            for layer in layers
            for operand in layer
        ]
        dtype = get_compute_dtype([layer[:2] for layer in layers])
        super().__init__(operands, shape, -1, dtype, keywords)

    def _create_call_spec(self, operands: Operands, row_data: RowData) -> CallSpec:
        hidden, kernel, *_ = operands
        has_default_precision = self._matmul_configs[0].precision in _DEFAULT_PRECISIONS
        has_static_shape = all(isinstance(size, int) for size in hidden.shape + kernel.shape)
        matmul = MatmulSpec(hidden.shape[-1], kernel.dtype, has_default_precision, has_static_shape)
        return super()._create_call_spec(operands, row_data)._replace(matmul=matmul)

    def _create_evaluator(self, **settings: Any) -> LinearEvaluator:
        is_shared = tuple(IS_SHARED) * len(self._matmul_configs)
        return LinearEvaluator(
            is_shared=is_shared, configs=self._matmul_configs, chunk_size=self._chunk_size, **settings
        )

    def _format_shape_error(self, shape: Shape) -> str:
        return (
            f"labels has shape {shape}, but hidden requires {self.shape}: one label per token. "
            "Squeeze an axis of size 1. For several labels per token, pass label_probabilities."
        )


def _get_logits_shape(layer: LinearOperands, prefix: str) -> Shape:
    hidden_shape, bias = layer.hidden.shape, layer.bias
    kernel_shape = (
        layer.kernel.transpose.shape[::-1] if isinstance(layer.kernel, Transposed) else layer.kernel.shape
    )
    if len(kernel_shape) != 2 or hidden_shape[-1:] != kernel_shape[:1] or kernel_shape[1] < 2:
        raise ValueError(
            f"{prefix}hidden has shape {hidden_shape} and {prefix}kernel {kernel_shape}, but they must be "
            "[..., H] and [H, V], with two classes or more. Transpose an embedding table or a PyTorch "
            "weight, as in embedding.T."
        )
    if bias is not None and bias.shape != kernel_shape[1:]:
        raise ValueError(
            f"{prefix}bias has shape {bias.shape}, but the {prefix}kernel has {kernel_shape[1]} classes."
        )
    return (*hidden_shape[:-1], kernel_shape[1])
