"""Barriers that block CSE between passes, because XLA materializes any intermediate that they share."""

from typing import Any

import jax
from jax import Array, lax

from jaxloss._jax.platforms import dispatch_on_platform


def prevent_cse_on_cpu[Tree](arrays: Tree) -> Tree:
    """Return `arrays` behind a barrier on a CPU, which blocks CSE with earlier computations."""
    return dispatch_on_platform(lambda: arrays, cpu=lambda: add_barrier(arrays))


@jax.custom_jvp
def prevent_primal_cse_on_cpu(array: Array) -> Array:
    """Like `prevent_cse_on_cpu`, but without a barrier on the tangent.

    The cotangents of several copies are then summed in one loop, and are not materialized separately.
    """
    return prevent_cse_on_cpu(array)


prevent_primal_cse_on_cpu.defjvps(lambda tangent, *_: tangent)


def add_barrier[Tree](arrays: Tree) -> Tree:
    """Return `arrays` behind a barrier that blocks constant folding and CSE on every platform."""
    return lax.optimization_barrier(arrays)


def add_dependency[Tree](results: Any, arrays: Tree) -> Tree:
    """Make `arrays` depend on `results`, so that XLA materializes no intermediate between two passes."""
    return add_barrier((results, arrays))[1]


def force_recompute[Small, Large](results: Any, factors: Small, inputs: Large) -> tuple[Small, Large]:
    """Block CSE with the pass that computed `results`, so that XLA recomputes instead of materializing.

    The expensive arithmetic on `inputs` must depend on the small `factors`. On a GPU only `factors` then go
    through the barrier, so XLA can fuse the caller's cast, slice or `one_hot` into each pass. An input behind
    a barrier would have to be materialized.
    """
    return dispatch_on_platform(
        cuda=lambda: (add_dependency(results, factors), inputs),
        default=lambda: add_dependency(results, (factors, inputs)),
    )
