"""The regression losses at extreme errors."""

import mpmath
import numpy as np
import pytest
from edge_cases import INF, assert_value_and_gradient, compute_losses_and_gradient, evaluate_exactly
from reference import assert_close, to_float64

import jaxloss as jl


def test_huber_avoids_cancellation():
    assert_value_and_gradient(jl.huber, 1e-8, 0, 5e-17, 1e-8)


def test_log_cosh_at_any_error():
    errors = np.float32([1e-4, 200, 0, -1, *np.geomspace(1e-15, 1e30, 300), *np.linspace(-3, 3, 601)])
    losses, gradient = compute_losses_and_gradient(jl.log_cosh, errors, 0 * errors)
    assert_close(losses[:2], [5e-9, 199.307])
    assert_close(losses, evaluate_exactly(lambda e: mpmath.log(mpmath.cosh(e)), errors), rtol=5e-7)
    assert_close(gradient, np.tanh(to_float64(errors)), rtol=5e-7)
    assert_close(compute_losses_and_gradient(jl.log_cosh, [INF, -INF], [0, 0]), [[INF, INF], [1, -1]])


def test_pinball_accepts_a_quantile_for_each_column():
    predictions, quantiles = [[1, 1, 1], [5, 5, 5], [3, 3, 3]], [0.1, 0.5, 1]
    losses, gradient = compute_losses_and_gradient(
        jl.pinball, predictions, np.full((3, 3), 3), quantile=quantiles
    )
    assert_close(losses, [[0.2, 1, 2], [1.8, 1, 0], [0, 0, 0]])
    assert_close(gradient, [[-0.1, -0.5, -1], [0.9, 0.5, 0], [0, 0, 0]])
    assert jl.pinball(INF, 0, quantile=1) == 0
    with pytest.raises(ValueError, match=r"quantile has shape \(2,\)"):
        jl.pinball(predictions, predictions, quantile=[0.1, 0.9])
    with pytest.raises(jl.InvalidValueError, match="between 0 and 1, but holds 90"):
        jl.pinball([1], [2], quantile=90)


def test_large_integers_are_subtracted_exactly():
    pair = np.int64([1700000000003]), np.int64([1700000000000])
    assert_close(jl.pinball(*pair, quantile=[0.25]), 2.25)
    assert_close(jl.log_cosh(*pair), np.log(np.cosh(3)))
    assert_close(jl.gaussian_nll(*pair, log_variances=0), 4.5)
