"""Exact subtraction of integers that a conversion to float would round."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

# float32 represents the difference of two digits of this width exactly.
_DIGIT_BITS = 22


class WideInteger(NamedTuple):
    """Integers of up to 64 bits, as three digits of base 2²²."""

    high: Any
    middle: Any
    low: Any

    @classmethod
    def from_array(cls, integers: Any) -> "WideInteger":
        """Split a NumPy or JAX integer array into digits."""
        if integers.dtype.itemsize < 4:
            integers = integers.astype(np.int32)
        upper_bits, digit_mask = integers >> _DIGIT_BITS, 2**_DIGIT_BITS - 1
        digits = upper_bits >> _DIGIT_BITS, upper_bits & digit_mask, integers & digit_mask
        return cls(*(digit.astype(np.int32) for digit in digits))

    def to_float(self, dtype: np.dtype) -> Array:
        high, middle, low = (jnp.asarray(digit).astype(dtype) for digit in self)
        return (high * 2**_DIGIT_BITS + middle) * 2**_DIGIT_BITS + low


def subtract_exactly(left: Array | WideInteger, right: Array | WideInteger, dtype: np.dtype) -> Array:
    """Compute `left - right` for integers of any two dtypes, rounding only the result to `dtype`."""
    left_digits, right_digits = (
        operand if isinstance(operand, WideInteger) else WideInteger.from_array(operand)
        for operand in (left, right)
    )
    return WideInteger(*map(jnp.subtract, left_digits, right_digits)).to_float(dtype)
