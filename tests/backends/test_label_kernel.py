"""Behavior specific to the label kernel. The conformance suite runs on it too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_close, to_float64

import jaxloss
from jaxloss._api import row_loss
from jaxloss._backends.mosaic_gpu.labels.backend import LabelKernelBackend
from jaxloss._backends.mosaic_gpu.labels.tiling import KernelConfig
from jaxloss._backends.tuning import GpuSpec, get_default_gpu

pytestmark = pytest.mark.usefixtures("unoptimized")
compute_mosaic_loss = functools.partial(jaxloss.softmax_cross_entropy, implementation="mosaic")
ALL_OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 5.0}


def make_data(row_count, class_count, dtype):
    """Labels at both ends of a row, where the narrow tiles are, and in between."""
    rng = np.random.default_rng(class_count)
    labels = np.resize([0, class_count - 1, class_count // 2, 3, class_count - 9, 130], row_count)
    return jnp.asarray(rng.normal(size=(row_count, class_count)) * 2, dtype), labels


def assert_matches_reference(logits, labels, **options):
    expected = reference.softmax_cross_entropy(to_float64(logits), labels, **options)
    assert_close(compute_mosaic_loss(logits, labels, reduction="none", **options), expected)
    loss, gradient = jax.value_and_grad(compute_mosaic_loss)(logits, labels, reduction="sum", **options)
    assert_close(loss, expected.sum())
    expected = reference.compute_cross_entropy_gradient(to_float64(logits), labels, **options)
    rtol = max(2e-5, float(jnp.finfo(logits.dtype).eps))
    assert_close(gradient, expected, rtol=rtol, atol=1e-7 if logits.dtype == jnp.float16 else 1e-10)


@pytest.mark.parametrize(
    ("row_count", "class_count", "dtype"),
    [
        (1, 1000, jnp.bfloat16),
        (9, 1031, jnp.bfloat16),
        (5, 1001, jnp.float32),
        (3, 4096, jnp.float16),
        (3, 50257, jnp.bfloat16),
        (1, 262144, jnp.bfloat16),
    ],
)
@pytest.mark.extended
def test_widths_and_dtypes(mosaic, row_count, class_count, dtype):
    assert_matches_reference(*make_data(row_count, class_count, dtype))


@pytest.mark.parametrize(
    "blocks", [(1, 1, 0), (3, 2, 13_000), (8, 3, 2**16), (2, 2, 9000, 3), (1, 3, 13_000, 8, True)]
)
@pytest.mark.extended
def test_any_block_sizes_with_every_option(mosaic, monkeypatch, blocks):
    if KernelConfig(*blocks).cluster_size > 1 and get_default_gpu().compute_capability < 9:
        pytest.skip("needs a newer GPU")
    monkeypatch.setattr(LabelKernelBackend, "get_kernel_config", lambda *_: KernelConfig(*blocks))
    jax.clear_caches()
    logits, labels = make_data(3, 17_003, jnp.bfloat16)
    assert_matches_reference(logits.at[:, 1::7].set(-jnp.inf), labels, **ALL_OPTIONS)
    jax.clear_caches()


@pytest.mark.extended
def test_a_cluster_recomputes_overflowed_sums_and_skips_masked_rows(mosaic, monkeypatch):
    if get_default_gpu().compute_capability < 9:
        pytest.skip("needs a newer GPU")
    monkeypatch.setattr(LabelKernelBackend, "get_kernel_config", lambda *_: KernelConfig(1, 2, 9000, 3))
    logits, labels = make_data(4, 5701, jnp.float32)  # No other test has this shape.
    logits, mask = logits.at[0, 5000].set(200).at[1, 1500].set(60), np.array([True, True, False, True])
    step = jax.value_and_grad(compute_mosaic_loss)
    loss, gradient = step(logits.at[2].set(jnp.nan), labels, where=mask, reduction="sum")
    assert_close(loss, reference.softmax_cross_entropy(to_float64(logits), labels) @ mask)
    expected = mask[:, None] * reference.compute_cross_entropy_gradient(to_float64(logits), labels)
    assert_close(gradient, expected, rtol=2e-5, atol=1e-10)


@pytest.mark.extended
def test_sums_that_overflow_are_recomputed(mosaic):
    logits, labels = make_data(6, 3001, jnp.float32)
    logits = (
        logits.at[0, 3000].set(200).at[1, 0].set(60).at[2].add(1e8).at[3, 3].set(40).at[4, 7].set(-jnp.inf)
    )
    expected = np.logaddexp(0, np.log(np.exp(np.delete(to_float64(logits[3]), 3) - 40).sum()))
    assert_close(compute_mosaic_loss(logits[3], 3), expected)
    assert_matches_reference(logits, labels, label_smoothing=0.1)


@pytest.mark.extended
def test_infinite_logits(mosaic):
    logits = jnp.zeros((3, 1100)).at[:2, 5].set(jnp.inf).at[2, 5].set(-jnp.inf)
    labels = np.array([5, 6, 5])
    assert_close(compute_mosaic_loss(logits, labels, reduction="none"), [0, np.inf, np.inf])
    gradient = jax.grad(compute_mosaic_loss)(logits, labels, reduction="sum")
    assert_close(gradient[:, 5:7], [[0, 0], [1, -1], [-1, 1 / 1099]])


@pytest.mark.extended
def test_softcap_at_extreme_values(mosaic):
    """Softcap 30: saturated and infinite logits, and a recomputed sum. Softcap 1e6: a tiny loss."""
    logits, labels = make_data(4, 1100, jnp.float32)
    logits = logits.at[0, :5].set(jnp.array([450, -450, jnp.inf, -jnp.inf, 3e38]))
    logits = logits.at[1, labels[1]].set(-450).at[1, 0].set(450).at[3, labels[3]].set(60)
    step = jax.jit(
        jax.value_and_grad(lambda x, cap: compute_mosaic_loss(x, labels, softcap=cap, reduction="sum"))
    )
    for cap in (30.0, 1e6):
        inputs = logits if cap == 30 else logits.at[:2].set(logits[2])
        loss, gradient = step(inputs, cap)
        with np.errstate(over="ignore"):
            expected = reference.compute_cross_entropy_gradient(to_float64(inputs), labels, softcap=cap)
        # The reference cancels where the loss is tiny, so that label's gradient uses the other classes.
        exp_logits = np.exp(reference.transform_logits(to_float64(inputs[3]), cap))
        expected[3, 3] = -np.delete(exp_logits, 3).sum() / exp_logits.sum() / np.cosh(60 / cap) ** 2
        assert_close(loss, reference.softmax_cross_entropy(to_float64(inputs), labels, softcap=cap).sum())
        assert_close(gradient, expected, rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("exp2_ulps", [2, -2])
@pytest.mark.parametrize("reciprocal_ulps", [1, -1])
@pytest.mark.parametrize("division_ulps", [2, -2])
def test_error_bounds_at_the_maximum_instruction_error(
    monkeypatch, exp2_ulps, reciprocal_ulps, division_ulps
):
    """The bounds of docs/mosaic.md, with the largest error that the PTX manual allows each instruction."""
    from jaxloss._backends.mosaic_gpu import elementary, hardware

    def add_ulp_error(ulps, function):
        return lambda x: (function(to_float64(x)).astype(np.float32).view(np.int32) + ulps).view(np.float32)

    monkeypatch.setattr(hardware, "exp2", add_ulp_error(exp2_ulps, np.exp2))
    monkeypatch.setattr(hardware, "reciprocal", add_ulp_error(reciprocal_ulps, np.reciprocal))
    magnitudes = np.concatenate(
        [np.geomspace(1e-20, 1, 10_000), np.linspace(0.5, 1, 20_000), np.arange(1, 43, 1e-3)]
    )
    ratios = np.concatenate([magnitudes, -magnitudes])

    x = (2 * ratios).astype(np.float32)
    assert np.all(abs(elementary.exp(x) / np.exp(to_float64(x)) - 1) <= 3e-7 + 7.5e-8 * abs(x))
    for cap in np.float32([0.37, 5, 30, 1e6]):
        x = (ratios * cap).astype(np.float32)
        u = to_float64(x) / to_float64(cap)
        rate = add_ulp_error(division_ulps, np.asarray)(elementary.create_softcap(cap).rate)
        values, derivatives = map(to_float64, elementary.apply_softcap(x, elementary.Softcap(cap, rate)))
        assert_close(values, cap * np.tanh(u), rtol=1.2e-6)
        assert np.all(abs(derivatives * np.cosh(u) ** 2 - 1) <= 1e-6 + 8e-7 * abs(u))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreter deadlocks on a GPU")
@pytest.mark.extended
def test_the_race_check_detects_a_missing_barrier(race_check, monkeypatch):
    from jaxloss._backends.mosaic_gpu import hardware

    monkeypatch.setattr(hardware, "sync_barrier", lambda barrier: None)
    # No other test has this shape, so none shares the broken program.
    logits, labels = make_data(1, 4608, jnp.float32)
    with pytest.raises(AssertionError, match="the kernel has a race"), race_check():
        compute_mosaic_loss(logits, labels).block_until_ready()


@pytest.mark.extended
def test_class_weights_and_aux_match_xla(mosaic):
    logits, labels = make_data(4, 1100, jnp.float32)
    keywords = {"class_weights": np.arange(1100) % 5 + 1, "where": [1, 1, 0, 1], "return_aux": True}

    def differentiate(implementation):
        def compute_objective(logits):
            loss, aux = jaxloss.softmax_cross_entropy(
                logits, labels, implementation=implementation, **keywords
            )
            return 3 * loss + aux.logsumexp.sum(), aux

        return jax.value_and_grad(compute_objective, has_aux=True)(logits)

    jax.tree.map(assert_close, differentiate("mosaic"), differentiate("xla"))


@pytest.mark.parametrize("factor", [1, 0.3])
@pytest.mark.extended
def test_a_scaled_loss_rounds_its_gradient_once(mosaic, factor):
    logits, labels = make_data(3, 1000, jnp.bfloat16)

    def compute_loss(logits):
        total = compute_mosaic_loss(logits, labels, where=[True, False, True], reduction="sum")
        return total if factor == 1 else factor * total

    value, gradient = jax.jit(jax.value_and_grad(compute_loss))(logits)
    scale = factor * np.array([1, 0, 1])
    assert_close(value, reference.softmax_cross_entropy(to_float64(logits), labels) @ scale)
    assert_close(
        gradient,
        scale[:, None] * reference.compute_cross_entropy_gradient(to_float64(logits), labels),
        2**-8 + 1e-5,
    )


@pytest.mark.extended
def test_float16_with_loss_scaling(mosaic):
    logits, labels = make_data(2, 2000, jnp.float16)
    gradient = jax.grad(
        lambda x: 2.0**24 * compute_mosaic_loss(x, labels, weights=2.0**-12, reduction="sum")
    )(logits)
    assert_close(
        gradient, 2**12 * reference.compute_cross_entropy_gradient(to_float64(logits), labels), 1e-3, 1e-7
    )


@pytest.mark.parametrize("shape", [(7, 1000), (4, 9, 50257), (20_000, 131072)])
@pytest.mark.extended
def test_the_kernel_lowers_for_cuda_under_every_transform(shape):
    loss = functools.partial(compute_mosaic_loss, **ALL_OPTIONS)
    specs = jax.ShapeDtypeStruct(shape, jnp.bfloat16), jax.ShapeDtypeStruct(shape[:-1], jnp.int32)
    for function in (loss, jax.vmap(jax.grad(jax.checkpoint(loss)))):
        assert "mosaic_gpu" in jax.jit(function).trace(*specs).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU with 24 GiB")
@pytest.mark.parametrize("class_count", [131072, 131071])
@pytest.mark.parametrize("implementation", ["xla", "mosaic"])
def test_rows_past_two_to_the_31_elements(request, implementation, class_count):
    if implementation == "mosaic":
        request.getfixturevalue("mosaic")
    logits = jnp.tile(jax.random.normal(jax.random.key(0), (100, class_count), jnp.bfloat16), (200, 1))
    labels = np.arange(20_000) * 6
    loss = functools.partial(jaxloss.softmax_cross_entropy, implementation=implementation)
    last_rows = to_float64(logits[-3:]), labels[-3:]
    assert_close(loss(logits, labels, reduction="none")[-3:], reference.softmax_cross_entropy(*last_rows))
    gradient = jax.jit(jax.grad(functools.partial(loss, reduction="sum")))(logits, labels)[-3:]
    assert_close(gradient, reference.compute_cross_entropy_gradient(*last_rows), rtol=2**-7)


@pytest.mark.parametrize(
    ("logits", "targets", "keywords", "reason"),
    [
        (np.zeros((2, 10)), [0, 1], {}, "256 classes or more"),
        (np.zeros((1000, 2)), [0, 1], {"axis": 0}, "last axis"),
        (jnp.zeros((2, 1000), jnp.float8_e4m3fn), [0, 1], {}, "not float8"),
    ],
)
def test_an_unsupported_input_raises(mosaic, logits, targets, keywords, reason):
    with pytest.raises(ValueError, match=reason):
        compute_mosaic_loss(logits, targets, **keywords)
    assert np.isfinite(jaxloss.softmax_cross_entropy(logits, targets, **keywords))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests the error on a CPU")
def test_the_error_on_a_cpu_names_the_required_gpu():
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        compute_mosaic_loss(np.zeros((2, 1000)), [0, 1])


def test_an_older_gpu_is_rejected(monkeypatch):
    monkeypatch.setattr(row_loss, "get_default_gpu", lambda: GpuSpec(7.5))
    with pytest.raises(ValueError, match=r"compute capability 8\.0 .* not 7\.5"):
        compute_mosaic_loss(np.zeros((3, 1000)), [0, 1, 2])
