"""The backends for arrays that are whole on one CPU device."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.cpu import kl_divergence, softmax_stats
from jaxloss._backends.cpu.padding import pad_rows_to_thread_count
from jaxloss._backends.cpu.recompute import recompute_if
from jaxloss._backends.interface import CallSpec, Gradients, Outputs, RowCall, RowOp, RowState
from jaxloss._backends.tiles import SoftmaxInput, Tile
from jaxloss._backends.xla import XlaBackend, create_softmax_inputs, finish_op, is_worth_tuning
from jaxloss._numerics.barriers import prevent_cse_on_cpu
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.norms import ScaledNorm, compute_scaled_norm, get_square_sum_bound
from jaxloss._numerics.softmax_stats import SoftmaxStats


class _LocalCpuBackend(XlaBackend):
    is_linear: bool

    def find_unsupported_reason(self, op: RowOp, call_spec: CallSpec) -> str | None:
        if call_spec.platform != "cpu" or not call_spec.is_local:
            return "it needs arrays that are whole on one CPU device"
        if call_spec.is_linear != self.is_linear:
            return "it is for a linear loss" if self.is_linear else "it is not for a linear loss"
        return None if is_worth_tuning(op, call_spec) else "the call is too small, or the op has no fast path"

    def evaluate_softmax(self, op: RowOp, call: RowCall) -> tuple[Outputs, Gradients]:
        if op.name == "kl_divergence" and kl_divergence.is_supported(call):
            return kl_divergence.evaluate_kl(op, call, is_in_loop=self.is_linear)
        return super().evaluate_softmax(op, call)


class CpuChunkBackend(_LocalCpuBackend):
    """For a linear loss's chunk. Beside a matmul the maximum is cheap, and a fallback is slow to compile."""

    is_linear = True

    def may_share_exp(self, logits: Array) -> bool:
        return True


class CpuBackend(_LocalCpuBackend):
    is_linear = False

    def call_on_rows[Result](self, evaluate: Callable[..., Result], axis: int, *args: Any) -> Result:
        return pad_rows_to_thread_count(evaluate, axis, *args)

    def evaluate_softmax(self, op: RowOp, call: RowCall) -> tuple[Outputs, Gradients]:
        softmax_input = create_softmax_inputs(op, call)[0]
        is_one_pass = len(call.logits) == 1 and not op.compute_terms
        if not (call.cotangents and is_one_pass and softmax_stats.supports_targets(softmax_input)):
            return super().evaluate_softmax(op, call)
        stats, exp_logits = softmax_stats.compute_target_stats(softmax_input, with_gradient=True)
        logits, targets, stats = prevent_cse_on_cpu((softmax_input.logits, softmax_input.targets, stats))
        tile = Tile(replace(softmax_input, logits=logits, targets=targets), stats, exp_logits)
        return finish_op(op, call, RowState((stats,), call.data, {}, call.needs_grad), [tile])

    def compute_stats(self, softmax_input: SoftmaxInput) -> SoftmaxStats:
        if softmax_stats.supports_targets(softmax_input):
            return softmax_stats.compute_target_stats(softmax_input, with_gradient=False)[0]
        if softmax_input.with_entropy and softmax_input.targets is None:
            return softmax_stats.compute_entropy_stats(softmax_input)
        return super().compute_stats(softmax_input)

    def compute_norm(
        self, call: RowCall, get_vectors: Callable[..., Array], arrays: tuple[Array, ...]
    ) -> ScaledNorm:
        """A CPU takes one sum a pass, so the two rescaled sums are computed only if a row needs them."""
        vectors = get_vectors(*prevent_cse_on_cpu(arrays))
        square_sum, bound = call.class_axis.sum_branchless(vectors * vectors), get_square_sum_bound(vectors)
        return recompute_if(
            apply_mask(call.mask, (square_sum > bound) | (square_sum < 1 / bound)).any(),
            ScaledNorm(jnp.ones_like(square_sum), jnp.sqrt(square_sum)),
            lambda arrays: compute_scaled_norm(get_vectors(*arrays), call.class_axis.sum),
            arrays,
        )


CPU_BACKEND, CPU_CHUNK_BACKEND = CpuBackend(), CpuChunkBackend()
