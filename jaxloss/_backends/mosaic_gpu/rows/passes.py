"""A warpgroup's part of the passes over one row.

Each warpgroup reduces its segments around their own maxima, and one exchange gives them all the row's
statistics. The op's own passes and its gradient follow.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss._backends.class_axis import INVALID_LABEL
from jaxloss._backends.interface import RowOp, RowState
from jaxloss._backends.mosaic_gpu.elementary import RowTransform, create_row_transform
from jaxloss._backends.mosaic_gpu.layouts import create_filled_tile
from jaxloss._backends.mosaic_gpu.rows import exchange
from jaxloss._backends.mosaic_gpu.rows.kernel_math import KernelFunction, call_in_kernel
from jaxloss._backends.mosaic_gpu.rows.segments import Row, Segment, Window
from jaxloss._backends.mosaic_gpu.rows.tile import KernelTile, TileData
from jaxloss._backends.mosaic_gpu.rows.tiling import RowTiling
from jaxloss._numerics import online_softmax
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._numerics.online_softmax import Accumulator
from jaxloss._numerics.softmax_stats import EXP_UNDERFLOW_BOUND, SoftmaxStats

_LARGEST = float(np.finfo(np.float32).max)


class KernelSpec(NamedTuple):
    tiling: RowTiling
    with_smoothing: bool
    with_entropy: bool
    with_small_sum: bool
    op: RowOp | None
    """None for the statistics alone."""
    gradient_dtypes: tuple[Any, ...]
    """For each input, or None if it needs no gradient."""


class KernelInputs(NamedTuple):
    """`logits` and `distributions` are [rows, classes], and every other array is [rows]."""

    logits: tuple[Any, ...]
    distributions: Any
    labels: Any
    mask: Any
    transforms: tuple[LogitTransform, ...]
    data: dict[str, Any]
    cotangents: dict[str, Any]


class KernelResults(NamedTuple):
    stats: tuple[SoftmaxStats, ...]
    sums: dict[str, Array]


class RowProgram:
    """One warpgroup's part of the passes over one row."""

    def __init__(
        self, spec: KernelSpec, refs: KernelInputs, peers: exchange.Exchange, term_cache: Any
    ) -> None:
        self.spec, self.refs, self.peers, self.row, self.term_cache = spec, refs, peers, peers.row, term_cache
        self.label, transforms, self.data, self.cotangents = jax.tree.map(
            lambda ref: ref[self.row.index], (refs.labels, refs.transforms, refs.data, refs.cotangents)
        )
        self.transforms = list(map(create_row_transform, transforms))

    def load_tiles(self, window: Window) -> TileData:
        tiles = [window.load_tile(cache).astype(np.float32) for _, cache, _ in self.row.inputs]
        targets = None if self.refs.distributions is None else tiles.pop()
        return TileData(tuple(tiles), targets, None if self.label is None else self.label - window.column)

    def create_tiles(self, data: TileData, shifts: Sequence[Array]) -> list[KernelTile]:
        return [KernelTile(data, index, self.transforms[index], shift) for index, shift in enumerate(shifts)]

    def trace_terms(self, compute_terms: Callable[[TileData], Any]) -> KernelFunction:
        tile: Any = jax.ShapeDtypeStruct((self.spec.tiling.tile_size,), np.float32)
        targets = None if self.refs.distributions is None else tile
        return KernelFunction(compute_terms, TileData((tile,) * len(self.transforms), targets, self.label))

    def sum_terms(self, segment: Segment, compute_terms: KernelFunction, term_cache: Any = None) -> Any:
        def add_terms(window: Window, totals: Any) -> Any:
            terms = compute_terms(self.load_tiles(window))
            if term_cache is not None:
                term_cache.store_term(window, terms["gradient"])
            return jax.tree.map(jnp.add, totals, terms)

        zeros = jax.tree.map(
            lambda _: create_filled_tile(self.spec.tiling.vector_size, 0), compute_terms.result_types
        )
        return self.peers.reduce_tiles(jnp.sum, segment.fold_tiles(add_terms, zeros))

    def find_maxima(self, segment: Segment) -> list[Array]:
        """In the logits' own dtype, which takes one instruction for two half-precision elements."""
        caches = [cached.cache for cached in self.row.inputs[: len(self.transforms)]]
        maxima = segment.fold_tiles(
            lambda window, maxima: list(map(jnp.maximum, maxima, map(window.load_tile, caches))),
            [create_filled_tile(self.spec.tiling.vector_size, -np.inf, cache.dtype) for cache in caches],
        )
        maxima = self.peers.reduce_tiles(lambda tile: tile.astype(np.float32).max(), maxima)
        return [transform.apply(value)[0] for transform, value in zip(self.transforms, maxima, strict=True)]

    def reduce_segment(self, segment: Segment) -> list[Accumulator]:
        spec, maxima = self.spec, self.find_maxima(segment)
        shifts = [jnp.clip(value, -_LARGEST, _LARGEST) for value in maxima]

        def compute_terms(data: TileData) -> list[_StatsTerms]:
            tiles = self.create_tiles(data, shifts)
            return [_compute_stats_terms(spec, data, *pair) for pair in zip(tiles, maxima, strict=True)]

        def create_accumulator(row_max: Array, sums: _StatsTerms) -> Accumulator:
            position_count = spec.tiling.tile_count * spec.tiling.tile_size
            tie_count = 0 if sums.is_below_max is None else position_count - sums.is_below_max
            return Accumulator(
                row_max, sums.exp + (tie_count - 1), sums.weights, sums.weighted_gaps, sums.exp_gaps
            )

        return list(map(create_accumulator, maxima, self.sum_terms(segment, self.trace_terms(compute_terms))))

    def compute_stats(self) -> tuple[SoftmaxStats, ...]:
        spec, has_distributions = self.spec, self.refs.distributions is not None
        label_logits = [self.load_label_logit(ref) for ref in self.refs.logits]
        identity = online_softmax.create_identity(has_distributions + spec.with_smoothing, spec.with_entropy)
        identities = jax.tree.map(jnp.float32, [identity] * len(self.transforms))
        combine = KernelFunction(
            lambda *pair: list(map(online_softmax.combine_accumulators, *pair)), identities, identities
        )
        accumulators = self.reduce_row(0, self.reduce_segment, combine, identities)

        def create_stats(accumulator: Accumulator, transform: RowTransform, label_logit: Any) -> SoftmaxStats:
            stats = online_softmax.create_stats(accumulator, has_distributions, spec.with_smoothing)
            if label_logit is None:
                return stats
            label_tile = KernelTile(TileData((label_logit,), None, None), 0, transform, stats.shift)
            return stats.add_label(accumulator.row_max, label_tile.values)

        return call_in_kernel(lambda: tuple(map(create_stats, accumulators, self.transforms, label_logits)))

    def load_label_logit(self, logits_ref: Any) -> Array | None:
        if self.label is None:
            return None
        logit = logits_ref[self.row.get_offset(jnp.maximum(self.label, 0))].astype(np.float32)
        return jnp.where(self.label == INVALID_LABEL, np.float32(np.nan), logit)

    def reduce_row[Values](
        self,
        pass_index: int,
        reduce_segment: Callable[[Segment], Values],
        combine: Callable[[Values, Values], Values],
        identity: Values,
    ) -> Values:
        def accumulate_segment(segment: Segment, values: Values) -> Values:
            is_only_segment = self.spec.tiling.segment_count == 1
            return reduce_segment(segment) if is_only_segment else combine(values, reduce_segment(segment))

        return self.peers.combine_over_row(
            pass_index, combine, self.row.fold_segments(accumulate_segment, identity)
        )

    def run_pass(self, pass_index: int, compute_terms: Callable[..., dict], state: RowState) -> RowState:
        shifts = [stats.shift for stats in state.stats]
        traced = self.trace_terms(lambda data: compute_terms(state, *self.create_tiles(data, shifts)))
        if not traced.result_types:
            return state
        assert self.term_cache is None or "gradient" not in state.sums, "the second input is overwritten"
        term_cache = self.term_cache if "gradient" in traced.result_types else None
        sums = self.reduce_row(
            pass_index,
            lambda segment: self.sum_terms(segment, traced, term_cache),
            functools.partial(jax.tree.map, jnp.add),
            dict.fromkeys(traced.result_types, jnp.float32(0)),
        )
        return state._replace(sums=state.sums | sums)

    def write_gradients(self, op: RowOp, state: RowState, gradient_refs: Sequence[Any]) -> None:
        cotangents = jax.tree.map(self.transforms[0].divide_by_temperature, self.cotangents)

        def compute_gradients(data: TileData) -> list[Array | None]:
            assert op.create_gradient is not None
            tiles = self.create_tiles(data, [stats.shift for stats in state.stats])
            gradients = op.create_gradient(state._replace(gradient_term=data.gradient_term), cotangents)(
                *tiles
            )
            return [
                tile.pull_back(gradient) if needs_grad else None
                for tile, gradient, needs_grad in zip(tiles, gradients, state.needs_grad, strict=True)
            ]

        def write_window(window: Window) -> None:
            data = self.load_tiles(window)
            if self.term_cache is not None and "gradient" in state.sums:
                data = data._replace(gradient_term=self.term_cache.load_term(window))
            jax.tree.map(window.store_tile, list(gradient_refs), call_in_kernel(compute_gradients, data))

        self.row.fold_segments(lambda segment, _: segment.cover_classes(write_window), None)

    def run_passes(self, gradient_refs: Sequence[Any]) -> KernelResults:
        op, needs_grad = self.spec.op, tuple(ref is not None for ref in gradient_refs)
        state = RowState(self.compute_stats(), self.data, {}, needs_grad)
        for pass_index, compute_terms in enumerate(op.compute_terms if op else (), start=1):
            state = self.run_pass(pass_index, compute_terms, state)
        if op and any(needs_grad):
            self.write_gradients(op, state, gradient_refs)
        return KernelResults(state.stats, state.sums)


class _StatsTerms(NamedTuple):
    """The terms of an `Accumulator`, or their sums."""

    is_below_max: Array | None
    """With `with_small_sum`, 0 at each maximum and 1 elsewhere. `exp` is then 0 at each maximum too."""
    exp: Array
    weights: tuple[Array, ...]
    weighted_gaps: tuple[Array, ...]
    exp_gaps: Array | None


def _compute_stats_terms(spec: KernelSpec, data: TileData, tile: KernelTile, row_max: Array) -> _StatsTerms:
    is_below_max = jnp.where(tile.shifted != 0, np.float32(1), np.float32(0)) if spec.with_small_sum else None
    weights = online_softmax.compute_weights(
        data.targets, tile.is_masked if spec.with_smoothing else None, np.float32
    )
    return _StatsTerms(
        is_below_max,
        tile.exp if is_below_max is None else tile.exp * is_below_max,
        weights,
        tuple(online_softmax.compute_weighted_gaps(array, tile.values, row_max) for array in weights),
        tile.exp * jnp.minimum(-tile.shifted, EXP_UNDERFLOW_BOUND) if spec.with_entropy else None,
    )


def write_zeros(row: Row, gradient_refs: Sequence[Any]) -> None:
    def write_window(window: Window) -> None:
        for ref in gradient_refs:
            window.store_tile(ref, create_filled_tile(window.vector_size, 0))

    if gradient_refs:
        row.fold_segments(lambda segment, _: segment.cover_classes(write_window), None, reads_inputs=False)
