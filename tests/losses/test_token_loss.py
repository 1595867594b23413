"""The `token_loss` argument of `linear_token_loss`. The conformance suite runs on it too."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close

import jaxloss
from jaxloss import Token, linear_token_loss

pytestmark = pytest.mark.usefixtures("unoptimized")
rng = np.random.default_rng(0)
HIDDEN, KERNEL = (np.float32(rng.normal(size=shape)) for shape in [(3, 5, 4), (4, 11)])
LABELS, ADVANTAGES = rng.integers(0, 11, (3, 5)), np.float32(rng.normal(size=(3, 1)))


def compute_unfused_loss(token_loss, hidden, kernel, labels, *data, chunk_size=None):
    log_probs = jax.nn.log_softmax(hidden @ kernel)
    label_log_probs = jnp.take_along_axis(log_probs, labels[..., None], -1)[..., 0]
    token = Token(
        label_log_probs, -(jnp.exp(log_probs) * log_probs).sum(-1), jax.nn.logsumexp(hidden @ kernel, -1)
    )
    return token_loss(token, *data).mean()


def assert_matches_unfused(run):
    actual, expected = jax.jit(lambda: (run(linear_token_loss), run(compute_unfused_loss)))()
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4, 1e-6), actual, expected)


@jax.custom_vjp
def round_straight_through(x):
    return jnp.round(x)


round_straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, cotangent: (cotangent,))


def test_custom_derivative_rules_and_data_of_any_dtype():
    def token_loss(token, advantage, is_prompt, position):
        ratio = jnp.exp(token.log_prob - jax.lax.stop_gradient(token.log_prob))
        return jnp.where(is_prompt, round_straight_through(token.entropy), ratio * advantage / (1 + position))

    data = ADVANTAGES, LABELS > 5, np.arange(5)[None]
    assert_matches_unfused(
        lambda loss: jax.value_and_grad(loss, (1, 2, 4))(
            token_loss, HIDDEN, KERNEL, LABELS, *data, chunk_size=4
        )
    )


def test_second_derivatives_follow_custom_rules():
    def token_loss(token):
        # At 0 the formula of softplus is not differentiable, but its custom JVP is.
        return jax.nn.softplus(token.log_prob - jax.lax.stop_gradient(token.log_prob))

    assert_matches_unfused(
        lambda loss: jax.hessian(lambda hidden: loss(token_loss, hidden, KERNEL, LABELS[0]))(HIDDEN[0])
    )


def test_closed_over_values_are_mapped_scanned_and_differentiated():
    def apply_transforms(loss):
        def compute_objective(values):
            def token_loss(token, labels):
                return values["table"][labels] * token.log_prob**2 + values["bonus"] * token.entropy

            return loss(token_loss, HIDDEN, values["kernel"], LABELS, LABELS, chunk_size=4)

        single = {"table": jnp.arange(11.0), "bonus": jnp.float32(0.3), "kernel": KERNEL}
        stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, 2 * leaf]), single)
        mapped = jax.vmap(lambda table: compute_objective(single | {"table": table}))(stacked["table"])
        return mapped, jax.grad(lambda stacked: jax.lax.map(compute_objective, stacked).sum())(stacked)

    assert_matches_unfused(apply_transforms)


def test_a_table_is_not_copied_for_each_token():
    def compute_loss(hidden, kernel, labels, table):
        return linear_token_loss(
            lambda token, index: table[index] * token.log_prob, hidden, kernel, labels, labels
        )

    shapes = ((8192, 8), "float32"), ((8, 32000), "float32"), ((8192,), "int32"), ((32000,), "float32")
    program = (
        jax.jit(jax.grad(compute_loss)).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < 8192 * 32000


def test_the_cache_is_never_stale_and_an_equal_function_does_not_recompile(compilations):
    settings = {"factor": 1.0, "offset": np.float32([0])}

    def token_loss(token):
        return settings["factor"] * token.log_prob + jnp.asarray(settings["offset"])[0]

    initial_loss = float(linear_token_loss(token_loss, HIDDEN, KERNEL, LABELS))
    settings["factor"] = 2.0
    assert_close(linear_token_loss(token_loss, HIDDEN, KERNEL, LABELS), 2 * initial_loss)
    compilations.clear()
    settings["offset"] = np.float32([100])
    assert_close(
        linear_token_loss(lambda token: token_loss(token), HIDDEN, KERNEL, LABELS), 2 * initial_loss + 100
    )
    assert not compilations


def test_a_function_that_ignores_the_token_has_a_gradient_of_zero():
    assert_matches_unfused(
        lambda loss: jax.value_and_grad(loss, (1, 2))(
            lambda _, a: 2 * a, HIDDEN, KERNEL, LABELS, 1.0 * LABELS
        )
    )


def test_an_invalid_label_is_rejected_even_if_the_function_discards_nan():
    with pytest.raises(jaxloss.InvalidValueError, match="labels must be"):
        linear_token_loss(lambda token: jnp.nan_to_num(token.entropy), HIDDEN, KERNEL, LABELS + 1)


@pytest.mark.parametrize(
    ("token_loss", "message"),
    [
        (lambda token, a: token.log_prob * (a - a.mean()) / a.std(), "one token at a time.*outside"),
        (lambda token, a: token.log_prob * jax.random.normal(jax.random.key(0), a.shape), "one token at a"),
        (lambda token, a: token.log_prob * ADVANTAGES, r"gives shape \(3, 1\).*after the labels"),
        (lambda token, a: (token.log_prob, a), "gives a tuple"),
    ],
)
def test_a_function_that_is_not_elementwise_is_rejected(token_loss, message):
    with pytest.raises(ValueError, match=message):
        linear_token_loss(token_loss, HIDDEN, KERNEL, LABELS, ADVANTAGES)


def test_malformed_arguments():
    with pytest.raises(TypeError, match="token_loss must be a function"):
        linear_token_loss(HIDDEN, KERNEL, LABELS, ADVANTAGES)
    with pytest.raises(ValueError, match=r"data\[0\] has shape \(3,\).*\[:, None\]"):
        linear_token_loss(lambda token, a: a, HIDDEN, KERNEL, LABELS, ADVANTAGES[:, 0])


def make_identity(derivative, second_derivative=0.0):
    """An identity whose custom rules give it this first and second derivative."""
    identity, compute_derivative = jax.custom_jvp(lambda x: x), jax.custom_jvp(lambda x: 0 * x + derivative)
    compute_derivative.defjvps(lambda tangent, *_: second_derivative * tangent)
    identity.defjvps(lambda tangent, _, x: compute_derivative(x) * tangent)
    return identity


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("is_closed_over", [False, True])
def test_functions_that_differ_only_in_a_derivative_rule(is_closed_over, transform):
    def compute_loss(rule, advantage):
        operands = [[1.0]], [[0.0, np.log(1.5)]], [0]
        if is_closed_over:
            return linear_token_loss(lambda token: -rule(advantage) * token.log_prob, *operands)
        return linear_token_loss(lambda token, a: -rule(a) * token.log_prob, *operands, advantage)

    for derivative in (1.0, -1.0):
        gradient = transform(jax.grad(functools.partial(compute_loss, make_identity(derivative))))(2.0)
        assert_close(gradient, derivative * np.log(2.5))


def test_functions_that_differ_only_in_a_second_derivative_rule():
    def compute_loss(rule, advantage):
        return linear_token_loss(lambda _, a: rule(a), [[1.0]], [[0.0, 1.0]], [0], advantage)

    for second_derivative in (2.0, 3.0):
        assert (
            jax.grad(jax.grad(functools.partial(compute_loss, make_identity(1.0, second_derivative))))(1.0)
            == second_derivative
        )


def test_an_equal_function_with_custom_rules_does_not_recompile(compilations):
    for _ in range(2):
        compilations.clear()
        jax.grad(linear_token_loss, 1)(
            lambda token: jax.nn.softplus(round_straight_through(token.entropy)), HIDDEN, KERNEL, LABELS
        )
    assert not compilations


def make_loss_with_backward_rule(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, cotangent: (backward(x, cotangent),))
    return lambda token: -identity(token.log_prob)


@pytest.mark.parametrize(
    "backward",
    [
        lambda _, cotangent: cotangent.clip(-0.1, 0.1),
        lambda _, cotangent: jnp.sign(cotangent),
        lambda _, cotangent: cotangent * cotangent,
        lambda x, cotangent: cotangent + 0.1 * x,
        lambda x, _: x,
    ],
    ids=["clip", "sign", "square", "affine", "constant"],
)
def test_a_backward_rule_that_is_not_linear_is_rejected(backward):
    token_loss = make_loss_with_backward_rule(backward)
    assert_close(
        linear_token_loss(token_loss, HIDDEN, KERNEL, LABELS),
        compute_unfused_loss(token_loss, HIDDEN, KERNEL, LABELS),
    )
    with pytest.raises(ValueError, match=r"not linear in its cotangent.*return_aux"):
        jax.grad(linear_token_loss, 1)(token_loss, HIDDEN, KERNEL, LABELS)


def test_a_linear_backward_rule_may_depend_on_the_token():
    token_loss = make_loss_with_backward_rule(lambda x, cotangent: jnp.where(x < -2, -cotangent / x, 0))
    assert_matches_unfused(lambda loss: jax.grad(loss, 1)(token_loss, HIDDEN, KERNEL, LABELS))


@pytest.mark.parametrize(
    "token_loss",
    [
        lambda token, a: token.log_prob * (token.entropy >= jnp.quantile(token.entropy, 0.8)),
        lambda token, a: token.log_prob * (a - jnp.median(a)),
        lambda token, a: token.log_prob * (a - a.ravel().mean()),
        lambda token, a: jnp.dot(token.log_prob, a),
        lambda token, a: token.log_prob * a / a.size,
        lambda token, a: a / math.sqrt(a.size),
        lambda token, a: jnp.cumsum(a).reshape(a.shape),
        lambda token, a: jnp.roll(a, 1),
        lambda token, a: jnp.flip(a),
        lambda token, a: jnp.argsort(a.ravel()).reshape(a.shape),
        lambda token, a: jnp.arange(a.size).reshape(a.shape),
        lambda token, a: a.ravel()[a.astype(int)],
        lambda token, a: jnp.stack([token.log_prob, a]).max(),
        lambda token, a: jax.jit(jnp.linalg.norm)(a),
        lambda token, a: (token.log_prob * ADVANTAGES[:, 0]).sum(),
        lambda token, a: make_loss_with_backward_rule(lambda _, cotangent: cotangent - cotangent.mean())(
            token
        ),
    ],
)
def test_a_dependence_on_other_tokens_is_rejected(token_loss):
    with pytest.raises(ValueError, match="one token at a time"):
        linear_token_loss(token_loss, HIDDEN, KERNEL, LABELS, ADVANTAGES)


def test_a_reduction_within_a_token_is_accepted():
    def token_loss(token, label):
        features = (jnp.asarray(KERNEL.T)[label] * jnp.arange(4.0)).sum(-1) + jax.nn.one_hot(
            label, 11
        ) @ KERNEL[0]
        interpolated = jnp.interp(token.entropy, jnp.arange(4.0), KERNEL[:, 0])
        return jnp.stack([token.log_prob, -token.entropy]).max(0) * features + interpolated

    assert_matches_unfused(
        lambda loss: jax.value_and_grad(loss, 1)(token_loss, HIDDEN, KERNEL, LABELS, LABELS)
    )


def test_a_function_that_accepts_only_scalars():
    actual = linear_token_loss(
        lambda token: jax.lax.cond(token.entropy > 1, jnp.square, jnp.negative, token.log_prob),
        HIDDEN,
        KERNEL,
        LABELS,
    )
    expected = compute_unfused_loss(
        lambda token: jnp.where(token.entropy > 1, token.log_prob**2, -token.log_prob), HIDDEN, KERNEL, LABELS
    )
    assert_close(actual, expected)
