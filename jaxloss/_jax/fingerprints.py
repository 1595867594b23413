"""Cache keys that are equal only for equivalent programs. Unknown objects are compared by identity."""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxloss._jax import compat

_PRIMITIVES_WITH_CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2"}


@dataclass(frozen=True)
class KeyedValue:
    """A value that is compared by its key."""

    key: Hashable
    value: Any = field(compare=False)


def compute_value_key(program: Any) -> Hashable:
    """Compute the key of a program that will not be differentiated.

    It ignores custom derivative rules, which are new objects in each trace.
    """

    def get_params(equation: JaxprEqn) -> Any:
        name = equation.primitive.name
        if name not in _PRIMITIVES_WITH_CUSTOM_RULES and not (
            name == "jaxloss_call" and equation.params["jaxpr"]
        ):
            return equation.params
        return {key: value for key, value in equation.params.items() if isinstance(value, Jaxpr | int)}

    return _compute_key(program, get_params)


def compute_derivative_key(program: Any, order: int) -> Hashable:
    """Compute the key of a program that will be differentiated `order` times.

    Equivalent programs may have different keys.
    """
    if not order:
        return compute_value_key(program)

    def get_params(equation: JaxprEqn) -> Any:
        params = equation.params
        if equation.primitive.name == "jit":
            return params | {"jaxpr": get_identity_key(params["jaxpr"])}
        if equation.primitive.name == "custom_jvp_call" and not params["symbolic_zeros"]:
            # Tracing the JVP rule fails if it closes over a tracer, or if it always raises.
            with contextlib.suppress(Exception):
                return params | {
                    "jvp_jaxpr_fun": compute_derivative_key(compat.trace_jvp_rule(equation), order - 1)
                }
        return params

    return _compute_key(program, get_params)


def _compute_key(value: Any, get_params: Callable[[JaxprEqn], Any]) -> Hashable:
    if isinstance(value, Jaxpr):
        return _compute_jaxpr_key(value, get_params), _compute_key(value.consts, get_params)
    if isinstance(value, dict):
        return tuple(value), _compute_key(list(value.values()), get_params)
    if isinstance(value, tuple | list):
        return tuple(_compute_key(item, get_params) for item in value)
    if isinstance(value, jax.Array):
        return get_identity_key(value)
    if isinstance(value, float) or hasattr(type(value), "__array__"):
        return _compute_array_key(value)
    try:
        hash(value)
    except TypeError:
        return get_identity_key(value)
    return id(type(value)), value


def _compute_jaxpr_key(jaxpr: Jaxpr, get_params: Callable[[JaxprEqn], Any]) -> Hashable:
    variable_indices: dict[Any, int] = {}

    def define_variables(variables: Any) -> Hashable:
        for variable in variables:
            variable_indices[variable] = len(variable_indices)
        return tuple(variable.aval for variable in variables)

    def get_atom_keys(atoms: Any) -> Hashable:
        return tuple(
            (atom.aval, _compute_array_key(atom.val)) if isinstance(atom, Literal) else variable_indices[atom]
            for atom in atoms
        )

    inputs = define_variables([*jaxpr.constvars, *jaxpr.invars])
    equation_keys = tuple(
        (
            equation.primitive,
            equation.ctx,
            _compute_key(get_params(equation), get_params),
            get_atom_keys(equation.invars),
            define_variables(equation.outvars),
        )
        for equation in jaxpr.eqns
    )
    return inputs, equation_keys, get_atom_keys(jaxpr.outvars)


def _compute_array_key(value: Any) -> Hashable:
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def get_identity_key(value: Any) -> Hashable:
    return KeyedValue(id(value), value)
