"""Edge cases that apply to several families of losses: dtypes, masks, NaN and invalid values."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from edge_cases import INF, LOGITS, NAN, assert_value_and_gradient
from reference import assert_close

import jaxloss as jl
from jaxloss import softmax_cross_entropy as ce


def test_half_precision():
    assert_value_and_gradient(ce, jnp.array([20, 16, 15], jnp.bfloat16), 0, 0.0247449)
    assert_value_and_gradient(ce, jnp.zeros(70_000, jnp.float16), 0, 11.1563)
    assert_value_and_gradient(
        jl.mse, jnp.array([300, 0, 0, 0], jnp.float16), jnp.zeros(4, jnp.float16), 22500, [150, 0, 0, 0]
    )


def test_eight_bit_floats():
    scores = jnp.array([2, 1.5, -1], jnp.float8_e4m3fn)
    assert_close(jl.hinge(scores, 0), 0.5)
    assert_close(ce(scores, 0), ce([2, 1.5, -1], 0))


def test_small_integers_do_not_wrap():
    assert_close(jl.mse(np.uint8([0]), np.uint8([200])), 40_000)
    assert_close(jl.mae(np.int64([2**33]), [0]), 2**33)
    assert jl.zero_one(np.int32([2**24 + 1]), np.int32([2**24])) == 1
    with pytest.raises(ValueError, match="labels must be"):
        ce(LOGITS, np.int64(2**32))
    with pytest.raises(ValueError, match="whole-number labels below"):
        jl.zero_one(np.int64([2**32 + 1]), np.int64([2**32]))


def test_a_masked_class_in_other_losses():
    assert_value_and_gradient(jl.hinge, [1, -INF, 1.5], 2, 0.5, [1, 0, -1])
    assert_value_and_gradient(jl.zero_one, [1, -INF, 1.5], 2, 0, [0, 0, 0])
    assert ce([1, -INF, 2], 1) == INF
    assert jl.kl_divergence([1, -INF, 2], LOGITS) == INF


def test_an_infinite_loss_with_zero_weight_is_ignored():
    logits, keywords = [[1, -INF, 2]] * 2, {"class_weights": [1, 0, 1]}
    assert_value_and_gradient(ce, logits, [2, 1], 0.313262, [[0.268941, 0, -0.268941], [0, 0, 0]], **keywords)
    assert_value_and_gradient(jl.sigmoid_cross_entropy, [INF], [0], 0, [0], weights=0)
    assert_close(
        jl.linear_cross_entropy([[0], [0]], [[0, 0, 0]], [2, 1], bias=logits[0], **keywords), 0.313262
    )


def test_infinite_logits():
    assert_value_and_gradient(jl.sigmoid_cross_entropy, [INF, -INF], [1, 0], 0, [0, 0])
    assert_close(jax.grad(jl.sigmoid_cross_entropy)(jnp.array([INF, -INF]), [0, 1]), [0.5, -0.5])
    assert_value_and_gradient(jl.hinge, [INF, -INF], [1, 0], 0, [0, 0])
    assert_value_and_gradient(jl.kl_divergence, [INF, 0, 1], [INF, 0, 2], 0, [0, 0, 0])
    for correct_target, incorrect_target in [(0, 1), ([1, 0, 0], [0, 1, 0])]:
        assert_value_and_gradient(ce, [INF, 0, 1], correct_target, 0, [0, 0, 0])
        assert_value_and_gradient(ce, [INF, 0, 1], incorrect_target, INF)
        assert_close(jax.grad(ce)(jnp.array([INF, 0, 1]), incorrect_target), [1, -1, 0])


def test_the_gradient_for_a_zero_target():
    assert_close(jax.grad(ce, 1)(LOGITS, jnp.array([0.0, 0, 1])), -jax.nn.log_softmax(LOGITS))
    assert_close(jax.grad(jl.sigmoid_cross_entropy, 1)(LOGITS, jnp.array([0.0, 1, 0])), -LOGITS / 3)


def test_masked_nan():
    assert_value_and_gradient(jl.mse, [1, 2], [0, NAN], 1, [2, 0], where=[True, False])
    assert_value_and_gradient(
        ce,
        [LOGITS, [NAN] * 3],
        [2, -100],
        0.241311,
        [[0.175290, 0.0391126, -0.214403], [0] * 3],
        where=[1, 0],
    )


def test_missing_values_can_be_masked():
    for labels in (pd.Series([2, None], dtype="Int64"), [2, None], np.ma.array([2, 0], mask=[0, 1])):
        assert_value_and_gradient(ce, [LOGITS, LOGITS], labels, 0.241311, where=[True, False])
        with pytest.raises(ValueError, match="nan"):
            ce([LOGITS, LOGITS], labels)


def test_unmasked_nan_propagates():
    for loss in (ce, jl.hinge, jl.zero_one):
        assert np.isnan(loss([1, NAN, 2], 2))
    for loss in (jl.mse, jl.mae, jl.huber, jl.sigmoid_cross_entropy, jl.hinge, jl.kl_divergence):
        assert np.isnan(loss([1, NAN], [1, 1]))


@pytest.mark.parametrize(
    "loss",
    [
        getattr(jl, name)
        for name in jl.__all__
        if name.islower()
        and not re.match("train|load|svm|softmax_entropy|linear|gaussian|triplet|info_nce|ctc", name)
    ],
)
def test_a_column_never_broadcasts(loss):
    with pytest.raises(ValueError, match="squeeze"):
        loss([[1], [0], [1]], [1, 0, 1])


@pytest.mark.parametrize("target", [2, [0, 0, 1]])
def test_class_weights(target):
    for loss, first in [(ce, LOGITS), (jl.cross_entropy, jax.nn.softmax(LOGITS))]:
        assert_value_and_gradient(loss, first, target, 0.241311, class_weights=[1, 1, 5])
        assert_value_and_gradient(loss, first, target, 5 * 0.241311, class_weights=[1, 1, 5], reduction="sum")
        with pytest.raises(ValueError, match="class_weights must be"):
            loss(first, target, class_weights=[-1, 1, 5])


def test_the_gradient_is_zero_at_nondifferentiable_points():
    assert_value_and_gradient(jl.mae, 1, 1, 0, 0)
    assert_value_and_gradient(jl.hinge, 1, 1, 0, 0)
    assert_value_and_gradient(jl.hinge, [2, 1], 0, 0, [0, 0])


@pytest.mark.parametrize(
    ("loss", "predictions", "targets", "match"),
    [
        (jl.cross_entropy, LOGITS, 0, "use softmax_cross_entropy"),
        (jl.cross_entropy, [0.5, 0.4, 0.2], 0, "sums to 1.1"),
        (jl.cross_entropy, [1.5, -0.5], 0, r"lie in \[0, 1\]"),
        (jl.binary_cross_entropy, [0.5, 1.5], [0, 1], "use sigmoid_cross_entropy"),
        (jl.binary_cross_entropy, [0.5, -0.5], [0, 0], "use sigmoid_cross_entropy"),
        (ce, LOGITS, 0.5, "whole numbers"),
        (ce, LOGITS, 3, "count from 1"),
        (lambda x, t: ce(x, t, weights=-1), LOGITS, 0, "weights must be"),
    ],
)
def test_invalid_values(loss, predictions, targets, match):
    with pytest.raises(ValueError, match=match):
        loss(predictions, targets)
    for result in jax.jit(jax.value_and_grad(loss))(jnp.asarray(predictions), targets):
        assert np.isnan(result).any()


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_close(jl.huber([3], [0], delta=2), 4)
        assert_close(jl.svm_cost(2.0, [0.5], [1]), 4.5)
        assert_close(jl.linear_cross_entropy([[1, 2]], [[1, 0, 1], [0, 1, 1]], [0]), 2.407606)
        with pytest.raises(ValueError, match="count from 1"):
            ce(LOGITS, 3)


def test_an_invalid_constant_option_raises_under_jit():
    with pytest.raises(ValueError, match="delta must be positive"):
        jax.jit(lambda x: jl.huber(x, 0.0, delta=-1))(3.0)
