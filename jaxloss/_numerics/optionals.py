"""Sequences in which None stands for an array that is absent or zero."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxloss._numerics.dtypes import get_compute_dtype


def select_by_flags(items: Sequence[Any], flags: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(item if flag else None for item, flag in zip(items, flags, strict=True))


def fill_missing(items: Sequence[Any], defaults: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(default if item is None else item for item, default in zip(items, defaults, strict=True))


def sum_optional(*terms: Array | None) -> Any:
    """The sum of the terms that are not None, in float32 or wider; None if there are none."""
    present = [term for term in terms if term is not None]
    if len(present) < 2:
        return present[0] if present else None
    first, *others = (term.astype(get_compute_dtype(present)) for term in present)
    return sum(others, first)
