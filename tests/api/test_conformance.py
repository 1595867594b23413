"""The conformance suite: checks docs/contract.md for every loss and every backend."""

import functools
import inspect
import typing
from dataclasses import replace

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import CASES
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import export
from kernels import emulate_linear_kernel
from platforms import find_matmul_precisions, force_backend
from reference import assert_close, estimate_derivative, estimate_second_derivative, to_float64

import jaxloss
from jaxloss._ops import logits_evaluator

pytestmark = pytest.mark.usefixtures("unoptimized")
MASK = np.array([[1, 0, 1], [1, 1, 1], [0, 0, 0], [0, 1, 1]], bool)
WEIGHTS = np.linspace(0.5, 3, 12, dtype=np.float32).reshape(4, 3)

# Fused linear losses and `info_nce` use the tuned backend at any size. At these sizes the other losses use
# the portable XLA backend.
DEFAULT_BACKEND_CASES = [case for case in CASES if not case.is_mosaic]
ROW_OP_CASES = [
    case
    for case in DEFAULT_BACKEND_CASES
    if case.samplers[0] is cases.sample_logits and case.name not in ("zero_one", "brier")
]
FORCED_BACKEND_CASES = [
    *(
        replace(case, backend="cpu")
        for case in DEFAULT_BACKEND_CASES
        if case.samplers[0] is not cases.sample_hidden
    ),
    *(replace(case, backend="gpu") for case in ROW_OP_CASES),
    *(case for case in CASES if case.is_mosaic),
]
# Of the cases of one loss and one form of targets, the last has the most options.
MOST_ARGUMENTS_CASES = list({(case.name, case.samplers): case for case in DEFAULT_BACKEND_CASES}.values())
# One loss for each loss wrapper, which parses arguments, checks values and reduces.
WRAPPER_CASES = [
    next(case for case in DEFAULT_BACKEND_CASES if case.name == name)
    for name in (
        "huber",
        "sigmoid_cross_entropy",
        "softmax_cross_entropy",
        "cross_entropy",
        "cosine_distance",
        "linear_cross_entropy",
        "info_nce",
        "dice",
        "ctc",
        "zero_one",
        "nn_cross_entropy_loss",
    )
]


def parametrize_cases(selected_cases, condition=lambda case: True):
    """Parametrize over the cases that satisfy `condition`. Forced backends are marked `extended`."""
    params = [
        pytest.param(case, marks=[pytest.mark.extended] * (case in FORCED_BACKEND_CASES))
        for case in selected_cases
        if condition(case)
    ]
    return pytest.mark.parametrize("case", params, ids=str, indirect=True)


def is_differentiable(case):
    return case.name != "zero_one"


def has_own_rules(case):
    """False for a Charl entry point or a test's own loss. Their transforms are those of another loss."""
    return hasattr(jaxloss, case.name) and not case.name.startswith(("nn_", "svm_"))


def accepts_mask(case):
    return case.has_parameter("where")


@pytest.fixture
def case(request, monkeypatch):
    if request.param.is_mosaic:
        request.getfixturevalue("mosaic")
        emulate_linear_kernel(monkeypatch)
    with force_backend(request.param.backend):
        yield request.param


@functools.lru_cache(2)
def compile_step(case):
    """The value, and the gradient for the first argument. Several tests share this program."""

    def compute_loss(first, rest, keywords):
        return case(first, *rest, **keywords)

    return jax.jit(jax.value_and_grad(compute_loss))


def run_step(case, data, where=MASK, weights=WEIGHTS, **parameters):
    keywords = case.parameters | parameters | case.filter_keywords(where=where, weights=weights)
    keywords = {name: value if name == "where" else np.float32(value) for name, value in keywords.items()}
    return compile_step(case)(data[0], data[1:], keywords)


@functools.lru_cache(2)
def compile_full_step(case):
    """The value, and the gradients for every float argument."""

    def compute_loss(floats, data):
        arrays = (floats[0].get(index, array) for index, array in enumerate(data))
        return case(*arrays, **floats[1], **case.filter_keywords(where=MASK))

    return jax.jit(jax.value_and_grad(compute_loss))


def get_floats(case, data, weights=WEIGHTS):
    arrays = {index: array for index, array in enumerate(data) if array.dtype.kind == "f"}
    return arrays, case.parameters | case.filter_keywords(weights=weights)


def fill_masked(array, value):
    array = array.copy()
    array[~MASK] = value if array.dtype.kind == "f" else -100
    return array


def make_tangent(template, sampler=None):
    """A tangent shaped like `template`. For a distribution, each row sums to 0."""
    tangent = np.random.default_rng(1).uniform(-1, 1, np.shape(template))
    return np.float32(
        0.1 * (tangent - tangent.mean(-1, keepdims=True))
        if sampler is cases.sample_distributions
        else tangent
    )


def test_every_export_is_in_the_suite_and_has_a_full_signature():
    losses = {getattr(jaxloss, name) for name in jaxloss.__all__ if name.islower()} - {
        jaxloss.train,
        jaxloss.load_tuning,
    }
    assert losses <= {case.loss for case in CASES}
    for signature in map(inspect.signature, losses):
        assert signature.return_annotation is not typing.Any
        assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in signature.parameters.values())


@parametrize_cases(
    FORCED_BACKEND_CASES, lambda case: case.name == "softmax_cross_entropy" and not case.options
)
def test_the_forced_backend_is_used(case, monkeypatch):
    backend_types, evaluate_op = set(), logits_evaluator.evaluate_op
    monkeypatch.setattr(
        logits_evaluator, "evaluate_op", lambda *args: backend_types.add(type(args[1])) or evaluate_op(*args)
    )
    jax.jit(case).lower(*case.make_data((7,)))
    assert [cls.__name__.lower() for cls in backend_types] == [f"{case.backend or 'labelkernel'}backend"]


@parametrize_cases(DEFAULT_BACKEND_CASES + FORCED_BACKEND_CASES)
def test_reductions_match_float64(case):
    data = case.make_data()
    reductions = ("mean", "none", "sum") if case.has_parameter("reduction") else (None,)
    results = jax.jit(
        lambda *data: [case(*data, **case.filter_keywords(reduction=name)) for name in reductions]
    )(*data)
    for reduction, actual in zip(reductions, results, strict=True):
        expected = case.compute_expected(*data, **case.filter_keywords(reduction=reduction))
        assert_close(actual, expected, atol=0 if reduction == "mean" else 1e-7)


@parametrize_cases(DEFAULT_BACKEND_CASES + FORCED_BACKEND_CASES, accepts_mask)
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32 - 1), unmasked_fraction=st.floats(0.1, 1))
def test_any_mask_and_weights_give_the_weighted_mean(case, seed, unmasked_fraction):
    data, rng = case.make_data(seed=seed), np.random.default_rng(seed)
    keywords = {
        "where": rng.random((4, 3)) < unmasked_fraction,
        "weights": np.float32(rng.exponential(size=(4, 3))),
    }
    assert_close(run_step(case, data, **keywords)[0], case.compute_expected(*data, **keywords), atol=1e-7)


@pytest.mark.extended
@parametrize_cases(WRAPPER_CASES, accepts_mask)
def test_masks_and_weights_broadcast(case):
    data = case.make_data()
    for keywords in (
        {"where": MASK[:, :1].astype(np.int8), "weights": WEIGHTS[:1]},
        case.filter_keywords(where=True, weights=2, reduction="none"),
    ):
        assert_close(case(*data, **keywords), case.compute_expected(*data, **keywords), atol=1e-7)


@pytest.mark.extended
@parametrize_cases(CASES)
def test_no_leading_axes_and_no_examples(case):
    assert_close(case(*case.make_data(())), case.compute_expected(*case.make_data(())))
    data = case.make_data((0,))
    loss, gradient = jax.jit(jax.value_and_grad(case))(*data)
    assert_close(loss, case.compute_expected(*data))
    assert gradient.shape == data[0].shape


def make_directional_loss(case):
    """A tangent for the first argument, and the float64 loss along it."""
    first, *rest = case.make_data()
    tangent = make_tangent(first, case.samplers[0]) * np.float32(
        0.1 if case.samplers[0] is cases.sample_probabilities else 1
    )
    keywords = case.filter_keywords(where=MASK, weights=WEIGHTS)
    return tangent, lambda step: case.compute_expected(
        to_float64(first) + step * to_float64(tangent), *rest, **keywords
    )


@parametrize_cases(DEFAULT_BACKEND_CASES + FORCED_BACKEND_CASES, is_differentiable)
def test_the_gradient_for_the_first_argument(case):
    tangent, compute_loss_at = make_directional_loss(case)
    assert_close(
        np.vdot(to_float64(run_step(case, case.make_data())[1]), tangent),
        estimate_derivative(compute_loss_at),
        rtol=1e-4,
    )


@pytest.mark.extended
@parametrize_cases(CASES, is_differentiable)
def test_other_derivatives_for_the_first_argument(case):
    """The masked examples are NaN, in the tangent too."""
    (tangent, compute_loss_at), (first, *rest) = make_directional_loss(case), case.make_data()
    gradient, forward_tangent = run_step(case, case.make_data())[1], tangent
    if case.has_parameter("where"):
        first, forward_tangent = fill_masked(first, np.nan), fill_masked(tangent, np.nan)

    @jax.jit
    def differentiate(first):
        def compute_loss(first):
            return case(first, *rest, **case.filter_keywords(where=MASK, weights=WEIGHTS))

        checkpointed = jax.grad(jax.checkpoint(compute_loss))(first)
        forward = jax.jvp(jax.grad(compute_loss), (first,), (tangent,))[1]
        reverse = jax.grad(lambda x: jnp.vdot(jax.grad(compute_loss)(x), tangent))(first)
        return jax.jvp(compute_loss, (first,), (forward_tangent,))[1], checkpointed, forward, reverse

    directional, checkpointed, forward, reverse = differentiate(first)
    assert_close(directional, estimate_derivative(compute_loss_at), rtol=1e-4)
    assert_close(checkpointed, gradient, atol=3e-8)
    assert_close(
        np.vdot(to_float64(forward), tangent),
        estimate_second_derivative(compute_loss_at, 1e-3),
        rtol=1e-3,
        atol=1e-7,
    )
    assert_close(reverse, forward, rtol=1e-3, atol=1e-7)


@pytest.mark.extended
@parametrize_cases(WRAPPER_CASES, is_differentiable)
def test_hessian(case):
    """Forward over reverse mode is tested for every loss above. This adds `vmap`."""
    first, *rest = case.make_data((2,))
    tangent = to_float64(make_tangent(first))
    hessian = jax.jit(jax.hessian(case))(first, *rest).reshape(first.size, first.size)
    expected = estimate_second_derivative(
        lambda step: case.compute_expected(to_float64(first) + step * tangent, *rest)
    )
    assert_close(tangent.ravel() @ to_float64(hessian) @ tangent.ravel(), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.extended
@parametrize_cases(
    CASES
    + [
        case for case in FORCED_BACKEND_CASES if case.backend and case.samplers[1:2] == (cases.sample_logits,)
    ],
    is_differentiable,
)
def test_derivatives_for_targets_weights_and_options(case):
    data = case.make_data()
    leaves, tree = jax.tree.flatten(get_floats(case, data))
    expected = compile_full_step(case)(get_floats(case, data), data)
    for i, gradient in enumerate(jax.tree.leaves(expected[1])):
        tangent = to_float64(make_tangent(gradient))

        def compute_loss_at(step, i=i, tangent=tangent):
            perturbed = [
                to_float64(leaf) + step * tangent if j == i else leaf for j, leaf in enumerate(leaves)
            ]
            floats, keywords = jax.tree.unflatten(tree, perturbed)
            arrays = (floats.get(index, array) for index, array in enumerate(data))
            return case.compute_expected(*arrays, **keywords, **case.filter_keywords(where=MASK))

        assert_close(
            np.vdot(to_float64(gradient), tangent), estimate_derivative(compute_loss_at), rtol=3e-4, atol=1e-7
        )
    for fill_value in (np.nan, np.inf, -np.inf, 0) if case.has_parameter("where") else ():
        filled_data = [fill_masked(array, fill_value) for array in data]
        actual = compile_full_step(case)(
            get_floats(case, filled_data, fill_masked(WEIGHTS, fill_value)), filled_data
        )
        jax.tree.map(lambda a, b: assert_close(a, b, atol=1e-8), actual, expected)
        per_example_gradients = [*actual[1][0].values(), actual[1][1]["weights"]]
        assert not any(np.asarray(gradient)[~MASK].any() for gradient in per_example_gradients)
    if case.has_parameter("reduction"):
        assert not any(
            map(np.any, jax.tree.leaves(compile_full_step(case)(get_floats(case, data, 0 * WEIGHTS), data)))
        )


@pytest.mark.extended
@parametrize_cases(
    DEFAULT_BACKEND_CASES
    + [case for case in FORCED_BACKEND_CASES if case.samplers[0] is cases.sample_logits],
    lambda case: is_differentiable(case) and case.has_parameter("reduction"),
)
def test_each_example_has_its_own_cotangent(case):
    first, *rest = data = case.make_data()

    def compute_mean(first):
        weights = WEIGHTS * MASK
        losses = case(first, *rest, where=MASK, reduction="none")
        # Class weights count in the divisor of the mean, but are already in each per-example loss.
        divisor = case.compute_expected(
            *data, where=MASK, weights=weights, reduction="sum"
        ) / case.compute_expected(*data, where=MASK, weights=WEIGHTS)
        return (losses * weights).sum() / np.float32(divisor)

    assert_close(jax.jit(jax.grad(compute_mean))(first), run_step(case, data)[1], atol=1e-7)


@pytest.mark.extended
@parametrize_cases(
    CASES
    + [
        case
        for case in FORCED_BACKEND_CASES
        if case.backend and case.samplers[0] is cases.sample_logits and not case.options
    ]
)
def test_vmap(case):
    data = case.make_data()
    examples = list(zip(*data, strict=True))

    @jax.jit
    def differentiate(*data):
        outer = jax.grad(lambda *data: jax.vmap(case)(*data).sum())(*data)
        return jax.vmap(jax.value_and_grad(case))(*data), outer, jax.grad(case)(*(array[1] for array in data))

    (losses, gradients), outer, one_gradient = differentiate(*data)
    assert_close(losses, [case.compute_expected(*example) for example in examples])
    assert_close(gradients[1], one_gradient, atol=1e-6)
    assert_close(outer, gradients, atol=1e-6)


@pytest.mark.extended
@parametrize_cases(MOST_ARGUMENTS_CASES, lambda case: is_differentiable(case) and has_own_rules(case))
def test_each_argument_as_the_only_mapped_one(case):
    arguments = {str(index): array for index, array in enumerate(case.make_data())}
    arguments |= case.parameters | case.filter_keywords(where=MASK, weights=WEIGHTS)
    other = {str(index): array for index, array in enumerate(case.make_data(seed=1))} | case.filter_keywords(
        where=~MASK
    )
    other = {
        name: np.float32(0.9 * np.asarray(value)) for name, value in arguments.items() if name not in other
    } | other

    def run_case(function, values):
        keywords = {name: value for name, value in values.items() if not name.isdigit()}
        return function([values[name] for name in values if name.isdigit()], **keywords)

    def compute_total(name, first):
        def compute_loss(value):
            values = arguments | {"0": first} | {name: value}
            return run_case(lambda data, **keywords: case(*data, **keywords), values)

        return jax.vmap(compute_loss)(
            jnp.stack([first if name == "0" else arguments[name], other[name]])
        ).sum()

    steps = {name: jax.value_and_grad(functools.partial(compute_total, name)) for name in arguments}
    results = jax.jit(lambda first: {name: steps[name](first) for name in steps})(arguments["0"])
    for name, (loss, gradient) in results.items():
        slices = [
            run_case(functools.partial(run_step, case), arguments | {name: values[name]})
            for values in (arguments, other)
        ]
        assert_close(loss, slices[0][0] + slices[1][0])
        assert_close(gradient, slices[0][1] + (name != "0") * slices[1][1], atol=1e-6)


@parametrize_cases(DEFAULT_BACKEND_CASES + FORCED_BACKEND_CASES, accepts_mask)
def test_values_of_masked_examples_are_ignored(case):
    expected = run_step(case, case.make_data())
    for fill_value in (np.nan, np.inf, -np.inf, 0):
        actual = run_step(
            case,
            [fill_masked(array, fill_value) for array in case.make_data()],
            weights=fill_masked(WEIGHTS, fill_value),
        )
        jax.tree.map(lambda a, b: assert_close(a, b, atol=1e-8), actual, expected)
        assert not np.asarray(actual[1])[~MASK].any()


@pytest.mark.extended
@parametrize_cases(
    MOST_ARGUMENTS_CASES, lambda case: case.options and accepts_mask(case) and has_own_rules(case)
)
def test_masked_nan_does_not_propagate_to_tangents_or_second_derivatives_for_options(case):
    first, *rest = case.make_data()
    first[~MASK] = np.nan

    def compute_loss(values):
        return case(values[0], *rest, where=MASK, **values[1])

    def compute_gradient_penalty(values):
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(jax.grad(compute_loss)(values)))

    differentiate = jax.jit(
        lambda values: (
            jax.grad(compute_gradient_penalty)(values),
            jax.jvp(compute_loss, (values,), (values,)),
        )
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(differentiate((first, case.parameters))))


@parametrize_cases(DEFAULT_BACKEND_CASES + FORCED_BACKEND_CASES, lambda case: case.has_parameter("reduction"))
def test_an_empty_mean_is_zero(case):
    for mask, weights in [(np.zeros_like(MASK), WEIGHTS), (MASK, 0 * WEIGHTS)]:
        for value in run_step(case, case.make_data(), mask, weights):
            assert_close(value, 0)


def assert_computed_in_float32(case, dtype):
    first, *rest = case.make_data()
    first = first.astype(dtype)
    loss, gradient = run_step(case, [first, *rest])
    assert (loss.dtype, gradient.dtype) == (jnp.float32, dtype)
    assert_close(
        loss, case.compute_expected(first, *rest, **case.filter_keywords(where=MASK, weights=WEIGHTS))
    )
    expected_gradient = run_step(case, [first.astype(jnp.float32), *rest])[1]
    assert_close(gradient, expected_gradient, rtol=float(jnp.finfo(dtype).eps), atol=1e-7)


@pytest.mark.extended
@parametrize_cases(
    DEFAULT_BACKEND_CASES + [case for case in FORCED_BACKEND_CASES if case.samplers[0] is cases.sample_logits]
)
def test_bfloat16_is_computed_in_float32(case):
    assert_computed_in_float32(case, jnp.bfloat16)


@pytest.mark.extended
@parametrize_cases(
    WRAPPER_CASES
    + [case for case in CASES if case.is_mosaic or case.adapter is cases.call_with_label_probabilities]
)
def test_float16_is_computed_in_float32(case):
    assert_computed_in_float32(case, jnp.float16)


@pytest.mark.extended
@parametrize_cases(DEFAULT_BACKEND_CASES)
def test_float64(case, x64):
    data = [to_float64(array) if array.dtype.kind == "f" else array for array in case.make_data()]
    loss, gradient = jax.jit(jax.value_and_grad(case))(*data)
    assert loss.dtype == gradient.dtype == np.float64
    assert_close(loss, case.compute_expected(*data), rtol=1e-13)


@pytest.mark.extended
@parametrize_cases(DEFAULT_BACKEND_CASES)
def test_the_default_matmul_precision(case):
    """On a GPU that is TF32, which only a fused linear loss may use."""
    data, is_fused_linear = case.make_data(), case.has_parameter("chunk_size")
    expected = run_step(case, data)
    with jax.default_matmul_precision(None):
        actual = run_step(case, data)
        precisions = find_matmul_precisions(lambda *data: run_step(case, data), *data)
    assert precisions == {"DEFAULT"} if is_fused_linear else precisions <= {"HIGHEST"}
    tolerance = 2**-7 if is_fused_linear else 1e-6
    jax.tree.map(lambda a, b: assert_close(a, b, tolerance, tolerance * abs(b).max()), actual, expected)


@pytest.mark.extended
@parametrize_cases(DEFAULT_BACKEND_CASES)
def test_export_with_a_symbolic_batch(case):
    batch = export.symbolic_shape("batch")[0]
    data = case.make_data()
    specs = [jax.ShapeDtypeStruct((batch, *array.shape[1:]), array.dtype) for array in data]
    assert_close(export.export(jax.jit(case))(*specs).call(*data), case.compute_expected(*data))


@pytest.mark.extended
@parametrize_cases(CASES)
def test_strict_promotion(case):
    first, *rest = case.make_data()
    keywords = case.filter_keywords(where=MASK, weights=WEIGHTS)
    step = jax.grad(lambda first, parameters: case(first, *rest, **parameters, **keywords), (0, 1))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(step, first.astype(jnp.bfloat16), case.parameters)[0].dtype == jnp.bfloat16


@pytest.mark.extended
@parametrize_cases(WRAPPER_CASES)
def test_debug_nans_without_jit(case):
    data, keywords = case.make_data(), case.filter_keywords(where=MASK, weights=WEIGHTS)
    with jax.disable_jit(), jax.debug_nans():
        loss, gradient = jax.value_and_grad(case)(*data, **keywords)
    assert_close(loss, case.compute_expected(*data, **keywords))
    assert np.isfinite(gradient).all()


@parametrize_cases(WRAPPER_CASES)
def test_lists_and_pandas_match_arrays(case):
    data, keywords = case.make_data((6,)), case.filter_keywords(where=np.arange(6) > 0)

    def to_pandas(array):
        if array.ndim > 2:
            return array
        return (pd.Series if array.ndim == 1 else pd.DataFrame)(array, index=range(9, 3, -1))

    converters = [
        np.ndarray.tolist,
        to_pandas,
        lambda array: to_pandas(array).convert_dtypes() if array.ndim <= 2 else array,
        lambda array: array.astype(object),
        lambda array: array.astype(">f8"),
        lambda array: list(jnp.asarray(array)),
    ]
    for convert in converters:
        assert_close(
            case(*map(convert, data), **jax.tree.map(convert, keywords)),
            case.compute_expected(*data, **keywords),
        )


@parametrize_cases(DEFAULT_BACKEND_CASES, lambda case: len(case.samplers) > 1)
def test_malformed_arguments_raise(case):
    first, second, *rest = case.make_data((4,))
    with pytest.raises(ValueError, match="shape"):
        case(first, second[:, None], *rest)
    with pytest.raises(ValueError, match="shape"):
        case(first, second[:1], *rest)
    with pytest.raises(TypeError, match="must be real"):
        case(first * 1j, second, *rest)
    with pytest.raises(TypeError, match="must be numbers"):
        case(first, second.astype(str), *rest)
    with pytest.raises(TypeError, match=f"{case.name} has no keyword ignore_index.*where=labels != -100"):
        case(first, second, *rest, ignore_index=-100)
    for name, value in case.filter_keywords(
        where=np.ones((4, 1), bool), weights=np.ones(3), reduction="average"
    ).items():
        with pytest.raises(ValueError, match=f"{name} (has shape|must be)"):
            case(first, second, *rest, **{name: value})


def assert_nan(loss, gradient):
    assert np.isnan(loss)
    assert np.isnan(gradient).any()


def make_invalid_data(case):
    data = case.make_data()
    data[1].reshape(12, -1)[4, 0] = case.invalid_target
    return data


@parametrize_cases(DEFAULT_BACKEND_CASES + FORCED_BACKEND_CASES, lambda case: case.invalid_target is not None)
def test_an_invalid_target_is_nan_under_jit(case):
    assert_nan(*run_step(case, make_invalid_data(case)))


@pytest.mark.extended
@parametrize_cases(DEFAULT_BACKEND_CASES, lambda case: case.invalid_target is not None)
def test_an_invalid_target_raises(case):
    for call in (case, jax.grad(case)) if case in WRAPPER_CASES else (case,):
        with pytest.raises(jaxloss.InvalidValueError, match=f"{case.name}: .*must.* {case.invalid_target:g}"):
            call(*make_invalid_data(case))


@parametrize_cases(DEFAULT_BACKEND_CASES + FORCED_BACKEND_CASES, lambda case: case.has_parameter("weights"))
def test_a_negative_weight_is_nan_under_jit(case):
    assert_nan(*run_step(case, case.make_data(), weights=np.where(np.eye(4, 3), -1, WEIGHTS)))


@pytest.mark.extended
@parametrize_cases(WRAPPER_CASES, lambda case: case.has_parameter("weights"))
def test_a_negative_weight_raises(case):
    with pytest.raises(jaxloss.InvalidValueError, match=r"weights must be .*-1"):
        case(*case.make_data(), weights=np.where(MASK, WEIGHTS, -1))


@parametrize_cases(DEFAULT_BACKEND_CASES + FORCED_BACKEND_CASES, lambda case: case.options)
def test_an_invalid_option_is_rejected(case):
    data = case.make_data()
    for name in case.parameters.keys() & {*case.options, "class_weights"}:
        invalid_value = np.full_like(np.float32(case.parameters[name]), -1)
        for constant in (invalid_value.tolist(), invalid_value[()], jnp.asarray(invalid_value)):
            for call in (case, jax.jit(lambda *data, **_: case(*data, **{name: constant}))):  # noqa: B023
                with pytest.raises(jaxloss.InvalidValueError, match=f"{name} must be .*-1"):
                    call(*data, **{name: constant})
        assert_nan(*run_step(case, data, **{name: invalid_value}))


@pytest.mark.extended
@parametrize_cases(DEFAULT_BACKEND_CASES, lambda case: case.options)
def test_a_schedule_compiles_once(case, compilations):
    data = case.make_data()
    case(*data)
    compilations.clear()
    options = {name: value / 2 for name, value in case.options.items()}
    assert_close(case(*data, **options), case.compute_expected(*data, **options))
    assert not compilations


def test_the_compilations_fixture_records_each_compilation(compilations):
    counts = []
    for size in (1237, 1237, 1238):
        jaxloss.huber(np.zeros(size), np.zeros(size))
        counts.append(len(compilations))
    assert counts == [1, 1, 2]
