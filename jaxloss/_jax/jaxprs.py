"""Traverse a jaxpr, or evaluate it with some of its equations replaced."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxloss._jax import compat

CALL_PRIMITIVES = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"}
"""Primitives whose operands and results are those of their single inner jaxpr."""
CONTROL_FLOW_PRIMITIVES = {"cond", "scan", "while", "shard_map"}


def get_subjaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    return list(jaxprs_in_params(equation.params))


def iterate_equations(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yield each of `equations`, followed by the equations nested in it."""
    for equation in equations:
        yield equation
        for jaxpr in get_subjaxprs(equation):
            yield from iterate_equations(jaxpr.eqns)


def contains_primitive(equations: Sequence[JaxprEqn], *names: str) -> bool:
    return any(equation.primitive.name in names for equation in iterate_equations(equations))


def evaluate_jaxpr(
    jaxpr: Jaxpr,
    args: Sequence[Any],
    evaluate_equation: Callable[[JaxprEqn, list], Sequence[Any]],
    wrap_constant: Callable[[Any], Any] = lambda constant: constant,
) -> list:
    """Evaluate `jaxpr`, with `evaluate_equation(equation, operands)` computing each equation's results."""
    constants = map(wrap_constant, jaxpr.consts)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read_atoms(atoms: Sequence[Any]) -> list:
        return [wrap_constant(atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        results = evaluate_equation(equation, read_atoms(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read_atoms(jaxpr.outvars)


def bind_equation(equation: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def retrace_equation(
    equation: JaxprEqn, operands: Sequence[Array], evaluate_body: Callable[..., tuple[list[Array], Any]]
) -> tuple[list[Array], Any]:
    """Evaluate a call or a control-flow equation through `evaluate_body(jaxpr, args) -> (outputs, extra)`.

    Returns the equation's results, and the pytree `extra` summed over iterations or devices. A `while` has
    no `extra`. Custom derivative rules are dropped.
    """
    name, params, body = equation.primitive.name, equation.params, get_subjaxprs(equation)[0]

    def evaluate_args(*args: Array) -> tuple[list[Array], Any]:
        return evaluate_body(body, args)

    def evaluate_shard(*args: Array) -> tuple[list[Array], Any]:
        outputs, extra = evaluate_args(*args)
        return outputs, lax.psum(extra, tuple(params["newly_manual_axes"]))

    with equation.ctx.manager:
        if name == "cond":
            branches = [lambda *args, jaxpr=jaxpr: evaluate_body(jaxpr, args) for jaxpr in params["branches"]]
            if platforms := params.get("branches_platforms"):
                by_platform = {
                    platform: branch
                    for names, branch in zip(platforms, branches, strict=True)
                    for platform in names or ["default"]
                }
                return lax.platform_dependent(*operands[1:], **by_platform)
            return lax.switch(operands[0], branches, *operands[1:])
        if name == "scan":
            return _retrace_scan(equation, operands, evaluate_args)
        if name == "while":
            return _retrace_while(equation, operands, evaluate_body), None
        if name == "shard_map":
            return jax.shard_map(
                evaluate_shard,
                mesh=params["mesh"],
                in_specs=params["in_specs"],
                out_specs=(list(params["out_specs"]), jax.P()),
                axis_names=params["newly_manual_axes"],
                check_vma=params["check_vma"],
            )(*operands)
        if name == "remat2" and params["differentiated"] and params["prevent_cse"]:
            operands = lax.optimization_barrier(operands)
        outputs, extra = evaluate_args(*_constrain_shardings(operands, params.get("in_shardings")))
        return _constrain_shardings(outputs, params.get("out_shardings")), extra


def _constrain_shardings(arrays: Sequence[Array], shardings: Sequence[Any] | None) -> list[Array]:
    """Apply the `in_shardings` or `out_shardings` of a `jit` equation that is being inlined."""
    return [
        jax.device_put(array, sharding) if isinstance(sharding, jax.sharding.Sharding) else array
        for array, sharding in zip(arrays, shardings or [None] * len(arrays), strict=True)
    ]


def _retrace_scan(
    equation: JaxprEqn, operands: Sequence[Array], evaluate_args: Callable[..., tuple[list[Array], Any]]
) -> tuple[list[Array], Any]:
    constant_count, carry_count = compat.get_scan_operand_counts(equation)
    constants, loop_operands = operands[:constant_count], list(operands[constant_count:])

    def run_iteration(carry: list[Array], slices: list[Array]) -> tuple[list[Array], Any]:
        outputs, extra = evaluate_args(*constants, *carry, *slices)
        return outputs[:carry_count], (outputs[carry_count:], extra)

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    carry, (stacked, extras) = lax.scan(
        run_iteration, loop_operands[:carry_count], loop_operands[carry_count:], **options
    )
    return carry + stacked, jax.tree.map(lambda extra: extra.sum(0), extras)


def _retrace_while(
    equation: JaxprEqn, operands: Sequence[Array], evaluate_body: Callable[..., tuple[list[Array], Any]]
) -> list[Array]:
    params = equation.params
    body_start, carry_start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: evaluate_body(params["cond_jaxpr"], [*operands[:body_start], *carry])[0][0],
        lambda carry: evaluate_body(params["body_jaxpr"], [*operands[body_start:carry_start], *carry])[0],
        list(operands[carry_start:]),
    )
