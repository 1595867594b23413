"""Each call retraces `loss_fn` and the optimizer, and compiles only a changed computation."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import assert_close
from train.linear_problem import (
    BATCHES,
    DATA,
    STOCHASTIC_OPTIONS,
    X,
    compute_loss,
    compute_stochastic_loss,
    get_resume_args,
    run_reference_loop,
)

import jaxloss
from jaxloss import train

pytestmark = pytest.mark.usefixtures("unoptimized")
SETTINGS = {}


def measure_gradient(loss_fn, **keywords):
    """The gradient at 1, by a step of SGD."""
    return 1 - train(loss_fn, 1.0, None, epochs=1, **keywords or {"learning_rate": 1}).params


def test_a_sweep_over_a_global():
    def loss_fn(w, batch):
        return compute_loss(w, batch) + SETTINGS["l2"] * w**2

    for SETTINGS["l2"], expected in [(0, 2), (2.5, 1), (0, 2)]:
        assert_close(train(loss_fn, 0.0, ([1, 2], [2, 4]), epochs=99, learning_rate=0.1).params, expected)


def test_a_redefined_helper():
    def loss_fn(w, _):
        return SETTINGS["helper"](w)

    for SETTINGS["helper"], expected in [
        (jnp.sin, np.cos(1)),
        (jnp.cos, -np.sin(1)),
        (jax.jit(jnp.exp), np.e),
    ]:
        assert_close(measure_gradient(loss_fn), expected)


@pytest.mark.parametrize("size", [3, 2**18 + 1])
def test_an_array_that_is_changed_in_place_needs_no_new_program(size, compilations):
    table = np.ones(size, np.float32)
    for table[0] in (1, 5):
        compilations.clear()
        assert measure_gradient(lambda w, _: (w * table)[0]) == table[0]
    assert not compilations


def test_an_array_inside_a_helper_that_is_jitted_again():
    for value in (1, 5):
        table = np.full(2000, value, np.float32)
        assert measure_gradient(lambda w, _, table=table: jax.jit(lambda w: (w * table)[1000])(w)) == value


@pytest.mark.parametrize(
    "wrap_fn",
    [
        lambda function: function,
        jax.checkpoint,
        lambda function: lambda w: jax.lax.map(function, w[None])[0],
        lambda function: lambda w: jax.lax.cond(w > 0, function, jnp.negative, w),
        lambda function: lambda w: w * jax.lax.while_loop(lambda x: x < 2, function, 1.0),
    ],
    ids=["jit", "checkpoint", "scan", "cond", "while"],
)
def test_the_table_of_a_jitted_helper_is_freed_and_needs_no_new_program(wrap_fn, compilations):
    def run_with_table(value):
        table = jnp.full(2**21, value)
        helper = wrap_fn(jax.jit(lambda w: w * table[w.astype(int)]))
        compilations.clear()
        assert measure_gradient(lambda w, _: helper(w), learning_rate=1, validation=X) == value
        return weakref.ref(table)

    references = [run_with_table(value) for value in (2.0, 3.0)]
    assert not compilations
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@jax.custom_jvp
def custom_jvp_identity(x):
    return x


@jax.custom_vjp
def custom_vjp_identity(x):
    return x


custom_jvp_identity.defjvps(lambda tangent, *_: SETTINGS["derivative"] * tangent)
custom_vjp_identity.defvjp(lambda x: (x, None), lambda _, cotangent: (SETTINGS["derivative"] * cotangent,))


@pytest.mark.parametrize("function", [custom_jvp_identity, custom_vjp_identity])
def test_a_global_that_only_a_derivative_reads(function, compilations):
    for SETTINGS["derivative"] in (2.0, 3.0, 2.0):
        compilations.clear()
        assert measure_gradient(lambda w, _: function(w)) == SETTINGS["derivative"]
    assert not compilations


def test_a_schedule_that_reads_a_table():
    for learning_rate in (0.25, 0.5):
        table = jnp.full(1000, learning_rate)
        assert (
            measure_gradient(lambda w, _: w, optimizer=optax.sgd(lambda count, table=table: table[count]))
            == learning_rate
        )


def test_optax_optimizers_that_differ_in_a_number_or_a_global():
    for SETTINGS["rate"] in (0.25, 0.5):
        learning_rate = SETTINGS["rate"]
        for schedule in (
            learning_rate,
            optax.linear_schedule(learning_rate, 0, 9),
            lambda _: SETTINGS["rate"],
        ):
            assert measure_gradient(lambda w, _: w, optimizer=optax.sgd(schedule)) == learning_rate


def test_optimizers_that_differ_in_what_they_read():
    for transform_fn in (lambda g, p: g + 0.1 * jnp.sign(p), lambda g, p: g + 0.1 * jnp.sign(g)):
        optimizer = optax.chain(optax.stateless(transform_fn), optax.sgd(0.01))
        result = train(compute_loss, 1.0, DATA, epochs=5, optimizer=optimizer)
        assert_close(result.params, run_reference_loop(optimizer, [DATA] * 5, 1.0)[0])


def test_the_same_computation_compiles_nothing(compilations):
    def run_training_calls(epochs, learning_rate):
        def loss_fn(w, batch):
            hidden = jax.checkpoint(lambda w: jax.nn.relu(w * batch[0]))(w)
            return jaxloss.huber(hidden, batch[1], weights=jnp.asarray(learning_rate * DATA[0]))

        train(loss_fn, 1.0, DATA, epochs=epochs, learning_rate=learning_rate)
        keywords = STOCHASTIC_OPTIONS | {
            "optimizer": optax.adam(0.1),
            "batch_size": 2,
            "validation": BATCHES,
            "epochs": 2,
        }
        train(
            compute_stochastic_loss,
            data=DATA,
            **keywords | get_resume_args(train(compute_stochastic_loss, 0.0, DATA, **keywords)),
        )

    run_training_calls(3, 0.01)
    compilations.clear()
    run_training_calls(5000, 0.02)
    assert not compilations
