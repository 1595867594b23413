"""The backend that launches the CTC kernel on one device's sequences."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.gpu import GpuBackend
from jaxloss._backends.interface import CallSpec, RowOp
from jaxloss._backends.mosaic_gpu import launch
from jaxloss._backends.mosaic_gpu.ctc.tiling import MAX_LABEL_COUNT, KernelConfig
from jaxloss._backends.tuning import GpuSpec
from jaxloss._jax import compat
from jaxloss._numerics.ctc_steps import mask_padding_frames

_CANDIDATE_GROUP_SIZES = 8, 4, 16, 2


@dataclass(frozen=True)
class CtcKernelBackend(GpuBackend):
    """The kernel runs the recursions. The softmax before and after them is XLA's."""

    gpu: GpuSpec
    tuned_config: tuple[tuple[str, Any], ...] | None
    is_kernel = True

    def implements_op(self, op: RowOp) -> bool:
        return op.name == "ctc"

    def find_unsupported_reason(self, op: RowOp, call_spec: CallSpec) -> str | None:
        if not self.implements_op(op):
            return f"it computes only ctc, not {op.name}"
        if call_spec.compute_dtype != jnp.float32:
            return f"it takes bfloat16, float16 or float32 logits, not {call_spec.dtype}"
        if not all(isinstance(size, int) for size in call_spec.shape):
            return "the numbers of sequences, frames and labels must be static"
        if (label_count := call_spec.shape[-1] - 1) > MAX_LABEL_COUNT:
            return f"it takes at most {MAX_LABEL_COUNT} labels a sequence, not {label_count}"
        return launch.find_unsupported_gpu_reason(self.gpu)

    def list_configs(self, op: RowOp, call_spec: CallSpec) -> list[dict[str, Any]]:
        sizes = (KernelConfig(size).get_group_size(call_spec.shape[-1]) for size in _CANDIDATE_GROUP_SIZES)
        return [KernelConfig(size)._asdict() for size in dict.fromkeys(sizes)]

    def sum_over_alignments(
        self, log_probs: Array, is_repeat: Array, is_frame: Array, is_label: Array, needs_grad: bool
    ) -> tuple[Array, Array | None]:
        """The log-likelihood and, if it `needs_grad`, its gradient for `log_probs`: [..., frames, indices].

        The last axis of `log_probs` and `is_repeat` is from `interleave_indices`. The gradient of a padding
        frame may hold anything.
        """
        from jaxloss._backends.mosaic_gpu.ctc import kernel  # Pallas is slow to import, and experimental.

        *batch_shape, frame_count, index_count = log_probs.shape
        group_size = KernelConfig(**dict(self.tuned_config or ())).get_group_size(index_count)
        padded = jnp.pad(
            log_probs.reshape(-1, frame_count, index_count), [(0, 0), (0, -frame_count % group_size), (0, 0)]
        )
        inputs = kernel.KernelInputs(
            mask_padding_frames(lax.broadcasted_iota(jnp.int32, padded.shape, 1) < frame_count, padded),
            is_repeat.reshape(-1, index_count).astype(jnp.int32),
            launch.require_cuda(is_frame.sum(-1, dtype=jnp.int32).ravel()),
            is_label.sum(-1, dtype=jnp.int32).ravel(),
        )
        log_likelihood, posteriors = compat.cast_to_varying(
            kernel.run_kernel(inputs, group_size, needs_grad), compat.get_varying_axes(inputs)
        )
        if posteriors is not None:
            posteriors = posteriors[:, :frame_count].reshape(log_probs.shape)
            # Rounding makes a frame's total drift from 1, by about 3e-5 over 30,000 frames.
            posteriors /= posteriors.sum(-1, keepdims=True)
        return log_likelihood.reshape(batch_shape), posteriors
