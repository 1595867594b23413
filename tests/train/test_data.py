"""The supported data formats: arrays, DataFrames, files and iterables."""

import collections
import tracemalloc

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close
from train.linear_problem import BATCHES, DATA, KEY, X, assert_trees_equal, compute_loss, run_reference_loop

from jaxloss import DivergenceError, train
from jaxloss._train import driver, steps

pytestmark = pytest.mark.usefixtures("unoptimized")


def compute_losses(data, loss_fn=compute_loss, **keywords):
    return train(loss_fn, 0.0, data, learning_rate=0.01, **{"steps": 3} | keywords).losses


def compute_column_loss(w, batch):
    return compute_loss(w, (batch["x"], batch["y"]))


def generate_reused_buffers():
    buffers = np.zeros((2, 2), np.float32)
    for batch in BATCHES[:2]:
        buffers[:] = batch
        yield tuple(buffers)
    yield BATCHES[2]


DATAFRAME = pd.DataFrame({"y": pd.array(2 * X, "Float32"), "x": X.astype(int), 7: X > 2}, index=X[::-1])


@pytest.mark.parametrize(
    "run_case",
    [
        lambda: compute_losses(([1, 2, 3, 4, 5], DATAFRAME["y"]), batch_size=2),
        lambda: compute_losses(list(DATA), batch_size=2),
        lambda: compute_losses(DATAFRAME, compute_column_loss, batch_size=2),
        lambda: compute_losses(
            (DATAFRAME[["x", "y"]],), lambda w, batch: compute_loss(w, batch[0].T), batch_size=2
        ),
        lambda: compute_losses((DATAFRAME[start : start + 2] for start in (0, 2, 4)), compute_column_loss),
        lambda: compute_losses([collections.UserDict(x=x, y=y) for x, y in BATCHES], compute_column_loss),
        lambda: compute_losses(generate_reused_buffers()),
        lambda: compute_losses(jax.device_put(BATCHES)),
        lambda: compute_losses([(x.tolist(), y.astype(">f8")) for x, y in BATCHES]),
    ],
    ids=["lists", "list", "frame", "matrix", "frames", "mappings", "reused", "on device", "converted"],
)
def test_every_data_format_matches_numpy_arrays(run_case):
    assert_close(run_case(), compute_losses(DATA, batch_size=2))


@pytest.mark.parametrize("is_committed", [False, True])
def test_device_arrays_that_alias_a_reused_buffer(is_committed):
    storage = np.zeros(64, np.float32)
    buffer = storage[-storage.ctypes.data % 64 // 4 :][:16]  # JAX on a CPU shares memory with this alignment.

    def generate_batches():
        for buffer[:] in range(12):
            yield jax.device_put(buffer, jax.devices()[0] if is_committed else None)

    assert_trees_equal(compute_losses(generate_batches(), lambda w, x: 0 * w + x[0], steps=12), np.arange(12))


@settings(max_examples=8)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=600), st.booleans())
def test_a_stream_of_mixed_shapes(lengths, is_iterator):
    batches = [(X[:length] + index % 7, 2 * X[:length]) for index, length in enumerate(lengths)]
    result = train(
        compute_loss,
        0.0,
        iter(batches) if is_iterator else batches,
        epochs=1,
        learning_rate=1e-3,
        progress=False,
    )
    assert_close(result.losses, run_reference_loop(optax.sgd(1e-3), batches)[1], rtol=1e-3, atol=1e-5)


def test_mixed_shapes_share_a_range_and_compile_once_each(compilations, monkeypatch):
    batches = [(X[:length], 2 * X[:length]) for length in np.random.default_rng(0).integers(1, 4, 300)]
    for length in (1, 2, 3):
        compute_losses([(X[:length], 2 * X[:length])])
    compilations.clear()
    ranges, dispatch = [], steps.StepRange.dispatch
    monkeypatch.setattr(
        steps.StepRange,
        "dispatch",
        lambda step_range, *args: ranges.append(step_range) or dispatch(step_range, *args),
    )
    monkeypatch.setattr(driver, "_TARGET_RANGE_SECONDS", 1e9)
    compute_losses(batches, steps=300)
    assert not compilations
    assert len(ranges) <= 5


def test_a_nan_batch_is_found_among_mixed_shapes():
    batches = [(X[:length], 2 * X[:length]) for length in np.random.default_rng(0).integers(1, 4, 99)]
    batches[61] = X[:2], np.nan * X[:2]
    with pytest.raises(DivergenceError, match=r"step 61\..*contains NaN"):
        compute_losses(batches, steps=99)


def test_a_dataframe_keeps_its_column_order_and_reports_an_invalid_column():
    def loss_fn(w, batch):
        assert list(batch) == ["y", "x", 7]
        return w

    compute_losses(DATAFRAME, loss_fn)
    with pytest.raises(TypeError, match=r"data\['name'\] must be numbers"):
        compute_losses(DATAFRAME.assign(name="a"))


TIMESTAMPS = 1_700_000_000_000 + np.arange(5)


@pytest.mark.parametrize(
    "data",
    [
        (TIMESTAMPS, X),
        pd.DataFrame({"x": TIMESTAMPS}),
        (pd.DataFrame({"x": TIMESTAMPS, "y": X}), X),
        [(TIMESTAMPS, X)],
    ],
    ids=["array", "frame", "matrix", "stream"],
)
def test_large_integers_are_rejected(data):
    with pytest.raises(ValueError, match=r"data\[.*beyond 32 bits.*offset.*jax_enable_x64"):
        compute_losses(data)


@pytest.mark.extended
def test_large_integers_are_exact_under_x64(x64):
    def loss_fn(w, batch):
        return compute_loss(w, (batch[0] - TIMESTAMPS[0] + 1, batch[1]))

    assert_close(
        compute_losses((TIMESTAMPS, 2 * X), loss_fn, batch_size=2, key=KEY, steps=300)[-1], 0, atol=1e-12
    )


def test_a_memory_mapped_array_is_streamed_in_the_same_batches(tmp_path):
    np.save(tmp_path / "x.npy", X)
    memmap_data = np.load(tmp_path / "x.npy", mmap_mode="r"), DATA[1]
    keywords = {"batch_size": 2, "key": KEY, "steps": 10}
    assert_close(compute_losses(memmap_data, **keywords), compute_losses(DATA, **keywords))
    assert_trees_equal(compute_losses(memmap_data), compute_losses(DATA))


@pytest.mark.parametrize("source_type", ["generator", "file"])
def test_memory_does_not_grow_with_a_stream(source_type, tmp_path):
    row_count, row_size, device_bytes = 2**8, 2**17, []
    if source_type == "file":
        data, keywords = (
            np.memmap(tmp_path / "x", np.float32, "w+", shape=(row_count, row_size)),
            {"batch_size": 1},
        )
    else:
        data, keywords = (np.ones((1, row_size), np.float32) for _ in range(row_count)), {}

    def record_device_bytes(_):
        device_bytes.append(sum(array.nbytes for array in jax.live_arrays()))

    compute_losses([(np.ones((1, row_size), np.float32),)], lambda w, x: w * x[0][0, 0], steps=1)
    tracemalloc.start()
    compute_losses(
        data,
        lambda w, x: w * x[0, 0],
        steps=row_count,
        validate_every=row_count - 1,
        callback=record_device_bytes,
        **keywords,
    )
    peak_host_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak_host_bytes, *device_bytes) < row_count * row_size * 4 / 2


def test_a_stream_that_ends_early_warns():
    with pytest.warns(RuntimeWarning, match="ended after 3 of the 9 steps"):
        result = train(compute_loss, 0.0, iter(BATCHES), steps=9, learning_rate=0.01)
    assert result.opt_state[1:] == (1, 0)


@pytest.mark.extended
def test_a_pytorch_data_loader():
    import torch

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, DATA)), 2)
    assert_close(compute_losses(loader, steps=7, validation=loader), compute_losses(BATCHES, steps=7))


@pytest.mark.extended
def test_pytorch_tensors_in_bfloat16_or_with_a_gradient():
    import torch

    batches = [tuple(torch.tensor(array, dtype=torch.bfloat16) for array in batch) for batch in BATCHES]
    assert_close(compute_losses(batches), compute_losses(BATCHES))
    with pytest.raises(TypeError, match=r"cannot be converted.*detach"):
        compute_losses([(torch.ones(2, requires_grad=True), torch.ones(2))])


def test_a_grain_dataset():
    grain = pytest.importorskip("grain", reason="Grain has no build for Python 3.15")
    dataset = grain.MapDataset.source([{"x": x, "y": 2 * x} for x in X]).batch(2)
    for data in (dataset, dataset.to_iter_dataset(), iter(dataset.repeat())):
        assert_close(compute_losses(data, compute_column_loss, steps=7), compute_losses(BATCHES, steps=7))
