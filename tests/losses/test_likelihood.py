"""`gaussian_nll` and `poisson_nll` at extreme parameters."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from edge_cases import INF, compute_losses_and_gradient, evaluate_exactly
from reference import assert_close, to_float64

import jaxloss as jl


def test_gaussian_with_a_tiny_or_a_huge_variance():
    def compute_loss(log_variance, error):
        return jl.gaussian_nll(error, 0.0, log_variances=log_variance)

    assert_close(jax.value_and_grad(compute_loss)(np.log(1e-8), 2e-4), [-7.21034, -1.5])
    assert_close(jax.value_and_grad(compute_loss)(-300.0, 0.0), [-150, 0.5])
    assert_close(compute_loss(100.0, 1e25), (100 + 1e50 / np.exp(100)) / 2)
    assert_close([compute_loss(-INF, 1.0), compute_loss(INF, 1.0), compute_loss(-INF, 0.0)], [INF, INF, -INF])


def test_a_masked_nan_target_does_not_propagate_to_a_shared_variance():
    targets = np.float32([[2, np.nan], [0, 3]])

    def compute_loss(log_variances):
        return jl.gaussian_nll(
            np.zeros((2, 2)), targets, log_variances=log_variances, where=targets == targets
        )

    assert_close(jax.grad(compute_loss)(jnp.zeros(2)), [-1 / 3, -4 / 3])
    with pytest.raises(ValueError, match=r"log_variances has shape \(2, 1\)"):
        jl.gaussian_nll([1, 2], [1, 2], log_variances=[[0], [0]])
    with pytest.raises(TypeError, match="needs log_variances"):
        jl.gaussian_nll([1, 2], [1, 2])


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_poisson_at_any_count(dtype, rtol, request):
    if dtype == np.float64:
        request.getfixturevalue("x64")
    counts = dtype([0.5, *range(1, 20), *np.geomspace(20, 1e7, 40).round()])[:, None].repeat(7, 1)
    log_rates = dtype(np.log(to_float64(counts)) + np.array([-9, -3, -1, 0, 0.3, 1, 3]) / np.sqrt(counts))
    expected = evaluate_exactly(
        lambda x, k: mpmath.exp(x) - k * x + mpmath.loggamma(k + 1), log_rates, counts
    )
    actual = jl.poisson_nll(log_rates, counts, full=True, reduction="none")
    # A count of k magnifies the rounding of a log by √k.
    assert (abs(actual / expected - 1) < rtol * (0.5 + np.sqrt(counts) / 300)).all()
    assert_close(jl.poisson_nll(dtype(np.log(1e7)), 10**7, full=True), 8.978)


@pytest.mark.parametrize("full", [False, True])
def test_poisson_at_extreme_log_rates(full):
    losses, gradient = compute_losses_and_gradient(
        jl.poisson_nll, [-INF, -30, -INF, -INF, INF, INF], [0, 0, 1, 9, 1, 9], full=full
    )
    assert_close(losses, [0, np.exp(-30), INF, INF, INF, INF])
    assert_close(gradient, [0, np.exp(-30), -1, -9, INF, INF])
    large_log_rates = np.float32([87.9, 88.1, 88.7, 88.8, 89.1, 1e30])
    for result in compute_losses_and_gradient(jl.poisson_nll, large_log_rates, np.zeros(6), full=full):
        assert_close(result, [*np.exp(to_float64(large_log_rates[:3])), INF, INF, INF])
