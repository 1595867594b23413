"""Behavior specific to fused linear losses. The conformance suite runs on them too."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import export
from platforms import emulate_platform
from reference import assert_close, to_float64

from jaxloss import (
    linear_cross_entropy,
    linear_js_divergence,
    linear_kl_divergence,
    linear_token_loss,
    softmax_cross_entropy,
)
from jaxloss._linear import matmuls

pytestmark = pytest.mark.usefixtures("unoptimized")
requires_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="inspects the optimized HLO for a CPU"
)


def make_data(token_shape=(3, 7), feature_count=6, class_count=11, dtype=jnp.float32, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (*token_shape, feature_count), (feature_count, class_count), (class_count,)
    operands = tuple(jnp.asarray(rng.normal(size=shape) * feature_count**-0.25, dtype) for shape in shapes)
    return operands, rng.integers(0, class_count, token_shape)


def compute_fused_loss(operands, labels, **keywords):
    return linear_cross_entropy(operands[0], operands[1], labels, bias=operands[2], **keywords)


def compute_unfused_loss(operands, labels, chunk_size=None, **keywords):
    return softmax_cross_entropy(operands[0] @ operands[1] + operands[2], labels, **keywords)


def assert_trees_close(actual, expected, tolerance=1e-5):
    jax.tree.map(
        lambda a, b: assert_close(a, b, tolerance, tolerance * abs(to_float64(b)).max()), actual, expected
    )


def compute_expected(operands, labels, scale, **options):
    hidden, kernel, bias = map(to_float64, operands)
    logits = hidden @ kernel + bias
    dlogits = reference.compute_cross_entropy_gradient(logits, labels, **options) * scale[:, None]
    loss = reference.softmax_cross_entropy(logits, labels, **options) @ scale
    return loss, (dlogits @ kernel.T, hidden.T @ dlogits, dlogits.sum(0))


@settings(max_examples=15)
@given(st.integers(0, 2**16), st.integers(0, 300))
def test_any_number_of_unmasked_tokens(seed, unmasked_count):
    operands, labels = make_data((300,), class_count=40, seed=seed)
    mask = np.random.default_rng(seed).permutation(300) < unmasked_count
    actual = jax.value_and_grad(compute_fused_loss)(
        operands, np.where(mask, labels, -100), where=mask, chunk_size=128
    )
    assert_trees_close(actual, compute_expected(operands, labels, mask / max(unmasked_count, 1)))


@pytest.mark.parametrize(("token_count", "chunk_size"), [(1, None), (601, None), (13, 1), (13, 4), (13, 999)])
@pytest.mark.extended
def test_any_token_count_and_chunk_size(token_count, chunk_size):
    operands, labels = make_data((token_count,), class_count=9001)
    actual = jax.value_and_grad(compute_fused_loss)(operands, labels, chunk_size=chunk_size, reduction="sum")
    assert_trees_close(actual, compute_expected(operands, labels, np.ones(token_count)))


@pytest.mark.parametrize("tied", [False, True])
def test_a_kernel_of_many_features_is_summed_in_blocks(tied):
    (hidden, kernel, bias), labels = make_data((13,), feature_count=515)

    def compute_loss(operands):
        return compute_fused_loss(
            (operands[0], operands[1].T if tied else operands[1], operands[2]),
            labels,
            chunk_size=4,
            reduction="sum",
        )

    value, gradients = jax.jit(jax.value_and_grad(compute_loss))((hidden, kernel.T if tied else kernel, bias))
    actual = value, (gradients[0], gradients[1].T if tied else gradients[1], gradients[2])
    assert_trees_close(actual, compute_expected((hidden, kernel, bias), labels, np.ones(13)))


OPTIONS = {
    "label_smoothing": 0.1,
    "z_loss": 0.01,
    "softcap": 2.0,
    "class_weights": np.arange(11.0),
    "where": np.arange(21).reshape(3, 7) % 4 > 0,
    "weights": np.arange(3.0)[:, None],
}


@pytest.mark.parametrize(
    ("names", "reduction"),
    [
        *itertools.product([(), tuple(OPTIONS)], ["mean", "none"]),
        *zip(itertools.combinations(OPTIONS, 5), itertools.cycle(["mean", "none"])),
    ],
)
@pytest.mark.extended
def test_options_and_aux_match_the_unfused_loss(names, reduction):
    (hidden, kernel, bias), labels = make_data()
    operands, labels = (hidden, kernel, bias.at[10].set(-jnp.inf)), labels % 10
    keywords = {name: OPTIONS[name] for name in names} | {"reduction": reduction, "return_aux": True}

    def differentiate(loss):
        def compute_objective(operands):
            value, aux = loss(operands, labels, chunk_size=8, **keywords)
            return jnp.sin(value).sum() + jnp.cos(aux.logsumexp).sum(), (value, aux)

        return jax.jit(jax.grad(compute_objective, has_aux=True))(operands)

    assert_trees_close(differentiate(compute_fused_loss), differentiate(compute_unfused_loss))


@pytest.mark.parametrize("keywords", [{}, {"reduction": "none"}, {"return_aux": True}], ids=str)
@pytest.mark.extended
def test_forward_mode_hessians_and_vmap(keywords):
    operands, labels = make_data((5,), 2, 3)

    def differentiate(loss):
        def compute_objective(operands):
            results = loss(operands, labels, where=labels != 1, chunk_size=2, **keywords)
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)[:2])

        stacked_operands = jax.tree.map(lambda leaf: jnp.stack([leaf, 2 * leaf]), operands)
        return (
            jax.jacfwd(compute_objective)(operands),
            jax.hessian(compute_objective)(operands),
            jax.jacrev(jax.jacrev(compute_objective))(operands),
            jax.vmap(jax.grad(compute_objective))(stacked_operands),
            jax.vmap(lambda hidden: jax.grad(compute_objective)((hidden, *operands[1:])))(
                stacked_operands[0]
            ),
            jax.grad(lambda stacked_operands: jax.vmap(compute_objective)(stacked_operands).sum())(
                stacked_operands
            ),
        )

    assert_trees_close(
        jax.jit(lambda: differentiate(compute_fused_loss))(),
        jax.jit(lambda: differentiate(compute_unfused_loss))(),
        1e-4,
    )


def test_forward_mode_matches_a_known_value():
    kernel = jnp.array([[1.0, 0, 1], [0, 1, 1]])
    _, tangent = jax.jvp(
        lambda h: linear_cross_entropy(h, kernel, 0), (jnp.array([1.0, 2]),), (jnp.array([1.0, 0]),)
    )
    assert_close(tangent, -0.244728)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_masked_nan_token_does_not_propagate_to_the_kernel_gradient(reduction):
    operands, labels = make_data((9,))
    mask = np.arange(9) != 4
    nan_operands = (operands[0].at[4].set(jnp.nan), *operands[1:])
    gradients = jax.grad(
        lambda operands: compute_fused_loss(operands, labels, where=mask, reduction=reduction).sum()
    )(nan_operands)
    assert_trees_close(gradients, compute_expected(operands, labels, 1.0 * mask)[1])


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_bfloat16_accumulates_in_float32(reduction):
    operands, labels = make_data((2048,), dtype=jnp.bfloat16)
    actual = jax.value_and_grad(
        lambda operands: compute_fused_loss(operands, labels, chunk_size=2, reduction=reduction).sum()
    )(operands)
    expected = compute_expected(operands, labels, np.ones(2048))
    assert [leaf.dtype for leaf in actual[1]] == [jnp.bfloat16] * 3
    assert_close(actual[0], expected[0])
    assert_trees_close(actual[1], expected[1], 2**-8)


def test_float16_with_loss_scaling():
    operands, labels = make_data((64,), dtype=jnp.float16)
    gradients = jax.grad(
        lambda operands: 2.0**26 * compute_fused_loss(operands, labels, weights=2.0**-26, reduction="sum")
    )(operands)
    assert_trees_close(gradients, compute_expected(operands, labels, np.ones(64))[1], 2**-10)


@pytest.mark.extended
def test_chunks_on_the_label_kernel_match_the_default(mosaic):
    operands, labels = make_data((7,), class_count=1001)
    differentiate = functools.partial(
        jax.value_and_grad(compute_fused_loss),
        operands,
        labels,
        where=labels % 4 > 0,
        label_smoothing=0.1,
        chunk_size=4,
    )
    assert_trees_close(differentiate(implementation="mosaic"), differentiate())


@pytest.mark.parametrize(
    ("token_count", "chunk_size", "unmasked_count"),
    [(13, None, None), (13, 4, None), (13, None, 0), (300, None, 256), (300, None, 257)],
)
def test_the_loops_of_a_gpu(token_count, chunk_size, unmasked_count):
    operands, labels = make_data((token_count,))
    mask = (
        None if unmasked_count is None else np.random.default_rng(0).permutation(token_count) < unmasked_count
    )
    with emulate_platform("cuda"):
        actual = jax.value_and_grad(compute_fused_loss)(
            operands, labels, where=mask, chunk_size=chunk_size, reduction="sum"
        )
    assert_trees_close(
        actual, compute_expected(operands, labels, np.ones(token_count) if mask is None else 1.0 * mask)
    )


@requires_cpu
@pytest.mark.parametrize(
    ("platform", "token_count", "chunk_size", "expected"),
    [("cpu", 1001, 128, [128, 32]), ("cuda", 1001, None, [256])],
)
def test_matmuls_skip_masked_tokens(monkeypatch, platform, token_count, chunk_size, expected):
    row_counts, compute_logits = [], matmuls.compute_logits

    def record_row_count(config, operands):
        jax.debug.callback(lambda: row_counts.append(len(operands.hidden)))
        return compute_logits(config, operands)

    monkeypatch.setattr(matmuls, "compute_logits", record_row_count)
    operands, labels = make_data((token_count,))
    mask = np.arange(token_count) % 7 == 0
    with emulate_platform(platform):
        jax.block_until_ready(
            jax.grad(compute_fused_loss)(operands, labels, where=mask, chunk_size=chunk_size)
        )
    jax.effects_barrier()
    assert row_counts == expected


def test_a_new_mask_does_not_recompile(compilations):
    operands, labels = make_data()
    compute_fused_loss(operands, labels, where=labels > 2)
    compilations.clear()
    compute_fused_loss(operands, labels, where=labels > 9)
    assert not compilations
    compute_fused_loss(operands, labels, where=labels[:1] > 9)
    assert compilations


def compile_large(function, token_count=4096, feature_count=128, class_count=32000, tied=False):
    shapes = (
        (token_count, feature_count),
        (class_count, feature_count) if tied else (feature_count, class_count),
    )
    specs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return jax.jit(function).lower(*specs, jax.ShapeDtypeStruct((token_count,), jnp.int32)).compile()


def compute_per_token_loss(hidden, kernel, labels):
    return jnp.sin(linear_cross_entropy(hidden, kernel, labels, reduction="none")).sum()


compute_loss_with_aux = functools.partial(linear_cross_entropy, return_aux=True)


def compute_loss_with_entropy_bonus(hidden, kernel, labels):
    return linear_token_loss(lambda token: jnp.exp(token.log_prob) - token.entropy, hidden, kernel, labels)


def make_distillation_loss(loss):
    def compute_loss_with_frozen_teacher(hidden, kernel, _):
        return loss(hidden, kernel, *jax.lax.stop_gradient((hidden[:, :96], kernel[:96])))

    return compute_loss_with_frozen_teacher


@requires_cpu
@pytest.mark.parametrize(
    ("function", "matmul_count"),
    [
        (linear_cross_entropy, 1),
        (jax.value_and_grad(linear_cross_entropy), 2),
        (jax.value_and_grad(linear_cross_entropy, (0, 1)), 3),
        (jax.value_and_grad(compute_loss_with_aux, (0, 1), has_aux=True), 3),
        (jax.value_and_grad(compute_per_token_loss), 2),
        (jax.value_and_grad(compute_per_token_loss, (0, 1)), 4),
        (jax.value_and_grad(compute_loss_with_entropy_bonus, (0, 1)), 3),
        (jax.value_and_grad(make_distillation_loss(linear_kl_divergence), (0, 1)), 4),
        (jax.value_and_grad(make_distillation_loss(linear_js_divergence), (0, 1)), 4),
    ],
)
@pytest.mark.extended
def test_matmul_count_and_temporary_memory(function, matmul_count):
    program = compile_large(function)
    assert len(re.findall(r" dot\(", program.as_text())) == matmul_count
    # JAX 0.11 materializes each quotient of the JS divergence for a chunk.
    max_fraction_of_logits = 0.25 if jax.__version_info__ >= (0, 12) else 0.6
    assert program.memory_analysis().temp_size_in_bytes < 4096 * 32000 * 4 * max_fraction_of_logits


def compute_vmapped_loss(hidden, kernel, labels):
    pairs = hidden.reshape(16, 256, -1), labels.reshape(16, 256)
    return jax.vmap(lambda hidden, labels: compute_per_token_loss(hidden, kernel, labels))(*pairs).sum()


def compute_logsumexp_loss(hidden, kernel, labels):
    return jnp.sin(compute_loss_with_aux(hidden, kernel, labels)[1].logsumexp).sum()


def make_gradient_penalty_step(loss):
    return jax.grad(lambda *arrays: (jax.grad(loss)(*arrays) ** 2).sum(), (0, 1))


@requires_cpu
@pytest.mark.parametrize(
    "function",
    [
        jax.grad(compute_vmapped_loss, (0, 1)),
        make_gradient_penalty_step(compute_per_token_loss),
        make_gradient_penalty_step(compute_logsumexp_loss),
        make_gradient_penalty_step(compute_vmapped_loss),
        lambda hidden, *rest: jax.jvp(
            lambda hidden: compute_vmapped_loss(hidden, *rest), (hidden,), (hidden,)
        ),
    ],
    ids=["grad of vmap", "grad of grad", "grad of grad through aux", "grad of grad of vmap", "jvp of vmap"],
)
@pytest.mark.extended
def test_composed_transforms_stay_chunked(function):
    assert compile_large(function).memory_analysis().temp_size_in_bytes < 4096 * 32000 * 4


@pytest.mark.extended
def test_export_with_a_symbolic_token_count():
    (hidden, kernel, bias), labels = make_data((300,))
    token_count = export.symbolic_shape("tokens")[0]
    specs = (
        jax.ShapeDtypeStruct((token_count, 6), jnp.float32),
        jax.ShapeDtypeStruct((token_count,), jnp.int32),
    )

    def step(hidden, labels):
        return [
            jax.value_and_grad(lambda operands: compute_fused_loss(operands, labels, **keywords).sum())(  # noqa: B023
                (hidden, kernel, bias)
            )
            for keywords in ({}, {"where": labels > 2, "reduction": "none", "chunk_size": 128})
        ]

    exported = export.export(jax.jit(step))(*specs)
    assert_trees_close(exported.call(hidden, labels), jax.jit(step)(hidden, labels))


@requires_cpu
@pytest.mark.parametrize(
    "loss",
    [linear_cross_entropy, compute_loss_with_entropy_bonus, make_distillation_loss(linear_js_divergence)],
)
@pytest.mark.extended
def test_temporaries_grow_only_by_arrays_like_hidden(loss):
    function = jax.value_and_grad(loss, (0, 1))
    small_batch_bytes, large_batch_bytes = (
        compile_large(function, token_count).memory_analysis().temp_size_in_bytes
        for token_count in (4096, 40960)
    )
    assert large_batch_bytes - small_batch_bytes < 2 * 40960 * 128 * 4


@requires_cpu
@pytest.mark.extended
def test_tied_embeddings_are_not_copied():
    def compute_tied_loss(hidden, embedding, labels):
        return linear_cross_entropy(hidden, embedding.T, labels)

    for transform in (lambda f: f, jax.grad, functools.partial(jax.grad, argnums=(0, 1))):
        programs = (
            compile_large(transform(f), feature_count=1024, tied=f is compute_tied_loss)
            for f in (compute_tied_loss, linear_cross_entropy)
        )
        tied_bytes, untied_bytes = (program.memory_analysis().temp_size_in_bytes for program in programs)
        assert tied_bytes < untied_bytes + 1024 * 32000
    (hidden, kernel, _), labels = make_data()
    expected = jax.grad(linear_cross_entropy, 1)(hidden, kernel, labels).T
    assert_trees_close(jax.jit(jax.grad(compute_tied_loss, 1))(hidden, kernel.T, labels), expected)


def test_malformed_arguments():
    (hidden, kernel, bias), labels = make_data()
    with pytest.raises(ValueError, match=r"embedding\.T"):
        linear_cross_entropy(hidden, kernel.T, labels)
    with pytest.raises(ValueError, match="bias has shape"):
        linear_cross_entropy(hidden, kernel, labels, bias=bias[1:])
    with pytest.raises(ValueError, match="chunk_size must be"):
        linear_cross_entropy(hidden, kernel, labels, chunk_size=0)
    with pytest.raises(ValueError, match="implementation must be"):
        linear_cross_entropy(hidden, kernel, labels, implementation="triton")
