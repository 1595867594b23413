"""The XLA backends at the sizes where they change strategy."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import export
from platforms import emulate_platform, isolate_trace_cache
from reference import assert_close, to_float64

import jaxloss
from jaxloss import softmax_cross_entropy as ce
from jaxloss._jax import compat

pytestmark = pytest.mark.extended
SHAPES = [(5, 7), (700, 10), (33, 301), (3, 13, 30_011)]
OPTIONS = [{}, {"label_smoothing": 0.2}, {"label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 30.0}]


def make_data(shape, dtype=jnp.float32, logit_scale=2.0, seed=0):
    rng = np.random.default_rng(seed)
    return jnp.asarray(rng.normal(size=shape) * logit_scale, dtype), rng.integers(0, shape[-1], shape[:-1])


def assert_matches_reference(logits, targets, **options):
    assert_close(
        ce(logits, targets, reduction="none", **options),
        reference.softmax_cross_entropy(to_float64(logits), targets, **options),
        atol=1e-12,
    )
    gradient = jax.grad(ce)(logits, targets, reduction="sum", **options)
    expected = reference.compute_cross_entropy_gradient(to_float64(logits), targets, **options)
    assert_close(gradient, expected, rtol=max(1e-4, float(jnp.finfo(logits.dtype).eps)), atol=1e-7)


@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "smoothing", "all"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_labels_with_and_without_overflow(shape, dtype, options):
    assert_matches_reference(*make_data(shape, dtype), **options)
    assert_matches_reference(*make_data(shape, dtype, logit_scale=40), **options)
    logits, labels = make_data(shape, dtype)
    assert_matches_reference(logits.at[..., 1].set(-jnp.inf), np.where(labels == 1, 0, labels), **options)


@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "smoothing", "all"])
@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_distributions(shape, options):
    logits, labels = make_data(shape)
    assert_matches_reference(logits, np.asarray(jax.nn.softmax(make_data(shape, seed=1)[0])), **options)
    assert_matches_reference(
        logits.at[..., 1].set(-jnp.inf),
        jax.nn.one_hot(np.where(labels == 1, 0, labels), shape[-1]),
        **options,
    )


@pytest.mark.parametrize("row_count", [211, 210], ids=["prime", "composite"])
@pytest.mark.parametrize("class_count", [23, 101])
def test_short_rows_with_a_remainder(row_count, class_count):
    logits, labels = make_data((row_count, class_count))
    logits = logits.at[row_count // 2].multiply(40).at[-1, labels[-1]].add(30)
    assert_matches_reference(logits, labels, label_smoothing=0.2)
    assert_matches_reference(logits, jax.nn.one_hot(labels, class_count))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((7, 431, 701), -1), ((1, 70, 3, 20011), 1), ((70, 1, 31013), 0), ((1, 2**20 + 9), -1)],
    ids=str,
)
def test_blocked_values_with_an_extreme_row_in_the_last_block(shape, axis):
    classes_last_shape = (*np.delete(shape, axis), shape[axis])
    (logits, labels), teacher = make_data(classes_last_shape), make_data(classes_last_shape, seed=1)[0]
    logits = logits.reshape(-1, classes_last_shape[-1]).at[-1].multiply(40).reshape(classes_last_shape)
    log_p, log_q = (scipy.special.log_softmax(to_float64(array), -1) for array in (logits, teacher))
    logits, teacher = (jnp.moveaxis(array, -1, axis) for array in (logits, teacher))
    for loss, arguments, expected in [
        (ce, [labels], -np.take_along_axis(log_p, labels[..., None], -1)[..., 0]),
        (jaxloss.kl_divergence, [teacher], (np.exp(log_q) * (log_q - log_p)).sum(-1)),
        (jaxloss.softmax_entropy, [], -(np.exp(log_p) * log_p).sum(-1)),
    ]:
        assert_close(loss(logits, *arguments, axis=axis, reduction="none"), expected, atol=1e-12)


def test_very_many_short_rows():
    logits, labels = make_data((2**21 // 13 + 2, 13))
    assert_matches_reference(logits, labels, label_smoothing=0.2)
    assert_matches_reference(logits, np.asarray(jax.nn.softmax(make_data(logits.shape, seed=1)[0])))


@pytest.mark.parametrize("class_count", [5, 13, 301])
def test_tied_non_target_maxima_share_the_hinge_gradient(class_count):
    scores, labels = make_data((999, class_count))
    scores, one_hot = np.round(scores), np.eye(class_count)[labels]
    non_target_scores = np.where(one_hot, -np.inf, scores)
    ties = non_target_scores == non_target_scores.max(-1, keepdims=True)
    violates_margin = (one_hot * scores).sum(-1) - non_target_scores.max(-1) < 1
    expected = violates_margin[:, None] * (ties / ties.sum(-1, keepdims=True) - one_hot)
    assert_close(jax.grad(jaxloss.hinge)(scores, labels, reduction="sum"), expected)


@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_extreme_rows_in_a_large_batch(platform, shape):
    if platform == "cuda" and jax.default_backend() == "cpu":
        shape = (*shape[:-1], min(shape[-1], 301))  # A GPU sums a row as a tree, a CPU sequentially.
    logits, labels = (np.array(array) for array in make_data(shape))
    rows, row_labels = logits.reshape(-1, shape[-1]), labels.reshape(-1)
    rows[-3:], row_labels[-3:] = 0, 0
    rows[-1, 0], rows[-2], rows[-3, 0] = 40, 1e8, np.inf
    tiny_loss = (shape[-1] - 1) * np.exp(-40)
    for targets in (labels, jax.nn.one_hot(labels, shape[-1])):
        assert_close(ce(logits, targets, reduction="none").ravel()[-3:], [0, np.log(shape[-1]), tiny_loss])
        gradient = jax.grad(ce)(logits, targets, reduction="sum").reshape(rows.shape)
        assert_close(gradient[-3:, 0], [0, 1 / shape[-1] - 1, -tiny_loss])


@pytest.mark.parametrize("axis", [0, 1, -2])
@pytest.mark.parametrize("shape", [(3, 4, 5), (9, 5000, 27), (7, 11, 131)], ids=str)
def test_any_class_axis(shape, axis):
    logits, labels = make_data(shape)
    soft_targets, mask = jax.nn.softmax(make_data(shape, seed=1)[0]), labels % 3 > 0
    class_weights = np.arange(1, shape[-1] + 1)
    for loss, first, second in [
        (functools.partial(ce, label_smoothing=0.1, class_weights=class_weights), logits, labels),
        (functools.partial(ce, class_weights=class_weights), logits, soft_targets),
        (jaxloss.cross_entropy, soft_targets, labels),
        (jaxloss.kl_divergence, logits, soft_targets),
    ]:
        value, gradient = jax.value_and_grad(loss)(first, second, where=mask)
        transposed = (
            jnp.moveaxis(array, -1, axis) if array.ndim == 3 else array for array in (first, second)
        )
        transposed_value, transposed_gradient = jax.value_and_grad(loss)(*transposed, where=mask, axis=axis)
        assert_close(transposed_value, value)
        assert_close(
            jnp.moveaxis(transposed_gradient, axis, -1), gradient, rtol=1e-4, atol=1e-6 / labels.size
        )


@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "smoothing", "all"])
def test_extreme_rows_with_a_long_leading_class_axis(platform, options):
    logits, labels = (np.array(array) for array in make_data((70, 67)))
    labels[:5] = 0
    logits[0, 0], logits[1, 1], logits[2, 0], logits[3, 0], logits[4] = 40, -np.inf, np.inf, -np.inf, 1e8
    one_hot = np.float32(np.eye(67)[labels])
    soft_targets = np.where(
        np.arange(70)[:, None] < 5, one_hot, jax.nn.softmax(make_data(one_hot.shape, seed=1)[0])
    )
    soft_targets[5, 0] = -0.01
    loss_with_options = functools.partial(ce, **options)
    for loss, *others in [
        (loss_with_options, labels),
        (loss_with_options, soft_targets),
        (jaxloss.softmax_entropy,),
    ]:

        def compute_losses_and_gradient(axis, first, *rest, loss=loss):
            losses, pullback = jax.vjp(lambda x: loss(x, *rest, axis=axis, reduction="none"), first)
            return losses, jnp.moveaxis(pullback(jnp.ones_like(losses))[0], axis, -1)

        classes_first = jax.jit(compute_losses_and_gradient, static_argnums=0)(
            0, logits.T, *(array.T for array in others)
        )
        classes_last = jax.jit(compute_losses_and_gradient, static_argnums=0)(-1, logits, *others)
        np.testing.assert_allclose(classes_first[0], classes_last[0], rtol=2e-5)
        np.testing.assert_allclose(classes_first[1], classes_last[1], rtol=2e-4, atol=1e-7)


@settings(max_examples=10)
@given(st.integers(0, 2**16), st.floats(0.01, 60))
def test_any_scale_of_logits(seed, logit_scale):
    assert_matches_reference(*make_data((33, 301), logit_scale=logit_scale, seed=seed))


@pytest.mark.parametrize("class_count", [7, 40, 1300])
def test_extreme_rows_in_a_batch_match_single_rows(platform, class_count):
    """A single row uses no fast path, so it gives the expected result."""
    logits, labels = (np.array(array) for array in make_data((600, class_count)))
    logits[:9], labels[:9] = np.float32(np.arange(class_count) % 3), 1
    for row, (column, value) in enumerate(
        [(1, np.inf), (0, np.inf), (1, -np.inf), (0, -np.inf), (2, np.nan), (1, 30), (0, 200)]
    ):
        logits[row, column] = value
    logits[7] = -np.inf
    one_hot, nearby_logits = (
        np.float32(np.eye(class_count)[labels]),
        logits + np.float32(1e-3) * (np.arange(class_count) % 2 == 0),
    )
    for loss, second in [
        (ce, labels),
        (functools.partial(ce, label_smoothing=0.1, softcap=20.0), labels),
        (ce, one_hot),
        (functools.partial(ce, softcap=50.0), one_hot),
        (functools.partial(ce, label_smoothing=0.1), one_hot),
        (jaxloss.hinge, labels),
        (functools.partial(ce, temperature=0.7), one_hot),
        (jaxloss.kl_divergence, np.float32(nearby_logits)),
        (jaxloss.js_divergence, np.float32(nearby_logits)),
    ]:

        @jax.jit
        def compute_losses_and_gradient(first, second, loss=loss):
            losses, pullback = jax.vjp(lambda x: loss(x, second, reduction="none"), first)
            return losses, pullback(jnp.ones_like(losses))[0]

        batched = [np.asarray(arrays)[:9] for arrays in compute_losses_and_gradient(logits, second)]
        with emulate_platform("tpu"):
            unbatched = [
                np.concatenate(arrays)
                for arrays in zip(
                    *(compute_losses_and_gradient(logits[i : i + 1], second[i : i + 1]) for i in range(9)),
                    strict=True,
                )
            ]
        np.testing.assert_allclose(batched[0], unbatched[0], rtol=2e-5)
        assert np.isnan(unbatched[0][7])
        is_defined = ~np.isnan(unbatched[0])
        np.testing.assert_allclose(batched[1][is_defined], unbatched[1][is_defined], rtol=2e-4, atol=1e-30)


@pytest.mark.parametrize("class_count", [40, 5000])
def test_nan_in_a_large_array_propagates(class_count):
    logits, labels = make_data((120, class_count))
    soft_targets = jax.nn.softmax(logits)
    logits, labels = logits.at[0, 3].set(jnp.nan), np.where(np.arange(120) == 1, -1, 0)
    for loss, second, nan_row_count in [
        (ce, labels, 2),
        (jaxloss.hinge, labels, 2),
        (jaxloss.zero_one, labels, 2),
        (ce, soft_targets, 1),
        (jaxloss.kl_divergence, soft_targets, 1),
    ]:
        losses = jax.jit(functools.partial(loss, reduction="none"))(logits, second)
        np.testing.assert_array_equal(np.isnan(losses), np.arange(120) < nan_row_count)


@pytest.mark.parametrize("invalid_value", [-0.01, np.nan, 0.5])
@pytest.mark.parametrize("class_count", [12, 301])
def test_an_invalid_distribution_in_a_large_batch_is_nan_unless_it_is_masked(class_count, invalid_value):
    logits, labels = make_data((400, class_count))
    targets = np.float32(np.eye(class_count)[np.maximum(labels, 1)])
    targets[:2, 0] = invalid_value
    gradient = jax.jit(jax.grad(ce))(logits, targets, where=np.arange(400) != 1)
    assert np.isnan(gradient[0]).all()
    assert (gradient[1] == 0).all()
    assert np.isfinite(gradient[2:]).all()


@pytest.mark.parametrize("thread_count", [3, 4096])
def test_any_number_of_threads_gives_the_same_results(thread_count):
    logits, labels = make_data((7, 601, 3))
    soft_targets = jax.nn.softmax(make_data(logits.shape, seed=1)[0])
    keywords = {"where": labels[:1] > 0, "weights": 1.0 + labels[:, :1]}

    def compute_results(thread_count):
        with (
            isolate_trace_cache(10 + thread_count),
            mock.patch.object(compat, "get_cpu_thread_count", return_value=thread_count),
        ):
            return [
                jax.value_and_grad(loss)(logits, second, **keywords)
                for loss, second in [(ce, labels), (ce, soft_targets), (jaxloss.kl_divergence, soft_targets)]
            ]

    for actual, expected in zip(
        *map(jax.tree.leaves, (compute_results(thread_count), compute_results(1))), strict=True
    ):
        assert_close(actual, expected, atol=1e-10)


def test_aux():
    logits, labels = make_data((6, 9))
    mask = np.arange(6) > 0
    loss, aux = ce(logits, labels, where=mask, weights=2, softcap=3.0, return_aux=True)
    capped = 3 * jnp.tanh(logits / 3)
    assert_close(loss, ce(capped, labels, where=mask))
    assert_close(aux.logsumexp, mask * jax.nn.logsumexp(capped, -1))
    assert_close(aux.predictions, np.where(mask, logits.argmax(-1), -1))
    assert aux.total_weight == 10
    gradient = jax.grad(lambda x: ce(x, labels, return_aux=True)[1].logsumexp.sum())(logits)
    assert_close(gradient, jax.nn.softmax(logits))


def test_vmap_over_an_option():
    logits, labels = make_data((33, 301))
    smoothing_values = jnp.array([0, 0.3, 1])
    losses = jax.vmap(lambda smoothing: ce(logits, labels, label_smoothing=smoothing))(smoothing_values)
    assert_close(
        losses,
        [
            reference.softmax_cross_entropy(to_float64(logits), labels, e).mean()
            for e in to_float64(smoothing_values)
        ],
    )


def test_export_with_a_symbolic_batch():
    rows = export.symbolic_shape("rows")[0]
    specs = jax.ShapeDtypeStruct((rows, 7), jnp.float32), jax.ShapeDtypeStruct((rows,), jnp.int32)
    logits, labels = make_data((5, 7))
    assert_close(export.export(jax.jit(ce))(*specs).call(logits, labels), ce(logits, labels))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the optimized HLO for a GPU has its own tests")
def test_half_precision_needs_no_large_temporary():
    specs = jax.ShapeDtypeStruct((512, 32000), jnp.bfloat16), jax.ShapeDtypeStruct((512,), jnp.int32)
    memory = jax.jit(jax.value_and_grad(ce)).lower(*specs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.05 * 2 * 512 * 32000


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the optimized HLO for a GPU has its own tests")
def test_a_batch_of_sequences_needs_no_large_temporary():
    specs = jax.ShapeDtypeStruct((8, 128, 4000), jnp.float32), jax.ShapeDtypeStruct((8, 128), jnp.int32)
    memory = jax.jit(jax.value_and_grad(ce)).lower(*specs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.1 * 4 * 8 * 128 * 4000
