"""Traced functions that share a compiled program whenever their jaxprs are equal.

`jit` caches by function identity, so it ignores a changed global and recompiles an equivalent lambda.
A `Traced` function is passed to `jit` as an argument instead, so that the cache key is its jaxpr.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxloss._jax import fingerprints, jaxprs

_MAX_CACHE_KEY_ELEMENTS = 2**18
_MAX_EMBEDDED_ELEMENTS = 2**10


@dataclass(frozen=True, eq=False)
class _Program:
    jaxpr: Jaxpr
    output_shapes: Any
    has_convolution: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    constants: list
    """The arrays that the function closes over, as operands, so that new values need no recompilation."""
    program: _Program = field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, (), *self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.program.output_shapes), outputs)


def trace_function(function: Callable[..., Any], *args: Any) -> Traced:
    jaxpr, shapes = stage_function(function, *args)
    if _embeds_large_constants(jaxpr.eqns):
        jaxpr = jax.make_jaxpr(lambda *args: _inline_constants(jaxpr, args)[0])(*jax.tree.leaves(args))
    body = jaxpr.with_consts([])
    key = fingerprints.compute_value_key(body), jax.tree.structure(shapes)
    # A copy, since JAX on a CPU may share the memory of a NumPy array that its owner changes later.
    constants = [
        constant if isinstance(constant, jax.Array) else jax.numpy.array(constant)
        for constant in jaxpr.consts
    ]
    has_convolution = functools.partial(jaxprs.contains_primitive, body.eqns, "conv_general_dilated")
    return Traced(constants, get_or_create(key, lambda: _Program(body, shapes, has_convolution())))


def compute_cache_key(jaxpr: Jaxpr, shapes: Any, order: int = 1) -> Hashable | None:
    """A key for a staged function, its constants and its derivatives up to `order`.

    None if the constants are too large for a key to keep alive.
    """
    element_count = sum(constant.size for constant in jaxpr.consts)
    if element_count > _MAX_CACHE_KEY_ELEMENTS or _embeds_large_constants(jaxpr.eqns):
        return None
    return fingerprints.compute_derivative_key(jaxpr, order), jax.tree.structure(shapes)


def _embeds_large_constants(equations: Sequence[JaxprEqn]) -> bool:
    """An inner `jit` holds the arrays that it closes over, so a cached program would keep them alive."""
    return any(
        constant.size > _MAX_EMBEDDED_ELEMENTS
        for equation in jaxprs.iterate_equations(equations)
        for jaxpr in jaxprs.get_subjaxprs(equation)
        for constant in jaxpr.consts
    )


def _inline_constants(jaxpr: Jaxpr, args: Sequence[Any]) -> tuple[list, None]:
    """Evaluate `jaxpr` such that large embedded constants become constants of the enclosing trace."""

    def evaluate_equation(equation: JaxprEqn, operands: list) -> list:
        can_retrace = equation.primitive.name in jaxprs.CALL_PRIMITIVES | jaxprs.CONTROL_FLOW_PRIMITIVES
        if can_retrace and _embeds_large_constants([equation]):
            return jaxprs.retrace_equation(equation, operands, _inline_constants)[0]
        return jaxprs.bind_equation(equation, operands)

    return jaxprs.evaluate_jaxpr(jaxpr, args, evaluate_equation), None


def get_or_create[Value](key: Hashable, create_value: Callable[[], Value]) -> Value:
    slot = _get_cache_slot(key)
    if not slot:
        slot.append(create_value())
    return slot[0]


@jax.jit
def call_jitted(function: Callable[..., Any], *args: Any) -> Any:
    """Call a callable pytree, such as a `Traced`."""
    return function(*args)


def stage_function(function: Callable[..., Any], *args: Any) -> tuple[Jaxpr, Any]:
    """The jaxpr of `function(*args)`, and the shapes of its outputs."""
    # The lambda is new each time, so JAX's trace cache always misses.
    jaxpr, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    if any(isinstance(constant, jax.Ref) for constant in jaxpr.consts):
        raise TypeError(
            "loss_fn or optimizer closes over a jax.Ref, which train cannot restore after a failed step. "
            "Pass its value as state=, and return the new one from loss_fn(params, batch, *, state)."
        )
    return jaxpr, shapes


@functools.lru_cache(maxsize=128)
def _get_cache_slot(key: Hashable) -> list:
    return []
