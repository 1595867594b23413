"""Losses over a softmax whose classes are sharded over devices."""

import re
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, sample_distributions, sample_logits
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from reference import assert_close

import jaxloss

SOFTMAX_CASES = [case for case in CASES if case.has_parameter("class_axis_name") and not case.is_mosaic]
SPECS = {
    "kernel": P(None, "model"),
    "target_kernel": P(None, "model"),
    "bias": P("model"),
    "target_bias": P("model"),
}


def assert_trees_close(actual, expected):
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4, 1e-5 * abs(np.asarray(b)).max()), actual, expected)


def make_arguments(case):
    """The arrays and parameters, and their partition specs."""
    parameters = {name: jnp.float32(value) for name, value in case.parameters.items()}
    specs = [
        P("data", "model") if sampler in (sample_logits, sample_distributions) else P("data")
        for sampler in case.samplers
    ]
    return (case.make_data((6,)), parameters), (specs, {name: SPECS.get(name, P()) for name in parameters})


def compute_value_and_gradients(loss, arrays):
    """The value, and its gradient for every float."""
    value, gradients = jax.value_and_grad(loss, (0, 1), allow_int=True)(*arrays)
    return value, [leaf for leaf in jax.tree.leaves(gradients) if leaf.dtype != jax.dtypes.float0]


def make_objective(case, reduction, **keywords):
    def loss(data, parameters):
        results = case(
            *data, reduction=reduction, **parameters, **keywords, **case.filter_keywords(return_aux=True)
        )
        loss, *aux = jax.tree.leaves(results)
        per_row = (jnp.sin(leaf).sum() for leaf in aux if leaf.ndim)
        return sum(per_row, jnp.sin(loss).sum() if reduction == "none" else loss)

    return loss


@pytest.mark.parametrize(
    ("case", "reduction", "check_vma"),
    [
        pytest.param(
            case,
            reduction,
            check_vma,
            marks=[pytest.mark.extended] * bool((index + variant) % 4),
            id=f"{case}-{variant}",
        )
        for index, case in enumerate(SOFTMAX_CASES)
        for variant, (reduction, check_vma) in enumerate(
            [("sum", True), ("none", False), ("none", True), ("sum", False)]
        )
    ],
)
def test_inside_shard_map(case, reduction, check_vma):
    case = replace(case, class_count=10)
    arrays, specs = make_arguments(case)
    local_loss = make_objective(case, reduction, class_axis_name="model")
    sharded_function = jax.shard_map(
        lambda *shards: jax.lax.psum(local_loss(*shards), "data"),
        in_specs=specs,
        out_specs=P(),
        check_vma=check_vma,
    )
    expected = jax.jit(lambda: compute_value_and_gradients(make_objective(case, reduction), arrays))()
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)):
        assert_trees_close(
            jax.jit(lambda arrays: compute_value_and_gradients(sharded_function, arrays))(arrays), expected
        )


def test_the_manuals_recipe():
    page = (Path(__file__).parents[2] / "docs" / "language-models.md").read_text()
    setup, _nnx, _equinox, *rest = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    namespace = {"__name__": "recipe"}
    exec("".join([setup, *rest]), namespace)
    assert namespace["gradient"].addressable_shards[0].data.shape == (16, 25)


@pytest.mark.parametrize("is_manual", [False, True])
def test_a_token_loss_with_control_flow_and_a_closure(is_manual):
    def compute_loss(hidden, kernel, labels, factor, **keywords):
        def token_loss(token):
            looped = jax.lax.fori_loop(0, 3, lambda _, x: factor * jnp.sin(x), token.log_prob)
            return jax.lax.cond(token.entropy > 1, lambda: looped, lambda: token.entropy**2)

        return jaxloss.linear_token_loss(token_loss, hidden, kernel, labels, **keywords)

    rng, specs = np.random.default_rng(0), (P(), P(None, "model"), P(), P())
    arrays = (
        *(np.float32(rng.normal(size=shape)) for shape in [(8, 4), (4, 12)]),
        np.arange(8),
        np.float32(0.5),
    )
    manual_loss = jax.shard_map(
        lambda *shards: compute_loss(*shards, class_axis_name="model"), in_specs=specs, out_specs=P()
    )
    expected = jax.jit(jax.value_and_grad(compute_loss, (1, 3)))(*arrays)
    with jax.set_mesh(jax.make_mesh((4,), ("model",), axis_types=(AxisType.Explicit,))):
        step = jax.jit(jax.value_and_grad(manual_loss if is_manual else compute_loss, (1, 3)))
        assert_trees_close(step(*jax.device_put(arrays, specs)), expected)


def test_a_gradient_taken_inside_shard_map_over_two_axes():
    case = replace(
        next(case for case in CASES if case.name == "linear_token_loss"),
        class_count=12,
        shared_names=("kernel",),
    )
    data, kernel, axis_names = case.make_data((6,)), case.parameters["kernel"], ("data", "model")

    def differentiate(hidden, kernel, **keywords):
        def compute_loss(hidden, kernel):
            return case(hidden, *data[1:], kernel=kernel, **keywords)

        return jax.jvp(jax.value_and_grad(compute_loss, (0, 1)), (hidden, kernel), (hidden, kernel))

    result_specs = P(), (P(), P(None, axis_names))
    sharded_function = jax.shard_map(
        lambda *shards: differentiate(*shards, class_axis_name=axis_names),
        in_specs=result_specs[1],
        out_specs=(result_specs, result_specs),
    )
    expected = jax.jit(differentiate)(data[0], kernel)
    with jax.set_mesh(jax.make_mesh((2, 2), axis_names, axis_types=(AxisType.Auto,) * 2)):
        assert_trees_close(jax.jit(sharded_function)(data[0], kernel), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    "case", [case for case in SOFTMAX_CASES if case.adapter or "js" in case.name], ids=str
)
def test_automatic_partitioning_never_gathers_classes(case, axis_type):
    # The size of an Auto axis need not divide `class_count`.
    case = replace(case, class_count=1036 + (axis_type == AxisType.Auto))
    arrays, specs = make_arguments(case)
    apply_sharding = jax.lax.with_sharding_constraint if axis_type == AxisType.Auto else jax.sharding.reshard

    def differentiate(arrays, apply_sharding=lambda array, _: array):
        def compute_loss(first, kernel):
            data, parameters = jax.tree.map(
                apply_sharding, ([first, *arrays[0][1:]], arrays[1] | kernel), specs
            )
            return case(*data, **parameters)

        return jax.value_and_grad(compute_loss, (0, 1))(
            arrays[0][0], {name: arrays[1][name] for name in {"kernel"} & {*case.shared_names}}
        )

    expected = jax.jit(differentiate)(arrays)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type, axis_type))):
        assert_trees_close(jax.jit(lambda arrays: differentiate(arrays, apply_sharding))(arrays), expected)
        program = jax.jit(lambda arrays: differentiate(arrays, apply_sharding)[0]).lower(arrays).compile()
    assert "all-gather" not in program.as_text()
