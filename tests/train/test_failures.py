"""Divergence, errors, Ctrl-C and warnings. Each keeps the last valid result."""

import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close
from train.linear_problem import (
    BATCHES,
    DATA,
    STOCHASTIC_OPTIONS,
    X,
    assert_trees_equal,
    compute_loss,
    compute_stochastic_loss,
    get_resume_args,
    run_reference_loop,
)

import jaxloss
from jaxloss import DivergenceError, TrainingInterrupted, train
from jaxloss._train import driver, steps

pytestmark = pytest.mark.usefixtures("unoptimized")
NAN_BATCH = (X[:2], np.float32([2, np.nan]))


def test_divergence_reports_the_step_and_keeps_the_state():
    with pytest.raises(DivergenceError, match="learning rate") as exc_info:
        train(compute_loss, 1.5, DATA, epochs=1000, learning_rate=1.0)
    error = pickle.loads(pickle.dumps(exc_info.value))
    assert f"step {error.step}" in str(error)
    assert len(error.result.losses) == error.step
    assert error.step == np.isfinite(run_reference_loop(optax.sgd(1), [DATA] * 30, 1.5)[1]).sum()
    with pytest.warns(RuntimeWarning):
        assert (
            error.result.params == train(compute_loss, 1.5, DATA, epochs=error.step, learning_rate=1.0).params
        )


@pytest.mark.extended
@settings(max_examples=6)
@given(st.integers(0, 1500))
def test_a_nan_batch_is_found_at_any_index(index):
    with pytest.raises(DivergenceError, match=rf"step {index}\..*data\[1\] contains NaN") as exc_info:
        train(
            compute_stochastic_loss,
            0.0,
            iter([BATCHES[0]] * index + [NAN_BATCH] + [BATCHES[0]] * 99),
            **STOCHASTIC_OPTIONS,
        )
    expected = train(
        compute_stochastic_loss, 0.0, iter([BATCHES[0]] * 1501), steps=index, **STOCHASTIC_OPTIONS
    )
    assert_trees_equal(get_resume_args(exc_info.value.result), get_resume_args(expected))


def compute_masked_loss(w, batch):
    return jaxloss.mse(w * batch[0], batch[1], where=~jnp.isnan(batch[1]))


def compute_overflowing_state(w, batch, *, state):
    return compute_loss(w, batch), {}, {"variance": state["variance"] * 1e20}


@pytest.mark.parametrize(
    ("overrides", "step", "match"),
    [
        ({"data": (X, [2, 4, np.nan, 8, 10]), "batch_size": 2}, 1, r"data\[1\] contains NaN"),
        ({"loss_fn": lambda w, _: jnp.sqrt(w)}, 0, "gradient"),
        ({"loss_fn": lambda w, _: w + jnp.inf}, 0, "No update has been made"),
        (
            {"loss_fn": jaxloss.softmax_cross_entropy, "params": np.eye(3), "data": [1, 2, 3]},
            0,
            "count from 1",
        ),
        (
            {"loss_fn": compute_masked_loss, "data": NAN_BATCH, "optimizer": optax.sgd(1e10)},
            2,
            "rate is probably too high",
        ),
        (
            {"data": (1e12 * X, 2e12 * X), "optimizer": optax.adam(0.1)},
            0,
            r"optimizer\[0\].nu is no longer finite",
        ),
        (
            {"loss_fn": compute_overflowing_state, "state": {"variance": 1.0}},
            1,
            r"state\['variance'\] is no longer finite",
        ),
    ],
    ids=["data", "gradient", "loss", "label", "masked NaN", "second moment", "state"],
)
def test_divergence_reports_its_cause(overrides, step, match):
    arguments = {
        "loss_fn": compute_loss,
        "params": 0.0,
        "data": DATA,
        "epochs": 9,
        "optimizer": optax.sgd(0.01),
    }
    with pytest.raises(DivergenceError, match=match) as exc_info:
        train(**arguments | overrides)
    assert exc_info.value.step == step


def test_a_parameter_may_be_infinite_on_purpose():
    result = train(jaxloss.softmax_cross_entropy, [[0, 0, -np.inf]], [0], epochs=1, learning_rate=1)
    assert_trees_equal(result.params, np.float32([[0.5, -0.5, -np.inf]]))


ADAM = optax.adam(0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.apply_if_finite(ADAM, 2),
        optax.chain(optax.zero_nans(), ADAM),
        optax.MultiSteps(ADAM, 2, should_skip_update_fn=optax.skip_not_finite),
        optax.MultiSteps(ADAM, 2, should_skip_update_fn=lambda *args: optax.skip_large_updates(*args, 1e9)),
    ],
    ids=["apply_if_finite", "zero_nans", "skip_not_finite", "skip_large_updates"],
)
def test_an_optimizer_may_skip_a_nan_batch(optimizer):
    batches = [BATCHES[0], NAN_BATCH, BATCHES[1], BATCHES[0], NAN_BATCH]
    result = train(compute_loss, 0.0, batches, epochs=1, optimizer=optimizer)
    w, losses = run_reference_loop(optimizer, batches)
    np.testing.assert_allclose(result.losses, losses, rtol=1e-5)
    assert_close(result.params, w)


def test_a_skipped_batch_does_not_update_the_state_until_the_skip_limit():
    def loss_fn(w, batch, *, state):
        return compute_loss(w, batch), {}, state + batch[1].sum()

    keywords = {"state": 0.0, "epochs": 1, "optimizer": optax.apply_if_finite(ADAM, 10)}
    with pytest.warns(RuntimeWarning, match="skipped them all"):
        assert train(loss_fn, 0.0, [BATCHES[0]] + [NAN_BATCH] * 10, **keywords).state == 6
    with pytest.raises(DivergenceError, match=r"step 11\..*contains NaN"):
        train(loss_fn, 0.0, [BATCHES[0]] + [NAN_BATCH] * 20, **keywords)


def raise_interrupt(*_):
    raise KeyboardInterrupt  # Not by a signal, which a background job ignores.


def raise_os_error(*_):
    raise OSError("read failed")


@pytest.mark.parametrize(
    ("raise_error", "error_type"), [(raise_interrupt, TrainingInterrupted), (raise_os_error, OSError)]
)
@pytest.mark.parametrize("origin", ["stream", "callback"])
def test_an_exception_keeps_all_completed_steps(raise_error, error_type, origin):
    def generate_batches():
        yield from [BATCHES[0]] * 200
        raise_error()

    keywords = {"callback": raise_error, "validate_every": 200} if origin == "callback" else {}
    with pytest.raises(error_type) as exc_info:
        train(compute_stochastic_loss, 0.0, generate_batches(), **keywords, **STOCHASTIC_OPTIONS)
    expected = train(compute_stochastic_loss, 0.0, iter([BATCHES[0]] * 201), steps=200, **STOCHASTIC_OPTIONS)
    assert_trees_equal(
        get_resume_args(pickle.loads(pickle.dumps(exc_info.value)).result), get_resume_args(expected)
    )


@pytest.mark.parametrize("interrupt_point", ["between ranges", "after donation"])
def test_ctrl_c_resumes_within_an_epoch(monkeypatch, interrupt_point):
    keywords = {"data": DATA, "epochs": 4, "batch_size": 2, **STOCHASTIC_OPTIONS}
    dispatch, calls = steps.StepRange.dispatch, []

    def dispatch_and_interrupt(*arguments):
        calls.append(dispatch(*arguments))
        return raise_interrupt() if len(calls) == 2 else calls[-1]

    with monkeypatch.context() as patch:
        if interrupt_point == "between ranges":
            patch.setattr(driver.tqdm, "update", raise_interrupt)
        else:
            patch.setattr(steps.StepRange, "dispatch", dispatch_and_interrupt)
        with pytest.raises(TrainingInterrupted) as exc_info:
            train(compute_stochastic_loss, 0.0, **keywords)
    partial_result = exc_info.value.result
    assert len(partial_result.losses) == 1
    assert_trees_equal(
        get_resume_args(train(compute_stochastic_loss, **keywords | get_resume_args(partial_result))),
        get_resume_args(train(compute_stochastic_loss, 0.0, **keywords)),
    )


@pytest.mark.parametrize(
    "keywords",
    [
        {"data": DATA, "epochs": 300},
        {"data": [DATA, DATA], "epochs": 150},
        {"data": [DATA] * 300, "epochs": 1},
    ],
)
def test_an_increasing_loss_warns_once(keywords):
    with pytest.warns(RuntimeWarning, match="learning rate") as records:
        train(compute_loss, 1.5, learning_rate=0.092, **keywords)
    assert len(records) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("epochs", [1, 2, 5])
def test_sorted_data_is_not_an_increasing_loss(epochs):
    x = np.linspace(0.1, 3, 1600)
    result = train(compute_loss, 0.0, (x, 2 * x), epochs=epochs, learning_rate=1e-4, batch_size=16)
    assert result.losses[-1] > 100 * result.losses[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch_size", [1, 16])
def test_noise_is_not_an_increasing_loss(batch_size):
    for seed in range(20):
        data = tuple(np.random.default_rng(seed).normal(size=(2, 64)))
        result = train(
            compute_loss, 0.0, data, epochs=5, learning_rate=0.01, batch_size=batch_size, progress=False
        )
        assert len(result.losses) == 5 * 64 // batch_size


def test_ctrl_c_while_jax_compares_cache_keys():
    @jax.tree_util.register_static
    class InterruptedKey:
        def __eq__(self, _):
            signal.raise_signal(signal.SIGINT)

        def __hash__(self):
            return 0

    def loss_fn(w, _):
        return jitted_identity(InterruptedKey(), jitted_identity(InterruptedKey(), w))

    jitted_identity = jax.jit(lambda _, w: w)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    try:
        with pytest.raises(TrainingInterrupted):
            train(loss_fn, 0.0, DATA, steps=1, learning_rate=1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_training_outside_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert (
            pool.submit(train, compute_loss, 1.5, DATA, steps=1, learning_rate=0.01).result().losses == 2.75
        )


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda _, batch: compute_loss(1.0, batch),
        lambda w, batch: jaxloss.zero_one(jnp.stack([w * batch[0], batch[0]], 1), batch[0] > 2),
        lambda w, batch: (w * batch[0] > 2).mean(),
        jax.jit(lambda w, batch: compute_loss(jax.lax.stop_gradient(w), batch)),
    ],
    ids=["unused", "zero_one", "comparison", "stop_gradient"],
)
def test_a_loss_with_no_gradient_warns(loss_fn):
    with pytest.warns(RuntimeWarning, match="no gradient for params") as records:
        train(loss_fn, 0.0, DATA, steps=1, learning_rate=1)
    assert records[0].filename == __file__
