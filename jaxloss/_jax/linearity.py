"""Check that a `custom_vjp` backward rule is linear in its cotangents."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxloss._jax import jaxprs

_ADDITIVE_PRIMITIVES = {"add", "add_any", "sub", "select_n", "concatenate", "pad", "dynamic_update_slice"}


def is_linear(
    function: Callable[[Any, Any], Any], primal_types: Sequence[Any], cotangent_types: Sequence[Any]
) -> bool:
    """Whether `function(primals, cotangents)` is linear in `cotangents`."""

    def transpose_function(primals: Any, cotangents: Any) -> Any:
        transposed = jax.linear_transpose(lambda cotangents: function(primals, cotangents), cotangents)
        return transposed(function(primals, cotangents))

    try:
        jax.eval_shape(transpose_function, primal_types, cotangent_types)
    except (AssertionError, NotImplementedError, TypeError, ValueError):
        return False
    # JAX also transposes an affine function, so check that zero cotangents give zeros.
    jaxpr = jax.make_jaxpr(function)(primal_types, cotangent_types)
    is_zero = [False] * len(primal_types) + [True] * len(cotangent_types)
    return all(jaxprs.evaluate_jaxpr(jaxpr, is_zero, _propagate_zeros, _is_zero_constant))


def _is_zero_constant(constant: Any) -> bool:
    return not isinstance(constant, Array) and not np.any(constant)


def _propagate_zeros(equation: JaxprEqn, is_zero: list[bool]) -> list[bool]:
    if equation.primitive.name in jaxprs.CALL_PRIMITIVES:
        body = jaxprs.get_subjaxprs(equation)[0]
        return jaxprs.evaluate_jaxpr(body, is_zero, _propagate_zeros, _is_zero_constant)
    operands: Any = zip(equation.invars, is_zero, strict=True)
    flags = [flag for atom, flag in operands if jnp.issubdtype(atom.aval.dtype, jnp.inexact)] or is_zero
    combine = all if equation.primitive.name in _ADDITIVE_PRIMITIVES else any
    return [combine(flags)] * len(equation.outvars)
