"""Invalid input must not give a plausible incorrect result, and error messages must name the cause."""

from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from edge_cases import LOGITS
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, to_float64

import jaxloss as jl
from jaxloss import InvalidValueError
from jaxloss import softmax_cross_entropy as ce
from jaxloss._api.compilation import compile_loss
from jaxloss._api.elementwise import evaluate_elementwise
from jaxloss._api.options import Keywords

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize("loss", [ce, lambda x, t: jl.cross_entropy(jax.nn.softmax(x), t)])
@pytest.mark.parametrize(
    ("targets", "target_sum"), [([0, 0, 0], 0), ([0, 1, 1], 2), ([0.5, 0.25, 0.21875], 0.96875)]
)
def test_targets_must_be_a_distribution(loss, targets, target_sum):
    with pytest.raises(
        InvalidValueError, match=rf"sums to {target_sum}\. .*where.*sigmoid_cross_entropy.*weights"
    ):
        loss(LOGITS, targets)
    for result in jax.jit(jax.value_and_grad(loss))(LOGITS, np.float32(targets)):
        assert np.isnan(result).any()
    assert_close(loss(LOGITS, [0, 0, 0.99]), 0.99 * 0.241311)


@pytest.mark.parametrize(
    ("dtype", "class_count", "label"), [(jnp.bfloat16, 1000, 301), (jnp.float16, 5000, 2049)]
)
def test_a_label_that_its_dtype_may_have_rounded(dtype, class_count, label):
    labels = jnp.asarray([label], dtype)
    for call in (
        lambda: ce(np.zeros((1, class_count)), labels),
        lambda: jl.linear_cross_entropy([[1]], np.zeros((1, class_count)), labels),
        lambda: jl.hinge(np.zeros((1, class_count)), labels),
    ):
        with pytest.raises(InvalidValueError, match=f"cannot name every one of {class_count} classes"):
            call()
    assert np.isnan(jax.jit(ce)(np.zeros((1, class_count)), labels))
    with pytest.raises(InvalidValueError, match="whole-number labels below"):
        jl.zero_one([label], labels)


def test_large_integers_are_exact():
    assert jl.mae(np.int32(1700000003), np.int32(1700000000)) == 3
    assert jl.zero_one(np.int32([-1]), np.uint32([2**32 - 1])) == 1
    assert jl.nn_mse_loss([2**40 + 3], [2**40]) == 9
    assert jl.huber(pd.Series([2**31]), jnp.int32([2**31 - 1])) == 0.5
    assert_close(jl.mse([2**40 + 3], [0.5]), 2.0**80)


@given(st.sampled_from([np.int32, np.uint32, np.int64, np.uint64]), st.data())
def test_any_two_integers_subtract_exactly(dtype, data):
    minimum, maximum = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    first = data.draw(st.integers(minimum, maximum))
    second = data.draw(
        st.integers(max(minimum, first - 99), min(maximum, first + 99)) | st.integers(minimum, maximum)
    )
    assert_close(jl.mae(dtype([first]), dtype([second])), float(abs(first - second)), rtol=3e-7)


def test_large_integers_are_exact_under_x64(x64):
    assert jl.mae(np.int64(2**62 + 3), np.uint64(2**62)) == 3


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.extended
def test_gradients_at_saturated_probabilities_stay_finite_under_loss_scaling(dtype):
    logits = jnp.linspace(-120, 120, 481, dtype=dtype)

    def compute_binary_loss(x):
        return jl.binary_cross_entropy(jax.nn.sigmoid(x), x < 0, pos_weight=50.0, reduction="sum")

    def compute_categorical_loss(x):
        rows = jax.nn.softmax(jnp.stack([x, 0 * x], -1))
        return jl.cross_entropy(rows, (x > 0) * 1, label_smoothing=0.1, reduction="sum")

    for loss in (
        compute_binary_loss,
        compute_categorical_loss,
        lambda x: jax.vmap(compute_binary_loss)(x).sum(),
    ):
        assert np.isfinite(jax.grad(lambda x: 2**16 * loss(x))(logits)).all()  # noqa: B023
    at_zero = jax.grad(jl.binary_cross_entropy)(jnp.zeros(2, dtype), [1, 1], pos_weight=5)
    assert_close(2**16 * at_zero, -2.5 * 2.0**116)


def test_the_gradient_at_a_tiny_probability():
    assert_close(jax.grad(jl.binary_cross_entropy)(1e-37, 1), -1e37)
    gradient = jax.grad(lambda x: 1024 * jl.binary_cross_entropy(jax.nn.sigmoid(x), [0, 1]))(
        jnp.array([17.0, 0])
    )
    assert_close(gradient, [0, -256])


def test_a_float16_gradient_is_clamped_only_at_a_saturated_probability():
    gradient = jax.grad(lambda p: 2**16 * jl.binary_cross_entropy(p, [0, 1], reduction="sum"))
    at_one, overflowed = gradient(jnp.float16([1, 0.5]))
    assert 0 < at_one < np.inf
    assert overflowed == -np.inf


@pytest.mark.parametrize(
    "targets",
    [
        [[1, pd.NA]],
        pd.DataFrame({"a": [1], "b": [pd.NA]}),
        pd.DataFrame({"a": [1.0], "b": [None]}).convert_dtypes(),
        pd.DataFrame({"a": [True], "b": [None]}, dtype="boolean"),
    ],
)
def test_a_missing_value_is_nan(targets):
    assert jl.mse([[3, 3]], targets, where=[[True, False]]) == 4
    assert np.isnan(jl.mse([[3, 3]], targets))


IMAGES = np.zeros((2, 5, 3, 4)), np.zeros((2, 3, 4), int)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: ce(LOGITS, 0, reducton="sum"), "no keyword reducton. Did you mean reduction"),
        (lambda: ce(LOGITS, 0, "sum"), "takes logits, targets, once each"),
        (lambda: ce(LOGITS), "takes logits, targets"),
        (lambda: ce(LOGITS, 0, logits=LOGITS), "takes logits, targets"),
        (lambda: ce(*IMAGES, axis=(1, 2)), "axis must be one integer. Reshape"),
        (lambda: ce(*IMAGES, axis=[1]), "axis must be one integer"),
        (lambda: ce(*IMAGES, axis=4), "no axis 4"),
        (lambda: ce(*IMAGES), "pass axis=1"),
        (lambda: ce(*IMAGES, where=IMAGES[1] == 0), "pass axis=1"),
        (lambda: jl.hinge(*IMAGES), r"moveaxis\(predictions, 1, -1\)"),
        (lambda: jax.jit(ce)(*IMAGES, axis=1), "static_argnames"),
        (lambda: ce(LOGITS, 0, return_aux="yes"), "True or False"),
        (lambda: ce(LOGITS, 0, z_loss=[1, 2]), "must be a scalar"),
        (lambda: ce(LOGITS, pd.Series(["cat"])), "Encode class names"),
        (lambda: ce(LOGITS, None), "targets must be numbers, but is None"),
        (lambda: jl.mse([[1, 2], [3]], [1, 2]), "rows of equal length"),
        (lambda: ce(logits=LOGITS, labels=0), "no keyword labels. That argument is named targets"),
        (lambda: jl.softmax_focal(LOGITS, targets=0), "That argument is named labels"),
        (
            lambda: jl.mse({"w": LOGITS}, LOGITS),
            "predictions must be numbers, but holds a dict. Pass the array",
        ),
        (
            lambda: jl.linear_cross_entropy(LOGITS, nnx.Linear(3, 3, rngs=nnx.Rngs(0)), 0),
            r"kernel must be numbers, but holds a Linear.*layer\.kernel",
        ),
        (lambda: ce(LOGITS, 0, reduction=[0] * 10_000), "reduction must be"),
    ],
)
def test_a_message_names_the_cause(call, match):
    with pytest.raises((TypeError, ValueError), match=match) as caught:
        call()
    assert len(str(caught.value)) < 500


def test_a_nested_loss_runs_its_checks():
    @compile_loss
    def both(logits, labels, smoothing, **keywords: Unpack[Keywords]):
        def compute_binary_loss(x, t):
            return jl.sigmoid_cross_entropy(x, t, reduction="none")

        categorical_loss = ce(logits, labels, label_smoothing=smoothing, **keywords)
        return categorical_loss + evaluate_elementwise(compute_binary_loss, (logits[:, 0], labels), keywords)

    logits = np.stack([LOGITS, LOGITS])
    expected = ce(LOGITS, 1, label_smoothing=0.5) + jl.sigmoid_cross_entropy(LOGITS[0], 1)
    assert_close(both(logits, [1, 7], 0.5, where=[True, False]), expected)
    for labels, smoothing, match in [
        ([1, 7], 0, "one is 7"),
        ([1, 2], 0, "hold 2"),
        ([1, 1], 3, "smoothing.*3"),
    ]:
        with pytest.raises(InvalidValueError, match=f"both: .*{match}"):
            both(logits, labels, smoothing)
        assert np.isnan(jax.jit(both)(logits, np.array(labels), smoothing))


def test_class_weights_of_soft_targets_on_a_leading_axis():
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(size=(27, 9, 5000)))
    targets, class_weights, mask = (
        jax.nn.softmax(logits[::-1], 0),
        np.arange(1, 28),
        rng.random((9, 5000)) < 0.7,
    )
    aux = ce(logits, targets, axis=0, where=mask, class_weights=class_weights, return_aux=True)[1]
    assert_close(aux.total_weight, np.einsum("cij,c,ij->", to_float64(targets), class_weights, mask))
