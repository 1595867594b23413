"""Real data, and Flax Linen, Flax NNX and Equinox models compared with their reference loops."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from reference import assert_close
from sklearn import datasets, model_selection
from train.linear_problem import DATA, KEY, assert_trees_equal, compute_loss, get_resume_args

import jaxloss
from jaxloss import softmax_cross_entropy, train

EPOCHS, ADAM = 15, optax.adam(5e-3)


@functools.cache
def load_digits():
    x, y = datasets.load_digits(return_X_y=True)
    x, x_test, y, y_test = model_selection.train_test_split(
        np.float32(x / 16), y, train_size=1344, random_state=0
    )
    return (x, y), (x_test, y_test)


def compute_loss_and_accuracy(logits, labels):
    return softmax_cross_entropy(logits, labels), {"accuracy": (logits.argmax(-1) == labels).mean()}


def run_training(loss_fn, params, epochs=EPOCHS, **keywords):
    data, _ = load_digits()
    return train(loss_fn, params, data, epochs=epochs, optimizer=ADAM, batch_size=64, **keywords)


def create_batches():
    (x, y), _ = load_digits()
    return list(zip(x.reshape(-1, 64, 64), y.reshape(-1, 64), strict=True)) * EPOCHS


def assert_accuracy_matches(result, logits, reference_logits):
    """Test accuracy matches the reference loop's, and validation reports that of the returned model."""
    accuracy, reference_accuracy = (
        (x.argmax(-1) == load_digits()[1][1]).mean() for x in (logits, reference_logits)
    )
    assert accuracy > max(0.95, reference_accuracy - 0.015)
    assert_close(result.validation["accuracy"][-1], accuracy)


@pytest.mark.extended
def test_linen():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            x = nn.BatchNorm(not training, momentum=0.9)(nn.Dense(64)(x))
            return nn.Dense(10)(nn.Dropout(0.2, deterministic=not training)(nn.relu(x)))

    def loss_fn(params, batch, *, key, state, training):
        variables = {"params": params, **state}
        logits, state = Net().apply(variables, batch[0], training, rngs={"dropout": key}, mutable=list(state))
        return *compute_loss_and_accuracy(logits, batch[1]), state

    @jax.jit
    def run_step(params, state, opt_state, batch, step_index):
        def run_forward(params):
            return loss_fn(
                params, batch, key=jax.random.fold_in(KEY, step_index), state=state, training=True
            )[::2]

        gradient, state = jax.grad(run_forward, has_aux=True)(params)
        updates, opt_state = ADAM.update(gradient, opt_state)
        return optax.apply_updates(params, updates), state, opt_state

    x = load_digits()[1][0]
    state = jax.jit(Net().init, static_argnums=2)(KEY, x, False)
    params = state.pop("params")
    result = run_training(loss_fn, params, state=state, key=KEY, validation=load_digits()[1])
    opt_state = ADAM.init(params)
    for step_index, batch in enumerate(create_batches()):
        params, state, opt_state = run_step(params, state, opt_state, batch, step_index)
    predict_logits = jax.jit(lambda params, state: Net().apply({"params": params, **state}, x, False))
    assert_accuracy_matches(
        result, predict_logits(result.params, result.state), predict_logits(params, state)
    )


@pytest.mark.extended
def test_equinox():
    def create_model(key):
        first, second = jax.random.split(key)
        norm = eqx.nn.BatchNorm(64, "batch", momentum=0.9, mode="batch")
        layers = eqx.nn.Linear(64, 64, key=first), norm, eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.2)
        return eqx.nn.Sequential([*layers, eqx.nn.Linear(64, 10, key=second)])

    def apply_model(model, state, x, key):
        apply_batched = jax.vmap(
            lambda x, key: model(x, state, key=key), out_axes=(0, None), axis_name="batch"
        )
        return apply_batched(x, jax.random.split(key, len(x)))

    def loss_fn(model, batch, *, key, state):
        logits, state = apply_model(model, state, batch[0], key)
        return *compute_loss_and_accuracy(logits, batch[1]), state

    @eqx.filter_jit
    def run_step(model, state, opt_state, batch, step_index):
        def run_forward(model):
            return loss_fn(model, batch, key=jax.random.fold_in(KEY, step_index), state=state)[::2]

        gradient, state = eqx.filter_grad(run_forward, has_aux=True)(model)
        updates, opt_state = ADAM.update(gradient, opt_state)
        return eqx.apply_updates(model, updates), state, opt_state

    model, state = eqx.nn.make_with_state(create_model)(KEY)
    result = run_training(loss_fn, model, state=state, key=KEY, validation=load_digits()[1])
    opt_state = ADAM.init(eqx.filter(model, eqx.is_inexact_array))
    for step_index, batch in enumerate(create_batches()):
        model, state, opt_state = run_step(model, state, opt_state, batch, np.array(step_index))
    predict_logits = eqx.filter_jit(
        lambda model, state: apply_model(eqx.nn.inference_mode(model), state, load_digits()[1][0], KEY)[0]
    )
    assert_accuracy_matches(result, predict_logits(result.params, result.state), predict_logits(model, state))
    assert not result.params.layers[3].inference


class Scale(eqx.Module):
    w: jax.Array
    index: jax.Array
    power: float = 1.0


def test_equinox_trains_only_float_arrays_and_mixes_with_plain_parameters():
    def loss_fn(params, batch):
        model, shift = params
        return compute_loss(model.w[model.index] ** model.power + shift, batch)

    model, shift = train(
        loss_fn, (Scale(jnp.ones(2), jnp.array(1)), 0), DATA, epochs=50, learning_rate=0.02
    ).params
    assert_close([*model.w, shift], [1, 1.5, 0.5])
    assert (model.index.dtype, type(model.power)) == (jnp.int32, float)


@pytest.mark.extended
def test_nnx():
    def loss_fn(model, batch):
        return compute_loss_and_accuracy(model(batch[0]), batch[1])

    @nnx.jit
    def run_step(model, optimizer, batch):
        loss, gradient = nnx.value_and_grad(lambda model: loss_fn(model, batch)[0])(model)
        optimizer.update(model, gradient)
        return loss

    rngs = nnx.Rngs(0)
    norm, dropout = nnx.BatchNorm(64, momentum=0.9, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    model = nnx.Sequential(
        nnx.Linear(64, 64, rngs=rngs), norm, nnx.relu, dropout, nnx.Linear(64, 10, rngs=rngs)
    )
    result = run_training(loss_fn, model, validation=load_digits()[1])
    assert not norm.mean[...].any()
    saved = pickle.loads(pickle.dumps(nnx.state(result.params, nnx.BatchStat)))
    assert_trees_equal(saved, nnx.state(result.params, nnx.BatchStat))
    checkpoint = run_training(loss_fn, model, epochs=2)
    assert_trees_equal(
        run_training(loss_fn, epochs=EPOCHS - 2, **get_resume_args(checkpoint)).losses,
        result.losses[len(checkpoint.losses) :],
    )

    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    losses = [run_step(model, optimizer, batch) for batch in create_batches()]
    assert_close(result.losses[:10], losses[:10], rtol=1e-3)
    for module in (result.params, model):
        module.eval()
    assert_accuracy_matches(
        result,
        *(nnx.jit(lambda model: model(load_digits()[1][0]))(module) for module in (result.params, model)),
    )


def test_nnx_preserves_or_rejects_mutations_by_loss_fn():
    class Model(nnx.Module):
        def __init__(self):
            self.w, self.call_count, self.static_value = (
                nnx.Param(jnp.array(0.0)),
                nnx.Variable(jnp.array(0)),
                0,
            )
            self.dropout = nnx.Dropout(0.5, deterministic=True)

    def run_training(mutate_model):
        def loss_fn(model, batch):
            mutate_model(model)
            return compute_loss(model.w[...], batch)

        return train(loss_fn, Model(), DATA, epochs=50, learning_rate=0.01).params

    def mutate_model(model):
        model.train()
        model.call_count[...] += 1
        model.w[...] = jnp.minimum(model.w[...], 1)

    model = run_training(mutate_model)
    assert (model.call_count[...], model.dropout.deterministic) == (50, False)
    assert model.w[...] < 1.5
    for mutate_model in (
        lambda m: setattr(m, "static_value", 1),
        lambda m: setattr(m, "new", nnx.Variable(m.w[...])),
    ):
        with pytest.raises(ValueError, match="cannot preserve"):
            run_training(mutate_model)
    with pytest.raises(TypeError, match="mixes"):
        train(compute_loss, (Model(), 1.0), DATA, epochs=1, learning_rate=0.1)


def test_diabetes_reaches_the_least_squares_loss():
    x, y = datasets.load_diabetes(return_X_y=True)
    x = x / x.std(0)
    least_squares_loss = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)[1][0] / len(x)

    def loss_fn(params, batch):
        return jaxloss.mse(batch[0] @ params["w"] + params["b"], batch[1])

    result = train(loss_fn, {"w": np.zeros(10), "b": 0.0}, (x, y), epochs=3000, learning_rate=0.1)
    assert_close(loss_fn(result.params, (x, y)), least_squares_loss, rtol=1e-3)


@pytest.mark.extended
@pytest.mark.filterwarnings("error")
def test_digits_reaches_96_percent_test_accuracy():
    x, y = datasets.load_digits(return_X_y=True)
    x, x_test, y, y_test = model_selection.train_test_split(x / 16, y, test_size=0.25, random_state=0)
    rng = np.random.default_rng(0)
    params = [(rng.normal(size=(m, n)) * (2 / m) ** 0.5, np.zeros(n)) for m, n in [(64, 64), (64, 10)]]

    def compute_logits(params, x):
        (w1, b1), (w2, b2) = params
        return jax.nn.relu(x @ w1 + b1) @ w2 + b2

    def loss_fn(params, batch):
        return jaxloss.softmax_cross_entropy(compute_logits(params, batch[0]), batch[1])

    result = train(loss_fn, params, (x, y), epochs=40, optimizer=optax.adam(3e-3), batch_size=64, key=KEY)
    assert jaxloss.zero_one(compute_logits(result.params, x_test), y_test) <= 0.04
    with pytest.warns(RuntimeWarning, match="learning rate"):
        train(loss_fn, params, (x, y), epochs=5, learning_rate=30.0, batch_size=64, key=KEY)
