"""Steps, keys, state, metrics, validation and resuming."""

import dataclasses
import pickle
import sys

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
    KEY,
    STOCHASTIC_OPTIONS,
    X,
    assert_trees_equal,
    compute_loss,
    compute_stochastic_loss,
    get_resume_args,
    run_reference_loop,
)

from jaxloss import mse, train
from jaxloss._train import device_dataset, steps


def test_annotations_may_name_what_only_a_type_checker_imports():
    namespace = {"line_loss": compute_loss}
    # Before Python 3.14, such annotations need this import.
    header = "from __future__ import annotations\n" * (sys.version_info < (3, 14))
    exec(
        header + "def annotated(w: Weight, batch: Batch, *, training: Flag): return line_loss(w, batch)",
        namespace,
    )
    annotated_loss_fn = namespace["annotated"]
    actual, expected = (
        train(loss_fn, 0.0, DATA, steps=3, learning_rate=0.01).losses
        for loss_fn in (annotated_loss_fn, compute_loss)
    )
    assert_trees_equal(actual, expected)


def test_the_documented_regression_loop():
    result = train(compute_loss, 1.5, DATA, epochs=100, learning_rate=0.01)
    assert_close(result.losses[:20], 2.75 * 0.78 ** (2 * np.arange(20)), rtol=1e-3)
    assert len(result.losses) == 100
    assert_close(result.params, 2)
    assert (result.state, result.metrics, result.validation, result.best) == (None, {}, {}, None)


@pytest.mark.parametrize(
    ("keywords", "batches"),
    [
        ({"data": DATA, "epochs": 3, "batch_size": 99}, [DATA] * 3),
        ({"data": DATA, "epochs": 3, "batch_size": 2}, BATCHES * 3),
        ({"data": DATA, "steps": 7, "batch_size": 2}, (BATCHES * 3)[:7]),
        ({"data": DATA, "steps": 7, "epochs": 2, "batch_size": 2}, BATCHES * 2),
        ({"data": DATA, "epochs": 3, "batch_size": 2, "drop_last": True}, BATCHES[:2] * 3),
        ({"data": BATCHES, "epochs": 3}, BATCHES * 3),
        ({"data": BATCHES, "steps": 7}, (BATCHES * 3)[:7]),
    ],
)
def test_train_matches_a_python_loop(keywords, batches):
    result = train(compute_loss, 0, optimizer=optax.adam(0.1), **keywords)
    w, losses = run_reference_loop(optax.adam(0.1), batches)
    assert_close(result.losses, losses)
    assert_close(result.params, w)


def test_a_large_model_takes_the_same_steps(monkeypatch):
    keywords = {"steps": 11, "optimizer": optax.adam(0.1), "batch_size": 2, "key": KEY}
    expected = train(compute_loss, 0.0, DATA, **keywords)
    monkeypatch.setattr(device_dataset, "SMALL_MODEL_BYTES", 0)
    assert_close(train(compute_loss, 0.0, DATA, **keywords).losses, expected.losses)


@pytest.mark.parametrize(
    "data", [{"data": DATA, "batch_size": 2}, {"data": BATCHES}], ids=["arrays", "stream"]
)
@pytest.mark.extended
def test_a_call_for_each_step_matches_the_compiled_loop(data, monkeypatch):
    def run_training():
        result = train(
            compute_stochastic_loss, 0.0, steps=11, validation=BATCHES, **data, **STOCHASTIC_OPTIONS
        )
        return get_resume_args(result), result.losses, result.metrics, result.validation

    expected = run_training()
    monkeypatch.setattr(steps.Step, "should_compile_loop", lambda *_: False)
    jax.tree.map(assert_close, run_training(), expected)


def test_a_convolution_is_not_compiled_into_a_loop_on_a_cpu(monkeypatch):
    def loss_fn(w, batch):
        return mse(jnp.convolve(batch[0], w, "same"), batch[1])

    monkeypatch.delattr(device_dataset.DeviceDataset, "run_loop")
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert_close(train(loss_fn, [0.0], DATA, epochs=50, learning_rate=0.02).params, [2])


def test_each_epoch_has_a_new_order_and_each_step_a_new_key():
    def loss_fn(w, batch, *, key):
        return 0 * w + batch[0], {"random_bits": jax.random.bits(key)}

    ids = np.arange(20.0)
    result = train(loss_fn, 0.0, ids, epochs=2, learning_rate=0.1, batch_size=1, key=KEY)
    first, second = result.losses.reshape(2, 20)
    assert sorted(first) == sorted(second) == list(ids)
    assert list(second) != list(first) != list(ids)
    assert result.metrics["random_bits"].dtype == np.uint32
    assert len(set(result.metrics["random_bits"])) == 40


def test_a_keyword_with_a_default_is_not_passed():
    def loss_fn(w, batch, *, key="default", training=None):
        assert (key, training) == ("default", None)
        return compute_loss(w, batch)

    assert train(loss_fn, 1.5, DATA, epochs=1, learning_rate=0.01, key=KEY).losses == 2.75


def test_state_that_is_changed_in_place_is_kept():
    def loss_fn(w, batch, *, state):
        state["example_count"] += len(batch[0])
        return compute_loss(w, batch)

    state = {"example_count": 0}
    assert train(loss_fn, 0.0, DATA, epochs=3, learning_rate=0.01, state=state).state["example_count"] == 15
    assert state == {"example_count": 0}


@settings(max_examples=20)
@given(st.lists(st.integers(0, 7), min_size=2, max_size=3), st.sampled_from(["arrays", "list", "iterator"]))
def test_resuming_is_exact(lengths, data_type):
    def create_data_args():
        if data_type == "arrays":
            return {"data": DATA, "batch_size": 2}
        return {"data": BATCHES if data_type == "list" else iter(BATCHES * 9)}

    uninterrupted = train(
        compute_stochastic_loss, 0.0, steps=sum(lengths), **create_data_args(), **STOCHASTIC_OPTIONS
    )
    keywords, parts = {"params": 0.0, **create_data_args(), **STOCHASTIC_OPTIONS}, []
    for length in lengths:
        parts.append(train(compute_stochastic_loss, steps=length, **keywords))
        keywords |= get_resume_args(pickle.loads(pickle.dumps(parts[-1])))
    assert_trees_equal(get_resume_args(parts[-1]), get_resume_args(uninterrupted))
    assert_trees_equal(np.concatenate([part.losses for part in parts]), uninterrupted.losses)
    assert uninterrupted.state["count"] == sum(lengths)


@pytest.mark.parametrize(
    "data", [{"data": DATA, "batch_size": 2}, {"data": BATCHES}], ids=["arrays", "stream"]
)
@pytest.mark.parametrize(("completed_steps", "remaining_steps"), [(2, 4), (3, 6)])
def test_a_partial_epoch_counts_as_the_first(data, completed_steps, remaining_steps):
    start = train(compute_stochastic_loss, 0.0, steps=completed_steps, **data, **STOCHASTIC_OPTIONS)
    assert (
        len(
            train(
                compute_stochastic_loss, epochs=2, **data, **STOCHASTIC_OPTIONS | get_resume_args(start)
            ).losses
        )
        == remaining_steps
    )


@pytest.mark.parametrize("validation", [DATA, BATCHES], ids=["arrays", "stream"])
def test_validation_is_a_mean_over_examples_with_training_off(validation):
    callback_results = []
    result = train(
        compute_stochastic_loss,
        0.0,
        DATA,
        steps=8,
        batch_size=2,
        validation=validation,
        callback=callback_results.append,
        **STOCHASTIC_OPTIONS,
    )
    w = np.array([partial.params for partial in callback_results])
    assert (
        list(result.validation["step"]) == [len(partial.losses) for partial in callback_results] == [3, 6, 8]
    )
    assert_close(result.validation["loss"], (w - 2) ** 2 * (X**2).mean())
    assert_close(result.validation["error"], abs(w - 2))
    assert_close(result.metrics["error"][[3, 6]], abs(w - 2)[:2])
    assert_trees_equal(
        get_resume_args(result),
        get_resume_args(
            train(compute_stochastic_loss, 0.0, DATA, steps=8, batch_size=2, **STOCHASTIC_OPTIONS)
        ),
    )


@pytest.mark.parametrize(("interval", "expected"), [(4, [4, 8]), (1, range(1, 10)), (50, [9])])
@pytest.mark.parametrize(
    "data", [{"data": DATA, "batch_size": 2}, {"data": BATCHES}], ids=["arrays", "stream"]
)
def test_validate_every(data, interval, expected):
    result = train(
        compute_stochastic_loss,
        0.0,
        epochs=3,
        validation=BATCHES,
        validate_every=interval,
        **data,
        **STOCHASTIC_OPTIONS,
    )
    assert list(result.validation["step"]) == list(expected)


def test_patience_stops_and_the_best_result_resumes():
    result = train(compute_loss, 0.0, DATA, learning_rate=0.01, validation=(X, X), patience=4)
    # w is 2 - 2 * 0.78 ** step, which is nearest to 1 at step 3.
    assert (len(result.best.losses), len(result.losses)) == (3, 7)
    assert_close(result.best.params, 2 - 2 * 0.78**3)
    assert result.best.validation["loss"][-1] == result.validation["loss"].min()
    assert (
        train(compute_loss, data=DATA, epochs=4, learning_rate=0.01, **get_resume_args(result.best)).params
        == result.params
    )


def test_a_validation_loss_of_nan_is_never_the_best():
    result = train(compute_loss, 0.0, DATA, learning_rate=0.01, validation=(X, X * np.nan), patience=2)
    assert result.best is None
    assert len(result.losses) == 2


def test_a_callback_stops_the_run_and_no_batch_is_lost():
    batches = iter(BATCHES * 9)
    keywords = {"validate_every": 5, "callback": lambda result: result.state["count"] == 10}
    assert (
        len(train(compute_stochastic_loss, 0.0, batches, steps=20, **keywords, **STOCHASTIC_OPTIONS).losses)
        == 10
    )
    assert len(list(batches)) == 17


def test_a_callback_cannot_change_the_history():
    def overwrite_history(result):
        for snapshot in (result, result.best):
            for values in (snapshot.losses, *snapshot.metrics.values(), *snapshot.validation.values()):
                values[:] = 0

    def train_with_callback(callback):
        result = train(
            compute_stochastic_loss,
            0.0,
            DATA,
            steps=8,
            batch_size=2,
            validation=DATA,
            callback=callback,
            **STOCHASTIC_OPTIONS,
        )
        return [
            (snapshot.losses, snapshot.metrics, snapshot.validation) for snapshot in (result, result.best)
        ]

    assert_trees_equal(train_with_callback(overwrite_history), train_with_callback(None))


def test_the_progress_bar_and_the_plot_show_metrics_and_validation(capsys):
    train(compute_loss, 1.5, DATA, epochs=30, learning_rate=0.01, progress=False).plot()
    assert not capsys.readouterr().err
    assert train(compute_loss, 1.5, DATA, epochs=30, learning_rate=0.01).plot().get_yscale() == "log"
    result = train(
        compute_stochastic_loss, 0.0, DATA, epochs=10, batch_size=2, validation=DATA, **STOCHASTIC_OPTIONS
    )
    progress_line = capsys.readouterr().err.split("\r")[-1]
    assert "30/30" in progress_line
    assert (
        f"error {result.metrics['error'][-1]:.4g}, val loss {result.validation['loss'][-1]:.4g}"
        in progress_line
    )
    for metric, values in (("loss", result.losses), ("error", result.metrics["error"])):
        training, validation = result.plot(metric=metric).lines
        assert_trees_equal(training.get_ydata(), values)
        assert_trees_equal(validation.get_data(), (result.validation["step"], result.validation[metric]))
    with pytest.raises(ValueError, match="must be one of"):
        dataclasses.replace(result, validation={}).plot(metric="accuracy")


def test_the_callers_arrays_stay_valid_and_keep_their_dtype():
    zero, data = jnp.zeros((), jnp.bfloat16), tuple(map(jnp.asarray, DATA))
    result = train(
        lambda w, batch: compute_loss(sum(w), batch), (zero, zero), data, epochs=5, optimizer=optax.adam(0.1)
    )
    assert result.params[0].dtype == jnp.bfloat16
    assert zero == 0
    assert_trees_equal(data, DATA)


def test_a_run_holds_two_copies_of_its_state_at_most():
    def count_copies():
        return sum(array.shape == (77,) and not array.is_deleted() for array in jax.live_arrays())

    def generate_batches():
        for _ in range(1500):
            counts.append(count_copies() if len(counts) % 50 == 0 else 0)
            yield DATA

    counts = []
    train(
        lambda w, batch: compute_loss(w.mean(), batch),
        np.zeros(77),
        generate_batches(),
        optimizer=optax.adam(0.1),
    )
    assert max(counts) == 2 * 3


def test_complex_parameters_follow_steepest_descent():
    result = train(lambda z, _: abs(z - (1 + 2j)) ** 2, 0j, None, epochs=1, learning_rate=0.25)
    np.testing.assert_allclose(result.params, 0.5 + 1j, rtol=1e-6)


SAM_OPTIMIZERS = optax.sgd(0.02), optax.sgd(1e-3)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.sgd(0.02), 2),
        optax.chain(optax.sgd(0.02), optax.contrib.reduce_on_plateau()),
        optax.chain(optax.clip(9), optax.contrib.sam(*SAM_OPTIMIZERS)),
        optax.contrib.sam(*SAM_OPTIMIZERS, opaque_mode=True),
        pytest.param(optax.lbfgs(), marks=pytest.mark.extended),
        pytest.param(optax.noisy_sgd(0.02, 1e-4, key=0), marks=pytest.mark.extended),
        pytest.param(
            optax.contrib.sophia(optax.linear_schedule(0.1, 0, 200), b1=0.5, clip_threshold=1),
            marks=pytest.mark.extended,
        ),
    ],
)
def test_any_optax_optimizer(optimizer):
    params = jnp.zeros(())
    result = train(
        compute_loss, params, DATA, epochs=200, optimizer=optimizer, opt_state=optimizer.init(params)
    )
    assert_close(result.params, 2, rtol=1e-2)


def test_lookahead_trains_its_fast_weights_and_validates_its_slow_ones():
    params, optimizer = optax.LookaheadParams.init_synced(0.0), optax.lookahead(optax.sgd(0.01), 3, 0.5)
    result = train(compute_loss, params, DATA, epochs=3, optimizer=optimizer, validation=DATA)
    assert_close(result.losses, 44 * 0.78 ** (2 * np.arange(3)))
    assert_close(result.params.slow, 1 - 0.78**3)
    assert list(result.validation["loss"][:2]) == [44, 44]


def test_strict_modes():
    expected = train(compute_loss, 0.0, DATA, epochs=2, batch_size=2, key=KEY, optimizer=optax.adam(0.1))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = train(
            compute_loss,
            0.0,
            DATA,
            epochs=2,
            batch_size=2,
            key=KEY,
            optimizer=optax.adam(0.1),
            validation=BATCHES,
        )
    assert_trees_equal(result.losses, expected.losses)


def build_stateful_overrides(new_state):
    return {"loss_fn": lambda w, batch, *, state: (w, {}, new_state), "state": 0}


@pytest.mark.parametrize(
    ("overrides", "match"),
    [
        ({"learning_rate": None}, "either learning_rate"),
        ({"optimizer": optax.sgd(1)}, "not both"),
        ({"learning_rate": -1}, "non-negative"),
        ({"learning_rate": None, "optimizer": optax.lookahead(optax.sgd(1), 2, 0.5)}, "init_synced"),
        ({"learning_rate": None, "optimizer": optax.adam}, "such as optax.adam"),
        (
            {
                "learning_rate": None,
                "optimizer": optax.GradientTransformationExtraArgs(lambda _: (), lambda *_, t: t),
            },
            "cannot be called",
        ),
        ({"epochs": 2.5}, "epochs must be"),
        ({"epochs": None}, "epochs, steps or patience"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 6, "drop_last": True}, "leaves no batch"),
        ({"data": (X, X[1:])}, "share a leading axis"),
        ({"data": (X[:0], X[:0])}, "share a leading axis"),
        ({"data": iter(BATCHES), "epochs": 2}, "only one epoch"),
        ({"data": lambda: iter(BATCHES)}, "is a function"),
        ({"data": iter([])}, "yielded no batch"),
        ({"data": iter([None])}, "contains no arrays"),
        ({"data": BATCHES, "batch_size": 2}, "used unchanged"),
        ({"validation": iter(BATCHES)}, "only once"),
        ({"patience": 2}, "pass validation"),
        ({"validate_every": 2}, "has no effect"),
        ({"key": 0}, "jax.random.key"),
        ({"params": {}}, "nothing to train"),
        ({"params": {"f": len}}, "not an array"),
        ({"opt_state": optax.adam(1).init(0.0)}, "another optimizer"),
        ({"state": 0.0}, "declare it"),
        ({"loss_fn": lambda w, batch: w * batch[0]}, "one scalar"),
        ({"loss_fn": lambda w, batch: (w, w)}, "dict as metrics"),
        ({"loss_fn": lambda w, batch: (w, {"all": batch[0]})}, "names to scalars"),
        ({"loss_fn": lambda w, batch: (w, {"step": 1})}, "Rename"),
        ({"loss_fn": lambda w, batch: (w, {}, w)}, "as state="),
        ({"loss_fn": lambda w, batch, key: w}, "keyword-only"),
        ({"loss_fn": lambda w, batch, *, key: w}, "pass one"),
        ({"loss_fn": lambda w, batch, *, state: w}, "as state="),
        ({"data": (X[:4], X[:3])}, r"single example, add that axis, as in \(x\[None\]"),
        ({"data": [(1.0, 2.0)] * 10_000}, r"list of examples, stack each field"),
        (
            {"loss_fn": mse, "params": {"w": 0.0}},
            "jaxloss.mse takes predictions and targets. Apply the model",
        ),
        ({"loss_fn": lambda w, batch: (w, batch[0])}, "Return named scalars, not arrays"),
        ({"loss_fn": lambda w, x, y: w}, r"takes \(w, x, y\).*x, y = batch"),
        (build_stateful_overrides(0.5), "0.0 instead of 0"),
        (build_stateful_overrides((1, 2)), "keep the structure"),
    ],
)
def test_invalid_arguments(overrides, match):
    arguments = {"loss_fn": compute_loss, "params": 0.0, "data": DATA, "epochs": 1, "learning_rate": 0.01}
    with pytest.raises((ValueError, TypeError), match=match) as exc_info:
        train(**(arguments | overrides))
    assert len(str(exc_info.value)) < 500


def test_a_closed_over_ref_is_rejected():
    counter = jax.new_ref(jnp.float32(1))
    with pytest.raises(TypeError, match=r"closes over a jax\.Ref.*state="):
        train(lambda w, _: w * counter[...], 0.0, DATA, epochs=1, learning_rate=1)
