"""Run a function in plain JAX inside a kernel, with replacements for what Mosaic lacks or does slowly."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxloss._backends.mosaic_gpu import elementary, hardware
from jaxloss._jax import jaxprs
from jaxloss._jax.platforms import assume_platform
from jaxloss._numerics.logarithms import log1p_up_to_one, log1p_with_range_reduction


class KernelFunction:
    """`function`, which is traced once for arguments like `examples`. It may close over a row's scalars."""

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        with assume_platform("cuda"):
            self._jaxpr, self.result_types = jax.make_jaxpr(function, return_shape=True)(*examples)

    def __call__(self, *args: Any) -> Any:
        results = jaxprs.evaluate_jaxpr(self._jaxpr, jax.tree.leaves(args), _evaluate_equation)
        return jax.tree.unflatten(jax.tree.structure(self.result_types), results)


def call_in_kernel(function: Callable[..., Any], *args: Any) -> Any:
    return KernelFunction(function, *args)(*args)


def _divide_approximately(numerator: Array, denominator: Array) -> Array:
    """A correctly rounded division takes a branch, which only a row's scalars can afford."""
    return numerator * hardware.reciprocal(denominator) if np.ndim(denominator) else numerator / denominator


def _log1p(x: Array) -> Array:
    """Mosaic cannot take the bits of a scalar."""
    return log1p_with_range_reduction(x) if x.ndim else jnp.where(x < 1, log1p_up_to_one(x), jnp.log(1 + x))


_REPLACEMENTS: dict[str, Callable[..., Array]] = {
    "div": _divide_approximately,
    "exp": elementary.exp,
    "log1p": functools.partial(call_in_kernel, _log1p),
}


def _evaluate_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
    name = equation.primitive.name
    if name in jaxprs.CALL_PRIMITIVES:
        return jaxprs.evaluate_jaxpr(jaxprs.get_subjaxprs(equation)[0], operands, _evaluate_equation)
    if name in _REPLACEMENTS and equation.outvars[0].aval.dtype == np.float32:  # type: ignore[attr-defined]
        return [_REPLACEMENTS[name](*operands)]
    if name == "select_n":  # Mosaic does not broadcast a scalar condition.
        operands = list(jnp.broadcast_arrays(*operands))
    return jaxprs.bind_equation(equation, operands)
