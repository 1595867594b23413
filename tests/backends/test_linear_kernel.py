"""The linear kernel against float64: on a GPU, or else in the interpreter with race detection."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax.experimental import io_callback
from kernels import compute_linear_kernel_results, emulate_linear_kernel
from platforms import emulate_platform
from reference import assert_close, to_float64
from scipy import special

import jaxloss
from jaxloss._backends.mosaic_gpu.linear import backend, kernel
from jaxloss._backends.mosaic_gpu.linear.interface import KernelInputs, KernelSpec, TokenInputs
from jaxloss._backends.mosaic_gpu.linear.tiling import LinearKernelConfig, create_schedule
from jaxloss._backends.tuning import get_default_gpu
from jaxloss._backends.xla import XlaBackend
from jaxloss._ops import selection

pytestmark = pytest.mark.usefixtures("unoptimized")
INF, BF16 = np.inf, jnp.bfloat16
OPTIONS = {"z_loss": 1e-3, "softcap": 5.0, "temperature": 0.7}
COOPERATIVE, SQUARE_PING_PONG, WIDE_PING_PONG, NO_CLUSTER = backend._CONFIGS
BFLOAT16_ERROR = 3e-3
"""Of a gradient, relative to its norm. Rounding it and the logits' gradient to bfloat16 gives 2.4e-3."""


class NanBackend(XlaBackend):
    """With `return_aux`, a second kernel is traced for the entropy. It must be pruned if that is not used."""

    def evaluate_softmax(self, op, call):
        io_callback(lambda: None, None, ordered=True)  # The effect of a kernel in the interpreter.
        return jax.tree.map(lambda array: array * np.nan, super().evaluate_softmax(op, call))


@pytest.fixture
def use_linear_kernel(mosaic, monkeypatch):
    """`implementation="mosaic"` takes no other kernel. The result sets its config."""
    if get_default_gpu().compute_capability != 9:
        pytest.skip("the linear kernel needs a Hopper GPU")
    kernels = {"linear_kernel": backend.LinearKernelBackend, "other": lambda *_: NanBackend()}
    monkeypatch.setattr(selection, "KERNELS", kernels)
    monkeypatch.setattr(selection, "_list_tuned_kernels", lambda *_: ())

    def set_config(config):
        monkeypatch.setattr(backend.LinearKernelBackend, "get_kernel_config", lambda _: config)
        jax.clear_caches()

    with emulate_platform("cuda"), jax.default_matmul_precision(None):
        yield set_config


@pytest.fixture
def use_emulation(use_linear_kernel, monkeypatch):
    """For tests of the code around the launch."""
    emulate_linear_kernel(monkeypatch)
    jax.clear_caches()
    yield
    jax.clear_caches()


def make_data(token_count, feature_count, class_count, dtype=BF16, seed=0):
    """Each value is exact in TF32."""
    rng = np.random.default_rng(seed)
    shapes = (token_count, feature_count), (feature_count, class_count), (class_count,)
    operands = (jnp.asarray(rng.normal(size=shape) * feature_count**-0.2, BF16) for shape in shapes)
    return tuple(operand.astype(dtype) for operand in operands), rng.integers(0, class_count, token_count)


def compute_loss(operands, labels, is_tied=False, **keywords):
    hidden, weights, bias = operands
    weights = jax.lax.optimization_barrier(weights.T).T if is_tied else weights
    return jaxloss.linear_cross_entropy(
        hidden, weights, labels, bias=bias, implementation="mosaic", **keywords
    )


def compute_logits(operands):
    hidden, weights, bias = operands
    return to_float64(hidden) @ to_float64(weights) + (0 if bias is None else to_float64(bias))


def check_gradients(gradients, operands, dlogits, tolerance=BFLOAT16_ERROR):
    hidden, weights = map(to_float64, operands[:2])
    for actual, expected in zip(
        gradients, (dlogits @ weights.T, hidden.T @ dlogits, dlogits.sum(0)), strict=True
    ):
        assert actual is None or np.linalg.norm(to_float64(actual) - expected) <= tolerance * np.linalg.norm(
            expected
        )


def check_against_float64(operands, labels, is_tied=False, mask=None, chunk_size=None, **options):
    weights = np.linspace(0.5, 2, len(labels), dtype=np.float32)
    keywords = {"where": mask, "weights": weights, "chunk_size": chunk_size, "reduction": "sum"}
    step = jax.value_and_grad(lambda operands: compute_loss(operands, labels, is_tied, **keywords, **options))
    loss, gradients = jax.jit(step)(operands)
    logits, weights = compute_logits(operands), weights if mask is None else weights * mask
    assert_close(loss, reference.softmax_cross_entropy(logits, labels, **options) @ weights, 2e-6)
    dlogits = reference.compute_cross_entropy_gradient(logits, labels, **options) * weights[:, None]
    check_gradients(gradients, operands, dlogits, BFLOAT16_ERROR if operands[0].dtype == BF16 else 1e-3)


def test_value_and_gradients(use_linear_kernel):
    (hidden, weights, _), labels = make_data(16, 64, 256)
    check_against_float64((hidden, weights, None), labels)


@pytest.mark.parametrize(
    ("config", "sizes", "dtype", "is_tied", "options"),
    [
        (COOPERATIVE, (131, 330, 337), BF16, True, OPTIONS),
        (SQUARE_PING_PONG, (70, 200, 385), BF16, False, {"temperature": 2.0}),
        (WIDE_PING_PONG, (70, 70, 577), jnp.float16, False, OPTIONS),
        (NO_CLUSTER, (9, 8, 300), jnp.float32, False, {"z_loss": 0.1}),
    ],
    ids=["cooperative", "square ping-pong", "wide ping-pong", "float32"],
)
@pytest.mark.extended
def test_configs_dtypes_and_unaligned_sizes(use_linear_kernel, config, sizes, dtype, is_tied, options):
    use_linear_kernel(config)
    operands, labels = make_data(*sizes, dtype)
    labels[:2] = 0, sizes[2] - 1
    check_against_float64(operands, labels, is_tied, **options)


@pytest.mark.extended
def test_50257_classes(use_emulation):
    """In the interpreter, 337 classes have the same last tile."""
    operands, labels = make_data(5, 16, 50257)
    labels[0] = 50256
    check_against_float64(operands, labels, is_tied=True)


@settings(max_examples=5, phases=[Phase.generate])
@given(
    st.integers(1, 40), st.integers(1, 80), st.integers(256, 400), st.sampled_from([None, 16]), st.booleans()
)
@pytest.mark.extended
def test_any_sizes_and_mask(use_emulation, token_count, feature_count, class_count, chunk_size, is_tied):
    operands, labels = make_data(token_count, feature_count, class_count, seed=class_count)
    check_against_float64(operands, labels, is_tied, labels % 3 > 0, chunk_size)


@pytest.mark.parametrize("options", [{}, {"softcap": 300.0, "temperature": 0.5}], ids=["plain", "capped"])
@pytest.mark.extended
def test_tiny_and_large_losses(use_linear_kernel, options):
    """Each row has its own feature, so each column of the kernel's gradient is one row's."""
    logits = np.random.default_rng(0).normal(size=(8, 320)) - 100
    labels = np.arange(8) * 45
    logits[np.arange(8), labels] += 30, 40, -40, -50, -85, -200, -400, 0
    operands = jnp.eye(8, dtype=BF16), jnp.asarray(logits, BF16), None

    def compute_sum(operands, weights):
        return compute_loss(operands, labels, weights=weights, reduction="sum", **options)

    # The gradient for each weight is its token's loss.
    (_, gradient, _), nlls = jax.jit(jax.grad(compute_sum, (0, 1)))(operands, np.ones(8, np.float32))
    logits = to_float64(operands[1])
    values = reference.transform_logits(logits, options.get("softcap"), options.get("temperature", 1))
    is_label = np.arange(320) == labels[:, None]
    log_odds = special.logsumexp(np.where(is_label, -INF, values), 1) - values[is_label]
    assert_close(nlls, np.logaddexp(0, log_odds), 1e-4)
    expected = reference.compute_cross_entropy_gradient(logits, labels, **options)
    derivative = np.cosh(logits[is_label] / options.get("softcap", INF)) ** -2 / options.get("temperature", 1)
    expected[is_label] = -special.expit(log_odds) * derivative
    assert_close(gradient, expected, 4 * 2**-8, 1e-37)


@pytest.mark.extended
def test_infinite_and_invalid_values_match_xla(use_emulation):
    (hidden, weights, _), labels = make_data(8, 4, 260)
    labels[:5] = 0, 1, 2, -1, 260
    hidden = hidden.at[5].set(np.nan).at[6].multiply(1e30)

    @functools.partial(jax.jit, static_argnums=2)
    def evaluate_losses(bias, mask, implementation):
        def compute_sum(hidden):
            loss, aux = jaxloss.linear_cross_entropy(
                hidden, weights, labels, bias=bias, where=mask, return_aux=True, implementation=implementation
            )
            return loss, (aux.log_prob, aux.logsumexp[np.array([0, 1, 2, 5, 6, 7])], aux.predictions)

        return jax.grad(compute_sum, has_aux=True)(hidden)

    lowest = np.finfo(np.float32).min
    for first_biases, others in [
        ([INF, INF, 0], 0),
        ([-INF, lowest, 0], 0),
        ([-INF, 0, -INF], -INF),
        ([-INF] * 3, -INF),
    ]:
        bias = np.float32(first_biases + [others] * 257)
        for mask in (np.ones(8, bool), np.arange(8) % 6 < 3):
            actual, expected = (evaluate_losses(bias, mask, name) for name in ("mosaic", "xla"))
            for left, right in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
                np.testing.assert_allclose(to_float64(left), to_float64(right), 0.02, 2e-3)


@pytest.mark.extended
def test_options_that_differ_between_tokens(use_emulation):
    """The tokens that pad a chunk have options of 0."""
    operands, labels = make_data(5, 16, 300)
    options = np.float32([2, 0.5, 3])

    def compute_sum(operands):
        return jax.vmap(lambda x: compute_loss(operands, labels, softcap=x, temperature=x, reduction="sum"))(
            options
        ).sum()

    dlogits = sum(
        reference.compute_cross_entropy_gradient(compute_logits(operands), labels, softcap=x, temperature=x)
        for x in options
    )
    check_gradients(jax.jit(jax.grad(compute_sum))(operands), operands, dlogits)


@pytest.mark.extended
def test_the_value_alone_stores_no_exponentials(use_linear_kernel):
    (hidden, weights, _), labels = make_data(20, 64, 320)
    hidden, weights = -abs(hidden), abs(weights).at[:, np.array([70, 75, 300])].set(0.001)

    def compute_losses(hidden):
        losses, aux = jaxloss.linear_cross_entropy(
            hidden, weights, labels, reduction="none", return_aux=True, implementation="mosaic"
        )
        return losses, aux.predictions

    losses, predictions = jax.jit(compute_losses)(hidden)
    assert_close(losses, reference.softmax_cross_entropy(compute_logits((hidden, weights, None)), labels))
    # The first of three ties. The zeros past the last class would be larger.
    assert predictions.tolist() == [70] * 20
    assert "x320xbf16>" not in jax.jit(compute_losses).lower(hidden).as_text().replace("64x320", "")


@pytest.mark.extended
def test_a_token_loss(use_emulation):
    """In the last two tokens only the label has a gradient, and none has."""
    operands, labels = make_data(6, 16, 300)
    scales, penalties = np.float32([[1, -2, 0.5, 0, 3, 0], [0, 0.1, -1, 2, 3, 0]])

    def compute_sum(operands):
        return jaxloss.linear_token_loss(
            lambda token, scale, penalty: scale * token.log_prob + penalty * token.logsumexp,
            *operands[:2],
            labels,
            scales,
            penalties,
            bias=operands[2],
            reduction="sum",
            implementation="mosaic",
        )

    loss, gradients = jax.jit(jax.value_and_grad(compute_sum))(operands)
    logits, is_label = compute_logits(operands), np.arange(300) == labels[:, None]
    assert_close(loss, scales @ logits[is_label] + (penalties - scales) @ special.logsumexp(logits, 1))
    dlogits = scales[:, None] * is_label + (penalties - scales)[:, None] * special.softmax(logits, 1)
    check_gradients(gradients, operands, dlogits)


@pytest.mark.extended
def test_info_nce_of_half_precision_vectors(use_emulation):
    rng = np.random.default_rng(0)
    queries, keys = (jnp.asarray(rng.normal(size=(count, 24)), BF16) for count in (10, 300))
    step = jax.value_and_grad(functools.partial(jaxloss.info_nce, where=np.arange(10) != 3), (0, 1))
    (loss, gradients), (_, expected) = (
        step(queries, keys, implementation=name) for name in ("mosaic", "xla")
    )
    losses = reference.info_nce(to_float64(queries), to_float64(keys), np.arange(10) != 3)
    assert_close(loss, np.delete(losses, 3).mean(), 1e-3)  # The normalized vectors are rounded to TF32.
    for actual, exact in zip(*jax.tree.map(to_float64, (gradients, expected)), strict=True):
        assert np.linalg.norm(actual - exact) < BFLOAT16_ERROR * np.linalg.norm(exact)


@pytest.mark.parametrize("has_softcap", [False, True])
@pytest.mark.extended
def test_the_emulation_matches_the_kernel(use_linear_kernel, has_softcap):
    """Also with infinite, huge and NaN logits and shifts."""
    (hidden, weights, bias), labels = make_data(8, 64, 320)
    hidden, bias = hidden.at[1].set(np.nan).at[2].multiply(1e30), bias.astype(np.float32).at[5].set(-INF)
    labels[0], shifts = -1, np.float32([0, 1, 1e32, INF, -1e38, -200, 2, 3])
    temperatures, softcaps = np.linspace([0.5, 2], [2, 9], 8, dtype=np.float32).T
    tokens = TokenInputs(jnp.int32(labels), shifts, temperatures, softcaps if has_softcap else None)
    spec = KernelSpec(NO_CLUSTER, 2, get_default_gpu().shared_memory_bytes, False, np.dtype(BF16), True)
    for biases in (bias, bias.at[np.array([7, 300])].set(INF)):
        inputs = KernelInputs(hidden, weights, biases, tokens)
        actual, expected = kernel.run_kernel(spec, inputs), compute_linear_kernel_results(spec, inputs)
        np.testing.assert_allclose(to_float64(actual.exp), to_float64(expected.exp), 2**-7, 1e-30)
        np.testing.assert_allclose(actual.sums.sum(0), expected.sums[0], 1e-5)
        np.testing.assert_allclose(np.max(actual.maxima, 0), expected.maxima[0], 1e-5)
        argmaxima = np.take_along_axis(np.asarray(actual.argmaxima), np.argmax(actual.maxima, 0)[None], 0)
        assert np.delete(argmaxima, 1).tolist() == np.delete(expected.argmaxima, 1).tolist()


@given(st.integers(1, 9000), st.integers(1, 3000), st.sampled_from([2, 7, 132]))
def test_the_schedule_visits_each_tile_once(token_count, class_count, sm_count):
    schedule = create_schedule(LinearKernelConfig(128, 256, 2, False), token_count, class_count, sm_count)
    counts = schedule.count_tiles(np.arange(132, dtype=np.int32)).tolist()[: schedule.cluster_count]
    pairs = [(cluster, tile) for cluster, count in enumerate(counts) for tile in range(count)]
    padded = np.resize(np.int32(pairs), (512, 2))  # One shape compiles once.
    tiles = np.transpose(schedule.locate_tile(*padded.T))[: len(pairs)]
    assert sorted(map(tuple, tiles)) == list(np.ndindex(-(-token_count // 256), -(-class_count // 256)))
