"""What the linear kernel takes and gives, with no import of Pallas."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxloss._backends.mosaic_gpu.linear.tiling import LinearKernelConfig


class KernelSpec(NamedTuple):
    config: LinearKernelConfig
    sm_count: int
    shared_memory_bytes: int
    is_tied: bool
    exp_dtype: np.dtype | None
    """None if no gradient needs the exponentials."""
    with_argmax: bool


class TokenInputs(NamedTuple):
    """One value for each token."""

    label: Array
    """It may be out of range, if another device has its class."""
    shift: Array
    """A logit, before the soft cap and the temperature."""
    temperature: Array | None
    softcap: Array | None


class KernelInputs(NamedTuple):
    hidden: Array
    weights: Array
    bias: Array | None
    """In float32."""
    tokens: TokenInputs


class KernelResults(NamedTuple):
    """For e = exp(x - shift), where x are the logits, and x and the shift are both transformed.

    All but `exp` are [tiles along the classes, tokens].
    """

    exp: Any
    """[tokens, classes]: e times the soft cap's derivative, and 0 at the label."""
    sums: Any
    """Σ e, without the label's."""
    maxima: Any
    """Of the logits before the transform."""
    argmaxima: Any
    """The first class that has the maximum."""
