"""Batches from the host, transferred in chunks while the device processes the previous chunk.

Dispatch is asynchronous, so prefetching needs no thread.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxloss._api.inputs import abbreviate_value
from jaxloss._train import arrays
from jaxloss._train.chunks import Chunk, ChunkBuilder, detach_from_host
from jaxloss._train.device_dataset import Batching, compute_permutation
from jaxloss._train.steps import UNLIMITED, Position, StepRange


class Stream:
    def __init__(
        self,
        read_epoch: Callable[[Position], Iterator],
        name: str,
        batches_per_epoch: int | None,
        is_iterator: bool = False,
    ) -> None:
        """`read_epoch(start)` yields the batches from `start` to the end of its epoch."""
        self._read_epoch, self._name, self._is_iterator = read_epoch, name, is_iterator
        self.batches_per_epoch = batches_per_epoch

    def iterate_ranges(
        self, start: Position, epochs: int, get_limit: Callable[[], int]
    ) -> Iterator[StepRange]:
        for _ in range(epochs):
            stacks = None
            for builder, is_last in self._fill_builders(self._read_epoch(start), get_limit):
                if builder:
                    stacks, slots = builder.transfer_to_device(self._name)
                elif stacks is None:
                    suffix = f" after the {start.batch} that opt_state has consumed" if start.batch else ""
                    raise ValueError(
                        f"{self._name} yielded no batch{suffix}. An iterator is exhausted after one pass: "
                        "create a new one, or pass the iterable that it was created from."
                    )
                batch_count = len(slots) if builder else 0
                if is_last and not self._is_iterator:
                    self.batches_per_epoch = start.batch + batch_count
                chunk = Chunk(stacks, slots, start.batch, start.batch + batch_count if is_last else UNLIMITED)
                step_range = StepRange(chunk, start, batch_count)
                yield step_range
                start = step_range.end

    def _fill_builders(
        self, batches: Iterator, get_limit: Callable[[], int]
    ) -> Iterator[tuple[ChunkBuilder | None, bool]]:
        """Yield each builder and whether it ends the epoch, which requires reading one more batch.

        That read would discard a batch of an iterator, so at its end the builder may be None.
        """
        builder = None
        try:
            for batch in batches:
                structure, leaves = self._flatten_batch(batch)
                if builder and not builder.try_add(structure, leaves):
                    full_builder, builder = builder, None
                    yield full_builder, False
                if builder is None:
                    builder = ChunkBuilder(get_limit(), structure, leaves)
                if self._is_iterator and builder.is_full:
                    full_builder, builder = builder, None
                    yield full_builder, False
        except (Exception, KeyboardInterrupt):
            if builder:
                yield builder, False
            raise
        yield builder, True

    def _flatten_batch(self, batch: Any) -> tuple[Any, list]:
        leaves, structure = jax.tree.flatten(batch)
        if not leaves:
            raise ValueError(f"A batch of {self._name} contains no arrays: {abbreviate_value(batch)}.")
        if all(type(leaf) is np.ndarray for leaf in leaves):
            return structure, leaves
        if not all(type(leaf) is np.ndarray or isinstance(leaf, Array) for leaf in leaves):
            leaves, structure = jax.tree.flatten(arrays.convert_data(batch, self._name))
        return structure, [detach_from_host(leaf) if isinstance(leaf, Array) else leaf for leaf in leaves]


def create_iterable_stream(batches: Iterable, name: str) -> Stream:
    """An iterator continues from its position. Any other iterable restarts and skips the consumed batches."""
    if isinstance(batches, Iterator):
        return Stream(lambda _: batches, name, None, is_iterator=True)
    length = None
    with contextlib.suppress(TypeError):  # A DataLoader has __len__ even if its dataset has no length.
        length = len(batches) or None  # type: ignore[arg-type]
    return Stream(lambda start: itertools.islice(batches, start.batch, None), name, length)


def create_memmap_stream(data: Any, name: str, batching: Batching, key: Array | None) -> Stream:
    """Memory-mapped arrays, in the same batches as a `DeviceDataset`."""
    data, example_count = jax.tree.map(np.asarray, data), batching.example_count

    def read_epoch(start: Position) -> Iterator:
        order = None if key is None else np.asarray(compute_permutation(key, start.epoch, example_count))
        for index in range(start.batch, batching.batches_per_epoch):
            rows = slice(index * batching.batch_size, (index + 1) * batching.batch_size)
            yield jax.tree.map(operator.itemgetter(rows if order is None else order[rows]), data)

    return Stream(read_epoch, name, batching.batches_per_epoch)
