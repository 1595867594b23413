"""Value checks. A failed check produces NaN under tracing, and an error for concrete inputs.

The compiled loss only multiplies by NaN where a check fails. If a concrete result is NaN, a diagnostic
program is compiled to identify the failed check.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxloss._jax import compat
from jaxloss._numerics.limits import set_nan_unless


class InvalidValueError(ValueError):
    """A concrete input contains a value for which the loss is not defined.

    Examples are an unmasked label that is out of range, a probability outside [0, 1], a distribution that
    does not sum to 1, and a negative weight. The message names the argument and the invalid value.

    Under `jit`, `vmap` or `shard_map`, traced values cannot raise an error, so the loss and its gradient are
    NaN instead. A constant option that is out of range always raises.

    Examples:
        >>> import jaxloss
        >>> jaxloss.softmax_cross_entropy([[0.5, -1.0, 2.0]], [3])
        Traceback (most recent call last):
        jaxloss.InvalidValueError: softmax_cross_entropy: labels must be whole numbers from 0 to 2, ...
    """

    __module__ = "jaxloss"


class ValueCheck(NamedTuple):
    is_valid: Array
    values: Array
    message: str

    def find_invalid_value(self) -> tuple[Array, Array]:
        """Return whether the check failed, and the largest invalid value."""
        is_valid, values = jnp.broadcast_arrays(self.is_valid, jax.lax.stop_gradient(self.values))
        # A reduction, unlike indexing, works for any sharding of `values`.
        return ~is_valid.all(), jnp.where(is_valid, -jnp.inf, values.astype(float)).max(initial=-jnp.inf)


@dataclass
class CheckCollector:
    """The checks of the loss that is being traced, and of the losses that it calls."""

    is_diagnosing: bool
    """Whether the diagnostic program is being traced, which needs the arrays of each check."""
    trace_state: object = field(default_factory=compat.get_trace_state)
    has_checks: bool = False
    checks: list[ValueCheck] = field(default_factory=list)


_active_collector: ContextVar[CheckCollector | None] = ContextVar("collector", default=None)
get_collector = _active_collector.get


@contextlib.contextmanager
def collect_checks(is_diagnosing: bool) -> Iterator[CheckCollector]:
    collector = CheckCollector(is_diagnosing)
    token = _active_collector.set(collector)
    try:
        yield collector
    finally:
        _active_collector.reset(token)


def is_diagnosing() -> bool:
    """Whether the diagnostic program is being traced. It cannot read checks in a loop or a custom JVP."""
    return (collector := get_collector()) is not None and collector.is_diagnosing


def register_check(is_valid: Array, values: Array, message: str) -> Array:
    """Register a check and return `is_valid`. `{}` in `message` is replaced by an invalid value."""
    if collector := get_collector():
        collector.has_checks = True
        # Tracers of an inner loop or transform must not escape it.
        if collector.is_diagnosing and collector.trace_state == compat.get_trace_state():
            collector.checks.append(ValueCheck(is_valid, values, message))
    return is_valid


def check_values(values: Array, is_valid: Array, message: str) -> Array:
    """Register a check on `values`, and return them with NaN where `is_valid` is false."""
    return set_nan_unless(register_check(is_valid, values, message), values)


@contextlib.contextmanager
def mask_checks(mask: Array | None) -> Iterator[None]:
    """Exempt the elements where `mask` is false from the checks registered in this context."""
    checks = collector.checks if (collector := get_collector()) else []
    start_index = len(checks)
    yield
    if mask is not None:
        checks[start_index:] = [
            check._replace(is_valid=check.is_valid | ~mask) for check in checks[start_index:]
        ]
