"""`softmax_cross_entropy` and `softmax_focal` at extreme logits and with edge cases of labels."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import reference
from edge_cases import INF, assert_value_and_gradient, compute_losses_and_gradient
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, to_float64

import jaxloss as jl
from jaxloss import softmax_cross_entropy as ce

FLOAT32_MIN = np.finfo(np.float32).min


@pytest.mark.parametrize("target", [0, [1, 0, 0]])
def test_tiny_softmax_loss(target):
    assert_value_and_gradient(ce, [20, 0, 0], target, 4.12231e-9, [-4.12231e-9, 2.06115e-9, 2.06115e-9])
    assert_close(jax.hessian(ce)(jnp.array([20.0, 0, 0]), target)[0, 0], 4.12231e-9)


@given(
    st.lists(st.floats(-30, 30, width=32), min_size=4, max_size=4),
    st.integers(0, 3),
    st.sampled_from([0, 1e4]),
)
def test_softmax_loss_is_relatively_accurate(logits, label, offset):
    logits = np.float32(logits) + np.float32(offset)
    with mpmath.workdps(60):
        exp_logits = [mpmath.exp(float(v) - float(logits[label])) for v in logits]
        gradient = [float(v / sum(exp_logits) - (i == label)) for i, v in enumerate(exp_logits)]
        value = float(mpmath.log(sum(exp_logits)))
    loss, actual = jax.value_and_grad(ce)(logits, label)
    assert_close(loss, value)
    assert_close(actual, gradient)


@pytest.mark.parametrize("target", [0, [1, 0, 0]])
def test_large_offset(target):
    assert_value_and_gradient(ce, [1e8] * 3, target, 1.09861, [-2 / 3, 1 / 3, 1 / 3])
    assert_value_and_gradient(ce, [1e8] * 3, target, 1.09861, label_smoothing=0.1)


def test_the_gradient_at_a_saturated_softcap():
    gradient = jax.grad(ce)(jnp.array([30.0, 0]), 1, softcap=2.0)
    assert_close(gradient[0], np.cosh(15) ** -2 / (1 + np.exp(-2)))


@pytest.mark.parametrize("target", [2, [0, 0, 1]])
def test_masked_class(target):
    logits = jnp.array([1, -INF, 2])
    assert_value_and_gradient(ce, logits, target, 0.313262, [0.268941, 0, -0.268941])
    assert_value_and_gradient(ce, logits, target, 0.363262, [0.218941, 0, -0.218941], label_smoothing=0.1)
    options = {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 3.0}
    masked, dropped = (
        jax.hessian(lambda x, options: ce(x, t, **options), (0, 1))(row, options)  # noqa: B023
        for row, t in [(logits, target), (logits[::2], 1)]
    )
    assert_close(masked[0][0][::2, ::2], dropped[0][0], rtol=1e-4)
    assert_close(masked[1]["softcap"][1]["softcap"], dropped[1]["softcap"][1]["softcap"], rtol=1e-4)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(masked))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.float16, jnp.bfloat16])
def test_small_label_dtype(dtype):
    assert_value_and_gradient(ce, 3 * np.eye(300, dtype=np.float32)[100], np.array(100, dtype), 2.76546)


def test_padding_label_suggests_a_mask():
    with pytest.raises(ValueError, match="where=labels != -100"):
        ce(np.zeros((1, 128)), [-100])


def test_constant_labels_are_not_folded_into_a_large_constant():
    labels = np.arange(400) * 7
    loss = jax.jit(jax.value_and_grad(lambda x: ce(x, labels, where=labels % 3 > 0)))
    text = loss.lower(jax.ShapeDtypeStruct((400, 49152), jnp.float32)).compile().as_text()
    constants = [line for line in text.splitlines() if " constant(" in line]
    assert constants
    assert not any("49152]" in line.split(" constant(")[0] and "400," in line for line in constants)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.extended
def test_smoothing_over_classes_at_the_lowest_float(platform, axis):
    logits, labels = np.tile(np.float32([0] * 20 + [FLOAT32_MIN] * 20), (200, 1)), np.zeros(200, int)
    step = jax.value_and_grad(functools.partial(jl.softmax_cross_entropy, label_smoothing=0.125, axis=axis))
    move_class_axis = functools.partial(np.moveaxis, source=-1, destination=axis)
    expected = reference.compute_cross_entropy_gradient(to_float64(logits), labels, 0.125) / 200
    for targets in (labels, move_class_axis(np.eye(40)[labels])):
        loss, gradient = step(move_class_axis(logits), targets)
        assert_close(loss, -to_float64(FLOAT32_MIN) / 16)
        assert_close(gradient, move_class_axis(expected))


def test_smoothing_in_the_reference_and_the_kernel(mosaic):
    logits = np.float32([0] * 128 + [FLOAT32_MIN] * 128)
    loss = functools.partial(jl.softmax_cross_entropy, logits, 0)
    assert_close(loss(label_smoothing=0.125, implementation="mosaic"), -to_float64(FLOAT32_MIN) / 16)
    assert_close(
        jax.grad(lambda smoothing: loss(label_smoothing=smoothing))(0.125), -to_float64(FLOAT32_MIN) / 2
    )


def test_a_logit_that_overflows_to_minus_infinity_at_a_temperature_is_masked(platform):
    step = jax.value_and_grad(
        functools.partial(jl.softmax_cross_entropy, label_smoothing=0.1, temperature=0.5)
    )
    actual, expected = (
        step(np.tile(np.float32([1, 2, fill]), (1400, 1)), np.zeros(1400, int))
        for fill in (FLOAT32_MIN, -np.inf)
    )
    jax.tree.map(assert_close, actual, expected)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_softmax_focal_at_saturated_logits(gamma):
    logits = [[20, 0, 0], [200, 0, 0], [INF, 0, 0], [-INF, 0, 0]]
    losses, gradient = compute_losses_and_gradient(jl.softmax_focal, logits, [0] * 4, gamma=gamma)
    tiny_loss = 4.12231e-9 ** (1 + gamma)
    assert_close(losses, [tiny_loss, 0, 0, INF])
    assert_close(gradient[:, 0], [-(1 + gamma) * tiny_loss, 0, 0, -1])


def test_softmax_focal_rejects_distributions():
    with pytest.raises(ValueError, match="argmax of one-hot"):
        jl.softmax_focal([[1, 2]], [[0, 1]])


def test_label_probabilities_use_memory_linear_in_k():
    def get_temporary_bytes(k):
        step = jax.grad(lambda x, labels, p: jl.softmax_cross_entropy(x, labels, label_probabilities=p))
        shapes = ((2048, 50257), "float32"), ((2048, k), "int32"), ((2048, k), "float32")
        compiled = jax.jit(step).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert get_temporary_bytes(1024) - get_temporary_bytes(8) < 16 * 2048 * 1024 * 4


@pytest.mark.parametrize("k", [1, 2, 37])
def test_label_probabilities_with_many_repeats(k):
    rng = np.random.default_rng(k)
    logits, labels = np.float32(rng.normal(size=(9, 6))), rng.integers(0, 4, (9, k))
    labels[0], probabilities = 2, rng.dirichlet(np.ones(k), 9)
    gradient = jax.grad(jl.softmax_cross_entropy)(
        logits, labels, label_probabilities=probabilities, reduction="sum"
    )
    expected = reference.compute_cross_entropy_gradient(
        to_float64(logits), reference.densify_labels(labels, probabilities, 6)
    )
    assert_close(gradient, expected, atol=1e-7)
