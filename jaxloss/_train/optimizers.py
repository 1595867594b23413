"""One update by any optax optimizer."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxloss._jax import fingerprints
from jaxloss._train.arrays import convert_to_device_array, map_arrays, match_dtypes
from jaxloss._train.master_params import widen_like

SGD = optax.identity()
"""Returns the gradient unchanged. `apply_optimizer` applies the learning rate, which is traced."""
_PER_EXAMPLE_MESSAGE = (
    "optimizer expects one gradient for each example, as optax.contrib.dpsgd does, but train passes it the "
    "batch's gradient. Write the step yourself, with jax.vmap(jax.grad(loss_fn))."
)


def get_fast_params(params: Any) -> Any:
    """The parameters to differentiate with respect to. `optax.lookahead` keeps a second set."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def get_slow_params(params: Any) -> Any:
    """The parameters to validate."""
    return params.slow if isinstance(params, optax.LookaheadParams) else params


def conjugate_leaves(gradient: Any) -> Any:
    """JAX's gradient for a complex parameter is the conjugate of the direction of steepest ascent."""
    return jax.tree.map(lambda leaf: leaf.conj() if jnp.iscomplexobj(leaf) else leaf, gradient)


def find_states(opt_state: Any, state_type: type) -> list:
    """The states of this type, at any depth in a wrapper or a chain."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, state_type))
    return [node for node in nodes if isinstance(node, state_type)]


def initialize_state(optimizer: optax.GradientTransformation, params: Any, saved_state: Any) -> Any:
    """`saved_state`, or a new state if it is None, for the master parameters `params`."""
    state = (
        optimizer.init(params) if saved_state is None else jax.eval_shape(lambda p: optimizer.init(p), params)
    )
    if bool(find_states(state, optax.LookaheadState)) == (get_fast_params(params) is params):
        raise TypeError(
            "optax.lookahead keeps two sets of parameters. With it, and only with it, pass "
            "optax.LookaheadParams.init_synced(arrays) as params."
        )
    if find_states(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise TypeError(_PER_EXAMPLE_MESSAGE)
    if saved_state is None:
        return state
    if len(set(map(jax.tree.structure, (saved_state, state)))) > 1:
        raise ValueError(
            "opt_state belongs to another optimizer or other params. Omit it to initialize a new state."
        )
    return widen_like(map_arrays(convert_to_device_array, saved_state, "opt_state"), state)


@jax.numpy_dtype_promotion("standard")
def apply_optimizer(
    optimizer: optax.GradientTransformation,
    learning_rate: Array | None,
    params: Any,
    state: Any,
    loss: Array,
    gradient: Any,
    value_fn: Callable[[Any], Array],
) -> tuple[Any, Any]:
    """The next parameters and state."""
    # Some optimizers reject keywords that others need. In order: Sophia; line searches and plateaus; SAM.
    common_keywords = {"value": loss, "grad": gradient, "value_fn": value_fn}
    keyword_sets: list[dict[str, Any]] = [
        common_keywords | {"obj_fn": value_fn},
        common_keywords,
        {"grad_fn": lambda params, _: conjugate_leaves(jax.grad(value_fn)(params))},
        {},
    ]
    errors = []
    for keywords in keyword_sets:
        try:
            updates, new_state = optimizer.update(gradient, state, params, **keywords)
            break
        except TypeError as error:
            if "argument" not in str(error):
                raise
            errors.append(error)
    else:
        raise TypeError(
            f"The optimizer cannot be called: {errors[0]}. train can pass it value, grad, value_fn and "
            "obj_fn, or else grad_fn. Bind any other argument first."
        ) from errors[0]
    if [*map(jnp.ndim, jax.tree.leaves(updates))] == [leaf.ndim - 1 for leaf in jax.tree.leaves(params)]:
        raise TypeError(_PER_EXAMPLE_MESSAGE)
    if learning_rate is not None:
        updates = jax.tree.map(lambda update: -learning_rate * update, updates)
    return optax.apply_updates(params, updates), match_dtypes(new_state, state, "opt_state")


def get_derivative_order(optimizer: Any, opt_state: Any) -> int:
    """How many times a step may differentiate the loss. Of optax's own optimizers, only Sophia takes two."""
    has_sophia = bool(find_states(opt_state, optax.contrib.SophiaState))
    return 1 if compute_fingerprint(optimizer) and not has_sophia else 2


def compute_fingerprint(optimizer: Any) -> Hashable | None:
    """A cache key that needs no tracing, if `optimizer` has only optax's functions and scalars; else None."""

    def compute_key(part: Any) -> Hashable:
        if part is None or type(part) in (bool, int, float, str):
            return repr(part)
        if isinstance(part, tuple):
            return tuple(map(compute_key, part))
        if isinstance(part, FunctionType) and part.__globals__.get("__name__", "").startswith("optax."):
            cells = tuple(cell.cell_contents for cell in part.__closure__ or ())
            keywords = tuple((part.__kwdefaults__ or {}).items())
            code_key = fingerprints.get_identity_key(part.__code__)
            return code_key, compute_key((cells, part.__defaults__, keywords))
        raise ValueError("The optimizer contains an object that may read mutable state.")

    try:
        return compute_key(optimizer)
    except (ValueError, RecursionError):
        return None
