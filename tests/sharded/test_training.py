"""Data-parallel training gives the result of one device."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_close

import jaxloss

rng = np.random.default_rng(0)
DATA = np.float32(rng.normal(size=(20, 6))), np.int32(rng.integers(0, 4, 20))


def loss_fn(params, batch, *, key, state, training):
    x, labels = batch
    mean = x.mean(0) if training else state
    x = (x - mean) * (jax.random.bernoulli(key, 0.8, x.shape) if training else 1)
    logits = (x[:, :, None] * params).sum(1)
    return (
        jaxloss.softmax_cross_entropy(logits, labels),
        {"max_logit": logits.max()},
        0.9 * state + 0.1 * mean,
    )


def run_training(data, batch_size=None):
    keywords = {"epochs": 2, "batch_size": batch_size, "key": jax.random.key(0), "state": np.zeros(6)}
    result = jaxloss.train(
        loss_fn, np.zeros((6, 4)), data, optimizer=optax.sgd(0.5, 0.9), validation=data, **keywords
    )
    return result.params, result.state, result.losses, result.metrics, result.validation


@functools.cache
def train_on_one_device(batch_size):
    return run_training(DATA, batch_size)


def make_sharding(axis_type):
    return NamedSharding(jax.make_mesh((4,), ("data",), axis_types=(axis_type,)), P("data"))


def assert_trees_close(actual, expected):
    jax.tree.map(functools.partial(assert_close, rtol=1e-4, atol=1e-6), actual, expected)


@pytest.mark.parametrize(("axis_type", "batch_size"), [(AxisType.Auto, 12), (AxisType.Explicit, 14)], ids=str)
def test_batches_of_sharded_arrays(axis_type, batch_size, compilations):
    """The devices divide batches of 12 and 8, but not of 14 and 6."""
    data = jax.device_put(DATA, make_sharding(axis_type))
    with (
        jax.set_mesh(make_sharding(axis_type).mesh)
        if axis_type == AxisType.Explicit
        else contextlib.nullcontext()
    ):
        actual = run_training(data, batch_size)
        compilations.clear()
        run_training(data, batch_size)
        assert not compilations
    assert_trees_close(actual, train_on_one_device(batch_size))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_stream_of_sharded_batches(axis_type):
    assert_trees_close(
        run_training([jax.device_put(DATA, make_sharding(axis_type))]), train_on_one_device(None)
    )


def test_each_batch_is_sharded_over_devices():
    def loss_fn(w, batch):
        batch_axes.append(jax.typeof(batch).sharding.spec[0])
        return jnp.sum(w * batch)

    batch_axes, sharding = [], make_sharding(AxisType.Explicit)
    jaxloss.train(loss_fn, 0.0, jax.device_put(DATA[0], sharding), steps=1, batch_size=4, learning_rate=1)
    assert set(batch_axes) == {"data"}
