"""The two functions of the Charl manual."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_close
from scipy import special

import jaxloss
from jaxloss import nn_cross_entropy_loss, nn_mse_loss

pytestmark = pytest.mark.usefixtures("unoptimized")
SOFTMAX = jax.nn.softmax(jnp.array([2, 1, 0.1]))


def test_mse():
    assert_close(nn_mse_loss([2.5, 3.8, 5.1, 7.2], [2, 4, 5, 7]), 0.085)
    assert nn_mse_loss([1, 2], [1, 2]) == 0


@pytest.mark.parametrize(
    ("predictions", "targets", "formula", "expected"),
    [
        ([0.9, 0.1, 0.8, 0.3, 0.7], [1, 0, 1, 0, 1], jaxloss.binary_cross_entropy, 0.229443),
        ([1, 0, 1], [1, 0, 1], jaxloss.binary_cross_entropy, 0),
        ([[0.5], [1]], [[1], [1]], jaxloss.binary_cross_entropy, np.log(2) / 2),
        (0.5, 1, jaxloss.binary_cross_entropy, np.log(2)),
        ([0.5, 0.5], [1, 1], jaxloss.binary_cross_entropy, np.log(2)),
        (SOFTMAX, [1, 0, 0], jaxloss.cross_entropy, 0.417030),
        (SOFTMAX, 0, jaxloss.cross_entropy, 0.417030),
        ([[0, 1], [0.5, 0.5]], [[0, 1], [0.3, 0.7]], jaxloss.binary_cross_entropy, np.log(2) / 2),
    ],
)
def test_each_documented_form(predictions, targets, formula, expected):
    assert_close(nn_cross_entropy_loss(predictions, targets), expected)
    arguments = jnp.asarray(predictions, float), jnp.asarray(targets)
    loss, gradient = jax.jit(jax.value_and_grad(nn_cross_entropy_loss))(*arguments)
    assert_close(loss, expected)
    assert_close(gradient, jax.grad(formula)(*arguments))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("class_count", [3, 30_000])
@pytest.mark.extended
def test_a_softmax_in_any_dtype_counts_as_summing_to_one(dtype, class_count):
    logits = 3 * jax.random.normal(jax.random.key(0), (64, class_count))
    probabilities, targets = (
        jax.nn.softmax(logits).astype(dtype),
        jax.nn.one_hot(logits.argmax(-1), class_count),
    )
    assert_close(nn_cross_entropy_loss(probabilities, targets), jaxloss.cross_entropy(probabilities, targets))


@pytest.mark.parametrize("shape", [(501, 13), (33, 301)], ids=str)
@pytest.mark.parametrize(
    ("activation", "formula"),
    [(jax.nn.softmax, jaxloss.cross_entropy), (jax.nn.sigmoid, jaxloss.binary_cross_entropy)],
    ids=["softmax", "sigmoid"],
)
@pytest.mark.extended
def test_derivatives_match_the_selected_formula(activation, formula, shape):
    logits, noise = 2 * jax.random.normal(jax.random.key(0), (2, *shape))
    logits, targets = logits.at[0, 0].set(200), jax.nn.softmax(noise)

    def make_derivative_function(loss):
        compute_gradients = jax.grad(lambda x, y: loss(activation(x), y), (0, 1))
        return jax.jit(lambda x, y: jax.jvp(lambda x: compute_gradients(x, y), (x,), (noise.at[0].set(0),)))

    differentiate = make_derivative_function(nn_cross_entropy_loss)
    (actual, actual_hvp), (expected, expected_hvp) = (
        differentiate(logits, targets),
        make_derivative_function(formula)(logits, targets),
    )
    for pair in zip((*actual, actual_hvp[0][1:]), (*expected, expected_hvp[0][1:]), strict=True):
        assert_close(*pair, rtol=1e-4, atol=1e-6 / shape[0])
    assert np.isnan(differentiate(logits, targets.at[1, 1].set(-0.01))[0][0][1]).any()


@pytest.mark.parametrize("loss", [nn_cross_entropy_loss, jaxloss.binary_cross_entropy])
def test_a_loss_scale_overflows_float16_at_a_correct_prediction(loss):
    saturated = jnp.array([1, 0], jnp.float16)
    assert jax.grad(lambda p: 2.0**20 * loss(p, saturated))(saturated)[0] == -np.inf


def test_rows_that_nearly_sum_to_one_are_rejected():
    arguments = jnp.full(3, 0.33), jnp.array([1, 0, 0])
    with pytest.raises(ValueError, match=r"Call cross_entropy .* binary_cross_entropy"):
        nn_cross_entropy_loss(*arguments)
    for result in jax.jit(jax.value_and_grad(nn_cross_entropy_loss))(*arguments):
        assert np.isnan(result).any()


def make_batch(class_count=10):
    logits = 2 * jax.random.normal(jax.random.key(0), (32, class_count))
    return logits, jax.nn.one_hot(np.arange(32) % class_count, class_count)


@pytest.mark.parametrize("rows", [slice(None), 3], ids=["batch", "one row"])
@pytest.mark.parametrize(
    "softmax",
    [
        lambda x: jax.nn.softmax(x.astype(jnp.bfloat16)).astype(jnp.float32),
        lambda x: jax.nn.softmax(x.astype(jnp.float16)).astype(jnp.float32),
        lambda x: jnp.exp(x + 100 - jax.nn.logsumexp(x + 100, -1, keepdims=True)),
    ],
    ids=["bfloat16 cast up", "float16 cast up", "large logits"],
)
def test_a_rounded_softmax_is_a_softmax(softmax, rows):
    logits, targets = make_batch()
    arguments = softmax(logits)[rows], targets[rows]
    assert_close(jax.jit(nn_cross_entropy_loss)(*arguments), jaxloss.cross_entropy(*arguments))


def test_many_rows_near_one_are_a_softmax():
    logits, targets = make_batch()
    for probabilities in (jax.nn.softmax(logits).round(3), jax.nn.softmax(logits) + 1e-4):
        assert_close(
            nn_cross_entropy_loss(probabilities, targets), jaxloss.cross_entropy(probabilities, targets)
        )


def test_a_softmax_with_an_empty_target_row_is_rejected():
    logits, targets = make_batch()
    arguments = jax.nn.softmax(logits), targets.at[7].set(0)
    with pytest.raises(ValueError, match=r"row of targets must sum to 1, but one sums to 0\."):
        nn_cross_entropy_loss(*arguments)
    assert np.isnan(jax.jit(nn_cross_entropy_loss)(*arguments))


def generate_sigmoid_problems():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 4))
    yield "and gate", [[0, 0], [0, 1], [1, 0], [1, 1]], np.array([0, 0, 0, 1]), None, 2000
    yield "rare positives", x, x[:, 0] + rng.normal(size=1600) > 2.5, 32, 10
    yield "two labels", x, x[:, :2] > 0, 32, 3
    yield "four labels", x, x > 0.7, 32, 3
    yield "one against the rest", x, np.eye(4)[x.argmax(1)], 32, 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("problem", list(generate_sigmoid_problems()), ids=lambda problem: problem[0])
@pytest.mark.extended
def test_sigmoids_train_with_the_binary_loss(problem):
    _, x, y, batch_size, epochs = problem
    params = np.zeros((len(x[0]), *y.shape[1:])), np.zeros(y.shape[1:])

    def compute_loss_curve(loss):
        def loss_fn(params, batch):
            return loss(jax.nn.sigmoid(batch[0] @ params[0] + params[1]), batch[1])

        keywords = {"epochs": epochs, "batch_size": batch_size, "learning_rate": 0.5, "progress": False}
        return jaxloss.train(loss_fn, params, (x, y), **keywords).losses

    assert_close(
        compute_loss_curve(nn_cross_entropy_loss), compute_loss_curve(jaxloss.binary_cross_entropy), rtol=1e-4
    )


def test_two_sigmoids_that_sum_to_one_have_the_binary_gradient():
    x = np.float32([[1], [2]])
    assert_close(
        jax.grad(lambda w: nn_cross_entropy_loss(jax.nn.sigmoid(x @ w), [1, 0]))(jnp.zeros(1)), [0.25]
    )
    logits, targets = np.float32([[3, -3], [-1, 1], [9, -9]]), np.float32([[0, 1], [0.3, 0.7], [1, 0]])
    gradient = jax.grad(lambda x: nn_cross_entropy_loss(jax.nn.sigmoid(x), targets))(logits)
    assert_close(gradient, (special.expit(reference.to_float64(logits)) - targets) / 6, atol=3e-8)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 3e-5), (jnp.bfloat16, 3e-2)])
def test_a_softmax_of_two_classes_has_an_accurate_gradient_at_any_margin(dtype, tolerance):
    logits, targets = np.float32(np.c_[np.linspace(-60, 60, 241), np.zeros(241)]), np.float32([[1, 0]] * 241)
    gradient = jax.grad(lambda x: nn_cross_entropy_loss(jax.nn.softmax(x).astype(dtype), targets))(logits)
    assert_close(241 * gradient, special.softmax(reference.to_float64(logits), -1) - targets, 0, tolerance)


def test_logits_are_rejected():
    with pytest.raises(ValueError, match=r"For logits, use .*softmax_cross_entropy"):
        nn_cross_entropy_loss([2, 1, 0.1], [1, 0, 0])
