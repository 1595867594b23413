"""The row kernel against float64: on a GPU, or else in the interpreter with race detection."""

import functools

import extensions
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from ill_conditioned import (
    compute_exact_js,
    compute_exact_kl_and_gradients,
    make_ill_conditioned_pairs,
)
from reference import assert_close, to_float64
from scipy import special

import jaxloss
from jaxloss._backends.mosaic_gpu import launch
from jaxloss._backends.mosaic_gpu.rows.backend import RowKernelBackend
from jaxloss._backends.mosaic_gpu.rows.tiling import RowKernelConfig, tile_row
from jaxloss._backends.tuning import GpuSpec, get_default_gpu
from jaxloss._ops import selection

pytestmark = pytest.mark.usefixtures("unoptimized")
INF = np.inf
OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 5.0, "temperature": 0.7}
CLUSTER = RowKernelConfig(4096, 3, 2, 2**17, 2**17)
STREAMING = RowKernelConfig(4096, 1, 2, 1)


@pytest.fixture
def use_row_kernel(mosaic, monkeypatch):
    """`implementation="mosaic"` takes the row kernel, for labels too. The result sets its config."""
    monkeypatch.setitem(selection.KERNELS, "label_kernel", lambda gpu, _: RowKernelBackend(gpu, None))

    def set_config(config):
        if config and config.cluster_size > 1 and get_default_gpu().compute_capability < 9:
            pytest.skip("a cluster needs a newer GPU")
        if config:
            monkeypatch.setattr(RowKernelBackend, "get_kernel_config", lambda _: config)

    return set_config


def run_kernel(loss, *arrays, argnums=0, **keywords):
    """Each row's loss, and the gradient of their sum."""

    def compute_sum(*arrays):
        losses = loss(*arrays, implementation="mosaic", reduction="none", **keywords)
        return losses.sum(), losses

    return jax.jit(jax.grad(compute_sum, argnums, has_aux=True))(*arrays)[::-1]


def compute_gradient(name, x, y, **options):
    """In float64."""
    if name == "softmax_cross_entropy":
        return reference.compute_cross_entropy_gradient(x, y, **options)
    temperature = options.get("temperature", 1)
    p = special.softmax(x / temperature, -1)
    if name == "softmax_entropy":
        terms = special.entr(p)
    elif name == "kl_divergence":
        terms = p - special.softmax(y / temperature, -1)
    else:
        beta = options["beta"]
        terms = (1 - beta) * special.rel_entr(p, beta * special.softmax(y / temperature, -1) + (1 - beta) * p)
    return (terms - p * terms.sum(-1, keepdims=True)) / temperature


LOSSES = {
    "labels": ("softmax_cross_entropy", {}),
    "labels with options": ("softmax_cross_entropy", OPTIONS),
    "distributions": ("softmax_cross_entropy", {}),
    "distributions with options": ("softmax_cross_entropy", OPTIONS),
    "entropy": ("softmax_entropy", {"temperature": 1.5}),
    "kl": ("kl_divergence", {"temperature": 2.0}),
    "js": ("js_divergence", {"beta": 0.25}),
}


def assert_matches_float64(case, row_count, class_count, dtype, target_dtype=None):
    """With masked classes, and from three rows on a masked row of NaN. Labels are at both ends of a row."""
    (name, options), rng = LOSSES[case], np.random.default_rng(class_count)
    x, y = rng.normal(size=(2, row_count, class_count)) * 2
    x[:, 2::7] = y[:, 2::7] = -INF
    if case.startswith("labels"):
        targets = np.resize([0, class_count - 1, class_count // 14 * 7, 3], row_count)
        x[np.arange(row_count), targets] = 1
    else:
        targets = jnp.asarray(special.softmax(y, -1) if "distributions" in case else y, target_dtype or dtype)
    arrays = (jnp.asarray(x, dtype), *[targets] * (case != "entropy"))
    weights = np.linspace(1, 2, row_count) * (np.arange(row_count) != 2)
    keywords = {"where": weights > 0, "weights": weights, "reduction": "sum", "implementation": "mosaic"}
    step = jax.jit(jax.value_and_grad(functools.partial(getattr(jaxloss, name), **options, **keywords)))
    loss, gradient = step(jnp.where(weights[:, None] > 0, arrays[0], jnp.nan), *arrays[1:])

    x, *others = map(to_float64, arrays)
    with np.errstate(invalid="ignore"):
        assert_close(loss, getattr(reference, name)(x, *others, **options) @ weights)
    expected = weights[:, None] * compute_gradient(name, x, *others or [None], **options)
    assert gradient.dtype == dtype
    atol = 1e-7 if dtype == jnp.float16 else 2e-6 * abs(expected).mean() + 1e-8 * abs(expected).max()
    assert_close(gradient, expected, rtol=max(2e-5, float(jnp.finfo(dtype).eps)), atol=20 * atol)


@pytest.mark.parametrize(
    ("case", "row_count", "class_count", "dtype", "target_dtype", "config"),
    [
        ("labels", 9, 1031, jnp.bfloat16, None, None),
        ("labels", 1, 262144, jnp.bfloat16, None, None),
        ("labels with options", 3, 7001, jnp.float32, None, CLUSTER),
        ("distributions", 3, 1000, jnp.float16, jnp.float32, None),
        ("distributions with options", 3, 9003, jnp.bfloat16, jnp.float32, STREAMING),
        ("entropy", 2, 50257, jnp.bfloat16, None, None),
        ("entropy", 4, 1001, jnp.float32, None, None),
        ("kl", 3, 7005, jnp.bfloat16, None, CLUSTER),
        ("kl", 3, 5001, jnp.float32, jnp.bfloat16, None),
        ("js", 3, 4096, jnp.float16, None, None),
        ("js", 3, 7003, jnp.float32, None, STREAMING),
    ],
)
@pytest.mark.extended
def test_widths_dtypes_and_tilings(use_row_kernel, case, row_count, class_count, dtype, target_dtype, config):
    use_row_kernel(config)
    assert_matches_float64(case, row_count, class_count, dtype, target_dtype)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="too slow in the interpreter")
@pytest.mark.parametrize("case", LOSSES)
@pytest.mark.parametrize("class_count", [32000, 50257, 131072, 262143])
def test_wide_rows_on_a_gpu(use_row_kernel, case, class_count):
    assert_matches_float64(case, 67, class_count, jnp.bfloat16)


def spread_over_segments(rows, fill=-INF):
    """Wide rows, whose given classes lie in several segments of `TWO_BLOCKS`. Also their columns."""
    rows = np.float32(rows)
    wide, columns = (
        np.full((len(rows), 1301), fill, np.float32),
        np.linspace(0, 1300, rows.shape[1], dtype=int),
    )
    wide[:, columns] = rows
    return wide, columns


TWO_BLOCKS = RowKernelConfig(1024, 2, 1, 2**17, 2**17)


def run_on_narrow_rows(loss, *arrays, argnums=0, **keywords):
    wide_arrays, (columns, *_) = zip(*map(spread_over_segments, arrays), strict=True)
    losses, gradients = run_kernel(loss, *wide_arrays, argnums=argnums, **keywords)
    return losses, jax.tree.map(lambda gradient: np.asarray(gradient)[:, columns], gradients)


@pytest.mark.parametrize("is_soft", [False, True], ids=["labels", "distributions"])
@pytest.mark.extended
def test_tiny_and_infinite_cross_entropies(use_row_kernel, is_soft):
    use_row_kernel(TWO_BLOCKS)
    rows = [[40, 0, 1], [0, 1, 40], [200, 0, 0], [1e8, 1e8, 1e8], [INF, 0, 0], [INF, 0, 0], [0, 0, -INF]]
    logits, columns = spread_over_segments([*rows, [3, -INF, -INF], [-INF] * 3, [0, np.nan, 0]])
    labels = columns[[0, 2, 2, 1, 0, 2, 2, 0, 0, 0]]
    targets = np.eye(logits.shape[1], dtype=np.float32)[labels] if is_soft else labels
    losses, gradient = run_kernel(jaxloss.softmax_cross_entropy, logits, targets)
    small, large = np.exp([-40, -39])
    assert_close(losses[:8], [small + large, small + large, 200, np.log(3), 0, INF, INF, 0])
    assert np.isnan(losses[8:]).all()
    expected = [
        [-small - large, small, large],
        [small, large, -small - large],
        [1, 0, -1],
        [1 / 3, -2 / 3, 1 / 3],
        [0, 0, 0],
        [1, 0, -1],
        [0.5, 0.5, -1],
        [0, 0, 0],
    ]
    assert_close(gradient[:8, columns], expected)


@pytest.mark.extended
def test_a_tiny_loss_under_a_soft_cap_and_a_temperature(use_row_kernel):
    use_row_kernel(TWO_BLOCKS)
    logits, columns = spread_over_segments([[33, 0, 1]])
    targets = np.eye(logits.shape[1], dtype=np.float32)[:1]
    losses, gradient = run_kernel(jaxloss.softmax_cross_entropy, logits, targets, softcap=50, temperature=0.9)
    x = to_float64(logits[0, columns])
    values = reference.transform_logits(x, 50, 0.9)
    others = np.exp(values[1:] - values[0])
    assert_close(losses, [others.sum()], 5e-5)
    assert_close(gradient[0, columns], [-others.sum(), *others] / np.cosh(x / 50) ** 2 / 0.9, 5e-5)


@pytest.mark.extended
def test_entropy_at_extreme_logits(use_row_kernel):
    use_row_kernel(TWO_BLOCKS)
    rows = [[25, 0, 0], [3, -INF, 3], [INF, 0, 1], [-1e30, 5, -3e38], [1e30] * 3, [-INF] * 3, [0, np.nan, 0]]
    losses, gradient = run_on_narrow_rows(jaxloss.softmax_entropy, rows)
    assert_close(losses[:5], [7.22173e-10, np.log(2), 0, 0, np.log(3)])
    assert_close(gradient[:5], [[-6.94397e-10, 3.471986e-10, 3.471986e-10]] + [[0, 0, 0]] * 4)
    assert np.isnan(losses[5:]).all()


@pytest.mark.parametrize("argnums", [(0,), (0, 1)], ids=["cached term", "both gradients"])
@pytest.mark.extended
def test_kl_divergence_avoids_cancellation(use_row_kernel, argnums):
    use_row_kernel(TWO_BLOCKS)
    pairs = make_ill_conditioned_pairs()
    losses, gradients = run_on_narrow_rows(
        jaxloss.kl_divergence, *np.stack(list(pairs.values()), 1), argnums=argnums
    )
    for row, (name, pair) in enumerate(pairs.items()):
        for actual, expected in zip((losses, *gradients), compute_exact_kl_and_gradients(pair), strict=False):
            assert abs(np.asarray(actual[row]) - expected).max() <= 2e-5 * np.abs(expected).max(), name


@pytest.mark.parametrize("beta", [0.001, 0.7])
@pytest.mark.extended
def test_js_divergence_avoids_cancellation(use_row_kernel, beta):
    use_row_kernel(TWO_BLOCKS)
    x = np.float32([[2, -1, 0.5, 1]] * 6 + [[25, 0, 1, -40]])
    z = np.float32(x + np.array([1e-4, 1e-2, 0.2, 0.3, 3, 30, 0.5])[:, None] * [1, -1, 0.5, 0])
    losses, gradient = run_on_narrow_rows(jaxloss.js_divergence, x, z, beta=beta)
    for row, pair in enumerate(zip(x, z, strict=True)):
        expected_loss, expected_gradient = compute_exact_js(*pair, np.float32(beta))
        assert_close(losses[row], expected_loss, 3e-5)
        assert_close(gradient[row], expected_gradient, 0, 3e-5 * abs(expected_gradient).max())


def compute_policy_loss(x, labels, **keywords):
    return jaxloss.linear_token_loss(
        lambda token: jnp.exp(token.log_prob) - 0.1 * token.entropy, x[:, :3], x[:3], labels, **keywords
    )


def compute_distillation_loss(x, labels, **keywords):
    layers = x[:, :3], x[:3], x[:, 3:5].astype(jnp.bfloat16), x[2:].astype(jnp.bfloat16)
    return jaxloss.linear_kl_divergence(*layers, softcap=4.0, target_softcap=3.0, temperature=2.0, **keywords)


def compute_loss_with_aux(x, labels, **keywords):
    loss, aux = jaxloss.softmax_cross_entropy(x, labels, return_aux=True, **keywords)
    return 3 * loss + aux.logsumexp.sum()


def compute_top_two_loss(x, labels, **keywords):
    probabilities = np.tile([0.75, 0.25], (len(x), 1))
    return jaxloss.softmax_cross_entropy(
        x, np.stack([labels, labels + 1], 1), label_probabilities=probabilities, **keywords
    )


@pytest.mark.parametrize(
    "loss", [compute_policy_loss, compute_distillation_loss, compute_loss_with_aux, compute_top_two_loss]
)
@pytest.mark.extended
def test_other_calls_match_xla(use_row_kernel, loss):
    logits, labels = np.random.default_rng(0).normal(size=(4, 261)).astype(np.float32), np.arange(4) * 80
    actual, expected = (
        jax.jit(jax.value_and_grad(functools.partial(loss, labels=labels, implementation=name)))(logits)
        for name in ("mosaic", "xla")
    )
    rtol = 2**-7 if loss is compute_distillation_loss else 1e-4
    jax.tree.map(functools.partial(assert_close, rtol=rtol, atol=1e-5), actual, expected)


@pytest.mark.extended
def test_the_kernel_runs_an_op_that_jaxloss_does_not_ship(use_row_kernel, monkeypatch):
    """The Brier score has a pass of its own, which reads the label. Its loss takes no `implementation`."""
    select_backend = selection.select_backend
    for module in ("_api.row_loss", "_ops.logits_evaluator"):
        monkeypatch.setattr(
            f"jaxloss.{module}.select_backend", lambda op, spec, _: select_backend(op, spec, "mosaic")
        )
    logits, labels = np.random.default_rng(0).normal(size=(3, 263)).astype(np.float32), np.array([0, 262, 9])
    loss, gradient = jax.jit(jax.value_and_grad(extensions.brier))(logits, labels)
    p = special.softmax(to_float64(logits), -1)
    errors = p - np.eye(263)[labels]
    assert_close(loss, (errors**2).sum() / 3)
    assert_close(gradient, 2 / 3 * p * (errors - (errors * p).sum(-1, keepdims=True)), atol=1e-9)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreter deadlocks on a GPU")
@pytest.mark.extended
def test_the_race_check_detects_a_missing_cluster_barrier(race_check, monkeypatch):
    monkeypatch.setattr("jaxloss._backends.mosaic_gpu.hardware.sync_cluster", lambda barrier: None)
    monkeypatch.setattr(RowKernelBackend, "get_kernel_config", lambda _: TWO_BLOCKS)
    entropy = jax.jit(functools.partial(jaxloss.softmax_entropy, implementation="mosaic"))
    with pytest.raises(AssertionError, match="the kernel has a race"), race_check():
        entropy(np.zeros((1, 1300), np.float32)).block_until_ready()


@given(
    class_count=st.integers(launch.MIN_CLASS_COUNT, 262144),
    itemsizes=st.lists(st.sampled_from([2, 4]), min_size=1, max_size=2),
    gpu=st.sampled_from(
        [GpuSpec(), GpuSpec(8.0, 163 * 1024), GpuSpec(8.9, 99 * 1024), GpuSpec(12.0, 99 * 1024)]
    ),
)
def test_the_default_tiling_fits_the_gpu(class_count, itemsizes, gpu):
    tiling = tile_row(
        class_count, itemsizes, RowKernelBackend(gpu, None).get_kernel_config(), len(itemsizes) == 2
    )
    class_bytes = itemsizes[0] + 4 if tiling.caches_term else sum(itemsizes)
    assert tiling.block_cache_size * class_bytes <= launch.get_cache_bytes(gpu.shared_memory_bytes, 1)
    assert tiling.min_whole_vector_count >= launch.WARPGROUP_SIZE
    assert tiling.block_count == 1 or gpu.compute_capability >= 9
    if gpu == GpuSpec() and class_count * sum(itemsizes) < 1.7 * 2**20:
        assert tiling.segment_count == 1


def test_a_token_loss_of_a_capped_entropy_is_rejected():
    with pytest.raises(ValueError, match="token_loss with a softcap"):
        compute_policy_loss(np.zeros((4, 300)), np.arange(4), softcap=5.0, implementation="mosaic")


@pytest.mark.extended
def test_a_float32_gradient_is_not_rounded_to_the_other_inputs_dtype(use_row_kernel):
    x, z = np.random.default_rng(0).normal(size=(2, 1, 256)).astype(np.float32)
    actual, expected = (
        jax.jit(jax.grad(functools.partial(jaxloss.kl_divergence, implementation=name), 1))(
            jnp.asarray(x, jnp.bfloat16), z
        )
        for name in ("mosaic", "xla")
    )
    assert_close(actual, expected, atol=1e-8)
