"""Half-precision parameters, and optimizers that need more than a gradient and an update."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax.contrib import schedule_free_adamw, schedule_free_eval_params
from reference import assert_close
from train.linear_problem import DATA, X, assert_trees_equal, compute_loss, get_resume_args

from jaxloss import LoopState, train

pytestmark = pytest.mark.usefixtures("unoptimized")
ADAM = optax.adam(1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_small_updates_to_half_precision_accumulate(dtype):
    def run_training(params, steps, **keywords):
        def loss_fn(params, _):
            assert params["half"].dtype == dtype
            return params["half"].astype(jnp.float32).sum() + params["single"].sum()

        return train(loss_fn, params, None, steps=steps, optimizer=ADAM, **keywords)

    params = {"half": jnp.ones(3, dtype), "single": jnp.ones(3)}
    uninterrupted, checkpoint = (
        run_training(params, 200),
        pickle.loads(pickle.dumps(run_training(params, 30))),
    )
    assert_close(uninterrupted.params["single"], 0.98)
    assert_trees_equal(uninterrupted.params["half"], uninterrupted.params["single"].astype(dtype))
    assert isinstance(uninterrupted.opt_state, LoopState)
    assert_trees_equal(uninterrupted.opt_state.master_params, [uninterrupted.params["single"], None])
    assert_trees_equal(
        get_resume_args(run_training(checkpoint.params, 170, opt_state=checkpoint.opt_state)),
        get_resume_args(uninterrupted),
    )
    # The copy must not override parameters that the caller has replaced.
    replaced = run_training(jax.tree.map(jnp.zeros_like, params), 1, opt_state=checkpoint.opt_state)
    assert_close(replaced.params["half"], -1e-4, rtol=1e-2)


def test_a_half_precision_module_keeps_what_loss_fn_assigns():
    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.ones(2, jnp.bfloat16))

    def loss_fn(model, _):
        model.w[...] = model.w[...].at[0].set(5)
        return model.w[...].sum(dtype=jnp.float32)

    assert_close(
        train(loss_fn, Model(), None, steps=200, optimizer=ADAM).params.w[...], [5, 0.98], rtol=2**-8
    )


def test_a_line_search_calls_loss_fn_with_the_parameter_dtype():
    def loss_fn(w, batch):
        assert w.dtype == jnp.bfloat16
        return compute_loss(w, batch)

    optimizer = optax.chain(optax.sgd(1), optax.scale_by_backtracking_linesearch(30))
    assert_close(train(loss_fn, jnp.bfloat16(0), DATA, steps=60, optimizer=optimizer).params, 2, rtol=2e-2)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8, jnp.int4, jnp.uint32, bool])
def test_a_quantized_weight_is_rejected(dtype):
    with pytest.raises(TypeError, match=rf"params\['q'\] has dtype {np.dtype(dtype)}.*Close over it"):
        train(compute_loss, {"w": 0, "q": jnp.ones(2, dtype)}, DATA, steps=1, learning_rate=1)
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    model.kernel = nnx.Param(jnp.ones((1, 1), dtype))
    with pytest.raises(TypeError, match=r"kernel.* has dtype .*nnx\.Variable"):
        train(compute_loss, model, DATA, steps=1, learning_rate=1)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_schedule_free_optimizer_is_validated_at_its_evaluation_iterate(is_wrapped):
    optimizer = schedule_free_adamw(0.3)
    if is_wrapped:
        optimizer = optax.partition({"free": optimizer, "plain": optax.sgd(0)}, {"w": "free", "b": "plain"})

    def loss_fn(params, batch):
        return compute_loss(params["w"] + 0 * params["b"], batch)

    callback_results, keywords = [], {"data": DATA, "optimizer": optimizer}
    result = train(
        loss_fn, {"w": 0, "b": 0}, epochs=12, validation=(X, X), callback=callback_results.append, **keywords
    )

    def compute_eval_weight(result):
        state = result.opt_state.optimizer
        state = state.inner_states["free"].inner_state if is_wrapped else state
        return schedule_free_eval_params(state._replace(z=state.z["w"]), result.params["w"])

    weights = np.array([compute_eval_weight(snapshot) for snapshot in callback_results])
    assert_close(result.validation["loss"], 11 * (weights - 1) ** 2, atol=1e-5)
    best_index = result.validation["loss"].argmin()
    assert 0 < best_index < 11
    assert_close(result.best.params["w"], weights[best_index])
    for checkpoint in (result.best, callback_results[best_index]):
        assert_trees_equal(
            get_resume_args(
                train(loss_fn, epochs=11 - best_index, **get_resume_args(checkpoint), **keywords)
            ),
            get_resume_args(result),
        )


def average_first_axis(gradients, _):
    return jax.tree.map(lambda gradient: gradient.mean(0), gradients)


@pytest.mark.parametrize(
    "optimizer", [optax.contrib.dpsgd(0.1, 1.0, 0.1, 0), optax.stateless(average_first_axis)]
)
def test_a_per_example_optimizer_is_rejected(optimizer):
    with pytest.raises(TypeError, match=r"one gradient for each example.*jax\.vmap"):
        train(lambda w, batch: compute_loss(w.sum(), batch), np.zeros(3), DATA, steps=1, optimizer=optimizer)


@pytest.mark.parametrize(
    "inner", [optax.polyak_sgd(), optax.chain(optax.sgd(0.02), optax.contrib.reduce_on_plateau())]
)
def test_multi_steps_forwards_extra_arguments(inner):
    assert_close(
        train(compute_loss, 0.0, DATA, steps=200, optimizer=optax.MultiSteps(inner, 2)).params, 2, 1e-2
    )
