"""Entropy and divergences: accuracy of values and gradients on ill-conditioned rows, on every backend."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from edge_cases import INF, LOGITS, assert_value_and_gradient
from ill_conditioned import (
    CLASS_COUNT,
    compute_exact_js,
    compute_exact_kl_and_gradients,
    make_ill_conditioned_pairs,
)
from platforms import emulate_platform
from reference import assert_close

import jaxloss as jl

COPY_COUNT = 16


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_kl_divergence_avoids_cancellation_in_a_batch(platform):
    pairs = make_ill_conditioned_pairs()
    x, z = np.tile(np.stack(list(pairs.values()), 1), (1, COPY_COUNT, 1))
    with emulate_platform(platform):
        values, pullback = jax.vjp(lambda x: jl.kl_divergence(x, z, reduction="none"), x)
        (student_gradient,) = pullback(np.ones_like(values))
        teacher_gradient = jax.grad(functools.partial(jl.kl_divergence, reduction="sum"), 1)(x, z)
    for row, (name, pair) in enumerate(pairs.items()):
        for actual, expected in zip(
            (values, student_gradient, teacher_gradient), compute_exact_kl_and_gradients(pair), strict=True
        ):
            assert abs(np.asarray(actual[row]) - expected).max() <= 2e-5 * np.abs(expected).max(), name


@pytest.mark.parametrize("copy_count", [128, 2**22 // CLASS_COUNT + 1], ids=["cached", "large"])
@pytest.mark.extended
def test_kl_divergence_avoids_cancellation_for_each_row_in_isolation(copy_count):
    """On a CPU, one row that needs the fallback causes the adjacent rows to be recomputed too."""
    compute_losses = functools.partial(jl.kl_divergence, reduction="none")
    compute_gradient = jax.jit(jax.grad(functools.partial(jl.kl_divergence, reduction="sum")))
    for name, pair in make_ill_conditioned_pairs().items():
        x, z = np.tile(pair[:, None], (1, copy_count, 1))
        for actual, expected in zip(
            (compute_losses(x, z), compute_gradient(x, z)), compute_exact_kl_and_gradients(pair), strict=False
        ):
            assert abs(np.asarray(actual[-1]) - expected).max() <= 2e-5 * np.abs(expected).max(), name


def compute_exact_kl(logits, target_logits):
    with mpmath.workdps(60):
        p, q = ([mpmath.exp(float(v)) for v in row] for row in (logits, target_logits))
        p, q = ([v / sum(row) for v in row] for row in (p, q))
        pairs = list(zip(p, q, strict=True))
        return float(sum(b * mpmath.log(b / a) for a, b in pairs)), [float(a - b) for a, b in pairs]


@pytest.mark.parametrize(
    ("logits", "target_logits"),
    [
        ([20, 0, 0], [21, 0, 0]),
        (LOGITS + np.float32([1e-4, 0, -2e-4]), LOGITS),
        ([1e8] * 3, LOGITS),
        (LOGITS, [1e8] * 3),
    ],
)
def test_kl_avoids_cancellation(logits, target_logits):
    assert_value_and_gradient(
        jl.kl_divergence, logits, target_logits, *compute_exact_kl(logits, target_logits)
    )


def test_zero_probability_in_kl():
    logits, target = jnp.log(jnp.array([[0, 0.25, 0.75], [0, 0.5, 0.5]]))
    assert_value_and_gradient(jl.kl_divergence, logits, target, 0.143841, [0, -0.25, 0.25])
    assert_close(jax.grad(jl.kl_divergence, 1)(logits, target), [0, np.log(3) / 4, -np.log(3) / 4])
    assert np.isfinite(jax.hessian(jl.kl_divergence)(logits, target)).all()


def test_kl_divergence_from_an_infinite_logit(platform):
    logits = np.tile(np.float32([[1, 2, np.inf], [1, 2, np.inf], [np.inf, 2, 0], [1, 2, np.inf]]), (400, 1))
    targets = np.tile(np.float32([[2, 1, 0], [2, 1, np.inf], [np.inf, np.inf, 0], [-50, -50, 0]]), (400, 1))
    losses, pullback = jax.vjp(lambda x: jl.kl_divergence(x, targets, reduction="none"), logits)
    for actual in (losses, jl.kl_divergence(logits, targets, reduction="none")):
        assert_close(actual[:4], [np.inf, 0, np.inf, np.inf])
    expected = np.float32([0, 0, 1]) - jax.nn.softmax(targets[0])
    assert_close(pullback(jnp.ones_like(losses))[0][0], expected)


def test_entropy_at_extreme_logits(run_tiled):
    rows = [[25, 0, 0], [3, -INF, 3], [INF, 0, 1], [-1e30, 5, -3e38], [1e30, 1e30, 1e30]]
    losses, gradient = run_tiled(jl.softmax_entropy, rows)
    assert_close(losses, [7.22173e-10, np.log(2), 0, 0, np.log(3)])
    assert_close(gradient, [[-6.94397e-10, 3.471986e-10, 3.471986e-10]] + [[0, 0, 0]] * 4)
    assert np.isnan(run_tiled(jl.softmax_entropy, [[-INF, -INF, -INF], [0, np.nan, 0]])[0]).all()


def test_js_at_extreme_logits(run_tiled):
    student = [[0, 1, -120], [0, -INF, -INF], [INF, 0, 0], [1, 2, -INF]]
    teacher = [[1, 0, -130], [-INF, 0, -INF], [0, 0, INF], [1, 2, -INF]]
    losses, gradient = run_tiled(jl.js_divergence, student, teacher)
    assert_close(losses, [0.110944, np.log(2), np.log(2), 0])
    assert_close(gradient, [[-0.098306, 0.098306, 0]] + [[0, 0, 0]] * 3)


@pytest.mark.extended
def test_js_avoids_cancellation_at_any_distance_and_beta(run_tiled):
    x = np.float32([[2, -1, 0.5, 1]] * 6 + [[25, 0, 1, -40]])
    z = np.float32(x + np.array([1e-4, 1e-2, 0.2, 0.3, 3, 30, 0.5])[:, None] * [1, -1, 0.5, 0])

    def compute_js(x, z, beta, **keywords):
        return jl.js_divergence(x, z, beta=beta[0, 0], **keywords)

    for beta in np.float32([0.001, 0.3, 0.5, 0.999]):
        losses, gradient = run_tiled(compute_js, x, z, [[beta]])
        expected_losses, expected_gradient = zip(
            *(compute_exact_js(*pair, beta) for pair in zip(x, z, strict=True)), strict=True
        )
        assert_close(losses, expected_losses, 3e-5)
        assert_close(
            gradient / abs(np.array(expected_gradient)).max(1)[:, None],
            expected_gradient / abs(np.array(expected_gradient)).max(1)[:, None],
            0,
            3e-5,
        )
