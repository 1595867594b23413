"""Steps for compiled loops, and the ranges of batches that those loops run over."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxloss._train.arrays import replicate_on_mesh
from jaxloss._train.tracing import Traced

UNLIMITED = sys.maxsize
MAX_RANGE_STEPS = 16_384
SMALL_MODEL_BYTES = 2**20
type Leaves = list[Array]
type Records = dict[str, Any]
"""The loss and the metrics, of one step or of many."""
type StepOutput = tuple[Leaves, Records]


class Position(NamedTuple):
    epoch: Any
    batch: Any

    def add_steps(self, step_count: Any, batches_per_epoch: int) -> "Position":
        epoch_count, batch = divmod(self.batch + step_count, batches_per_epoch)
        return Position(self.epoch + epoch_count, batch)

    def to_int32(self) -> "Position":
        return Position(*map(np.int32, self))


class Step(NamedTuple):
    """A step for batches of one shape."""

    function: Traced
    invariants: Any
    """The argument that no step changes: the learning rate in training, the model in validation."""
    key: Array | None

    def __call__(self, carry: Leaves, batch: Any, position: Position) -> StepOutput:
        return self.function(self.invariants, carry, batch, self.derive_key(position))

    def derive_key(self, position: Position) -> Array | None:
        if self.key is None:
            return None
        # Shuffling folds in only the epoch, which is never 2**32 - 1, so the keys cannot collide.
        return functools.reduce(jax.random.fold_in, (np.uint32(2**32 - 1), *position), self.key)

    def allocate_records(self) -> Records:
        _, record = self.function.program.output_shapes
        return {name: jnp.zeros(MAX_RANGE_STEPS, scalar.dtype) for name, scalar in record.items()}

    def should_compile_loop(self, carry: Leaves) -> bool:
        """Whether a compiled loop is faster than one call per step."""
        if jax.default_backend() == "gpu":
            # A GPU loop synchronizes with the host after each step, so it is faster only for a small model.
            return sum(leaf.nbytes for leaf in carry) < SMALL_MODEL_BYTES
        # XLA's CPU backend takes ten times as long for a convolution's gradient in a loop.
        return jax.default_backend() != "cpu" or not self.function.program.has_convolution

    def run_and_record(self, output: StepOutput, index: Array, batch: Any, position: Position) -> StepOutput:
        carry, record = self(output[0], batch, position)
        return carry, {
            name: values.at[index].set(record[name], mode="promise_in_bounds", wrap_negative_indices=False)
            for name, values in output[1].items()
        }


_run_and_record = jax.jit(Step.run_and_record, donate_argnums=1)


class StepCache:
    """Calls `trace(invariants, carry, batch, key)` once for each batch signature."""

    def __init__(self, trace: Callable[..., Traced], invariants: Any, key: Array | None) -> None:
        self._trace, self.invariants, self._key = trace, invariants, key
        self._functions: dict[Hashable, Traced] = {}

    def get_step(self, carry: Leaves, batch: Any) -> Step:
        """`batch` may hold abstract values."""
        leaves, structure = jax.tree.flatten(batch)
        signature = structure, *map(jax.typeof, leaves)
        if signature not in self._functions:
            self._functions[signature] = self._trace(self.invariants, carry, batch, self._key)
        return Step(self._functions[signature], self.invariants, self._key)


class BatchStore(Protocol):
    """Batches on the device: a whole dataset, or a chunk of a stream."""

    @property
    def batches_per_epoch(self) -> int:
        """`UNLIMITED` if the end of the epoch has not been read yet."""

    @property
    def retained_bytes(self) -> int:
        """The additional memory that a reference to this store keeps allocated."""

    @property
    def mesh(self) -> Mesh | None: ...

    @property
    def batch_shapes(self) -> list:
        """One abstract batch for each signature."""

    def run_loop(self, steps: list[Step], carry: Leaves, start: Position, step_count: int) -> StepOutput:
        """Dispatch a compiled loop. `steps` has one entry for each of `batch_shapes`."""

    def get_batch(self, position: Position) -> Any: ...

    def get_batch_sizes(self, start: Position, step_count: int) -> np.ndarray: ...


class StepRange(NamedTuple):
    """Consecutive steps that are dispatched together."""

    store: BatchStore
    start: Position
    step_count: int

    @property
    def end(self) -> Position:
        return self.start.add_steps(self.step_count, self.store.batches_per_epoch)

    def dispatch(self, step_cache: StepCache, carry: Leaves) -> tuple[Leaves, "PendingRange"]:
        """Start the steps asynchronously. `carry` is donated."""
        carry = replicate_on_mesh(carry, self.store.mesh)
        steps = [step_cache.get_step(carry, batch) for batch in self.store.batch_shapes]
        if steps[0].should_compile_loop(carry):
            output = self.store.run_loop(steps, carry, self.start, self.step_count)
        else:
            output = carry, replicate_on_mesh(steps[0].allocate_records(), self.store.mesh)
            for index in range(self.step_count):
                position = self.start.add_steps(index, self.store.batches_per_epoch)
                batch = self.store.get_batch(position)
                step = step_cache.get_step(carry, batch)
                output = _run_and_record(step, output, index, batch, position.to_int32())
        return output[0], PendingRange(self, output[1])

    def split_in_half(self) -> tuple["StepRange", "StepRange"]:
        first_half = self._replace(step_count=self.step_count // 2)
        return first_half, StepRange(self.store, first_half.end, self.step_count - first_half.step_count)


class PendingRange(NamedTuple):
    """A range that has been dispatched to the device."""

    step_range: StepRange
    padded_records: Records

    def fetch_records(self) -> Records:
        """Blocks until the steps have finished."""
        step_count = self.step_range.step_count
        return {name: np.asarray(values)[:step_count] for name, values in self.padded_records.items()}


class DataSource(Protocol):
    @property
    def batches_per_epoch(self) -> int | None:
        """None until it is known."""

    def iterate_ranges(
        self, start: Position, epochs: int, get_limit: Callable[[], int]
    ) -> Iterator[StepRange]:
        """Ranges of at most `get_limit()` steps, from `start` until `epochs` epochs have ended."""
