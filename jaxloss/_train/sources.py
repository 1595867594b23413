"""Select the data source for an argument: a device dataset or a stream."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh

from jaxloss._api.inputs import abbreviate_value
from jaxloss._train import arrays, streams
from jaxloss._train.device_dataset import Batching, DeviceDataset
from jaxloss._train.steps import DataSource


def is_stream(data: Any) -> bool:
    if isinstance(data, list):
        return bool(data) and all(map(_is_batch, data))
    is_array = hasattr(data, "__array__") or isinstance(data, range | str | Mapping)
    return isinstance(data, Iterable) and not is_array and jax.tree_util.all_leaves([data])


def _is_batch(item: Any) -> bool:
    """A list of arrays is one pytree of data, so an item is a batch only if it is a container of arrays."""
    if isinstance(item, tuple | list):
        return not arrays.is_list_of_numbers(list(item))
    return arrays.is_dataframe(item) or isinstance(item, Mapping)


def create_source(
    data: Any,
    name: str,
    batch_size: int | None,
    mesh: Mesh | None,
    model_bytes: int,
    drop_last: bool = False,
    key: Array | None = None,
) -> DataSource:
    if is_stream(data):
        return streams.create_iterable_stream(data, name)
    if callable(data) and jax.tree_util.all_leaves([data]):
        raise TypeError(f"{name} is a function. Pass the arrays or the batches that it returns: {name}().")
    data = arrays.convert_data(data, name)
    leaves = jax.tree.leaves(data)
    lengths = {leaf.shape[:1] for leaf in leaves} or {(1,)}
    if len(lengths) > 1 or lengths & {(), (0,)}:
        hint = (
            f"For a list of examples, stack each field: tuple(map(np.stack, zip(*{name}))). "
            "For batches, make a list of tuples of arrays."
            if isinstance(data, list)
            else "For a single example, add that axis, as in (x[None], target[None]). "
            "Close over any array that is not per example in loss_fn."
        )
        raise ValueError(
            f"The arrays in {name} must share a leading axis of one example or more, but their shapes are "
            f"{abbreviate_value(jax.tree.map(lambda leaf: leaf.shape, data))}. {hint}"
        )
    (example_count,) = lengths.pop()
    if drop_last and (batch_size or 0) > example_count:
        raise ValueError(
            f"drop_last leaves no batch of {batch_size} in {example_count} examples. Lower batch_size."
        )
    batching = Batching(example_count, min(batch_size or example_count, example_count), drop_last)
    if batching.batch_size == example_count:
        key = None
    elif any(map(arrays.is_memory_mapped, leaves)):
        return streams.create_memmap_stream(data, name, batching, key)
    data = arrays.map_arrays(arrays.convert_losslessly, data, name)  # Memory-mapped leaves are unchecked.
    data = arrays.map_arrays(arrays.convert_to_device_array, data, name)
    return DeviceDataset(data, batching, key, mesh, model_bytes)
