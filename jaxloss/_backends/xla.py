"""The backend for any device and sharding. The others override the reductions that they do faster."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jax import Array

from jaxloss._backends import xla_stats
from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.cpu import reductions
from jaxloss._backends.cpu.buffers import materialize_and_sum
from jaxloss._backends.interface import Backend, CallSpec, Gradients, Outputs, RowCall, RowOp, RowState
from jaxloss._backends.tiles import SoftmaxInput, Tile
from jaxloss._numerics.barriers import force_recompute
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.norms import ScaledNorm, compute_scaled_norm
from jaxloss._numerics.softmax_stats import SoftmaxStats

MAX_SHARED_ELEMENT_COUNT = 2**20
"""Below this size, materializing the exponentials costs less than computing them in two passes."""


class XlaBackend(Backend):
    def evaluate_softmax(self, op: RowOp, call: RowCall) -> tuple[Outputs, Gradients]:
        inputs = create_softmax_inputs(op, call)
        return self.evaluate_from_stats(op, call, inputs, tuple(map(self.compute_stats, inputs)))

    def compute_stats(self, softmax_input: SoftmaxInput) -> SoftmaxStats:
        return xla_stats.compute_stats(softmax_input)

    def evaluate_from_stats(
        self, op: RowOp, call: RowCall, inputs: Sequence[SoftmaxInput], stats: Sequence[SoftmaxStats]
    ) -> tuple[Outputs, Gradients]:
        state = RowState(tuple(stats), call.data, {}, call.needs_grad)

        def start_pass(previous: Any) -> list[Tile]:
            """Each barrier takes the last one's results. XLA would merge two with the same operands."""
            nonlocal inputs, state
            if not _is_small(call.logits[0].size):
                inputs, new_stats = _force_new_pass((state.sums, previous), inputs, state.stats)
                state = state._replace(stats=new_stats)
            return list(map(Tile, inputs, state.stats))

        def trace_terms(compute_terms: Callable[..., dict], previous: Any) -> dict[str, Array]:
            tiles = start_pass(previous)
            return compute_terms(state, *tiles)

        for compute_terms in op.compute_terms:
            sums, gradient_term = self.sum_terms(call, partial(trace_terms, compute_terms))
            state = state._replace(sums=state.sums | sums)
            if gradient_term is not None:
                state = state._replace(gradient_term=gradient_term)
        is_new_pass = call.cotangents and (op.compute_terms or not self.may_share_exp(call.logits[0]))
        tiles = start_pass(()) if is_new_pass else list(map(Tile, inputs, state.stats))
        return finish_op(op, call, state, tiles)

    def may_share_exp(self, logits: Array) -> bool:
        """Whether XLA may materialize the exponentials of the statistics for the gradient."""
        return isinstance(logits.size, int) and logits.size < MAX_SHARED_ELEMENT_COUNT

    def sum_terms(
        self, call: RowCall, trace_terms: Callable[[Any], dict[str, Array]]
    ) -> tuple[dict[str, Array], Array | None]:
        """The sums and `RowState.gradient_term`. `trace_terms(previous)` starts a pass after `previous`."""
        sums: dict[str, Array] = {}
        terms, gradient_term = trace_terms(()), None
        for index, name in enumerate(terms):
            term = (trace_terms(sums) if index else terms)[name]
            if name == "gradient" and call.class_axis.local and term.dtype == call.logits[0].dtype:
                gradient_term, sums[name] = materialize_and_sum(term, call.class_axis.axis)
            else:
                sums[name] = call.class_axis.sum(term)
        return sums, gradient_term

    def compute_norm(
        self, call: RowCall, get_vectors: Callable[..., Array], arrays: tuple[Array, ...]
    ) -> ScaledNorm:
        return compute_scaled_norm(get_vectors(*arrays), call.class_axis.sum)

    def find_max_ties(self, class_axis: ClassAxis, values: Array) -> tuple[Array, Array, Array | None]:
        """On a CPU the gradient's buffer holds `values`, and then the mask."""
        row_max, dtype = class_axis.max_or_nan(values), get_compute_dtype(values)
        is_max = (values == row_max).astype(dtype)
        if not class_axis.local or values.dtype != dtype or reductions.is_unrolled(values, class_axis.axis):
            return row_max, class_axis.sum(is_max), None
        is_max, tie_count = materialize_and_sum(is_max, class_axis.axis)
        return row_max, tie_count, is_max


XLA_BACKEND = XlaBackend()


def create_softmax_inputs(op: RowOp, call: RowCall) -> list[SoftmaxInput]:
    targets = call.data.get("targets") if op.uses_targets else None
    return [
        SoftmaxInput(
            logits,
            LogitTransform.from_data(call.data, index),
            targets,
            call.mask,
            call.class_axis,
            get_compute_dtype(call.logits, targets),
            with_smoothing=targets is not None and "smoothing" in call.data,
            with_entropy=op.uses_entropy,
            with_small_sum=len(call.logits) == 1,
        )
        for index, logits in enumerate(call.logits)
    ]


def finish_op(op: RowOp, call: RowCall, state: RowState, tiles: Sequence[Tile]) -> tuple[Outputs, Gradients]:
    """The outputs and, in one more pass, the gradients."""
    assert op.compute_outputs is not None
    assert op.create_gradient is not None
    if not call.cotangents:
        return op.compute_outputs(state), (None,) * len(tiles)
    gradients = op.create_gradient(state, call.cotangents)(*tiles)
    return op.compute_outputs(state), tuple(
        apply_mask(call.mask, tile.pull_back(gradient)) if needs_grad else None
        for tile, gradient, needs_grad in zip(tiles, gradients, call.needs_grad, strict=True)
    )


def _force_new_pass(
    previous: Any, inputs: Sequence[SoftmaxInput], stats: tuple[SoftmaxStats, ...]
) -> tuple[list[SoftmaxInput], tuple[SoftmaxStats, ...]]:
    """Block CSE with the earlier passes, so that XLA recomputes exp(logits) instead of materializing it."""
    small = stats, [softmax_input.transform for softmax_input in inputs]
    large = [(softmax_input.logits, softmax_input.targets) for softmax_input in inputs]
    (stats, transforms), large = force_recompute(previous, small, large)
    return [
        replace(softmax_input, logits=logits, targets=targets, transform=transform)
        for softmax_input, (logits, targets), transform in zip(inputs, large, transforms, strict=True)
    ], stats


def is_worth_tuning(op: RowOp, call_spec: CallSpec) -> bool:
    """Whether a platform's own reductions can be faster than this backend's."""
    return not op.is_reference_only and (call_spec.is_linear or not _is_small(math.prod(call_spec.shape)))


def _is_small(element_count: Any) -> bool:
    return isinstance(element_count, int) and element_count < reductions.MIN_TUNED_ELEMENT_COUNT
