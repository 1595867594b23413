"""Schedule-free optimizers, which take gradients at one iterate and are evaluated at another."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax.contrib import ScheduleFreeState, schedule_free_eval_params

from jaxloss._train.master_params import cast_like
from jaxloss._train.optimizers import find_states

_ROUNDING_TOLERANCE = 1e-6


def is_used(opt_state: Any) -> bool:
    return bool(find_states(opt_state, ScheduleFreeState))


@jax.numpy_dtype_promotion("standard")
def compute_eval_params(master_params: Any, opt_state: Any) -> Any:
    """The parameters to evaluate. A leaf that no schedule-free optimizer updates is unchanged."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    for state in find_states(opt_state, ScheduleFreeState):

        def convert_leaf(z: Any, leaf: Array, state: ScheduleFreeState = state) -> Array:
            return leaf if is_masked(z) else schedule_free_eval_params(state._replace(z=z), leaf)

        master_params = jax.tree.map(convert_leaf, state.z, master_params, is_leaf=is_masked)
    return master_params


@jax.jit
@jax.numpy_dtype_promotion("standard")
def restore_training_params(params: Any, saved_leaves: list[Array], opt_state: Any) -> Any:
    """The saved training iterate where `params` is its evaluation iterate, as in `best`; else `params`."""
    if [leaf.shape for leaf in jax.tree.leaves(params)] != [leaf.shape for leaf in saved_leaves]:
        return params
    saved = jax.tree.unflatten(jax.tree.structure(params), saved_leaves)

    def restore_leaf(leaf: Array, training: Array, evaluation: Array) -> Array:
        is_equal = abs(leaf - evaluation) <= _ROUNDING_TOLERANCE * (abs(training) + abs(evaluation))
        return jnp.where(is_equal, training.astype(leaf.dtype), leaf)

    return jax.tree.map(restore_leaf, params, saved, cast_like(compute_eval_params(saved, opt_state), params))
