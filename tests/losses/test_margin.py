"""`hinge` and `svm_cost`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from edge_cases import assert_value_and_gradient
from reference import assert_close

import jaxloss as jl

pytestmark = pytest.mark.usefixtures("unoptimized")


def test_hinge_treats_label_zero_as_negative():
    assert_value_and_gradient(jl.hinge, 3, 0, 4, 1)


def test_svm_cost():
    params = {"w": jnp.array([3.0, 4.0]), "more": [jnp.array(2, jnp.bfloat16)]}
    scores, targets = np.array([0.5, 0.5, np.nan]), np.array([1, -1, 7])
    keywords = {"C": 3.0, "where": [True, True, False], "weights": [1, 2, np.nan]}
    cost, (params_gradient, scores_gradient) = jax.value_and_grad(jl.svm_cost, (0, 1))(
        params, scores, targets, **keywords
    )
    assert_close(cost, 29 + 3 * reference.hinge(scores[:2], targets[:2]) @ [1, 2])
    assert_close(params_gradient["w"], [6, 8])
    assert_close(scores_gradient, [-3, 6, 0])
    assert_close(jl.svm_cost([], [[1, 1.5]], [0]), 1.5)
    with pytest.raises(ValueError, match="C must be"):
        jl.svm_cost(params, [1.0], [1], C=-1)
    with pytest.raises(ValueError, match="binary targets must be"):
        jl.svm_cost(params, [1.0], [2])
