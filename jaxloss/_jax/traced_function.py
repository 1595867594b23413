"""A user function of scalars that is traced once, and can then run in any loop, mesh or `shard_map`.

JAX evaluates a jaxpr only with the types that it was traced with. Each derivative is therefore traced in the
context of the original call, where custom rules apply, and the primitives are bound again at each use.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh

from jaxloss._jax import compat, jaxprs
from jaxloss._jax.fingerprints import KeyedValue, compute_value_key, get_identity_key
from jaxloss._jax.linearity import is_linear
from jaxloss._jax.tangents import is_perturbed

# psum_invariant is the transpose of pvary.
_SHARDING_CAST_PRIMITIVES = {"pvary", "psum_invariant", "reshard", "sharding_constraint"}


class ScalarProgram(NamedTuple):
    jaxpr: Jaxpr
    mesh: AbstractMesh

    def __call__(self, *args: Array) -> list[Array]:
        def compute_jvp(primals: tuple, tangents: tuple) -> tuple[list[Array], list[Array]]:
            perturbed_indices = tuple(i for i, tangent in enumerate(tangents) if is_perturbed(tangent))
            outputs, jacobian_blocks = self(*primals), iter(self.trace_jacobian(perturbed_indices)(*primals))
            tangent_terms = (
                [_contract_tangent(next(jacobian_blocks), tangents[i], output) for i in perturbed_indices]
                for output in outputs
            )
            return outputs, [sum(rest, first) for first, *rest in tangent_terms]

        replay: Any = jax.custom_jvp(
            lambda *args: _replay_jaxpr(self.jaxpr, compat.get_varying_axes(args), *args)
        )
        replay.defjvp(compute_jvp, symbolic_zeros=True)
        return replay(*compat.cast_to_varying(args))

    def evaluate_rows(self, *args: Array) -> Array:
        """Evaluate the single output for each row. The last axis of each array is a flattened argument."""

        def evaluate_row(*args: Array) -> Array:
            pairs = zip(args, self.jaxpr.in_avals, strict=True)
            return self(*(array.reshape(aval.shape).astype(aval.dtype) for array, aval in pairs))[0]

        signature = ",".join(f"(size{i})" for i in range(len(args)))
        return jnp.vectorize(evaluate_row, signature=f"{signature}->()")(*args)[..., None]

    def trace_jacobian(self, perturbed_indices: tuple[int, ...]) -> "ScalarProgram":
        """Trace the derivative of each output with respect to the arguments at `perturbed_indices`."""

        def compute_jacobian(*args: Array) -> list[Array]:
            return jax.tree.leaves(jax.jacrev(jaxpr_as_fun(self.jaxpr), perturbed_indices)(*args))

        types = self.jaxpr.in_avals, self.jaxpr.out_avals
        with jax.sharding.use_abstract_mesh(self.mesh):
            jacobian = self._replace(jaxpr=jax.make_jaxpr(compute_jacobian)(*self.jaxpr.in_avals))
            has_backward_rule = jaxprs.contains_primitive(self.jaxpr.eqns, "custom_vjp_call")
            if has_backward_rule and not is_linear(
                partial(_compute_vjp, self.jaxpr, perturbed_indices), *types
            ):
                raise ValueError(
                    "token_loss has a custom_vjp whose backward rule is not linear in its cotangent, as when "
                    "it clips a gradient. A fused loss does not know that cotangent yet. Get the statistics "
                    "from linear_cross_entropy(..., return_aux=True), and apply the function to them."
                )
        return jacobian

    def find_used_arguments(self) -> list[bool]:
        """Return, for each argument, whether the single output depends on it."""
        return partial_eval.dce_jaxpr(self.jaxpr, [True])[1]

    def compute_cache_key(self, order: int) -> Hashable:
        """Equal only for programs with the same values and the same derivatives up to `order`."""
        jaxpr, keys = self.jaxpr, [compute_value_key(self.jaxpr)]
        # A custom rule may raise for an argument that the caller never differentiates.
        with contextlib.suppress(Exception):
            for _ in range(order):
                if not jaxprs.contains_primitive(jaxpr.eqns, "custom_jvp_call", "custom_vjp_call"):
                    break
                types = enumerate(jaxpr.in_avals)
                float_indices = tuple(
                    index for index, aval in types if jnp.issubdtype(aval.dtype, jnp.floating)
                )
                jaxpr = jax.make_jaxpr(partial(_compute_vjp, jaxpr, float_indices))(
                    jaxpr.in_avals, jaxpr.out_avals
                )
                keys.append(compute_value_key(jaxpr))
            return tuple(keys)
        return get_identity_key(self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedFunction:
    """A traced function as a pytree, which `jit` caches by its operations and not by its identity."""

    constants: list[Array]
    """The arrays that the function closes over. They are the first arguments of `program`."""
    keyed_program: KeyedValue = field(metadata={"static": True})

    @property
    def program(self) -> ScalarProgram:
        return self.keyed_program.value


def trace_function(function: Callable[..., Array], types: Sequence[Any]) -> TracedFunction:
    # A new lambda bypasses JAX's trace cache.
    jaxpr = jax.make_jaxpr(lambda *args: function(*args))(*types)
    program = ScalarProgram(jaxpr.with_consts([]), jax.sharding.get_abstract_mesh())
    # A program that is being staged may be differentiated later, by transforms that are not active yet.
    order = max(compat.count_derivative_traces(), 2 if compat.is_under_jit() else 0)
    return TracedFunction(list(jaxpr.consts), KeyedValue(program.compute_cache_key(order), program))


def _compute_vjp(jaxpr: Jaxpr, indices: tuple[int, ...], args: list[Array], cotangents: list[Array]) -> tuple:
    """The vector-Jacobian product of `jaxpr` for the arguments at `indices`."""

    def evaluate_selected(*selected: Array) -> list[Array]:
        return jaxpr_as_fun(jaxpr)(
            *(dict(enumerate(args)) | dict(zip(indices, selected, strict=True))).values()
        )

    return jax.vjp(evaluate_selected, *(args[index] for index in indices))[1](cotangents)


def _contract_tangent(jacobian_block: Array, tangent: Array, output: Array) -> Array:
    product = jacobian_block.astype(output.dtype) * lax.broadcast_to_rank(
        tangent.astype(output.dtype), jacobian_block.ndim
    )
    return jnp.sum(product, tuple(range(output.ndim, jacobian_block.ndim)))


def _replay_jaxpr(jaxpr: Jaxpr, axes: frozenset[Hashable], *args: Array) -> list[Array]:
    """Evaluate `jaxpr` with every value cast to vary along `axes`, so that all operand types agree."""

    def retrace_param(param: Any) -> Any:
        """Retrace `param` if it is the body of a loop or the branches of a conditional."""
        if type(param) is tuple:
            return tuple(map(retrace_param, param))
        if not isinstance(param, Jaxpr):
            return param
        placeholders = compat.cast_to_varying(
            [jnp.zeros(aval.shape, aval.dtype) for aval in param.in_avals], axes
        )
        return jax.make_jaxpr(partial(_replay_jaxpr, param, axes))(*placeholders)

    def replay_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        name, operands = equation.primitive.name, compat.cast_to_varying(operands, axes)
        if name in jaxprs.CALL_PRIMITIVES:
            return _replay_jaxpr(jaxprs.get_subjaxprs(equation)[0], axes, *operands)
        if name in _SHARDING_CAST_PRIMITIVES:
            return operands
        is_control_flow = name in jaxprs.CONTROL_FLOW_PRIMITIVES
        params = {
            key: None if key.endswith("sharding") else retrace_param(param) if is_control_flow else param
            for key, param in equation.params.items()
        }
        return jax.tree.leaves(equation.primitive.bind(*operands, **params))

    return compat.cast_to_varying(jaxprs.evaluate_jaxpr(jaxpr, args, replay_equation), axes)
