"""The backend that launches the row kernel on one device's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._backends.gpu import GpuBackend
from jaxloss._backends.interface import CallSpec, Cotangents, Gradients, Outputs, RowCall, RowOp, RowState
from jaxloss._backends.mosaic_gpu import launch
from jaxloss._backends.mosaic_gpu.rows.tiling import RowKernelConfig, tile_row
from jaxloss._backends.tiles import SoftmaxInput
from jaxloss._backends.tuning import GpuSpec
from jaxloss._backends.xla import create_softmax_inputs
from jaxloss._jax import compat
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.optionals import select_by_flags
from jaxloss._numerics.softmax_stats import SoftmaxStats

if TYPE_CHECKING:
    from jaxloss._backends.mosaic_gpu.rows.passes import KernelResults

_SEGMENT_BYTES = 32 * 1024
_WARPGROUP_COUNT = 2
"""With 128 registers a thread or fewer, two such blocks fit on an SM."""


@dataclass(frozen=True)
class RowKernelBackend(GpuBackend):
    """The kernel runs the whole op, or only its statistics if the op's code or data cannot go into one."""

    gpu: GpuSpec
    tuned_config: tuple[tuple[str, Any], ...] | None
    is_kernel = True
    needs_cotangents = True

    def find_unsupported_reason(self, op: RowOp, call_spec: CallSpec) -> str | None:
        if op.compute_outputs is None:
            return f"it runs the functions of a softmax op, and {op.name} has none"
        if op.runs_user_code and op.uses_entropy and "softcap" in call_spec.options:
            # Its gradient would come from XLA's tanh, around the maximum of the kernel's.
            return "it cannot keep a tiny entropy's gradient accurate in a token_loss with a softcap"
        return launch.find_unsupported_rows_reason(self.gpu, call_spec)

    def get_kernel_config(self) -> RowKernelConfig:
        """With no tuning entry, a cluster holds as much as it can. A lone block leaves room for a second."""
        if self.tuned_config is not None:
            return RowKernelConfig(**dict(self.tuned_config))
        whole, half = (launch.get_cache_bytes(self.gpu.shared_memory_bytes, count) for count in (1, 2))
        if self.gpu.compute_capability < launch.MIN_CLUSTER_CAPABILITY:
            return RowKernelConfig(_SEGMENT_BYTES, 1, _WARPGROUP_COUNT, half, half)
        return RowKernelConfig(_SEGMENT_BYTES, launch.MAX_CLUSTER_SIZE, _WARPGROUP_COUNT, whole, half)

    def list_configs(self, op: RowOp, call_spec: CallSpec) -> list[dict[str, Any]]:
        default = self.get_kernel_config()
        whole, half = (launch.get_cache_bytes(self.gpu.shared_memory_bytes, count) for count in (1, 2))
        configs = [
            default,
            default._replace(segment_bytes=_SEGMENT_BYTES // 2),
            default._replace(warpgroup_count=2 * _WARPGROUP_COUNT, cache_bytes=whole, term_cache_bytes=whole),
            default._replace(segment_bytes=_SEGMENT_BYTES * 2),
            default._replace(cache_bytes=half, term_cache_bytes=0),
            default._replace(cluster_size=1, cache_bytes=half),
        ]
        input_count = 2 if op.compute_terms or "distributions" in call_spec.options else 1
        itemsizes = [launch.get_logits_dtype(call_spec).itemsize] * input_count
        return launch.list_distinct_configs(
            configs, lambda config: tile_row(call_spec.shape[-1], itemsizes, config, bool(op.compute_terms))
        )

    def evaluate_softmax(self, op: RowOp, call: RowCall) -> tuple[Outputs, Gradients]:
        data = launch.get_scalar_data(op, call)
        inputs = create_softmax_inputs(op, call)
        if data is None or not all(map(_can_launch, inputs)):
            return super().evaluate_softmax(op, call)
        dtypes = [call.gradient_dtype or call.logits[0].dtype, *(logits.dtype for logits in call.logits[1:])]
        gradient_dtypes = select_by_flags(tuple(map(np.dtype, dtypes)), call.needs_grad)
        (stats, sums), gradients = self._launch_kernel(inputs, op, data, call.cotangents, gradient_dtypes)
        assert op.compute_outputs is not None
        return op.compute_outputs(RowState(stats, call.data, sums, call.needs_grad)), gradients

    def compute_stats(self, softmax_input: SoftmaxInput) -> SoftmaxStats:
        if not _can_launch(softmax_input):
            return super().compute_stats(softmax_input)
        return self._launch_kernel([softmax_input], None, {}, {}, (None,))[0].stats[0]

    def _launch_kernel(
        self,
        inputs: Sequence[SoftmaxInput],
        op: RowOp | None,
        data: dict[str, Array],
        cotangents: Cotangents,
        gradient_dtypes: tuple[Any, ...],
    ) -> tuple["KernelResults", Gradients]:
        from jaxloss._backends.mosaic_gpu.rows import kernel, passes  # Pallas is slow to import.

        first, logits = inputs[0], tuple(softmax_input.logits for softmax_input in inputs)
        row_count, class_count = first.logits.shape
        distributions = (
            jnp.broadcast_to(first.targets, first.logits.shape) if first.has_distributions else None
        )
        per_row = (
            first.targets if first.has_labels else None,
            None if first.mask is None else first.mask.astype(np.int32),
            tuple(softmax_input.transform for softmax_input in inputs),
            data,
            jax.tree.map(lambda cotangent: jnp.asarray(cotangent, np.float32), cotangents),
        )
        per_row = jax.tree.map(lambda array: jnp.broadcast_to(array.ravel(), row_count), per_row)
        operands = passes.KernelInputs(tuple(map(launch.require_cuda, logits)), distributions, *per_row)

        config = launch.limit_to_interpreter_threads(self.get_kernel_config())
        itemsizes = [array.dtype.itemsize for array in jax.tree.leaves((logits, distributions))]
        needs_grad = [dtype is not None for dtype in gradient_dtypes]
        has_term = bool(op and op.compute_terms) and needs_grad == [True, False]
        spec = passes.KernelSpec(
            tile_row(class_count, itemsizes, config, has_term),
            first.with_smoothing,
            first.with_entropy,
            first.with_small_sum,
            op,
            gradient_dtypes,
        )
        results, gradients = compat.cast_to_varying(
            kernel.run_kernel(spec, operands), compat.get_varying_axes(operands)
        )
        return jax.tree.map(lambda array: apply_mask(first.mask, array, 1), results), gradients


def _can_launch(softmax_input: SoftmaxInput) -> bool:
    """Distributions and a second input may have another dtype than the logits that selected the backend."""
    arrays = softmax_input.logits, *[softmax_input.targets] * softmax_input.has_distributions
    return softmax_input.logits.size != 0 and all(array.dtype in launch.DTYPES for array in arrays)
