"""`dice`: its axes, its labels and its valid pixels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import assert_close, to_float64

import jaxloss as jl

pytestmark = pytest.mark.usefixtures("unoptimized")
rng = np.random.default_rng(0)
LOGITS, LABELS = rng.normal(size=(3, 41, 13, 4)), rng.integers(0, 4, (3, 41, 13))
PROBABILITIES = np.float32(np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True))
ONE_HOT = np.eye(4, dtype=np.float32)[LABELS]


def test_many_pixels_in_float16():
    probabilities = jnp.full((1, 300, 300, 1), jax.nn.sigmoid(2.0), jnp.float16)
    loss, p = jl.dice(probabilities, jnp.ones_like(probabilities)), float(probabilities.max())
    assert_close(loss, 1 - (2 * p * 90_000 + 1) / ((1 + p) * 90_000 + 1))
    assert_close(loss, 0.0634, rtol=2e-3)


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("targets", [LABELS, ONE_HOT], ids=["labels", "one-hot"])
@pytest.mark.extended
def test_dice_matches_optax_with_half_the_smoothing(targets, axis, x64):
    def compute_loss(logits):
        arrays = (
            jnp.moveaxis(array, -1, axis) if array.ndim == 4 else array
            for array in (jax.nn.softmax(logits), targets)
        )
        return jl.dice(*arrays, axis=axis, alpha=0.3, beta=0.7, smooth=3.0)

    def compute_optax_loss(logits):
        return optax.losses.dice_loss(logits, to_float64(ONE_HOT), alpha=0.3, beta=0.7, smooth=1.5).mean()

    (loss, gradient), expected = (
        jax.value_and_grad(compute_loss)(np.float32(LOGITS)),
        jax.value_and_grad(compute_optax_loss)(LOGITS),
    )
    assert_close(loss, expected[0])
    assert_close(gradient, expected[1], atol=1e-10)


@pytest.mark.parametrize("targets", [LABELS, ONE_HOT], ids=["labels", "one-hot"])
def test_values_of_invalid_pixels_and_masked_examples_are_ignored(targets):
    valid, mask = np.arange(13)[None, None] < 9, np.array([[True], [True], [False]])
    probabilities, filled_targets = PROBABILITIES.copy(), targets.copy()
    probabilities[:, :, 9:] = probabilities[2] = np.nan
    filled_targets[:, :, 9:] = filled_targets[2] = 255
    loss, gradient = jax.value_and_grad(jl.dice)(probabilities, filled_targets, valid=valid, where=mask)
    expected = jax.value_and_grad(jl.dice)(PROBABILITIES[:2, :, :9], targets[:2, :, :9])
    assert_close(loss, expected[0])
    assert_close(gradient, np.pad(expected[1], [(0, 1), (0, 0), (0, 4), (0, 0)]))


def test_an_absent_class_and_a_tiny_loss():
    loss, gradient = jax.value_and_grad(jl.dice)(jnp.zeros((1, 5, 1)), np.zeros((1, 5, 1)), smooth=0)
    assert loss == 0
    assert not gradient.any()
    assert_close(jl.dice([[[1], [1e-12]]], [[[1], [0]]], smooth=0), 5e-13)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((LOGITS, LABELS), {}, "softmax or a sigmoid"),
        ((PROBABILITIES, LABELS + 1), {}, "from 0 to 3, but one is 4"),
        ((PROBABILITIES, LABELS), {"valid": LABELS}, "valid must be boolean"),
    ],
)
def test_invalid_values(arguments, keywords, message):
    with pytest.raises(jl.InvalidValueError, match=message):
        jl.dice(*arguments, **keywords)
    loss, gradient = jax.jit(jax.value_and_grad(jl.dice))(*arguments, **keywords)
    assert np.isnan(loss)
    assert np.isnan(gradient).any()


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (([0.5, 0.5], [0, 1]), {}, "Add a missing axis"),
        ((PROBABILITIES, ONE_HOT), {"axis": 0}, "examples must be on axis 0"),
        ((PROBABILITIES[..., :1], LABELS), {}, "two classes or more"),
        ((PROBABILITIES, LABELS), {"axis": 1}, "axis=1"),
        ((PROBABILITIES, LABELS), {"valid": LABELS[0] > 0}, "valid has shape"),
    ],
)
def test_invalid_shapes(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        jl.dice(*arguments, **keywords)


def test_soft_targets_are_the_minimum():
    targets = np.float32([[[0.25], [0.5], [0.75]]])
    loss, gradient = jax.value_and_grad(jl.dice)(targets, targets, smooth=0, alpha=0.3)
    assert loss == 0
    assert not gradient.any()
    optimizer = optax.adam(optax.linear_schedule(0.05, 0, 300))
    result = jl.train(
        lambda x, t: jl.dice(jax.nn.sigmoid(x), t, smooth=0),
        0 * targets,
        targets,
        epochs=300,
        optimizer=optimizer,
    )
    assert_close(jax.nn.sigmoid(result.params), targets, atol=1e-3)


def test_hard_targets_have_the_gradient_of_the_product_at_ties():
    probabilities, targets = (
        np.float32([[[1], [0], [0], [1], [0.5]]]),
        np.float32([[[1], [0], [1], [0], [1]]]),
    )
    expected = jax.grad(lambda p: 1 - (2 * (p * targets).sum() + 1) / ((p + targets).sum() + 1))(
        probabilities
    )
    assert_close(jax.grad(jl.dice)(probabilities, targets), expected)


def test_tiny_counts_have_a_finite_gradient():
    probabilities, targets = np.float32([[[1e-25], [0]]]), np.float32([[[3e-25], [0]]])
    loss, gradient = jax.value_and_grad(jl.dice)(probabilities, targets, smooth=0)
    assert_close(loss, 0.5)
    assert_close(gradient.ravel(), [-3.75e24, 1.25e24])
