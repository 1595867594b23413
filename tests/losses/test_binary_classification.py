"""`sigmoid_cross_entropy`, `binary_cross_entropy` and `sigmoid_focal` at extreme inputs."""

import jax
import numpy as np
import optax
import pytest
import reference
from edge_cases import INF, assert_value_and_gradient, compute_losses_and_gradient
from reference import assert_close

import jaxloss as jl


@pytest.mark.parametrize(("logit", "target", "sign"), [(-20.0, 0, 1), (20.0, 1, -1)])
def test_tiny_sigmoid_loss(logit, target, sign):
    assert_value_and_gradient(jl.sigmoid_cross_entropy, logit, target, 2.06115e-9, sign * 2.06115e-9)
    assert_close(jax.hessian(jl.sigmoid_cross_entropy)(logit, target), 2.06115e-9)


def test_sigmoid_at_zero():
    assert_value_and_gradient(jl.sigmoid_cross_entropy, 0, 1, np.log(2), -0.5)
    assert_close(jax.hessian(jl.sigmoid_cross_entropy)(0.0, 1), 0.25)


def test_tiny_binary_loss():
    assert_value_and_gradient(jl.binary_cross_entropy, 1e-10, 0, 1e-10, 1)


@pytest.mark.parametrize("gamma", [0, 0.5, 2, 3])
def test_sigmoid_focal_at_any_logit(gamma):
    losses, gradient = compute_losses_and_gradient(
        jl.sigmoid_focal, [INF, -INF, -INF, INF, 200], [1, 0, 1, 0, 1], gamma=gamma
    )
    assert_close(losses, [0, 0, INF, INF, 0])
    assert_close(gradient, [0, 0, -1, 1, 0])
    logits, targets = np.meshgrid(np.linspace(-18, 18, 37), [0, 0.25, 1])
    losses, gradient = compute_losses_and_gradient(jl.sigmoid_focal, logits, targets, gamma=gamma)
    assert_close(losses, reference.sigmoid_focal(logits, targets, gamma))
    assert_close(
        gradient,
        reference.estimate_derivative(lambda step: reference.sigmoid_focal(logits + step, targets, gamma)),
    )


@pytest.mark.parametrize("options", [{}, {"gamma": 1.5, "alpha": 0.25}])
def test_sigmoid_focal_matches_optax(options, x64):
    rng = np.random.default_rng(0)
    logits, targets = 3 * rng.normal(size=50), rng.uniform(size=50)
    optax_results = jax.value_and_grad(lambda x: optax.sigmoid_focal_loss(x, targets, **options).mean())(
        logits
    )
    for actual, expected in zip(
        jax.value_and_grad(jl.sigmoid_focal)(logits, targets, **options), optax_results, strict=True
    ):
        assert_close(actual, expected, rtol=1e-11)
