"""A call with its own rules for `jvp`, `vmap` and transposition.

JAX's own wrappers do not compose: under `custom_jvp`, `vmap` maps the rule's operations one by one, and
`custom_vmap` has no reverse mode. Here the innermost transform applies its rule first.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxloss._jax.fusibility import are_lowered_operands_materialized
from jaxloss._jax.platforms import PLATFORMS, Platform, assume_platform
from jaxloss._jax.tangents import compute_sparse_jvp, is_perturbed

type BroadcastBatch = Callable[[Array], Array]
"""Broadcasts a leading axis of size 1 to the size and sharding of the mapped axis."""


class TransformRules(NamedTuple):
    function: Callable[..., Any]
    """It need not be differentiable, and must close over no traced value."""
    jvp: Callable[[tuple, tuple], tuple[Any, Any]]
    """From primals and tangents to those of the result. Any tangent may be a symbolic zero."""
    vmap: Callable[..., Any]
    """`vmap(broadcast_batch, *args)` gets each array with a new leading axis, of size 1 if not mapped."""
    result_types: Any = None
    """If given, `function` is traced only when it is lowered, for one platform. It must have no effects."""
    key: Hashable = None
    """With `result_types`: equal for rules that compute the same."""
    fallback: Callable[..., Any] | None = None
    """Replaces `function` if lowering finds that XLA would fuse an operand's producer. It has no effects."""


@dataclass(frozen=True)
class _Call:
    key: Hashable
    rules: TransformRules = field(compare=False)
    in_tree: Any
    out_tree: Any
    out_avals: tuple
    transpose: Callable[[Any, Any], Any] | None = None
    pruned_params: tuple[dict[str, Any], ...] = field(default=(), compare=False)
    is_x64: bool = field(default_factory=lambda: jax.config.values["jax_enable_x64"])

    def __repr__(self) -> str:
        return getattr(self.rules.function, "__name__", "call")

    @property
    def result_paths(self) -> list[Any]:
        return [path for path, _ in jax.tree.leaves_with_path(self.out_tree.unflatten(self.out_avals))]


def call_with_rules(rules: TransformRules, *args: Any, pruned: Sequence[TransformRules] = ()) -> Any:
    """`rules.function(*args)`, or the last of `pruned` that gives each result that the program uses."""
    operands, in_tree = jax.tree.flatten(args)

    def create_params(
        rules: TransformRules, pruned_params: tuple[dict[str, Any], ...] = ()
    ) -> dict[str, Any]:
        if rules.result_types is None:
            jaxpr, result_types = jax.make_jaxpr(rules.function, return_shape=True)(*args)
            key, avals = object(), jaxpr.out_avals
        else:
            # JAX lowers equal calls once, but their operands may have different producers.
            key, jaxpr, result_types = object() if rules.fallback else rules.key, None, rules.result_types
            avals = [jax.typeof(leaf) for leaf in jax.tree.leaves(result_types)]
        call = _Call(key, rules, in_tree, jax.tree.structure(result_types), tuple(avals), None, pruned_params)
        return {"call": call, "jaxpr": jaxpr}

    params = create_params(rules, tuple(map(create_params, pruned)))
    return params["call"].out_tree.unflatten(_primitive.bind(*operands, **params))


def call_linear(
    forward: Callable[[Any, Any], Any],
    backward: Callable[[Any, Any], Any],
    constants: Any,
    tangents: Any,
    *,
    like: Any,
    vmap: Callable[..., Any],
) -> Any:
    """`forward(constants, tangents)`, which has the types of `like` and is traced only if it runs.

    Reverse mode calls `backward(constants, cotangents)`, with None for a cotangent that is zero.
    """
    operands, in_tree = jax.tree.flatten((constants, tangents))
    templates, out_tree = jax.tree.flatten(like)
    rules = TransformRules(forward, partial(compute_sparse_jvp, forward), vmap)
    call = _Call(object(), rules, in_tree, out_tree, tuple(map(jax.typeof, templates)), backward)
    return call.out_tree.unflatten(_primitive.bind(*operands, call=call, jaxpr=None))


def call_elementwise_linear(
    forward: Callable[[Array, Array], Array],
    backward: Callable[[Array, Array], Array],
    constant: Array,
    tangent: Array,
) -> Array:
    """`call_linear` for one tangent, and a constant of its rank that broadcasts against it."""

    def apply_vmap(broadcast_batch: BroadcastBatch, constant: Array, tangent: Array) -> Array:
        return call_elementwise_linear(forward, backward, constant, broadcast_batch(tangent))

    return call_linear(forward, backward, constant, tangent, like=tangent, vmap=apply_vmap)


def _evaluate_call(*operands: Array, call: _Call, jaxpr: Any, platform: Platform | None = None) -> list:
    if jaxpr is not None:
        return jaxpr_as_fun(jaxpr)(*operands)
    with jax.enable_x64(call.is_x64), assume_platform(platform):
        results = jax.tree.leaves(call.rules.function(*call.in_tree.unflatten(operands)))
        pairs = zip(results, call.out_avals, strict=True)
        return [jax.numpy.broadcast_to(result, aval.shape).astype(aval.dtype) for result, aval in pairs]


def _lower_call(context: Any, *operands: Any, call: _Call, jaxpr: Any, platform: Platform) -> Any:
    if call.rules.fallback and not are_lowered_operands_materialized():
        call, jaxpr = replace(call, rules=call.rules._replace(function=call.rules.fallback)), None
    return _lower_evaluation(context, *operands, call=call, jaxpr=jaxpr, platform=platform)


def _evaluate_abstractly(*_: Any, call: _Call, jaxpr: Any) -> tuple[tuple, Any]:
    return call.out_avals, frozenset() if jaxpr is None else jaxpr.effects


def _apply_jvp(primals: tuple, tangents: tuple, *, call: _Call, jaxpr: Any) -> tuple[list, list]:
    in_tangents = [SymbolicZero(leaf.aval) if isinstance(leaf, ad.Zero) else leaf for leaf in tangents]
    results = call.rules.jvp(*map(call.in_tree.unflatten, (primals, in_tangents)))
    values, out_tangents = map(jax.tree.leaves, results)
    return values, [
        tangent.astype(value.dtype) if is_perturbed(tangent) else ad.Zero(jax.typeof(value).to_tangent_aval())
        for value, tangent in zip(values, out_tangents, strict=True)
    ]


def _apply_transpose(cotangents: list, *operands: Any, call: _Call, jaxpr: Any) -> list[Array | None]:
    assert call.transpose is not None
    nonzero = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    results: list[Array | None] = [None] * len(operands)
    if any(cotangent is not None for cotangent in nonzero):
        constants = call.in_tree.unflatten(operands)[0]
        gradients = jax.tree.leaves(call.transpose(constants, call.out_tree.unflatten(nonzero)))
        results[-len(gradients) :] = gradients
    pairs = zip(results, operands, strict=True)
    return [result if ad.is_undefined_primal(operand) else None for result, operand in pairs]


def _apply_vmap(_: Any, operands: tuple, axes: tuple, *, call: _Call, jaxpr: Any) -> tuple[list, list]:
    pairs = list(zip(operands, axes, strict=True))
    mapped = [(operand, axis) for operand, axis in pairs if axis is not None]
    if not mapped:
        return _primitive.bind(*operands, call=call, jaxpr=jaxpr), [None] * len(call.out_avals)
    template, template_axis = mapped[0]

    def broadcast_batch(array: Array) -> Array:
        if array.shape[0] == template.shape[template_axis]:
            return array
        return jax.vmap(lambda _, unmapped: unmapped, (template_axis, None))(template, array.squeeze(0))

    batched = [array[None] if axis is None else jax.numpy.moveaxis(array, axis, 0) for array, axis in pairs]
    results = jax.tree.leaves(call.rules.vmap(broadcast_batch, *call.in_tree.unflatten(batched)))
    return results, [0] * len(results)


def _eliminate_dead_code(used: list[bool], *rule_args: Any) -> tuple[list[bool], Any]:
    equation = rule_args[-1]
    call, is_needed = equation.params["call"], any(used) or bool(equation.effects)
    outvars = dict(zip(call.result_paths, equation.outvars, strict=True))
    used_paths = {path for path, is_used in zip(outvars, used, strict=True) if is_used}
    for params in call.pruned_params:
        has_new_effects = params["jaxpr"] is not None and not params["jaxpr"].effects <= equation.effects
        if used_paths <= set(paths := params["call"].result_paths) <= outvars.keys() and not has_new_effects:
            pruned_call = replace(params["call"], pruned_params=call.pruned_params)
            equation = equation.replace(
                params=params | {"call": pruned_call}, outvars=[outvars[path] for path in paths]
            )
    return [is_needed] * len(equation.invars), equation if is_needed else None


_lower_evaluation = mlir.lower_fun(_evaluate_call)
_primitive = Primitive("jaxloss_call")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate_call)
_primitive.to_lojax = _evaluate_call  # type: ignore[method-assign]
_primitive.def_effectful_abstract_eval(_evaluate_abstractly)
for _platform in PLATFORMS:
    _lower = partial(_lower_call, platform=_platform)
    mlir.register_lowering(_primitive, _lower, platform=None if _platform == "other" else _platform)
ad.primitive_jvps[_primitive] = _apply_jvp
ad.primitive_transposes[_primitive] = _apply_transpose
batching.fancy_primitive_batchers[_primitive] = _apply_vmap
partial_eval.dce_rules[_primitive] = _eliminate_dead_code
