"""Validation gives the result of one batch, for any batch size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close

import jaxloss
from jaxloss import Weighted, mae, train

pytestmark = pytest.mark.usefixtures("unoptimized")
ERRORS = np.float32([[1, 9, 9, 9], [3, 3, 3, 3], [9, 9, 9, 9]])
MASK = np.array([[1, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]], bool)


def run_validation(loss_fn, data=(ERRORS, MASK), batch_size=1):
    result = train(
        loss_fn, 1.0, data, steps=1, learning_rate=0, batch_size=batch_size, validation=data, progress=False
    )
    return {name: values[0] for name, values in result.validation.items() if name != "step"}


def compute_masked_mean(w, batch):
    return mae(w * batch[0], 0 * batch[0], where=batch[1])


def compute_in_scan(w, batch):
    return jax.lax.scan(lambda total, _: (total + compute_masked_mean(w, batch) / 2, None), 0.0, length=2)[0]


def compute_in_shard_map(w, batch):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    compute_shard = jax.shard_map(
        lambda w, batch: jax.lax.pmean(compute_masked_mean(w, batch), "data"),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("data")),
        out_specs=jax.P(),
    )
    return compute_shard(w, batch)


WRAPPERS = {
    "plain": compute_masked_mean,
    "jit": jax.jit(compute_masked_mean),
    "nnx.jit": nnx.jit(compute_masked_mean),
    "checkpoint": jax.checkpoint(compute_masked_mean),
    "value_and_grad": lambda w, batch: jax.value_and_grad(compute_masked_mean)(w, batch)[0],
    "ensemble": lambda w, batch: jax.vmap(compute_masked_mean, (0, None))(jnp.stack([w, w]), batch).mean(),
    "cond": lambda w, batch: jax.lax.cond(w > 0, compute_masked_mean, lambda w, _: w, w, batch),
    "scan": compute_in_scan,
    "shard_map": compute_in_shard_map,
    "first of two": lambda w, batch: compute_masked_mean(w, batch) + 0 * mae(w, 0),
    "Weighted": lambda w, batch: Weighted(
        (w * batch[0] * batch[1]).sum() / jnp.maximum(batch[1].sum(), 1), batch[1].sum()
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_masked_mean_is_weighted_by_its_mask(name):
    assert_close(run_validation(WRAPPERS[name])["loss"], 2.6)


def compute_with_metrics(w, batch):
    errors, mask = batch
    loss = compute_masked_mean(w, batch)
    return loss, {
        "doubled": 2 * loss,
        "unmasked": mae(errors, 0 * errors),
        "weighted": mae(errors, 0 * errors, weights=errors),
        "plain mean": errors.mean(),
        "explicit": Weighted(errors.mean(where=mask), mask.sum()),
        "per example": jax.vmap(compute_masked_mean, (None, 0))(w, batch).mean(),
        "per example, unmasked": jax.vmap(mae)(errors, 0 * errors).mean(),
        "fused linear": jaxloss.linear_cross_entropy(
            errors[..., None], np.float32([[0, 1]]), 0 * mask, where=mask
        ),
        "binary": jaxloss.nn_cross_entropy_loss(errors / 20 + 0.5, mask),
    }


@pytest.mark.extended
@settings(max_examples=10)
@given(st.integers(0, 2**16), st.sampled_from(["arrays", "stream"]))
def test_each_metric_has_its_own_weight(seed, data_type):
    rng = np.random.default_rng(seed)
    data = (
        np.float32(rng.uniform(0, 9, (5, 4))),
        rng.random((5, 4)) < np.float32([[1], [0.5], [0], [0], [0.5]]),
    )
    if data_type == "arrays":
        actual = run_validation(compute_with_metrics, data, 2)
    else:
        actual = run_validation(
            compute_with_metrics, [(data[0][i : i + 2], data[1][i : i + 2]) for i in (0, 2, 4)], None
        )
    jax.tree.map(assert_close, actual, run_validation(compute_with_metrics, data, None))


def test_best_minimizes_the_weighted_loss():
    """The unweighted mean of the two rows' losses would be minimal at w = 2."""
    validation = np.float32([[1, 9, 9, 9], [3, 3, 3, 3]]), MASK[:2]
    result = train(
        lambda w, batch: jaxloss.mse(w + 0 * batch[0], batch[0], where=batch[1]),
        0.0,
        (np.full((1, 4), 5.0), MASK[1:2]),
        learning_rate=0.01,
        batch_size=1,
        validation=validation,
        patience=3,
    )
    assert_close(result.best.params, 2.6, atol=0.03)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_an_invalid_weight_raises(weight):
    with pytest.raises(ValueError, match="weight of the loss is negative or not finite"):
        run_validation(lambda w, _: Weighted(w, weight))
