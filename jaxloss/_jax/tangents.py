"""Helpers for custom JVP rules, in which a tangent may be a symbolic zero."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero


def is_perturbed(tangents: Any) -> bool:
    """Whether any leaf of `tangents` is neither a symbolic zero nor of dtype float0."""
    return any(
        not isinstance(leaf, SymbolicZero) and leaf.dtype != jax.dtypes.float0
        for leaf in jax.tree.leaves(tangents)
    )


def apply_chain_rule(tangents: Sequence[Array], *derivatives: Callable[[], Array]) -> Array:
    """Return Σ derivative · tangent. A symbolic zero adds nothing, even if its derivative is infinite."""
    pairs = zip(derivatives, tangents, strict=True)
    return functools.reduce(
        operator.add,
        (_scale_tangent(derivative(), tangent) for derivative, tangent in pairs if is_perturbed(tangent)),
    )


def _scale_tangent(derivative: Array, tangent: Array) -> Array:
    return derivative * tangent.astype(derivative.dtype)


def compute_sparse_jvp(function: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    """Compute `jax.jvp` with respect to the perturbed leaves only."""
    leaves, treedef = jax.tree.flatten(primals)
    nonzero_tangents = {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangents)) if is_perturbed(leaf)}

    def evaluate_perturbed(perturbed_leaves: dict[int, Array]) -> Any:
        return function(
            *jax.tree.unflatten(treedef, [perturbed_leaves.get(i, leaf) for i, leaf in enumerate(leaves)])
        )

    return jax.jvp(evaluate_perturbed, ({i: leaves[i] for i in nonzero_tangents},), (nonzero_tangents,))
