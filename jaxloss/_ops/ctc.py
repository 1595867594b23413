"""The CTC loss of a sequence of rows of logits, and its gradient, which JAX can differentiate again."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.class_axis import INVALID_LABEL, ClassAxis
from jaxloss._backends.interface import CallSpec, Implementation, Outputs, RowOp
from jaxloss._backends.mosaic_gpu.ctc.backend import CtcKernelBackend
from jaxloss._backends.mosaic_gpu.ctc.columns import add_to_symbols, gather_symbols
from jaxloss._backends.mosaic_gpu.ctc.tiling import interleave_indices
from jaxloss._backends.tuning import get_default_gpu
from jaxloss._backends.xla import XLA_BACKEND
from jaxloss._jax import compat, indexing
from jaxloss._jax.placement import get_mesh, has_hidden_shards, is_axis_sharded, is_local
from jaxloss._jax.platforms import Platform, call_with_platform
from jaxloss._jax.primitive import BroadcastBatch, TransformRules, call_elementwise_linear, call_with_rules
from jaxloss._jax.sharding import map_over_shards
from jaxloss._jax.tangents import compute_sparse_jvp
from jaxloss._numerics.barriers import add_barrier
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.masking import apply_mask
from jaxloss._ops.ctc_frames import FrameSoftmax, convert_to_loss
from jaxloss._ops.ctc_lattice import ScanSteps, sum_over_alignments
from jaxloss._ops.selection import select_backend


def _compute_reference(_: ClassAxis, logits: Array, **data: Array) -> Outputs:
    return {"loss": _evaluate_with_scan(logits, **data)[0]}


CTC = RowOp("ctc", _compute_reference)
"""Its loss spans a sequence of rows. Its `CallSpec` has the lattice's shape: [..., frames, 1 + labels]."""


def compute_ctc_loss(
    implementation: Implementation, logits: Array, symbols: Array, is_frame: Array, is_label: Array
) -> Array:
    """`symbols` are the blank and then the labels. The flags are false for padding."""
    arrays = logits, symbols, is_frame, is_label
    call_spec = CallSpec(
        shape=(*logits.shape[:-1], symbols.shape[-1]),
        dtype=logits.dtype,
        compute_dtype=get_compute_dtype(logits),
        axis=-1,
        options=frozenset({"labels"}),
        is_linear=False,
        is_local=bool(is_local(arrays)),
        has_split_classes=has_hidden_shards(arrays) or is_axis_sharded(logits, -1),
        is_materialized=True,  # XLA's path materializes the logits too.
        gpu=get_default_gpu(),
    )
    backend = select_backend(CTC, call_spec, implementation)
    if isinstance(backend, CtcKernelBackend) and logits.size:
        return _compute_loss(_KernelCall(backend, implementation), *arrays)
    return _compute_loss(None, *arrays)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_loss(kernel_call: "_KernelCall | None", *arrays: Array) -> Array:
    evaluate = _evaluate_with_scan if kernel_call is None else replace(kernel_call, needs_grad=False).bind
    return evaluate(*arrays)[0]


@_compute_loss.defjvp
def _compute_loss_jvp(
    kernel_call: "_KernelCall | None", primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    loss, gradient = _evaluate_with_scan(*primals) if kernel_call is None else kernel_call.bind(*primals)
    # The padding's tangent may be NaN. Its gradient is 0 already, so reverse mode needs no pass.
    tangent = call_elementwise_linear(
        apply_mask, lambda _, cotangent: cotangent, primals[2][..., None], tangents[0]
    )
    return loss, (gradient * tangent.astype(gradient.dtype)).sum((-2, -1))


def _find_repeats(symbols: Array) -> Array:
    """True at each index where the next symbol is the same."""
    padding = [(0, 0)] * (symbols.ndim - 1) + [(0, 1)]
    return symbols == jnp.pad(symbols[..., 1:], padding, constant_values=INVALID_LABEL)


def _evaluate_with_scan(logits: Array, symbols: Array, is_frame: Array, is_label: Array) -> tuple[Array, ...]:
    """The loss and its gradient, in code that JAX can differentiate."""
    softmax = FrameSoftmax(XLA_BACKEND, logits, indexing.gather_columns(logits, symbols), is_frame)
    log_likelihood, posteriors = sum_over_alignments(
        jnp.moveaxis(softmax.compute_log_probs(), -2, 0),
        ScanSteps([_find_repeats(symbols)]),
        is_label.sum(-1, dtype=jnp.int32),
    )
    gradient = softmax.compute_gradient(
        log_likelihood,
        jnp.moveaxis(posteriors, 0, -2),
        lambda array, values: indexing.scatter_add_columns(array, symbols, values),
    )
    return convert_to_loss(log_likelihood), gradient


@dataclass(frozen=True)
class _KernelCall:
    """The loss and, if it `needs_grad`, its gradient from the kernel. Their derivatives are the scan's."""

    backend: CtcKernelBackend
    implementation: Implementation
    needs_grad: bool = True

    def bind(self, *arrays: Array) -> tuple[Array, ...]:
        pruned = [replace(self, needs_grad=False)._create_rules(arrays)] if self.needs_grad else []
        return call_with_rules(self._create_rules(arrays), *arrays, pruned=pruned)

    def _create_rules(self, arrays: tuple[Array, ...]) -> TransformRules:
        def apply_vmap(broadcast_batch: BroadcastBatch, *arrays: Array) -> tuple[Array, ...]:
            return self.bind(*map(broadcast_batch, arrays))

        # Only tracing gives the interpreter's effects, a mesh's shardings, or a `custom_partitioning`.
        must_trace = compat.is_mosaic_interpreted() or jax.device_count() > 1 or not get_mesh(arrays).empty
        shapes = self._select_results((arrays[0].shape[:-2], arrays[0].shape))
        result_types = (
            None if must_trace else tuple(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
        )
        jvp = partial(compute_sparse_jvp, self._evaluate_with_scan)
        return TransformRules(self._evaluate_on_device, jvp, apply_vmap, result_types, self)

    def _select_results(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        return results if self.needs_grad else results[:1]

    def _evaluate_on_device(self, *arrays: Array) -> tuple[Array, ...]:
        def evaluate_on_platform(platform: Platform) -> tuple[Array, ...]:
            return self._map_over_shards(*arrays) if platform == "cuda" else self._evaluate_with_scan(*arrays)

        if self.implementation == "mosaic":
            return self._map_over_shards(*arrays)
        return call_with_platform(evaluate_on_platform)

    def _evaluate_with_scan(self, *arrays: Array) -> tuple[Array, ...]:
        return self._select_results(_evaluate_with_scan(*arrays))

    def _map_over_shards(self, *arrays: Array) -> tuple[Array, ...]:
        """Each device gets whole sequences."""
        batch = " ".join(f"batch{axis}" for axis in range(arrays[0].ndim - 2))
        inputs = tuple(
            f"{batch} {names}"
            for names in ("whole_frames whole_classes", "whole_symbols", "whole_frames", "whole_labels")
        )
        outputs = self._select_results((batch, inputs[0]))
        return map_over_shards(lambda _, *shards: self._evaluate_shard(*shards), arrays, inputs, outputs)

    def _evaluate_shard(
        self, logits: Array, symbols: Array, is_frame: Array, is_label: Array
    ) -> tuple[Array, ...]:
        logits = add_barrier(logits)  # Every pass must see the same bits, so none may recompute the logits.
        is_repeat, symbols = map(interleave_indices, (_find_repeats(symbols), symbols))
        softmax = FrameSoftmax(self.backend, logits, gather_symbols(logits, symbols), is_frame)
        log_likelihood, posteriors = self.backend.sum_over_alignments(
            softmax.compute_log_probs(), is_repeat, is_frame, is_label, self.needs_grad
        )
        if posteriors is None:
            return (convert_to_loss(log_likelihood),)
        gradient = softmax.compute_gradient(log_likelihood, posteriors, partial(add_to_symbols, symbols))
        return convert_to_loss(log_likelihood), gradient
