"""The linear backend for any op and device: it materializes a chunk's logits, and gives them to a backend."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp

from jaxloss._backends.interface import Backend, Outputs, RowCall, RowOp
from jaxloss._backends.linear_interface import (
    EvaluateChunk,
    LinearBackend,
    LinearCall,
    LogitsGradient,
    get_dlogits_dtype,
    round_chunk_size,
)
from jaxloss._linear import matmuls
from jaxloss._numerics.masking import apply_mask
from jaxloss._ops.evaluation import evaluate_op


@dataclass(frozen=True)
class MaterializedLogits(LinearBackend):
    row_backend: Backend | None
    """With None it is the reference."""

    @property
    def is_differentiable(self) -> bool:
        return self.row_backend is None

    def get_chunk_size(self, call: LinearCall) -> int:
        feature_count, class_count, shard = call.layers[0].hidden.shape[1], call.class_count, call.shard
        if not isinstance(class_count, int):  # as for info_nce with a symbolic batch
            return 1024
        if shard.platform == "cpu":
            return max(256, min(feature_count // 4, 512), 2**21 // class_count)
        return round_chunk_size(2**28 // class_count) * (1 if shard.is_manual else shard.device_count)

    def create_chunk_evaluator(self, op: RowOp, call: LinearCall) -> EvaluateChunk:
        return partial(self._evaluate_chunk, op)

    def _evaluate_chunk(
        self, op: RowOp, call: LinearCall
    ) -> tuple[Outputs, tuple[LogitsGradient | None, ...]]:
        # A class that is only padding is masked, as a bias of -inf would mask it.
        all_logits = map(matmuls.compute_logits, call.configs, call.layers)
        row_call = RowCall(
            call.class_axis,
            tuple(apply_mask(call.class_mask, logits, -jnp.inf) for logits in all_logits),
            call.data,
            call.mask,
            call.outputs,
            call.cotangents,
            tuple(map(any, call.needs_grad)),
            get_dlogits_dtype(call.layers[0]),
        )
        outputs, gradients = evaluate_op(op, self.row_backend, row_call)
        return outputs, tuple(
            None if gradient is None else LogitsGradient(apply_mask(call.class_mask, gradient))
            for gradient in gradients
        )
