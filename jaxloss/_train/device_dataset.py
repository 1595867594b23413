"""A dataset that is stored entirely on the device, so that one compiled loop runs many steps."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxloss._jax.indexing import gather_rows
from jaxloss._jax.placement import get_mesh_axes
from jaxloss._train.arrays import replicate_on_mesh
from jaxloss._train.steps import (
    MAX_RANGE_STEPS,
    SMALL_MODEL_BYTES,
    Leaves,
    Position,
    Step,
    StepOutput,
    StepRange,
)


class Batching(NamedTuple):
    example_count: int
    batch_size: int
    drop_last: bool

    @property
    def complete_batch_count(self) -> int:
        return self.example_count // self.batch_size

    @property
    def distinct_sizes(self) -> tuple[int, ...]:
        """The size of a complete batch, then that of the partial last batch if there is one."""
        remainder = self.example_count % self.batch_size
        return (self.batch_size, remainder) if remainder and not self.drop_last else (self.batch_size,)

    @property
    def batches_per_epoch(self) -> int:
        return self.complete_batch_count + len(self.distinct_sizes) - 1


class _LoopConfig(NamedTuple):
    """The static arguments of a compiled loop."""

    batching: Batching
    shardings: tuple
    """The sharding of each data array, or None if it is on one device."""
    crosses_epochs: bool


class _Shuffle(NamedTuple):
    """An epoch's permutation, cached so that each range of a long epoch does not recompute it."""

    key: Array
    epoch: Any
    permutation: Any

    def select_epoch(self, epoch: Array) -> "_Shuffle":
        recompute = functools.partial(compute_permutation, self.key, epoch, len(self.permutation))
        return _Shuffle(self.key, epoch, lax.cond(epoch == self.epoch, lambda: self.permutation, recompute))


@functools.partial(jax.jit, static_argnums=2)
def compute_permutation(key: Array, epoch: Any, example_count: int) -> Array:
    return jax.random.permutation(jax.random.fold_in(key, epoch), jnp.arange(example_count, dtype=jnp.int32))


class DeviceDataset:
    retained_bytes = 0

    def __init__(
        self, data: Any, batching: Batching, key: Array | None, mesh: Mesh | None, model_bytes: int
    ) -> None:
        self._data, self.batches_per_epoch, self.mesh = data, batching.batches_per_epoch, mesh
        example_count = batching.example_count
        shardings = tuple(x.sharding if x.sharding.num_devices > 1 else None for x in jax.tree.leaves(data))
        # XLA copies the parameters at each step of a nested loop, so only a small model benefits.
        crosses_epochs = model_bytes < SMALL_MODEL_BYTES or batching.batch_size == example_count
        self._config = _LoopConfig(batching, shardings, crosses_epochs)
        shuffle = None if key is None else _Shuffle(key, np.int32(-1), np.zeros(example_count, np.int32))
        self._shuffle = replicate_on_mesh(jax.tree.map(jnp.asarray, shuffle), mesh)
        self._get_permutation = functools.lru_cache(1)(
            lambda epoch: None if key is None else compute_permutation(key, epoch, example_count)
        )
        self.batch_shapes = [
            _slice_batch.eval_shape(data, None, np.int32(0), size, self._config)
            for size in batching.distinct_sizes
        ]

    def iterate_ranges(
        self, start: Position, epochs: int, get_limit: Callable[[], int]
    ) -> Iterator[StepRange]:
        remaining_steps = epochs * self.batches_per_epoch - start.batch
        while remaining_steps > 0:
            max_steps = (
                remaining_steps if self._config.crosses_epochs else self.batches_per_epoch - start.batch
            )
            step_range = StepRange(self, start, min(max_steps, get_limit(), MAX_RANGE_STEPS))
            yield step_range
            start, remaining_steps = step_range.end, remaining_steps - step_range.step_count

    def run_loop(self, steps: list[Step], carry: Leaves, start: Position, step_count: int) -> StepOutput:
        output, self._shuffle = _run_loop(
            carry, steps, self._data, self._shuffle, start.to_int32(), np.int32(step_count), self._config
        )
        return output

    def get_batch(self, position: Position) -> Any:
        batching = self._config.batching
        size = batching.distinct_sizes[0 if position.batch < batching.complete_batch_count else -1]
        offset = np.int32(position.batch * batching.batch_size)
        return _slice_batch(self._data, self._get_permutation(position.epoch), offset, size, self._config)

    def get_batch_sizes(self, start: Position, step_count: int) -> np.ndarray:
        batching = self._config.batching
        indices = start.add_steps(np.arange(step_count), self.batches_per_epoch).batch
        return np.where(
            indices < batching.complete_batch_count, batching.batch_size, batching.distinct_sizes[-1]
        )


@functools.partial(jax.jit, static_argnums=(3, 4))
def _slice_batch(data: Any, permutation: Array | None, offset: Array, size: int, config: _LoopConfig) -> Any:
    if size == config.batching.example_count:
        return data
    slice_rows = functools.partial(
        lax.dynamic_slice_in_dim, start_index=offset, slice_size=size, allow_negative_indices=False
    )

    def select_rows(leaf: Array, sharding: Any) -> Array:
        if sharding is None and permutation is None:
            return slice_rows(leaf)
        indices = (
            offset + jnp.arange(size, dtype=jnp.int32) if permutation is None else slice_rows(permutation)
        )
        return _shard_rows(gather_rows(leaf, indices), sharding)

    leaves, structure = jax.tree.flatten(data)
    return jax.tree.unflatten(structure, map(select_rows, leaves, config.shardings))


def _shard_rows(rows: Array, sharding: Any) -> Array:
    """Give a batch the sharding of the dataset, so that each device processes only its shard."""
    axes = jax.tree.leaves(tuple(sharding.spec)[:1]) if isinstance(sharding, NamedSharding) else []
    if not axes:
        return rows
    if not set(axes) & set(get_mesh_axes(sharding.mesh.abstract_mesh, AxisType.Explicit)):
        return lax.with_sharding_constraint(rows, sharding)
    is_divisible = len(rows) % math.prod(sharding.mesh.shape[axis] for axis in axes) == 0
    return jax.sharding.reshard(rows, sharding) if is_divisible else rows


@functools.partial(jax.jit, donate_argnums=0, static_argnums=6)
def _run_loop(
    carry: Leaves,
    steps: list[Step],
    data: Any,
    shuffle: _Shuffle | None,
    start: Position,
    step_count: Array,
    config: _LoopConfig,
) -> tuple[StepOutput, _Shuffle | None]:
    batching, complete_count = config.batching, config.batching.complete_batch_count

    def run_full_batch(index: Array, output: StepOutput) -> StepOutput:
        return steps[0].run_and_record(output, index, data, Position(start.epoch + index, start.batch))

    def run_epoch(loop_carry: tuple) -> tuple:
        """Run to the end of the current epoch, or until `step_count` is reached."""
        completed_steps, output, shuffle = loop_carry
        epoch, first_batch = start.add_steps(completed_steps, batching.batches_per_epoch)
        shuffle = shuffle and shuffle.select_epoch(epoch)
        end_batch = jnp.minimum(batching.batches_per_epoch, first_batch + step_count - completed_steps)

        def run_batch(step: Step, size: int, index: Array, output: StepOutput) -> StepOutput:
            batch = _slice_batch(
                data, shuffle and shuffle.permutation, index * batching.batch_size, size, config
            )
            return step.run_and_record(
                output, completed_steps + index - first_batch, batch, Position(epoch, index)
            )

        bounds = (first_batch, jnp.minimum(end_batch, complete_count)), (np.int32(complete_count), end_batch)
        for step, size, (lower, upper) in zip(steps, batching.distinct_sizes, bounds, strict=False):
            output = lax.fori_loop(lower, upper, functools.partial(run_batch, step, size), output)
        return completed_steps + end_batch - first_batch, output, shuffle

    output = carry, steps[0].allocate_records()
    if batching.batch_size == batching.example_count:
        return lax.fori_loop(np.int32(0), step_count, run_full_batch, output), None
    loop_carry = np.int32(0), output, shuffle
    if config.crosses_epochs:
        return lax.while_loop(lambda loop_carry: loop_carry[0] < step_count, run_epoch, loop_carry)[1:]
    return run_epoch(loop_carry)[1:]
