"""Determine from a jaxpr which of its outputs can have a gradient for the parameters."""

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn

from jaxloss._jax import jaxprs

_ZERO_DERIVATIVE_PRIMITIVES = {"stop_gradient", "sign", "floor", "ceil", "round"}


def find_differentiable_outputs(jaxpr: Jaxpr, is_parameter: list[bool]) -> list[bool]:
    """False only for an output whose gradient is provably 0."""
    return jaxprs.evaluate_jaxpr(jaxpr, is_parameter, _propagate_flags, lambda _: False)


def _propagate_flags(equation: JaxprEqn, flags: list[bool]) -> list[bool]:
    name = equation.primitive.name
    if name in _ZERO_DERIVATIVE_PRIMITIVES or (name == "jit" and equation.params["name"] == "zero_one"):
        return [False] * len(equation.outvars)
    if name in ("jit", "remat2") and any(flags):
        return find_differentiable_outputs(equation.params["jaxpr"], flags)
    # A ref may be written later, so it counts as differentiable.
    return [
        not isinstance(output.aval, ShapedArray)
        or (any(flags) and jnp.issubdtype(output.aval.dtype, jnp.inexact))
        for output in equation.outvars
    ]
