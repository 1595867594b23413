"""Every use of JAX's private API, and every branch on its version.

Private modules are imported where they are used, so that a change in one breaks only the losses that need it.
"""

import dataclasses
import inspect
import os
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.extend.core
from jax import Array, lax
from jax.interpreters import ad, mlir

HAS_TESTED_MOSAIC = jax.__version_info__ < (0, 13)
"""Mosaic is experimental, so a later release could break a program that never asked for the kernel."""

CPU_MAX_DROPS_NAN = jax.__version_info__ < (0, 12)
"""Whether the minimum and maximum of the vectorized library in XLA's CPU backend may ignore a NaN."""

CPU_FUSES_THROUGH_BARRIERS = jax.__version_info__ < (0, 12)
"""Whether that backend drops barriers before it decides what to materialize."""


def get_varying_axes(tree: Any) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which any of the arrays differs between devices."""
    return frozenset().union(*(jax.typeof(array).mat.varying for array in jax.tree.leaves(tree)))


def create_zeros_like_aval(aval: Any, shape: tuple[int, ...]) -> Array:
    """Zeros of `shape`, with the dtype and the varying axes of `aval`."""
    return cast_to_varying(jax.numpy.zeros(shape, aval.dtype), aval.mat.varying)


def cast_to_varying(tree: Any, axes: frozenset[Hashable] | None = None) -> Any:
    """`tree`, typed as varying along `axes`, as a loop's carry must be. The default is its leaves' axes."""
    required_axes = get_varying_axes(tree) if axes is None else axes

    def cast_array(array: Array) -> Array:
        missing_axes = tuple(sorted(required_axes - get_varying_axes(array), key=str))
        return lax.pcast(array, missing_axes, to="varying") if missing_axes else array

    return jax.tree.map(cast_array, tree)


def get_trace_state() -> object:
    """A token that is equal between two calls unless a transform or a loop has begun between them."""
    return jax.extend.core.get_opaque_trace_state()


def is_under_jit() -> bool:
    from jax._src import core

    return core.unsafe_am_i_under_a_jit()


def is_literal_one(value: Any) -> bool:
    """Whether a value in the program that is being traced is the constant 1, as `grad`'s own seed is."""
    equation = getattr(value, "parent", None)
    if equation and equation.primitive.name in ("broadcast_in_dim", "convert_element_type", "reshard"):
        return is_literal_one(equation.in_tracers[0])
    atom = getattr(value, "val", None)
    return isinstance(atom, jax.extend.core.Literal) and value.ndim == 0 and float(atom.val) == 1


def get_vmapped_axes() -> frozenset[Hashable]:
    """The Explicit mesh axes that a `vmap` around the caller has taken, which `shard_map` then refuses."""
    from jax._src import core

    return core.get_axis_env().explicit_mesh_axis_names


def is_lowering_for_one_device(context: mlir.LoweringRuleContext) -> bool:
    return getattr(context.module_context.axis_context, "num_devices", None) == 1


def get_cpu_thread_count() -> int:
    """The number of threads that XLA runs CPU programs on."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("PJRT_NPROC", core_count or 1))


def get_partition_spec(mesh: Any, array: Any) -> jax.sharding.PartitionSpec:
    """How an array with any type of sharding is split over `mesh`."""
    from jax._src import sharding_impls

    return sharding_impls.parse_flatten_op_sharding(array.sharding._to_xla_hlo_sharding(array.ndim), mesh)[0]


def is_mosaic_interpreted() -> bool:
    """Whether `force_gpu_interpret_mode` is on."""
    from jax._src import config

    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def mark_read_only(ref_type: Any) -> Any:
    """Newer releases assume that inline Mosaic code writes to each ref, unless its `RefType` says not."""
    return dataclasses.replace(ref_type, write=False) if hasattr(ref_type, "write") else ref_type


def _is_derivative_tracer(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) and type(array).__name__ in ("JVPTracer", "LinearizeTracer")


def find_producer(array: Any) -> tuple[Any, Any] | None:
    """The traced equation that computed `array`, whose `invars` are tracers, and its variable for `array`."""
    while _is_derivative_tracer(array):
        array = getattr(array, "primal", None)
    equation = getattr(array, "parent", None) if isinstance(array, jax.core.Tracer) else None
    variable = getattr(array, "val", None)
    is_result = any(result is variable for result in getattr(equation, "outvars", ()))
    return (equation, variable) if is_result and hasattr(equation, "invars") else None


class UnaryOperation(NamedTuple):
    equation: Any
    operand: Array
    result: Array


def find_unary_operation(array: Any) -> UnaryOperation | None:
    """The traced operation that computed `array`. Any tangent must come from the same, so it is linear."""
    if not _is_derivative_tracer(array):
        producer = find_producer(array)
        if producer is None or len(producer[0].invars) != 1:
            return None
        return UnaryOperation(producer[0], producer[0].invars[0], array)
    try:
        primal = find_unary_operation(array.primal)
        if primal is None or isinstance(array.tangent, ad.Zero):
            return primal
        tangent = find_unary_operation(array.tangent)
        if tangent is None or _get_operation_key(tangent) != _get_operation_key(primal):
            return None
        operand = type(array)(array._trace, primal.operand, tangent.operand)
    except (AttributeError, TypeError):
        return None
    return UnaryOperation(primal.equation, operand, array)


def _get_operation_key(operation: UnaryOperation) -> tuple:
    equation, operand, _ = operation
    return equation.primitive, equation.params, jax.typeof(operand).to_tangent_aval()


def get_lowering_stack() -> list[tuple[jax.extend.core.Jaxpr, Any]]:
    """In a lowering rule: its jaxpr and equation, and then those that enclose them. Empty if unknown.

    JAX lowers a function before the call to it, so the MLIR module does not show its arguments yet.
    """
    stack: list = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "jaxpr_subcomp":
            jaxpr, equation = frame.f_locals.get("jaxpr"), frame.f_locals.get("eqn")
            if not hasattr(jaxpr, "eqns") or not hasattr(equation, "invars"):
                return []
            stack.append((jaxpr, equation))
        frame = frame.f_back
    return stack


def count_derivative_traces() -> int:
    """The number of active transforms that differentiate: 1 under `grad`, and 2 under `hessian`."""
    from jax._src import core
    from jax._src.interpreters import ad

    traces = core.unsafe_get_trace_stack(core.trace_ctx.trace)
    return sum(isinstance(trace, ad.JVPTrace | ad.LinearizeTrace) for trace in traces)


def get_scan_operand_counts(equation: jax.extend.core.JaxprEqn) -> tuple[int, int]:
    """The number of constants and of carried values in a `scan` equation."""
    constants, carry, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carry)


def trace_jvp_rule(equation: jax.extend.core.JaxprEqn) -> tuple[jax.extend.core.Jaxpr, list]:
    """The rule of a `custom_jvp_call`, traced with no tangent known to be zero, and its constants."""
    tangent_count = len(equation.invars) - equation.params["num_consts"]
    return equation.params["jvp_jaxpr_fun"].call_wrapped(*[False] * tangent_count)[:2]
