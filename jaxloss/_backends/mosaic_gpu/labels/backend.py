"""The backend that launches the label kernel on one device's rows."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.gpu import GpuBackend
from jaxloss._backends.interface import CallSpec, Gradients, Outputs, RowCall, RowOp, RowState
from jaxloss._backends.mosaic_gpu import launch
from jaxloss._backends.mosaic_gpu.labels.tiling import KernelConfig, tile_row
from jaxloss._backends.tiles import SoftmaxInput
from jaxloss._backends.tuning import GpuSpec
from jaxloss._backends.xla import create_softmax_inputs
from jaxloss._jax import compat
from jaxloss._numerics.softmax_stats import SoftmaxStats


@dataclass(frozen=True)
class LabelKernelBackend(GpuBackend):
    """The kernel computes the statistics for labels, and the gradient if each row's cotangent is known."""

    gpu: GpuSpec
    tuned_config: tuple[tuple[str, Any], ...] | None
    is_kernel = True

    def find_unsupported_reason(self, op: RowOp, call_spec: CallSpec) -> str | None:
        if op.compute_outputs is None or op.compute_terms or op.uses_entropy:
            return f"it computes only the softmax statistics of a label, and {op.name} needs other sums"
        if "labels" not in call_spec.options:
            return "it takes integer labels, not distributions"
        return launch.find_unsupported_rows_reason(self.gpu, call_spec)

    def list_configs(self, op: RowOp, call_spec: CallSpec) -> list[dict[str, Any]]:
        dtype = launch.get_logits_dtype(call_spec)
        configs = [self.get_kernel_config("smoothing" in call_spec.options)]
        if self.gpu.compute_capability >= launch.MIN_CLUSTER_CAPABILITY:
            configs += [
                configs[0]._replace(cluster_size=launch.MAX_CLUSTER_SIZE, prefetch=prefetch)
                for prefetch in (False, True)
            ]
        return launch.list_distinct_configs(
            configs, lambda config: tile_row(call_spec.shape[-1], dtype.itemsize, config, with_gradient=True)
        )

    def get_kernel_config(self, with_smoothing: bool) -> KernelConfig:
        """With no tuning entry, the longest unroll at which two blocks of 128 registers fit on an SM."""
        if self.tuned_config is not None:
            return KernelConfig(**dict(self.tuned_config))
        return KernelConfig(
            2, 3 if with_smoothing else 4, launch.get_cache_bytes(self.gpu.shared_memory_bytes)
        )

    def evaluate_softmax(self, op: RowOp, call: RowCall) -> tuple[Outputs, Gradients]:
        (softmax_input,) = create_softmax_inputs(op, call)
        if not _can_launch(softmax_input):
            return super().evaluate_softmax(op, call)
        data = launch.get_scalar_data(op, call)
        scale = call.cotangents.get("loss")
        if data is None or len(call.cotangents) != 1 or not isinstance(scale, Array):
            stats, _ = self._launch_kernel(softmax_input, data or {})
            return self.evaluate_from_stats(op, call, [softmax_input], [stats])
        stats, gradient = self._launch_kernel(
            softmax_input, data, op, scale, call.gradient_dtype or call.logits[0].dtype
        )
        assert op.compute_outputs is not None
        return op.compute_outputs(RowState((stats,), call.data, {}, call.needs_grad)), (gradient,)

    def compute_stats(self, softmax_input: SoftmaxInput) -> SoftmaxStats:
        if not _can_launch(softmax_input):
            return super().compute_stats(softmax_input)
        return self._launch_kernel(softmax_input, {})[0]

    def _launch_kernel(
        self,
        softmax_input: SoftmaxInput,
        data: dict[str, Array],
        op: RowOp | None = None,
        scale: Array | None = None,
        gradient_dtype: Any = None,
    ) -> tuple[SoftmaxStats, Array | None]:
        from jaxloss._backends.mosaic_gpu.labels import kernel  # Pallas is slow to import, and experimental.

        logits = softmax_input.logits
        per_row = softmax_input.targets, softmax_input.mask, scale, data, softmax_input.transform
        varying_axes = compat.get_varying_axes((logits, per_row))
        labels, mask, *others = jax.tree.map(
            lambda array: jnp.broadcast_to(array.ravel(), logits.shape[:1]), per_row
        )
        labels = labels if mask is None else jnp.where(mask, labels, kernel.MASKED_LABEL)
        config = launch.limit_to_interpreter_threads(self.get_kernel_config(softmax_input.with_smoothing))
        tiling = tile_row(logits.shape[1], logits.dtype.itemsize, config, with_gradient=op is not None)
        inputs = kernel.KernelInputs(logits, launch.require_cuda(labels), *others)
        stats, gradient = kernel.run_kernel(tiling, inputs, softmax_input.with_smoothing, op, gradient_dtype)
        return compat.cast_to_varying(
            (jax.tree.map(lambda array: array[:, None], stats), gradient), varying_axes
        )


def _can_launch(softmax_input: SoftmaxInput) -> bool:
    return softmax_input.has_labels and softmax_input.logits.size != 0
