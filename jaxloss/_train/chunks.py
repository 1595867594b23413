"""Consecutive batches of a stream, stacked by shape so that they reach the device in a few transfers."""

import functools
import statistics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxloss._train import arrays
from jaxloss._train.steps import Leaves, Position, Step, StepOutput

_MAX_STACK_BYTES = 2**21
_MAX_STACK_BATCHES = 128
_MAX_CHUNK_BYTES = 4 * _MAX_STACK_BYTES
_MAX_CHUNK_BATCHES = 4 * _MAX_STACK_BATCHES


class Chunk(NamedTuple):
    stacks: list
    """For each batch signature, its batches along a new leading axis."""
    slots: np.ndarray
    """For each batch, the index of its stack and its row there."""
    first_batch_index: int
    batches_per_epoch: int

    @property
    def retained_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.stacks))

    @property
    def mesh(self) -> Mesh | None:
        return arrays.find_mesh(self.stacks)

    @property
    def batch_shapes(self) -> list:
        return [_select_row.eval_shape(stack, 0) for stack in self.stacks]

    def run_loop(self, steps: list[Step], carry: Leaves, start: Position, step_count: int) -> StepOutput:
        """One call for each segment of batches with the same signature. No call transfers an argument."""
        stack_indices, rows = self._get_slots(start, step_count).T
        segment_starts = np.flatnonzero(np.diff(stack_indices, prepend=-1))
        step_table = _StepTable(*np.zeros((4, _MAX_CHUNK_BATCHES), np.int32))
        step_table.segment_ends[segment_starts] = [*segment_starts[1:], step_count]
        step_table.rows[:step_count], step_table.epochs[:] = rows, start.epoch
        step_table.batch_indices[:] = start.batch + np.arange(_MAX_CHUNK_BATCHES)
        table_array, records, cursor = arrays.replicate_on_mesh(
            _initialize_loop(np.stack(step_table), steps[0]), self.mesh
        )
        output = carry, records
        for index in stack_indices[segment_starts].tolist():
            output, cursor = _run_segment(output, cursor, steps[index], self.stacks[index], table_array)
        return output

    def get_batch(self, position: Position) -> Any:
        stack_index, row = self.slots[position.batch - self.first_batch_index].tolist()
        return _select_row(self.stacks[stack_index], row)

    def get_batch_sizes(self, start: Position, step_count: int) -> np.ndarray:
        batch_sizes = [
            statistics.mode([leaf.shape[1] for leaf in jax.tree.leaves(stack) if leaf.ndim > 1] or [1])
            for stack in self.stacks
        ]
        return np.array(batch_sizes)[self._get_slots(start, step_count)[:, 0]]

    def _get_slots(self, start: Position, step_count: int) -> np.ndarray:
        return self.slots[start.batch - self.first_batch_index :][:step_count]


class _StepTable(NamedTuple):
    """Each field has one entry for each step of a range."""

    segment_ends: Any
    rows: Any
    epochs: Any
    batch_indices: Any


class BatchBuffer:
    """Batches of one signature. The capacity depends only on their shapes, so that one program is reused."""

    def __init__(self, index: int, structure: Any, leaves: list) -> None:
        batch_bytes = max(1, sum(leaf.nbytes for leaf in leaves))
        self.capacity = max(1, min(_MAX_STACK_BATCHES, _MAX_STACK_BYTES // batch_bytes))
        self.index, self.structure = index, structure
        self.batch_count, self.nbytes = 0, self.capacity * batch_bytes
        self.columns = [
            [leaf] * self.capacity
            if isinstance(leaf, Array)
            else np.zeros((self.capacity, *leaf.shape), leaf.dtype)
            for leaf in leaves
        ]

    def transfer_to_device(self, name: str) -> Any:
        stacked = [_stack_arrays(column) if isinstance(column, list) else column for column in self.columns]
        checked = arrays.convert_data(self.structure.unflatten(stacked), name)
        return jax.tree.map(lambda leaf: leaf if isinstance(leaf, Array) else jax.device_put(leaf), checked)


class ChunkBuilder:
    def __init__(self, limit: int, structure: Any, leaves: list) -> None:
        """Starts with one flattened batch, and accepts at most `limit` batches."""
        self._limit = min(limit, _MAX_CHUNK_BATCHES)
        self._stacks: dict[tuple, BatchBuffer] = {}
        self._slots: list[tuple[int, int]] = []
        self.is_full = False
        self.try_add(structure, leaves)

    def try_add(self, structure: Any, leaves: list) -> bool:
        """Whether the batch fits. NumPy leaves are copied now, since a loader may overwrite them."""
        if self.is_full:
            return False
        signature = structure, *[(type(leaf), leaf.shape, leaf.dtype) for leaf in leaves]
        if (stack := self._stacks.get(signature)) is None:
            stack = BatchBuffer(len(self._stacks), structure, leaves)
            allocated_bytes = sum(other.nbytes for other in self._stacks.values())
            if self._stacks and allocated_bytes + stack.nbytes > _MAX_CHUNK_BYTES:
                return False
            self._stacks[signature] = stack
        for column, leaf in zip(stack.columns, leaves, strict=True):
            column[stack.batch_count] = leaf
        self._slots.append((stack.index, stack.batch_count))
        stack.batch_count += 1
        self.is_full = stack.batch_count == stack.capacity or len(self._slots) == self._limit
        return True

    def transfer_to_device(self, name: str) -> tuple[list, np.ndarray]:
        """Return a chunk's `stacks` and `slots`."""
        return [stack.transfer_to_device(name) for stack in self._stacks.values()], np.array(self._slots)


def detach_from_host(leaf: Array) -> Any:
    """`leaf`, safe from later writes to the NumPy buffer that `jax.device_put` may have made it from."""
    if next(iter(leaf.devices())).platform != "cpu":
        return leaf.block_until_ready()  # The transfer may still be reading that buffer.
    if leaf.committed or jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
        return arrays.copy_arrays(leaf).block_until_ready()
    return np.asarray(leaf)


_stack_arrays = jax.jit(jnp.stack)


@jax.jit
def _select_row(tree: Any, index: Any) -> Any:
    select = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda leaf: select(leaf, index), tree)


@jax.jit
def _initialize_loop(table_array: Array, step: Step) -> tuple:
    return table_array, step.allocate_records(), jnp.int32(0)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _run_segment(
    output: StepOutput, cursor: Array, step: Step, stack: Any, table_array: Array
) -> tuple[StepOutput, Array]:
    step_table = _StepTable(*table_array)

    def run_step(index: Array, output: StepOutput) -> StepOutput:
        entry = _select_row(step_table, index)
        return step.run_and_record(
            output, index, _select_row(stack, entry.rows), Position(entry.epochs, entry.batch_indices)
        )

    end = _select_row(step_table.segment_ends, cursor)
    return lax.fori_loop(cursor, end, run_step, output), end
