"""Connectionist temporal classification, for labels that are not aligned with the frames."""

from typing import Annotated, Unpack

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._api import checks
from jaxloss._api.checks import register_check
from jaxloss._api.compilation import compile_loss
from jaxloss._api.inputs import Data
from jaxloss._api.options import Implementation, Keywords, Static, is_integer
from jaxloss._api.reduction import Reducer
from jaxloss._api.shapes import Shape
from jaxloss._api.targets import check_labels, get_exact_integer_limit
from jaxloss._backends.class_axis import INVALID_LABEL
from jaxloss._jax import compat
from jaxloss._jax.sharding import shard_leading_axes_like
from jaxloss._numerics.dtypes import convert_to_float, get_compute_dtype, is_float
from jaxloss._numerics.limits import set_nan_unless
from jaxloss._numerics.masking import apply_mask
from jaxloss._ops.ctc import compute_ctc_loss

type Lengths = Annotated[Data | None, "..."]


@compile_loss
def ctc(
    logits: Annotated[Data, "... frames classes"],
    labels: Annotated[Data, "... labels"],
    *,
    lengths: Lengths = None,
    label_lengths: Lengths = None,
    blank: Annotated[int, Static(is_integer, "one integer")] = 0,
    implementation: Implementation = "auto",
    **keywords: Unpack[Keywords],
) -> Array:
    """Connectionist temporal classification loss: -log Σ P(alignment), over the alignments of `labels`.

    An alignment assigns a class to each frame, and equals `labels` after repeats are merged and blanks are
    removed. It requires one frame per label, and one more between equal adjacent labels. A sequence with no
    alignment has a loss of inf and a gradient of 0; exclude it with `where`.

    Args:
        logits: Logits of shape [..., T, V], for T frames and V classes, including the blank.
        labels: Class indices of shape [..., L]. A label must not be the blank.
        lengths: Number of frames in each sequence, of shape [...]. Later frames may contain any value. None
            means T.
        label_lengths: Number of labels in each sequence, of shape [...]. Later labels may contain any value.
            None means L.
        blank: Index of the blank class; -1 is the last class.

    Returns:
        A scalar, or with `reduction="none"` one loss per sequence.

    Examples:
        >>> print(ctc([[[0.0, 0.0], [0.0, 0.0]]], [[1]]))
        0.287682
    """
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    _check_shapes(logits.shape, labels.shape, blank)
    reducer = Reducer(labels.shape[:-1], get_compute_dtype(logits), keywords)
    (frame_count, class_count), blank = logits.shape[-2:], blank % logits.shape[-1]
    frame_mask, is_valid_length = _compute_length_mask(reducer, lengths, frame_count, "lengths")
    label_mask, is_valid_label_length = _compute_length_mask(
        reducer, label_lengths, labels.shape[-1], "label_lengths"
    )

    hint = "To skip padding, pass label_lengths."
    labels = check_labels(label_mask, labels, class_count, hint)
    message = f"labels must not contain the blank, which is {{}}. {hint} To change the blank, pass blank."
    is_valid_label = register_check((labels != blank) | ~label_mask, labels, message) & (
        labels != INVALID_LABEL
    )
    is_valid = is_valid_length & is_valid_label_length & is_valid_label.all(-1)
    symbols = jnp.pad(labels, [(0, 0)] * len(reducer.shape) + [(1, 0)], constant_values=blank)
    arrays = convert_to_float(logits, reducer.dtype), jnp.maximum(symbols, 0), frame_mask, label_mask
    losses = compute_ctc_loss(
        implementation,
        *compat.cast_to_varying(
            [shard_leading_axes_like(array, logits, len(reducer.shape)) for array in arrays]
        ),
    )
    return reducer.reduce(set_nan_unless(is_valid, losses))


def _check_shapes(logits_shape: Shape, labels_shape: Shape, blank: int) -> None:
    if (
        len(logits_shape) != len(labels_shape) + 1
        or not labels_shape
        or logits_shape[:-2] != labels_shape[:-1]
    ):
        raise ValueError(
            f"The logits have shape {logits_shape} and the labels {labels_shape}, but they must be "
            "[..., frames, classes] and [..., labels]. For PyTorch's order, use logits.swapaxes(0, 1)."
        )
    if not -logits_shape[-1] <= blank < logits_shape[-1]:
        raise ValueError(f"blank is {blank}, but there are {logits_shape[-1]} classes.")


def _compute_length_mask(reducer: Reducer, lengths: Data | None, size: int, name: str) -> tuple[Array, Array]:
    """Return the mask of the indices below `lengths` in an axis of `size`, and which lengths are valid."""
    raw_lengths = reducer.check_rank(
        size if lengths is None else lax.stop_gradient(jnp.asarray(lengths)), name
    )
    counts = raw_lengths.astype(reducer.dtype)
    with checks.mask_checks(reducer.mask):
        message = f"{name} must be whole numbers from 0 to {size}, but one is {{}}."
        is_valid = register_check(
            (counts >= 0) & (counts <= size) & (counts == jnp.floor(counts)), counts, message
        )
        if is_float(raw_lengths):
            message = (
                f"{name} is {raw_lengths.dtype}, so {{}} may have been rounded. Keep lengths as integers."
            )
            is_valid &= register_check(counts < float(get_exact_integer_limit(raw_lengths)), counts, message)
    counts = jnp.broadcast_to(apply_mask(reducer.mask, jnp.where(is_valid, counts, size)), reducer.shape)[
        ..., None
    ]
    indices = lax.broadcast_to_rank(jnp.arange(size, dtype=reducer.dtype), counts.ndim)
    return indices < counts, apply_mask(reducer.mask, is_valid, True)
