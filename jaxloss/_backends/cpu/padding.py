"""Pad a batch of short rows so that each CPU thread gets the same number.

A loop over short rows is vectorized across them, but only if the threads' ranges are equal. Otherwise it
takes several times as long, which is far more than the copies here cost.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._backends.cpu.blocking import flatten_leading_axes
from jaxloss._backends.cpu.reductions import is_unrolled, round_up_to_thread_count
from jaxloss._numerics.barriers import add_barrier

_MIN_PARALLEL_ROW_COUNT = 2**12  # XLA leaves fewer to one thread


def pad_rows_to_thread_count[Result](
    evaluate: Callable[..., Result], axis: int, logits: tuple[Array, ...], *others: Any
) -> Result:
    """`evaluate(logits, *others)`. All the arrays, and the results, have the rank of the logits."""
    shape = jnp.broadcast_shapes(*(array.shape for array in jax.tree.leaves(logits)))
    leading, row_count = shape[:-1], math.prod(shape[:-1])
    padding_count = round_up_to_thread_count(row_count) - row_count
    if not padding_count or row_count < _MIN_PARALLEL_ROW_COUNT or not is_unrolled(logits[0], axis):
        return evaluate(logits, *others)

    def pad_rows(array: Array) -> Array:
        if math.prod(array.shape[:-1]) == 1:
            return array.reshape(1, -1)
        rows = flatten_leading_axes(leading, array)
        # Behind barriers, XLA joins the two with a plain copy.
        return add_barrier(jnp.concatenate(add_barrier([rows, rows[:padding_count]])))

    def trim_rows(array: Array) -> Array:
        return add_barrier(array)[:row_count].reshape(*leading, -1)

    return jax.tree.map(trim_rows, evaluate(*jax.tree.map(pad_rows, (logits, *others))))
