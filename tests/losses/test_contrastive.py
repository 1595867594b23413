"""`cosine_distance`, `triplet` and `info_nce`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from platforms import emulate_platform, find_matmul_precisions
from reference import assert_close, estimate_derivative, to_float64

import jaxloss as jl

pytestmark = pytest.mark.usefixtures("unoptimized")
rng = np.random.default_rng(0)
A, B, C = np.float32(rng.normal(size=(3, 70, 67)))
SCALES = np.float32(10.0 ** np.linspace(-33, 37, 70))[:, None]


@pytest.fixture(params=["cpu", "cuda"])
def platform(request):
    with emulate_platform(request.param):
        yield


def test_cosine_of_huge_zero_and_close_vectors():
    step = jax.value_and_grad(jl.cosine_distance, (0, 1))
    assert_close(jl.cosine_distance([3e20, 4e20], [1, 0]), 0.4)
    assert_close(jl.cosine_distance([3e38, 3e38], [1, 0]), 1 - 0.5**0.5)
    assert_close(jl.cosine_distance([1, 1e-6], [2, 0]), 5e-13)
    assert_close(jl.cosine_distance([[2], [-3]], [[1], [1]], reduction="none"), [0, 2], atol=1e-12)
    for pair in [(0 * A[0], A[0]), (A[0], 0 * A[0]), (0 * A[0], 0 * A[0])]:
        loss, gradients = step(*pair)
        assert loss == 1
        assert not np.any(gradients)
        assert not np.any(jax.hessian(jl.cosine_distance)(*pair))


def test_cosine_ignores_the_scale_of_each_row(platform, x64):
    step = jax.jit(jax.value_and_grad(lambda a, b: jl.cosine_distance(a, b, reduction="sum")))
    optax_gradient = jax.grad(lambda a: optax.cosine_distance(a, to_float64(B)).sum())(to_float64(A))
    for scales in (np.ones_like(SCALES), SCALES):
        loss, gradient = step(A * scales, B * scales[::-1])
        assert_close(loss, reference.cosine_distance(to_float64(A), to_float64(B)).sum())
        assert_close(gradient[:60] * scales[:60], optax_gradient[:60], atol=3e-8)  # a few ulps of the largest


@pytest.mark.parametrize(("p", "expected"), [(1, 2), (2, 1.821854), (3, 1.82016), (np.inf, 2)])
def test_triplet_in_any_norm(p, expected):
    assert_close(jl.triplet([0, 0], [1, 2], [-1, -1], p=p), expected)


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, np.inf])
@pytest.mark.extended
def test_triplet_gradients(p):
    step = jax.jit(jax.value_and_grad(lambda *vectors: jl.triplet(*vectors, p=p), (0, 1, 2)))
    loss, gradients = step(A, B, C)
    vectors, tangents = to_float64([A, B, C]), np.random.default_rng(1).normal(size=(3, *A.shape))
    assert_close(loss, reference.triplet(*vectors, p=p).mean())
    expected_derivative = estimate_derivative(
        lambda step: reference.triplet(*(vectors + step * tangents), p=p).mean(), 1e-8
    )
    assert_close(np.vdot(to_float64(gradients), tangents), expected_derivative, rtol=1e-4)
    # A distance of 0 has a gradient of 0.
    loss, gradients = step(A, A, A)
    assert loss == 1
    assert not np.any(gradients)
    assert np.isnan(step(A * np.nan, B, C)[0])


@pytest.mark.parametrize("p", [2, 3])
def test_triplet_at_any_scale(platform, p):
    vectors = [array * SCALES[1:-2] for array in (A[3:], 3 * B[3:], C[3:])]
    losses = jl.triplet(*vectors, margin=0, p=p, reduction="none")
    assert_close(losses, reference.triplet(*to_float64(vectors), margin=0, p=p))


def test_triplet_rejects_p_below_one():
    with pytest.raises(ValueError, match="p must be at least 1"):
        jl.triplet(A, B, C, p=0.5)


@pytest.mark.parametrize("symmetric", [False, True])
def test_info_nce_with_more_negatives_and_a_masked_pair(symmetric):
    mask = np.arange(50) % 7 > 0
    inputs = to_float64(A[:50]), to_float64(B + A), 0.25
    nan_inputs = [np.float32(array) for array in inputs]
    nan_inputs[0][~mask] = nan_inputs[1][:50][~mask] = np.nan

    def compute_loss(queries, keys, temperature):
        return jl.info_nce(queries, keys, temperature=temperature, symmetric=symmetric, where=mask)

    def compute_expected(queries, keys, temperature):
        return reference.info_nce(queries, keys, mask, temperature, symmetric)[mask].mean()

    loss, gradients = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)))(*nan_inputs)
    assert_close(loss, compute_expected(*inputs))
    for i, gradient in enumerate(gradients):
        tangent = np.random.default_rng(1).normal(size=gradient.shape)
        expected_derivative = estimate_derivative(
            lambda step, i=i, tangent=tangent: compute_expected(
                *inputs[:i], inputs[i] + step * tangent, *inputs[i + 1 :]
            )
        )
        assert_close(np.vdot(to_float64(gradient), tangent), expected_derivative, rtol=1e-4)


def test_info_nce_ignores_the_scale_of_each_row():
    expected = reference.info_nce(to_float64(A), to_float64(B)).mean()
    for scale in (1, 1e-5, SCALES):
        assert_close(jl.info_nce(A * scale, B * scale), expected)
    loss, gradient = jax.value_and_grad(jl.info_nce)(0 * A, B)
    assert_close(loss, np.log(len(A)))
    assert not gradient.any()


def test_info_nce_preserves_a_tiny_loss():
    assert_close(jl.info_nce(np.eye(2), np.eye(2), temperature=0.05), np.exp(-20))


@pytest.mark.parametrize("shape", [(4, 3), (70, 67)], ids=str)
def test_symmetric_info_nce_at_a_tiny_temperature(shape):
    queries, keys = A[: shape[0], : shape[1]], B[: shape[0], : shape[1]]

    def compute_symmetric(q, k, s):
        return jl.info_nce(q, k, temperature=jnp.exp(-s), symmetric=True)

    def compute_mean_of_directions(q, k, s):
        return (jl.info_nce(q, k, temperature=jnp.exp(-s)) + jl.info_nce(k, q, temperature=jnp.exp(-s))) / 2

    steps = [jax.jit(jax.grad(loss, (0, 1, 2))) for loss in (compute_symmetric, compute_mean_of_directions)]
    for log_scale in (14.0, 20.0):
        for actual, expected in zip(*(step(queries, keys, log_scale) for step in steps), strict=True):
            assert_close(actual, expected, 0, 1e-5 * abs(expected).max())


@pytest.mark.parametrize(
    ("dtype", "precision", "expected"),
    [("float32", None, "HIGHEST"), ("float32", "default", "DEFAULT"), ("bfloat16", None, "DEFAULT")],
)
def test_info_nce_precision(dtype, precision, expected):
    step = jax.grad(lambda q, k: jl.info_nce(q, k, symmetric=True, precision=precision), (0, 1))
    with jax.default_matmul_precision(None):
        assert find_matmul_precisions(step, A.astype(dtype), B.astype(dtype)) == {expected}


def test_info_nce_never_materializes_the_similarity_matrix():
    def get_temporary_bytes(pair_count):
        step = jax.jit(jax.grad(lambda q, k, t: jl.info_nce(q, k, temperature=t, symmetric=True), (0, 1, 2)))
        vectors = jax.ShapeDtypeStruct((pair_count, 16), jnp.float32)
        return step.lower(vectors, vectors, 0.1).compile().memory_analysis().temp_size_in_bytes

    assert get_temporary_bytes(60_000) < 60_000**2 * 4 / 16


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="inspects the optimized HLO for a CPU")
@pytest.mark.parametrize(("symmetric", "matmul_count"), [(False, 3), (True, 4)])
def test_info_nce_matmul_count(symmetric, matmul_count):
    step = jax.value_and_grad(
        lambda q, k, t: jl.info_nce(q, k, temperature=t, symmetric=symmetric), (0, 1, 2)
    )
    vectors = jax.ShapeDtypeStruct((4096, 64), jnp.float32)
    text = jax.jit(step).lower(vectors, vectors, 0.1).compile().as_text()
    assert len(re.findall(r"f32\[\d+,\d\d+\]\S* dot\(", text)) == matmul_count


@pytest.mark.parametrize("keys", [B[:69], B[:, :66], B[0], B[:, None]])
def test_info_nce_needs_a_key_for_each_query(keys):
    with pytest.raises(ValueError, match="M at least N"):
        jl.info_nce(A, keys)
