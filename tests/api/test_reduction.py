"""Means that are in range although an intermediate sum or reciprocal overflows."""

import jax
import numpy as np
import pytest
from reference import assert_close

import jaxloss as jl


def test_a_mean_of_rows_whose_sum_overflows():
    logits = np.float32([[0, -2e38]] * 3)
    assert_close(jl.softmax_cross_entropy(logits, [1] * 3), 2e38)
    assert_close(jl.hinge(logits, [1] * 3, weights=[1, 2, 3]), 2e38)
    assert_close(jl.linear_cross_entropy(logits, np.eye(2), [1] * 3), 2e38)


@pytest.mark.parametrize("scale", [1e-37, 1e38])
def test_a_mean_ignores_the_scale_of_its_weights(scale):
    x, weights = np.float32([[1e-3, 0], [2e-3, 0]]), np.float32([2, 3])
    for loss in (
        lambda x, weights: jl.mse(x[:, 0], x[:, 1], weights=weights),
        lambda x, weights: jl.linear_cross_entropy(x, np.eye(2), [0, 1], weights=weights),
    ):
        step = jax.value_and_grad(loss)
        jax.tree.map(assert_close, step(x, weights * np.float32(scale)), step(x, weights))
