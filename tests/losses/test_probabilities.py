"""Cross-entropy of probabilities that are exactly 0 or 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from edge_cases import assert_value_and_gradient
from reference import assert_close

import jaxloss as jl

MAX_GRADIENT = 2.0**100


@pytest.mark.parametrize("target", [2, [0, 0, 1]])
def test_zero_probability_of_another_class(target):
    assert_value_and_gradient(jl.cross_entropy, [0, 0.25, 0.75], target, 0.287682, [0, 0, -1.33333])
    assert_close(jax.hessian(jl.cross_entropy)(jnp.array([0, 0.25, 0.75]), target), np.diag([0, 0, 16 / 9]))


def test_zero_probability_of_the_true_class():
    assert_value_and_gradient(jl.cross_entropy, [0, 1], 0, 87.3365, [-MAX_GRADIENT, 0])
    assert_value_and_gradient(
        jl.binary_cross_entropy, [0, 1], [1, 0], 87.3365, [-MAX_GRADIENT / 2, MAX_GRADIENT / 2]
    )
    assert_value_and_gradient(jl.binary_cross_entropy, [1, 0], [1, 0], 0, [-0.5, 0.5])
    assert np.isfinite(jax.grad(jl.cross_entropy)(jnp.array([0, 1], jnp.float16), 0)).all()
