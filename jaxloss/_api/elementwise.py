"""The wrapper for elementwise losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._api.inputs import Data
from jaxloss._api.options import Keywords
from jaxloss._api.reduction import ArithmeticCost, Reducer
from jaxloss._api.shapes import check_same_shape
from jaxloss._backends.cpu.reductions import MIN_TUNED_ELEMENT_COUNT
from jaxloss._jax.placement import is_local
from jaxloss._numerics.barriers import prevent_cse_on_cpu
from jaxloss._numerics.dtypes import get_compute_dtype, is_float
from jaxloss._numerics.integers import WideInteger, subtract_exactly
from jaxloss._numerics.masking import MASK_FILL_VALUE

_MIN_VECTORIZED_AXIS_SIZE = 128


def evaluate_elementwise(
    formula: Callable[..., Array],
    data: tuple[Data, ...],
    keywords: Keywords,
    *options: Data | None,
    fill_value: float = MASK_FILL_VALUE,
    cost: ArithmeticCost = "medium",
) -> Array:
    """Mask, weight and reduce `formula(*data, *options)`. See `Reducer.apply_formula`."""
    arrays = tuple(map(jnp.asarray, data))
    reducer = Reducer(
        check_same_shape(*(array.shape for array in arrays)), get_compute_dtype(arrays), keywords
    )
    if _should_flatten(reducer, arrays, options):
        arrays = prevent_cse_on_cpu(tuple(array.ravel() for array in arrays))
        reducer = Reducer(arrays[0].shape, reducer.dtype, keywords)
    return reducer.reduce(reducer.apply_formula(formula, arrays, *options, fill_value=fill_value), cost)


def _should_flatten(reducer: Reducer, arrays: tuple[Array, ...], options: tuple) -> bool:
    """XLA:CPU vectorizes a gradient only along the last axis, so a short one runs mostly as scalar code."""
    is_uniform = reducer.mask is None and reducer.weights is None and reducer.reduction != "none"
    return (
        is_uniform
        and all(jnp.ndim(option) == 0 for option in options if option is not None)
        and bool(is_local(arrays))
        and arrays[0].size >= MIN_TUNED_ELEMENT_COUNT
        and arrays[0].shape[-1] < _MIN_VECTORIZED_AXIS_SIZE
    )


def evaluate_on_error(
    formula: Callable[..., Array],
    data: tuple[Any, ...],
    keywords: Keywords,
    *options: Data,
    cost: ArithmeticCost = "medium",
) -> Array:
    """Evaluate `formula(data[0] - data[1], *data[2:], *options)`, subtracting integers exactly."""
    dtype, (predictions, targets, *extra_data) = get_compute_dtype(data), data
    operands = tuple(
        operand.to_float(dtype) if isinstance(operand, WideInteger) else operand
        for operand in (predictions, targets)
    )
    if any(map(is_float, jax.tree.leaves((predictions, targets)))):
        return evaluate_elementwise(
            lambda prediction, target, *args: formula(prediction - target, *args),
            (*operands, *extra_data),
            keywords,
            *options,
            cost=cost,
        )
    check_same_shape(*(operand.shape for operand in operands))
    return evaluate_elementwise(
        formula, (subtract_exactly(predictions, targets, dtype), *extra_data), keywords, *options, cost=cost
    )
