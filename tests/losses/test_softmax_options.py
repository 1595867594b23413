"""The options that losses over a softmax share: temperature, top-k targets and `return_aux`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_close, to_float64
from scipy import special

import jaxloss as jl

INF = np.inf
rng = np.random.default_rng(0)


@pytest.mark.parametrize("form", ["labels", "soft", "top-k"])
def test_a_tiny_loss_avoids_cancellation_at_a_temperature(run_tiled, form):
    logits, temperature = np.float32([[17.3, 0.1, -0.7], [-80.1, -97.3, -99.0]]), np.float32(0.7)

    def compute_loss(logits, **keywords):
        zeros = jnp.zeros(len(logits), int)
        if form == "top-k":
            keywords["label_probabilities"] = jnp.tile(jnp.array([0.25, 0, 0.75]), (len(logits), 1))
        targets = {
            "labels": zeros,
            "soft": jax.nn.one_hot(zeros, 3),
            "top-k": zeros[:, None] + jnp.array([0, 2, 0]),
        }
        return jl.softmax_cross_entropy(logits, targets[form], temperature=temperature, **keywords)

    exp_others = np.exp((to_float64(logits[:, 1:]) - logits[:, :1]) / temperature)
    losses, gradient = run_tiled(compute_loss, logits)
    assert_close(losses, exp_others.sum(1), 3e-5)
    assert_close(gradient, np.c_[-exp_others.sum(1), exp_others] / temperature, 3e-5)


def test_a_masked_class_does_not_affect_the_temperature_gradient():
    logits = jnp.array([[1, -INF, 2, jnp.finfo(jnp.float32).min]])

    def compute_sum(temperature, logits):
        return (
            jl.softmax_cross_entropy(logits, [0], temperature=temperature)
            + jl.softmax_entropy(logits, temperature=temperature)
            + jl.js_divergence(logits, 2 * logits, temperature=temperature)
            + jl.kl_divergence(logits, 2 * logits, temperature=temperature)
        )

    compute_gradient = jax.jit(jax.grad(compute_sum))
    assert_close(compute_gradient(0.7, logits), compute_gradient(0.7, jnp.array([[1.0, 2.0]])))


def test_bfloat16_hidden_states_at_a_temperature_with_a_soft_cap():
    hidden, kernel = (jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in [(9, 64), (64, 300)])
    labels, options = rng.integers(0, 300, 9), {"softcap": 30.0, "temperature": 0.7}
    aux = jl.linear_cross_entropy(hidden, kernel, labels, return_aux=True, **options)[1]
    expected = reference.linear_cross_entropy(to_float64(hidden), labels, to_float64(kernel), **options)
    assert_close(aux.log_prob, -expected, atol=2e-5)


HIDDEN, KERNEL = (np.float32(rng.normal(size=shape)) for shape in [(70, 4), (4, 67)])
LABELS, LABEL_PROBABILITIES = (
    rng.integers(0, 67, (70, 5)),
    np.float32(special.softmax(rng.normal(size=(70, 5)), -1)),
)
DENSE_TARGETS, MASK = (
    np.float32(reference.densify_labels(LABELS, LABEL_PROBABILITIES, 67)),
    np.arange(70) % 3 > 0,
)
LOSSES_WITH_AUX = {
    "labels": lambda h, **keywords: jl.softmax_cross_entropy(
        h @ KERNEL, LABELS[:, 0], label_smoothing=0.1, **keywords
    ),
    "soft": lambda h, **keywords: jl.softmax_cross_entropy(h @ KERNEL, DENSE_TARGETS, z_loss=0.1, **keywords),
    "linear top-k": lambda h, **keywords: jl.linear_cross_entropy(
        h, KERNEL, LABELS, label_probabilities=LABEL_PROBABILITIES, label_smoothing=0.1, **keywords
    ),
    "token": lambda h, **keywords: jl.linear_token_loss(
        lambda token: token.log_prob**2, h, KERNEL, LABELS[:, 0], **keywords
    ),
}


@pytest.mark.parametrize("form", LOSSES_WITH_AUX)
@pytest.mark.extended
def test_aux_has_a_differentiable_entropy_and_log_probability(form):
    targets = DENSE_TARGETS if form in ("soft", "linear top-k") else np.eye(67)[LABELS[:, 0]]

    def compute_aux(hidden):
        aux = LOSSES_WITH_AUX[form](hidden, where=MASK, softcap=5.0, temperature=0.7, return_aux=True)[1]
        return jnp.stack([aux.entropy, aux.log_prob, aux.logsumexp])

    def compute_expected_aux(hidden):
        logits = 5 * jnp.tanh(hidden @ KERNEL / 5) / 0.7
        log_probs = jax.nn.log_softmax(logits)
        return MASK * jnp.stack(
            [
                -(jnp.exp(log_probs) * log_probs).sum(1),
                (targets * log_probs).sum(1),
                jax.nn.logsumexp(logits, 1),
            ]
        )

    def differentiate(function):
        return function(HIDDEN), jax.grad(lambda hidden: jnp.sin(function(hidden)).sum())(HIDDEN)

    for actual, expected in zip(
        *jax.jit(lambda: (differentiate(compute_aux), differentiate(compute_expected_aux)))(), strict=True
    ):
        assert_close(actual, expected, 1e-4, 2e-5)


@pytest.mark.parametrize("form", ["labels", "token"])
def test_unused_fields_of_aux_add_no_operations(form):
    def list_operations(loss):
        text = jax.jit(jax.value_and_grad(loss)).lower(HIDDEN).compile().as_text()
        return sorted(re.findall(r"= f32\[70,67\]\S* (exponential|multiply|dot)\(", text))

    assert (
        list_operations(LOSSES_WITH_AUX[form])
        == list_operations(lambda hidden: LOSSES_WITH_AUX[form](hidden, return_aux=True)[0])
        != []
    )


@pytest.mark.extended
def test_top_k_targets_on_a_leading_axis_and_with_the_kernel(mosaic):
    logits = np.float32(rng.normal(size=(4, 301)))
    expected = jax.value_and_grad(jl.softmax_cross_entropy)(
        logits, reference.densify_labels(LABELS[:4], LABEL_PROBABILITIES[:4], 301)
    )
    step = jax.value_and_grad(jl.softmax_cross_entropy)
    loss, gradient = step(logits.T, LABELS[:4].T, label_probabilities=LABEL_PROBABILITIES[:4].T, axis=0)
    mosaic_result = step(
        logits, LABELS[:4], label_probabilities=LABEL_PROBABILITIES[:4], implementation="mosaic"
    )
    for actual in ((loss, gradient.T), mosaic_result):
        jax.tree.map(assert_close, actual, expected)


def test_top_k_targets_with_infinite_logits():
    logits = [[1, -INF, 2], [1, -INF, 2], [INF, 0, 0], [INF, 0, 0]]
    probabilities = [[1, 0], [0.5, 0.5], [1, 0], [0.5, 0.5]]
    losses = jl.softmax_cross_entropy(
        logits, [[0, 1]] * 4, label_probabilities=probabilities, reduction="none"
    )
    assert_close(losses, [1.313262, INF, 0, INF])


def test_invalid_top_k_targets():
    logits = HIDDEN @ KERNEL
    with pytest.raises(ValueError, match=r"both must be \[70, k\]"):
        jl.softmax_cross_entropy(logits, LABELS, label_probabilities=LABEL_PROBABILITIES[:, 1:])
    with pytest.raises(ValueError, match="pass label_probabilities"):
        jl.linear_cross_entropy(HIDDEN, KERNEL, LABELS)
    with pytest.raises(
        jl.InvalidValueError, match=r"label_probabilities must sum to 1.*0\.9.*divide each row"
    ):
        jl.softmax_cross_entropy(logits, LABELS, label_probabilities=0.9 * LABEL_PROBABILITIES)
    step = jax.jit(jax.value_and_grad(jl.softmax_cross_entropy))
    assert all(
        np.isnan(result).all()
        for result in step(logits, LABELS, label_probabilities=0.9 * LABEL_PROBABILITIES)
    )


def test_invalid_kernels_and_options():
    with pytest.raises(ValueError, match="same classes"):
        jl.linear_kl_divergence(HIDDEN, KERNEL, HIDDEN, KERNEL[:, 1:])
    with pytest.raises(ValueError, match=r"target_hidden has shape .* target_kernel"):
        jl.linear_kl_divergence(HIDDEN, KERNEL, HIDDEN, KERNEL.T)
    with pytest.raises(jl.InvalidValueError, match="beta must be above 0 and below 1"):
        jl.js_divergence(HIDDEN, HIDDEN, beta=1)
    with pytest.raises(jl.InvalidValueError, match="temperature must be finite and positive"):
        jl.softmax_entropy(HIDDEN, temperature=0)
    with pytest.raises(ValueError, match=r"inside jax\.shard_map"):
        jl.softmax_entropy(HIDDEN, class_axis_name="model")
