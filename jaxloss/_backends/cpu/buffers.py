"""Passes on a CPU whose results are materialized, mostly in the gradient's buffer."""

from functools import partial

from jax import Array

from jaxloss._backends.cpu.reductions import MAX_REUSED_BUFFER_SIZE, sum_cheap, sum_fused
from jaxloss._jax import compat
from jaxloss._numerics.barriers import add_barrier


def materialize_and_sum(values: Array, axis: int) -> tuple[Array, Array]:
    """For whole rows of values that can be materialized in the gradient's buffer."""
    values, compute_sum = add_barrier(values), partial(sum_fused, axis=axis, local=True, fold=False)
    if compat.CPU_FUSES_THROUGH_BARRIERS:
        return values, compute_sum(values)
    return values, sum_cheap(values, axis, True, compute_sum)


def fits_in_cache(values: Array) -> bool:
    """Whether another pass over them, or one more temporary like them, costs little."""
    return values.size <= 2 * MAX_REUSED_BUFFER_SIZE
