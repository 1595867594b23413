"""What an op's functions get in the row kernel: a `Tile` in registers."""

from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxloss._backends.mosaic_gpu.elementary import RowTransform
from jaxloss._backends.mosaic_gpu.launch import WARPGROUP_SIZE
from jaxloss._backends.mosaic_gpu.layouts import set_layout
from jaxloss._numerics.logit_transform import MAX_ROUNDING_DIFFERENCE
from jaxloss._numerics.softmax_stats import subtract_shift


class TileData(NamedTuple):
    """The tiles at one window, in float32."""

    logits: tuple[Array, ...]
    targets: Array | None
    """For distributions."""
    label_position: Array | None
    """For labels: the label, counted from the window's first class."""
    gradient_term: Array | None = None


class KernelTile:
    def __init__(self, data: TileData, input_index: int, transform: RowTransform, shift: Array) -> None:
        self._data, self._logits, self._shift = data, data.logits[input_index], shift
        self.values, self._derivative = transform.apply(self._logits)
        if transform.softcap is not None:
            # The cap is approximate, so it may round differently in each loop, and is not quite monotonic.
            tolerance = MAX_ROUNDING_DIFFERENCE * float(np.finfo(np.float32).eps) * abs(shift)
            self.values = jnp.where(self.values - shift >= -tolerance, shift, self.values)

    @cached_property
    def shifted(self) -> Array:
        return subtract_shift(self.values, self._shift)

    @cached_property
    def exp(self) -> Array:
        return jnp.exp(self.shifted)

    @property
    def is_masked(self) -> Array:
        return (self.values if self._derivative is None else self._logits) == -np.inf

    @property
    def targets(self) -> Array:
        assert self._data.targets is not None
        return self._data.targets

    def select(self, at_label: Any, elsewhere: Any) -> Array:
        size = self._logits.size
        positions = set_layout(lax.iota(np.int32, size), size // WARPGROUP_SIZE)
        return jnp.where(positions == self._data.label_position, at_label, elsewhere)

    def pull_back(self, gradient: Array) -> Array:
        """Through the soft cap. The temperature's factor is in the cotangents."""
        return gradient if self._derivative is None else gradient * self._derivative
