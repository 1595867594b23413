"""Check that a function which is traced on scalars would give the same results on whole arrays."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxloss._jax import jaxprs

# The function is traced on vectors of both lengths. An axis whose size differs is the element axis.
_PROBE_LENGTHS = 7919, 7927
_COLLECTIVES = ("psum", "pmax", "pmin", "ppermute", "all_", "random_bits")
_REDUCTIONS = ("reduce_sum", "reduce_m", "reduce_prod", "reduce_or", "reduce_and", "argm", "dot_general")
_ORDER_DEPENDENT = ("cum", "sort", "rev", "iota")
_SIZE_DEPENDENCE = "the size of an argument"


def find_cross_element_operation(
    function: Callable[..., Any], dtypes: Sequence[Any], scalar_jaxpr: Jaxpr
) -> str | None:
    """Return the name of an operation that makes one element's result depend on other elements, if any."""
    scalar_names = [equation.primitive.name for equation in jaxprs.iterate_equations(scalar_jaxpr.eqns)]
    if collective := _find_prefix(scalar_names, _COLLECTIVES):
        return collective
    try:
        first, second = (
            # A new lambda bypasses JAX's trace cache.
            jax.make_jaxpr(lambda *args: function(*args))(
                *(jax.ShapeDtypeStruct((length,), dtype) for dtype in dtypes)
            )
            for length in _PROBE_LENGTHS
        )
    except Exception:
        # `function` accepts only scalars, as with `lax.cond` or a shape assertion, so report any reduction.
        return _find_prefix(scalar_names, (*_REDUCTIONS, "cum", "sort"))

    pairs = list(zip_longest(*(jaxprs.iterate_equations(jaxpr.eqns) for jaxpr in (first, second))))
    if not all(left and right and left.primitive is right.primitive for left, right in pairs):
        return _SIZE_DEPENDENCE
    if name := next((left.primitive.name for left, right in pairs if _mixes_elements(left, right)), None):
        return name
    atoms = [(first.outvars, second.outvars), *((left.invars, right.invars) for left, right in pairs)]
    literals = (pair for left, right in atoms for pair in zip(left, right, strict=False))
    is_equal = (_have_equal_values(*pair) for pair in literals if isinstance(pair[0], Literal))
    return None if all(is_equal) else _SIZE_DEPENDENCE


def _find_prefix(names: Sequence[str], prefixes: tuple[str, ...]) -> str | None:
    return next((name for name in names if name.startswith(prefixes)), None)


def _have_equal_values(left: Any, right: Any) -> bool:
    return isinstance(right, Literal) and np.asarray(left.val).tobytes() == np.asarray(right.val).tobytes()


def _get_element_axes(left: Sequence[Any], right: Sequence[Any]) -> list[dict[int, int]]:
    """For each variable, the axes whose size differs between the two traces, with their first size."""
    shapes = ([getattr(atom.aval, "shape", ()) for atom in pair] for pair in zip(left, right, strict=False))
    return [
        {axis: size for axis, (size, other) in enumerate(zip(*pair, strict=False)) if size != other}
        for pair in shapes
    ]


def _mixes_elements(left: JaxprEqn, right: JaxprEqn) -> bool:
    inputs, outputs = (
        _get_element_axes(left.invars, right.invars),
        _get_element_axes(left.outvars, right.outvars),
    )
    name, params = left.primitive.name, left.params
    if name in jaxprs.CALL_PRIMITIVES | jaxprs.CONTROL_FLOW_PRIMITIVES:  # Their bodies are checked too.
        return params.get("length") != right.params.get("length")
    if any(list(axes.values()) != [_PROBE_LENGTHS[0]] for axes in outputs if axes or any(inputs)):
        return True
    if name.startswith(_ORDER_DEPENDENT):
        axes = [params.get("axis"), params.get("dimension"), *params.get("dimensions", ())]
        return any(axis in outputs[0] for axis in axes)
    if name == "gather" or name.startswith("scatter"):
        batch_axes = params["dimension_numbers"].operand_batching_dims
        return bool(inputs[1]) and any(axis not in batch_axes for axis in inputs[0])
    return False
