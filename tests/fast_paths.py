"""Sample a call at random, and compare its fast path with the reference backend and with float64."""

import contextlib
import math
import os
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import cases
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from platforms import emulate_platform, isolate_trace_cache
from reference import assert_close, to_float64

from jaxloss._api import row_loss
from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.cpu import reductions
from jaxloss._backends.interface import RowCall
from jaxloss._backends.linear_interface import LinearOperands
from jaxloss._ops.evaluation import evaluate_op

# Both sides of each threshold. Class counts: row unrolling, the widths at which XLA uses its CPU library,
# partial sums of row slices. Element counts: fused sums, the cache size.
CLASS_COUNTS = [2, 3, 8, 9, 16, 17, 31, 33, 63, 64, 65, 67, 256, 257, 1001, 4099, 32768, 32771]
ELEMENT_COUNTS = [1, 30, 500, 2**12, 2**14, 2**16, 2**17, 2**20]
CLASS_AXIS_SAMPLERS = (cases.sample_logits, cases.sample_distributions)
SAMPLED_CASES = [case for case in cases.CASES if not case.is_mosaic]
# Row ops have the most code paths, so they are sampled three times as often.
SAMPLED_CASES += 2 * [case for case in SAMPLED_CASES if case.has_parameter("class_axis_name")]


def make_settings(default_example_count):
    """Use `default_example_count` fixed seeds, or JAXLOSS_EXAMPLES random seeds if that is set."""
    example_count = int(os.environ.get("JAXLOSS_EXAMPLES", 0))
    return settings(
        max_examples=example_count or default_example_count,
        derandomize=not example_count,
        phases=[Phase.generate],
    )


SEEDS = st.integers(0, 2**32 - 1)


class CallSpec(NamedTuple):
    case: Any
    shape: tuple
    axis: int
    dtype: Any
    logit_scale: float
    keywords: dict
    differentiated_names: tuple
    """The arguments that are differentiated."""
    transforms: tuple
    mesh_mode: str | None
    platform: str
    """The platform to trace for. The program still runs on the current device."""
    partition: tuple
    """The mesh axis of each batch axis, and then of the class axis."""

    def __repr__(self):
        keywords = {name: getattr(value, "shape", value) for name, value in self.keywords.items()}
        details = self.case, self.case.class_count, self.case.static_options, list(self.case.parameters)
        return " ".join(map(str, (*details, *self._replace(keywords=keywords)[1:])))


def _has_axis(case):
    return case.has_parameter("axis") and case.name != "dice"


def sample_call(rng, mesh_modes):
    def sample_one(choices):
        return choices[rng.integers(len(choices))]

    def sample_subset(items, probability=0.6):
        return tuple(item for item in items if rng.random() < probability)

    case, mesh_mode = sample_one(SAMPLED_CASES), sample_one(mesh_modes)
    is_linear = case.has_parameter("chunk_size")
    has_classes = is_linear or case.samplers[0] in CLASS_AXIS_SAMPLERS
    class_count = sample_one(CLASS_COUNTS) if has_classes else 5
    example_count = max(
        1, sample_one(ELEMENT_COUNTS) // (class_count if has_classes else 1) + sample_one([-1, 0, 1])
    )
    max_example_count = 1500 if is_linear or case.name in ("info_nce", "ctc") else example_count
    shape = [sample_one([1, 2, 3, 4, 9]) for _ in range(sample_one([0, 1, 2]))]
    shape.insert(rng.integers(len(shape) + 1), -(-min(example_count, max_example_count) // math.prod(shape)))
    if case.name == "dice":
        shape = shape[:2]
    if case.name == "nn_cross_entropy_loss" and not has_classes:
        shape[-1] = max(shape[-1], 9)  # so that sigmoids cannot sum to 1

    partition = [None] * (len(shape) + 1)
    for name in ("data", "model") if mesh_mode else ():
        partition[rng.integers(len(shape) + has_classes)] = name
    if mesh_mode == "manual":
        partition = (
            ["data"]
            + [None] * (len(shape) - 1)
            + [sample_one([None, "model"]) if case.has_parameter("class_axis_name") else None]
        )
    if mesh_mode in ("explicit", "manual"):
        *shape, class_count = (
            size + size % 2 * bool(name) for size, name in zip([*shape, class_count], partition, strict=True)
        )

    def sample_broadcastable(sampler):
        return sampler(tuple(size if rng.random() < 0.8 else 1 for size in shape))

    keywords = case.filter_keywords(
        where=sample_broadcastable(lambda shape: rng.random(shape) < sample_one([0.05, 0.5, 0.9])),
        weights=sample_broadcastable(lambda shape: np.float32(rng.uniform(0.5, 2, shape))),
    )
    keywords = {name: keywords[name] for name in sample_subset(keywords)}
    keywords |= case.filter_keywords(
        reduction=sample_one(["sum", "none"] if mesh_mode == "manual" else ["mean", "sum", "none"])
    )
    case = replace(
        case,
        class_count=class_count,
        options={name: case.options[name] for name in sample_subset(case.options)},
        shared_names=tuple(
            name for name in case.shared_names if "kernel" in name or name == "params" or rng.random() < 0.6
        ),
        static_options=case.filter_keywords(chunk_size=sample_one([None, None, 7, 128, 200]))
        | {name: case.static_options[name] for name in sample_subset(case.formula_options)},
    )
    if mesh_mode == "manual" and (case.name == "info_nce" or not case.has_parameter("reduction")):
        mesh_mode = "explicit"
    float_indices = [i for i, array in enumerate(case.make_data((1,))) if i and array.dtype.kind == "f"]
    differentiated_names = (
        0,
        *sample_subset([*float_indices, *case.parameters, *keywords.keys() & {"weights"}], 0.4),
    )
    return CallSpec(
        case,
        tuple(shape),
        int(rng.integers(len(shape) + 1)) if _has_axis(case) and rng.random() < 0.4 else len(shape),
        sample_one([jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16]),
        sample_one([1, 1, 1, 20]) if case.samplers[0] in (cases.sample_logits, cases.sample_hidden) else 1,
        keywords,
        differentiated_names,
        (sample_one(list(TRANSFORMS)), sample_one(["grad", "grad", *TRANSFORMS])),
        mesh_mode,
        sample_one(["cpu", "cpu", "cuda", "tpu"]),
        tuple(partition),
    )


def _make_fixed_values(template):
    """Fixed numbers between 0.5 and 1.5, which every float dtype represents exactly."""
    return np.random.default_rng(0).integers(4, 13, template.shape) / 8


def _apply_grad(function, _):
    def compute_weighted_sum(values):
        return sum(
            (leaf * _make_fixed_values(leaf).astype(leaf.dtype)).sum()
            for leaf in jax.tree.leaves(function(values))
        )

    return jax.grad(compute_weighted_sum)


def _apply_jvp(function, _):
    def compute_output_tangents(values):
        tangents = jax.tree.map(
            lambda leaf: 0 * leaf + (_make_fixed_values(leaf) - 1).astype(leaf.dtype), values
        )
        return jax.jvp(function, (values,), (tangents,))[1]

    return compute_output_tangents


def _make_map_transform(mapper):
    def transform(function, other_arguments):
        """The first argument is mapped, and the kernel if `other_arguments` has one."""

        def run_mapped(values):
            stacked = {
                name: jnp.stack([values[name], array.astype(values[name].dtype)])
                for name, array in other_arguments.items()
            }
            return mapper(lambda mapped_values: function(values | mapped_values), stacked)

        return run_mapped

    return transform


TRANSFORMS = {
    "grad": _apply_grad,
    "jvp": _apply_jvp,
    "vmap": _make_map_transform(lambda function, stacked: jax.vmap(function)(stacked)),
    "scan": _make_map_transform(jax.lax.map),
    "checkpoint": lambda function, _: jax.checkpoint(function),
}


def _evaluate_reference(evaluator, operands, rows, scale=None):
    """Evaluate the reference backend on materialized logits, without custom derivative rules."""
    if evaluator.call_spec.is_linear:
        layers = (LinearOperands(*operands[i : i + 3]) for i in range(0, len(operands), 3))
        operands = tuple(
            layer.hidden @ (layer.kernel.T if config.is_tied else layer.kernel)
            + (0 if layer.bias is None else layer.bias)
            for layer, config in zip(layers, evaluator.configs, strict=True)
        )
    class_axis = ClassAxis(evaluator.call_spec.axis, local=False)
    call = RowCall(class_axis, operands, *rows, evaluator.outputs, {}, (False,) * len(operands))
    outputs = evaluate_op(evaluator.op, None, call)[0]
    return outputs if scale is None else {"loss": (scale * outputs["loss"]).sum()}


@contextlib.contextmanager
def _use_float64_reference():
    jax.config.update("jax_enable_x64", True)
    try:
        with (
            isolate_trace_cache(-1),
            mock.patch.object(row_loss, "apply_op", _evaluate_reference),
            mock.patch.object(reductions, "MIN_TUNED_ELEMENT_COUNT", math.inf),
        ):
            yield
    finally:
        jax.config.update("jax_enable_x64", False)


def _make_arguments(call, seed):
    """The arguments by position or name, rounded to `call.dtype` so that every path gets equal values."""
    case = call.case
    arguments = dict(enumerate(case.make_data(call.shape, seed))) | case.parameters
    arguments |= {name: value for name, value in call.keywords.items() if name != "reduction"}
    arguments[0] = arguments[0] * call.logit_scale
    arguments["kernel"] = arguments.get("kernel", np.ones(1)) * (1 + seed % 2)
    for name in (0, "kernel"):
        arguments[name] = arguments[name].astype(call.dtype)
    return {
        str(name): np.asarray(value)
        for name, value in arguments.items()
        if name != "kernel" or case.has_parameter(name)
    }


def _fill_masked_arguments(arguments):
    if "where" not in arguments:
        return arguments

    def fill_masked(array):
        mask = arguments["where"].reshape(
            arguments["where"].shape + (1,) * (array.ndim - arguments["where"].ndim)
        )
        return np.where(mask, array, -100 if array.dtype.kind == "i" else np.nan).astype(array.dtype)

    return {name: fill_masked(array) if name.isdigit() else array for name, array in arguments.items()}


def _call_loss(call, function, arguments, **extra_keywords):
    arrays = [arguments[name] for name in arguments if name.isdigit()]
    keywords = {name: value for name, value in arguments.items() if not name.isdigit()}
    return function(
        *arrays,
        **keywords,
        **call.case.filter_keywords(reduction=call.keywords.get("reduction")),
        **extra_keywords,
    )


def _make_sharded_loss(call, mesh):
    """The loss of a dict of arguments, with the classes on `call.axis`, sharded by `call.partition`."""
    rank, (*row_axes, class_mesh_axis) = len(call.shape), call.partition

    class_axis_name = class_mesh_axis if mesh and call.mesh_mode == "manual" else None

    def get_spec(name, array):
        if name.isdigit() or name in ("where", "weights"):
            last_axis = [
                class_mesh_axis
                if array.shape[-1] == call.case.class_count and not call.case.has_parameter("kernel")
                else None
            ]
            return P(
                *(
                    mesh_axis if size > 1 else None
                    for mesh_axis, size in zip(row_axes + last_axis, array.shape, strict=False)
                )
            )
        return P(
            *{
                "kernel": (None, class_mesh_axis),
                "target_kernel": (None, class_mesh_axis),
                "bias": (class_mesh_axis,),
                "target_bias": (class_mesh_axis,),
            }.get(name, ())
        )

    def compute_loss(arguments):
        axis_keyword = {"axis": call.axis} if _has_axis(call.case) else {}
        transposed = {
            name: jnp.moveaxis(array, -1, call.axis)
            if axis_keyword and name.isdigit() and array.ndim > rank
            else array
            for name, array in sorted(arguments.items())
        }
        return _call_loss(
            call,
            call.case,
            transposed,
            **axis_keyword,
            **call.case.filter_keywords(class_axis_name=class_axis_name),
        )

    def compute_sharded_loss(arguments):
        specs = {name: get_spec(name, array) for name, array in arguments.items()}
        apply_sharding = (
            jax.lax.with_sharding_constraint if call.mesh_mode == "auto" else jax.sharding.reshard
        )
        arguments = {
            name: apply_sharding(jnp.asarray(array), NamedSharding(mesh, specs[name]))
            for name, array in arguments.items()
        }
        if call.mesh_mode != "manual":
            return compute_loss(arguments)
        if call.keywords["reduction"] == "none":
            return jax.shard_map(compute_loss, in_specs=(specs,), out_specs=P("data"))(arguments)
        return jax.shard_map(
            lambda shards: jax.lax.psum(compute_loss(shards), "data"), in_specs=(specs,), out_specs=P()
        )(arguments)

    return compute_sharded_loss if mesh else compute_loss


def _run_call(call, mesh, arguments, other_arguments):
    variables = {name: arguments[name] for name in map(str, call.differentiated_names)}
    constants = {name: value for name, value in arguments.items() if name not in variables}

    def evaluate_both(variables, constants, other_arguments):
        function = untransformed = lambda values: _make_sharded_loss(call, mesh)(constants | values)
        for name in call.transforms:
            function = TRANSFORMS[name](
                function, {name: other_arguments[name] for name in variables.keys() & {"0", "kernel"}}
            )
        return untransformed(variables), function(variables)

    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        return jax.tree.map(np.asarray, jax.jit(evaluate_both)(variables, constants, other_arguments))


def assert_fast_path_matches_reference(seed, mesh_modes=(None,)):
    call = sample_call(np.random.default_rng(seed), mesh_modes)
    print(seed, call)
    if seed % 32 == 0:
        jax.clear_caches()  # bounds the memory of a long run
    axis_type = AxisType.Auto if call.mesh_mode == "auto" else AxisType.Explicit
    mesh = call.mesh_mode and jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type, axis_type))
    arguments, other_arguments = _make_arguments(call, 0), _make_arguments(call, 1)
    with emulate_platform(call.platform):
        value, transformed = _run_call(
            call, mesh, _fill_masked_arguments(arguments), _fill_masked_arguments(other_arguments)
        )

    expected = _call_loss(call, call.case.compute_expected, arguments)
    # A triplet's loss is a difference of two distances, which are far larger.
    magnitude = abs(expected).max(initial=0) * (
        call.case.class_count**0.5 if call.case.name == "triplet" else 1
    )
    assert_close(value, expected, rtol=2e-5, atol=2e-6 * call.logit_scale * magnitude)
    with _use_float64_reference():
        float64_arguments = jax.tree.map(
            lambda leaf: leaf if leaf.dtype.kind in "ib" else to_float64(leaf), (arguments, other_arguments)
        )
        expected_transformed = _run_call(call, None, *float64_arguments)[1]

    def assert_leaf_close(actual, expected):
        is_half_precision = call.dtype != jnp.float32
        tolerance = 4 * float(jnp.finfo(call.dtype).eps) if is_half_precision else 1e-4 * call.logit_scale
        underflow_atol = float(jnp.finfo(call.dtype).smallest_subnormal) * (
            expected.size if is_half_precision else 1
        )
        is_in_range = abs(expected) < float(jnp.finfo(actual.dtype).max) / 2
        # A derivative that is all zeros, or has few elements, may result from cancellation of larger terms.
        scale = abs(expected).max() if abs(expected).max() > 1e-13 else abs(value).max()
        scale = max(scale, 1e-3) if expected.size < 8 else scale
        # Where two softmaxes barely overlap, the JS gradient also results from cancellation.
        scale = max(scale, 1e-4) if "js_div" in call.case.name and call.logit_scale > 1 else scale
        assert_close(
            actual[is_in_range], expected[is_in_range], tolerance, tolerance * scale + underflow_atol
        )

    jax.tree.map(assert_leaf_close, transformed, expected_transformed)
