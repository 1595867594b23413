"""The linear backend whose first matmul writes exponentials, so that nothing else reads the logits.

Except at the label, a row of the logits' gradient is its exponentials times one scale. The backward matmuls
take the exponentials as they are, and the scale moves onto their small operands.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.interface import CallSpec, Outputs, RowCall, RowOp, RowState
from jaxloss._backends.linear_interface import (
    Alignment,
    EvaluateChunk,
    LinearBackend,
    LinearCall,
    LogitsGradient,
    get_dlogits_dtype,
    round_chunk_size,
)
from jaxloss._backends.mosaic_gpu import launch
from jaxloss._backends.mosaic_gpu.linear import statistics, tiling
from jaxloss._backends.mosaic_gpu.linear.interface import KernelSpec
from jaxloss._backends.mosaic_gpu.linear.tiling import LinearKernelConfig
from jaxloss._backends.tiles import SoftmaxInput, Tile
from jaxloss._backends.tuning import GpuSpec
from jaxloss._backends.xla import finish_op
from jaxloss._jax import compat, indexing
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.masking import apply_mask

_COMPUTE_CAPABILITY = 9.0
_CONFIGS = (
    LinearKernelConfig(128, 256, 2, ping_pong=False),
    LinearKernelConfig(128, 128, 2, ping_pong=True),
    LinearKernelConfig(64, 256, 2, ping_pong=True),
    LinearKernelConfig(128, 256, 1, ping_pong=False),
)
_EXP_BYTES, _STATISTICS_BYTES = 2**30, 2**26
"""The memory for a chunk with gradients, and without."""
_BYTES_PER_TILE = 3 * 4  # a token's sum, maximum and argmax
_MAX_CAPPED_TOKEN_COUNT = 64
_INTERPRETER_SM_COUNT = 2
_MIN_SCALE_RATIO = 2.0**-30


@dataclass(frozen=True)
class LinearKernelBackend(LinearBackend):
    gpu: GpuSpec
    tuned_config: tuple[tuple[str, Any], ...] | None
    is_kernel = True
    alignment = Alignment(tiling.SWIZZLE_ROW_COUNT, tiling.SWIZZLE_BYTES // 2, tiling.SWIZZLE_BYTES // 2)
    # Above 1/4, each exceeds the one before it by a quarter at most.
    masked_fractions = tuple(count / 16 for count in (2, 4, 5, 6, 7, 8, 10, 12, 14))

    def implements_op(self, op: RowOp) -> bool:
        return op.has_gradient_proportional_to_exp and op.evaluate is None

    def find_unsupported_reason(self, op: RowOp, call_spec: CallSpec) -> str | None:
        matmul, dtype = call_spec.matmul, call_spec.dtype
        if matmul is None:
            return "it takes the operands of a linear loss, not logits"
        if not self.implements_op(op) or "smoothing" in call_spec.options or "entropy" in call_spec.outputs:
            return "it sums only the exponentials, so it takes one label a token, and no smoothing or entropy"
        if self.gpu.compute_capability != _COMPUTE_CAPABILITY:
            return f"it needs compute capability {_COMPUTE_CAPABILITY}, not {self.gpu.compute_capability}"
        if (
            dtype != matmul.kernel_dtype
            or dtype not in launch.DTYPES
            or call_spec.compute_dtype != np.float32
        ):
            return f"it takes operands in one dtype of 16 or 32 bits, not {dtype} and {matmul.kernel_dtype}"
        if dtype == np.float32 and not matmul.has_default_precision:
            return "it multiplies float32 operands as TF32, which is only the default precision"
        if not matmul.is_single_shard or not matmul.feature_count:
            return "each device must hold its own shard, with static sizes and at least one feature"
        if compat.is_mosaic_interpreted() and launch.count_interpreter_threads() <= tiling.CONSUMER_COUNT:
            return "the interpreter needs four CPU threads for it; set PJRT_NPROC"
        return launch.find_too_few_classes_reason(call_spec.shape[-1])

    def list_configs(self, op: RowOp, call_spec: CallSpec) -> list[dict[str, Any]]:
        """With a soft cap, the epilogue of a consumer with more tokens would spill."""
        max_token_count = _MAX_CAPPED_TOKEN_COUNT if "softcap" in call_spec.options else math.inf
        return [config._asdict() for config in _CONFIGS if config.consumer_token_count <= max_token_count]

    def get_kernel_config(self) -> LinearKernelConfig:
        return _CONFIGS[0] if self.tuned_config is None else LinearKernelConfig(**dict(self.tuned_config))

    def get_chunk_size(self, call: LinearCall) -> int:
        (layer,), (needs_grad,) = call.layers, call.needs_grad
        token_count, feature_count = layer.hidden.shape
        if not any(needs_grad):
            tile_count = call.class_count // self.get_kernel_config().tile_class_count
            token_bytes = _BYTES_PER_TILE * tile_count + feature_count * layer.hidden.dtype.itemsize
            return round_chunk_size(_STATISTICS_BYTES // token_bytes)
        token_bytes = call.class_count * np.dtype(get_dlogits_dtype(layer)).itemsize
        # A single chunk may also take the memory of the accumulator that it saves.
        accumulator_bytes = 4 * feature_count * call.class_count * needs_grad.kernel
        is_single = token_count * token_bytes <= _EXP_BYTES + accumulator_bytes
        return token_count if is_single else round_chunk_size(_EXP_BYTES // token_bytes)

    def create_chunk_evaluator(self, op: RowOp, call: LinearCall) -> EvaluateChunk:
        (layer,), is_tied = call.layers, call.configs[0].is_tied
        weights, config, sm_count = (
            _round_operand(call, layer.kernel),
            self.get_kernel_config(),
            self.gpu.sm_count,
        )
        if weights.dtype == np.float32 and not is_tied:  # Tensor cores cannot transpose TF32.
            weights, is_tied = weights.T, True
        bias = None if layer.bias is None else layer.bias.astype(np.float32)
        if call.class_mask is not None:
            bias = jnp.where(call.class_mask[0], np.float32(0) if bias is None else bias, -np.inf)
        if compat.is_mosaic_interpreted():
            block_count = launch.count_interpreter_threads() // (tiling.CONSUMER_COUNT + 1)
            config, sm_count = (
                config._replace(cluster_size=min(config.cluster_size, block_count)),
                _INTERPRETER_SM_COUNT,
            )
        exp_dtype = np.dtype(get_dlogits_dtype(layer)) if any(call.needs_grad[0]) else None
        spec = KernelSpec(
            config, sm_count, self.gpu.shared_memory_bytes, is_tied, exp_dtype, "predictions" in call.outputs
        )
        return partial(_evaluate_chunk, op, spec, weights, bias)


def _round_operand(call: LinearCall, operand: Array) -> Array:
    """Tensor cores would truncate float32 to TF32, which biases every logit toward 0."""
    is_tf32 = operand.dtype == np.float32 and call.shard.platform != "cpu"
    return lax.reduce_precision(operand, 8, 10) if is_tf32 else operand


def _evaluate_chunk(
    op: RowOp, spec: KernelSpec, weights: Array, bias: Array | None, call: LinearCall
) -> tuple[Outputs, tuple[LogitsGradient | None]]:
    rows = statistics.compute_statistics(
        spec, call, _round_operand(call, call.layers[0].hidden), weights, bias
    )
    # The op's own gradient on two classes: the label, and any class for which the kernel stored a 1.
    logits = jnp.concatenate([rows.label_logit, jnp.zeros_like(rows.label_logit)], 1)
    class_axis, transform = ClassAxis(-1, local=False), LogitTransform.from_data(call.data)
    softmax_input = SoftmaxInput(
        logits, transform, jnp.zeros((1, 1), np.int32), call.mask, class_axis, logits.dtype
    )
    needs_grad = (rows.exp is not None,)
    row_call = RowCall(class_axis, (logits,), call.data, call.mask, call.outputs, call.cotangents, needs_grad)
    tile = Tile(softmax_input, rows.stats, rows.exp_unit)
    outputs, (gradient,) = finish_op(op, row_call, RowState((rows.stats,), call.data, {}, needs_grad), [tile])
    outputs |= {"predictions": rows.predictions}
    outputs = {name: apply_mask(call.mask, outputs[name]) for name in call.outputs}
    return outputs, (None if gradient is None else _factor_gradient(rows, gradient[:, :1], gradient[:, 1:]),)


def _factor_gradient(rows: statistics.RowStatistics, at_label: Array, scale: Array) -> LogitsGradient:
    """The exponentials, with `at_label / scale` at the label."""
    at_label = apply_mask(rows.has_label, at_label)
    # Where the other classes have no gradient, any scale will do that makes theirs negligible.
    min_scale = at_label * _MIN_SCALE_RATIO / jnp.maximum(rows.local_sum, 1)
    scale = jnp.where(abs(scale) < abs(min_scale), min_scale, scale)
    info = jnp.finfo(rows.exp.dtype)
    entry = lax.reduce_precision(jnp.where(scale == 0, 0, at_label / scale), info.nexp, info.nmant)
    # The label's term is the largest, so the scale takes up its rounding error.
    scale = jnp.where(entry == 0, scale, at_label / entry)
    values = indexing.scatter_along_axis(rows.exp, rows.local_label, entry.astype(rows.exp.dtype), 1)
    return LogitsGradient(values, scale)
