"""The custom elementary functions and fused sums, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, sample_hidden
from reference import assert_close, to_float64

import jaxloss
from jaxloss._backends.cpu.reductions import sum_fused
from jaxloss._numerics.exponential import MAX_EXP_ARGUMENT, exp
from jaxloss._numerics.logarithms import compute_softplus_of_negative

EPSILON = float(np.finfo(np.float32).eps)
ULPS = 1 if jax.default_backend() == "cpu" else 3


def test_exp_is_within_one_ulp():
    x = np.linspace(-87.3, MAX_EXP_ARGUMENT, 3_000_001, dtype=np.float32)
    assert_close(jax.jit(exp)(x), np.exp(to_float64(x)), rtol=ULPS * EPSILON)
    np.testing.assert_array_equal(
        jax.jit(exp)(jnp.array([0, -200, -3e38, -np.inf, np.nan])), [1, 0, 0, 0, np.nan]
    )


def test_softplus():
    x = np.linspace(0, 80, 1_000_001, dtype=np.float32)
    assert_close(
        jax.jit(compute_softplus_of_negative)(x), np.log1p(np.exp(-to_float64(x))), rtol=3 * ULPS * EPSILON
    )


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("shape", [(65, 64), (67, 65), (66, 67), (3, 1367), (4099, 1)])
def test_a_fused_sum_counts_each_element_once(shape, axis):
    values = np.random.default_rng(0).integers(1, 100, shape).astype(np.float32)
    assert_close(
        jax.jit(sum_fused, static_argnums=1)(values, axis),
        values.sum(axis, keepdims=axis is not None),
        rtol=0,
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    "case",
    # A fused linear loss uses the same code path at any size.
    [
        case
        for case in CASES
        if case.has_parameter("reduction") and case.class_count < 10 and case.samplers[0] is not sample_hidden
    ],
    ids=str,
)
def test_every_loss_on_an_input_large_enough_for_fused_sums(case):
    data, keywords = case.make_data((61, 73)), {"where": np.arange(73)[None] % 4 > 0, "reduction": "sum"}
    step = jax.jit(lambda *data: jax.value_and_grad(case)(*data, **keywords))
    assert_close(case(*data), case.compute_expected(*data))
    expected, small_batch_gradient = (
        case.compute_expected(*data, **keywords),
        step(*(array[:2] for array in data))[1],
    )
    data[0][:, 0] = np.nan
    loss, gradient = step(*data)
    assert_close(loss, expected)
    assert_close(gradient[:2], small_batch_gradient, atol=1e-6)
    assert np.isnan(jax.jit(case)(*data))


def test_fused_sums_preserve_tiny_losses():
    assert_close(jaxloss.sigmoid_cross_entropy(np.full(9999, -20.0), np.zeros(9999)), 2.06115e-9)
    assert_close(jaxloss.binary_cross_entropy(np.full(9999, 1e-10), np.zeros(9999)), 1e-10)
    assert_close(jaxloss.huber(np.full(9999, 1e-8), np.zeros(9999)), 5e-17)
