"""Shared memory for `RowState.gradient_term`, which replaces the second input there."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jaxloss._backends.mosaic_gpu.rows.segments import Window

LOW_BITS_DTYPE = np.uint16


class TermCache(NamedTuple):
    input_cache: Any
    low_bits: Any
    """For a half-precision input, whose cache holds only the high 16 bits of a term. Otherwise None."""

    def store_term(self, window: Window, term: Array) -> None:
        if self.low_bits is not None:
            bits = lax.bitcast_convert_type(term, np.uint32)
            self.low_bits[window.in_cache] = bits.astype(LOW_BITS_DTYPE)
            term = lax.bitcast_convert_type((bits >> 16).astype(LOW_BITS_DTYPE), self.input_cache.dtype)
        self.input_cache[window.in_cache] = term

    def load_term(self, window: Window) -> Array:
        term = window.load_tile(self.input_cache)
        if self.low_bits is None:
            return term
        high_bits = lax.bitcast_convert_type(term, LOW_BITS_DTYPE).astype(np.uint32)
        bits = high_bits << 16 | window.load_tile(self.low_bits).astype(np.uint32)
        return lax.bitcast_convert_type(bits, np.float32)
