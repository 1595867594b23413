"""CTC's forward and backward recursions in one Pallas Mosaic GPU launch.

One warpgroup takes one sequence, and holds its states in registers. It visits the frames in groups: it loads
the next group before it computes this one, and stores a group's results at once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu.ctc.steps import EXCHANGE_SIZE, KernelSteps, create_thread_indices
from jaxloss._backends.mosaic_gpu.launch import WARPGROUP_SIZE
from jaxloss._backends.mosaic_gpu.layouts import create_filled_tile, set_layout
from jaxloss._numerics.ctc_steps import ForwardState, LogRatios, Posteriors, create_initial_state


class KernelInputs(NamedTuple):
    log_probs: Any
    """[sequences, frames, indices], in whole groups of frames and whole tiles of indices."""
    is_repeat: Any
    """[sequences, indices], as 0 or 1."""
    frame_counts: Any
    label_counts: Any


class _KernelOutputs(NamedTuple):
    log_likelihoods: Any
    """A tile for each sequence, which is 0 in all threads but one."""
    log_ratios: Any = None
    """From the forward recursion to the backward one. A kernel's device memory is among its outputs."""
    posteriors: Any = None
    """For each frame, the label states' tiles and then the sum of the blank states' tiles."""


def _load_tile(ref: Any, row: tuple[Array, ...], tile: int) -> Array:
    return set_layout(ref[*row, pl.ds(tile * WARPGROUP_SIZE, WARPGROUP_SIZE)], 1)


def _fold_groups[Carry, Frame](
    group_count: Array,
    is_reversed: bool,
    load_group: Callable[[Array], list[Frame]],
    run_step: Callable[[Carry, Frame], tuple[Carry, list[Array]]],
    output_ref: Any,
    carry: Carry,
) -> Carry:
    """A scan over the frames. Each step's tiles go to `output_ref`, unless that is None."""
    order = slice(None, None, -1 if is_reversed else 1)

    def get_group(iteration: Array) -> Array:
        """Clamped, since the last iteration also loads a group, as does a sequence with no frames."""
        group = group_count - 1 - iteration if is_reversed else jnp.minimum(iteration, group_count - 1)
        return jnp.maximum(group, 0)

    def visit_group(iteration: Array, state: tuple[Carry, list[Frame]]) -> tuple[Carry, list[Frame]]:
        (carry, frames), next_frames = state, load_group(get_group(iteration + 1))
        outputs = []
        for frame in frames[order]:
            carry, tiles = run_step(carry, frame)
            outputs.append(tiles)
        if output_ref is not None:
            output_ref[lax.axis_index("sequence"), get_group(iteration)] = jnp.concatenate(
                jax.tree.leaves(outputs[order])
            )
        return carry, next_frames

    first = np.int32(0)
    return lax.fori_loop(first, group_count, visit_group, (carry, load_group(get_group(jnp.int32(first)))))[0]


def _run_sequence(group_size: int, inputs: KernelInputs, outputs: _KernelOutputs, exchange: Any) -> None:
    sequence, tile_count = lax.axis_index("sequence"), inputs.is_repeat.shape[1] // WARPGROUP_SIZE
    tiles, zeros = range(tile_count), create_filled_tile(1, 0)
    frame_starts = range(0, group_size * tile_count, tile_count)
    indices = [create_thread_indices() * tile_count + tile for tile in tiles]
    group_count = lax.div(inputs.frame_counts[sequence] + (group_size - 1), np.int32(group_size))
    label_count = inputs.label_counts[sequence]
    steps = KernelSteps([_load_tile(inputs.is_repeat, (sequence,), tile) != 0 for tile in tiles], exchange)

    def load_log_probs(group: Array) -> list[tuple[Array, list[Array]]]:
        return [
            (
                inputs.log_probs[sequence, group, start * WARPGROUP_SIZE],
                [_load_tile(inputs.log_probs, (sequence, group), start + tile) for tile in tiles],
            )
            for start in frame_starts
        ]

    def run_forward_step(
        states: list[ForwardState], frame: tuple[Array, list[Array]]
    ) -> tuple[list[ForwardState], list[Array]]:
        next_states, log_ratios = steps.run_forward_step(states, *frame)
        return next_states, jax.tree.leaves(log_ratios)

    def load_log_ratios(group: Array) -> list[list[LogRatios]]:
        load_tile = functools.partial(_load_tile, outputs.log_ratios, (sequence, group))
        return [
            [(load_tile(2 * (start + tile)), load_tile(2 * (start + tile) + 1)) for tile in tiles]
            for start in frame_starts
        ]

    def run_backward_step(
        states: list[Posteriors], log_ratios: list[LogRatios]
    ) -> tuple[list[Posteriors], list[Array]]:
        blank_states, label_states = zip(*states, strict=True)
        blank_sum = functools.reduce(jnp.add, blank_states)
        return steps.run_backward_step(states, log_ratios), [*label_states, blank_sum]

    states = [create_initial_state(index == 0, zeros) for index in indices]
    states = _fold_groups(group_count, False, load_log_probs, run_forward_step, outputs.log_ratios, states)
    finished = [
        steps.finish_forward(state, index == label_count, zeros)
        for state, index in zip(states, indices, strict=True)
    ]
    log_likelihoods, posteriors = zip(*finished, strict=True)
    outputs.log_likelihoods[sequence] = functools.reduce(jnp.add, log_likelihoods)
    if outputs.posteriors is not None:
        _fold_groups(group_count, True, load_log_ratios, run_backward_step, outputs.posteriors, [*posteriors])


def run_kernel(inputs: KernelInputs, group_size: int, needs_grad: bool) -> tuple[Array, Array | None]:
    """The log-likelihoods and their gradient for `log_probs`, which is not written past a sequence's end."""
    sequence_count, frame_count, index_count = inputs.log_probs.shape
    groups_shape = sequence_count, frame_count // group_size
    shapes: list[tuple[int, ...]] = [(sequence_count, WARPGROUP_SIZE)]
    if needs_grad:
        shapes += [
            (*groups_shape, group_size * size) for size in (2 * index_count, index_count + WARPGROUP_SIZE)
        ]

    def ctc_recursions(*refs: Any) -> None:
        input_refs, output_refs = refs[: len(inputs)], refs[len(inputs) : -1]
        _run_sequence(group_size, KernelInputs(*input_refs), _KernelOutputs(*output_refs), refs[-1])

    results = plgpu.kernel(
        ctc_recursions,
        out_type=[jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes],
        scratch_types=[plgpu.SMEM((EXCHANGE_SIZE,), np.float32)],
        # Warpgroup semantics cannot concatenate tiles of this layout.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        grid=(sequence_count,),
        grid_names=("sequence",),
    )(*inputs._replace(log_probs=inputs.log_probs.reshape(*groups_shape, -1)))
    outputs = _KernelOutputs(*results)
    if not needs_grad:
        return outputs.log_likelihoods.sum(-1), None
    posteriors = outputs.posteriors.reshape(sequence_count, frame_count, -1)
    is_blank = lax.broadcasted_iota(np.int32, inputs.log_probs.shape, 2) == 0
    blank_posteriors = posteriors[..., index_count:].sum(-1, keepdims=True)
    return outputs.log_likelihoods.sum(-1), jnp.where(
        is_blank, blank_posteriors, posteriors[..., :index_count]
    )
