"""Tell from the caller's program whether an array is in memory whoever reads it.

XLA fuses most operations into their consumers, but must run them before a kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax import Array
from jax.extend.core import Jaxpr

from jaxloss._jax import compat
from jaxloss._jax.jaxprs import CALL_PRIMITIVES, get_subjaxprs

type Origin = Literal["memory", "matmul", "fusible", "unknown"]
type FindOrigin = Callable[[int], Origin]
"""The origin of an operand, by its negative index. A body's inputs are its equation's last operands."""

_VIEWS = {
    "reshape",
    "squeeze",
    "broadcast_in_dim",
    "stop_gradient",
    "name",
    "reduce_precision",
    "sharding_constraint",
    "reshard",
    "pvary",
}
_MATMULS = {"dot_general", "conv_general_dilated"}
_UNFUSIBLE_OPERATIONS = {
    "scan",
    "while",
    "cond",
    "optimization_barrier",
    "pallas_call",
    "ffi_call",
    "custom_partitioning",
    "psum",
    "psum_invariant",
    "reduce_scatter",
    "all_gather",
    "all_to_all",
}


def may_be_materialized(arrays: Sequence[Array]) -> bool:
    """In a trace. An argument of the traced function may be, since only lowering can see its caller."""
    return "fusible" not in map(_find_array_origin, arrays)


def are_lowered_operands_materialized() -> bool:
    """In a lowering rule, for the equation's first operand and the others of that shape."""
    stack = compat.get_lowering_stack()
    if not stack:
        return False

    def find_operand_origin(depth: int, index: int) -> Origin:
        if depth == len(stack):
            return "memory"
        jaxpr, equation = stack[depth]
        if -index > len(equation.invars):
            return "unknown"
        return _find_variable_origin(
            jaxpr, equation.invars[index], lambda index: find_operand_origin(depth + 1, index)
        )

    shapes = [variable.aval.shape for variable in stack[0][1].invars]
    indices = (index for index in range(-len(shapes), 0) if shapes[index] == shapes[0])
    return all(find_operand_origin(0, index) in ("memory", "matmul") for index in indices)


def _find_array_origin(array: Array) -> Origin:
    if not isinstance(array, jax.core.Tracer):
        return "memory"
    if (producer := compat.find_producer(array)) is None:
        return "unknown"
    equation, variable = producer
    return _find_result_origin(equation, variable, lambda index: _find_array_origin(equation.invars[index]))


def _find_variable_origin(jaxpr: Jaxpr, variable: Any, find_input_origin: FindOrigin) -> Origin:
    for index, input_variable in enumerate(jaxpr.invars, -len(jaxpr.invars)):
        if input_variable is variable:
            return find_input_origin(index)
    for equation in reversed(jaxpr.eqns):
        if any(result is variable for result in equation.outvars):
            break
    else:  # a constant
        return "memory"
    return _find_result_origin(
        equation,
        variable,
        lambda index: _find_variable_origin(jaxpr, equation.invars[index], find_input_origin),
    )


def _find_result_origin(equation: Any, variable: Any, find_operand_origin: FindOrigin) -> Origin:
    name = equation.primitive.name
    if name in CALL_PRIMITIVES or name == "shard_map":
        body = get_subjaxprs(equation)[0]
        result = body.outvars[equation.outvars.index(variable)]
        return _find_variable_origin(body, result, find_operand_origin)
    if name in _MATMULS:
        return "matmul"
    if name in _UNFUSIBLE_OPERATIONS:
        return "memory"
    result_type, operand_types = variable.aval, [operand.aval for operand in equation.invars]
    if name in _VIEWS:
        is_broadcast = operand_types[0].size != result_type.size
        return "fusible" if is_broadcast else find_operand_origin(-len(operand_types))
    # A matmul's epilogue rounds its result, and adds a bias. XLA leaves out a bias that it must cast first.
    if name == "convert_element_type" and operand_types[0].dtype.itemsize >= result_type.dtype.itemsize:
        origin = find_operand_origin(-1)
    elif name == "add" and operand_types[0].shape != operand_types[1].shape:
        product_index, bias_index = (-2, -1) if operand_types[0].shape == result_type.shape else (-1, -2)
        if find_operand_origin(bias_index) == "fusible":
            return "fusible"
        origin = find_operand_origin(product_index)
    else:
        return "fusible"
    return "fusible" if origin == "memory" else origin
