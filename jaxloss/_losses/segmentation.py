"""Overlap losses for segmentation."""

from typing import Annotated, Unpack

import jax.numpy as jnp
from jax import Array

from jaxloss._api.checks import register_check
from jaxloss._api.compilation import compile_loss
from jaxloss._api.inputs import Data
from jaxloss._api.options import Axis, Keywords, NonNegative
from jaxloss._api.reduction import Reducer
from jaxloss._api.shapes import Shape, is_broadcastable, remove_axis
from jaxloss._api.targets import check_labels
from jaxloss._backends.class_axis import INVALID_LABEL, ClassAxis
from jaxloss._backends.cpu.reductions import sum_fused
from jaxloss._numerics.barriers import prevent_cse_on_cpu, prevent_primal_cse_on_cpu
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.limits import is_probability, set_nan_unless
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.means import compute_fraction


@compile_loss
def dice(
    probabilities: Annotated[Data, "examples ... classes"],
    targets: Annotated[Data, "examples ... | examples ... classes"],
    *,
    axis: Axis = -1,
    valid: Annotated[Data | None, "examples ... | examples ... classes"] = None,
    alpha: NonNegative = 0.5,
    beta: NonNegative = 0.5,
    smooth: NonNegative = 1.0,
    **keywords: Unpack[Keywords],
) -> Array:
    """Dice loss: 1 - (2 TP + smooth) / (2 TP + 2 alpha FP + 2 beta FN + smooth).

    TP = Σ min(p, t), FP = Σ p - TP and FN = Σ t - TP are summed over all axes but the example and class axes,
    so soft targets have a loss of 0 at p = t. Unequal `alpha` and `beta` give the Tversky loss. 0 / 0 is a
    loss of 0. `where` and `weights` apply to the unreduced shape [examples, classes].

    Args:
        probabilities: Probabilities p, with the examples on axis 0 and the classes on `axis`. A binary mask
            requires a class axis of size 1.
        targets: Targets t in [0, 1] with the shape of `probabilities`, or labels without the class axis.
        valid: Boolean or 0/1 mask of the pixels to include, with or without the class axis; an axis of size 1
            broadcasts. Other pixels may contain any value, such as label 255.
        alpha: Non-negative weight of the false positives.
        beta: Non-negative weight of the false negatives.
        smooth: Non-negative constant that is added to the numerator and the denominator.

    Returns:
        A scalar, or with `reduction="none"` an array of shape [examples, classes].

    Examples:
        >>> print(dice([[[0.9, 0.1], [0.4, 0.6]]], [[0, 1]], smooth=0, reduction="none"))
        [[0.217391 0.294118]]
    """
    probabilities, targets = jnp.asarray(probabilities), jnp.asarray(targets)
    shape = probabilities.shape
    axis = _check_class_axis(shape, targets.shape, axis)
    pixel_axes, is_dense = remove_axis(tuple(range(len(shape))), axis)[1:], targets.shape == shape
    reducer = Reducer(
        (shape[0], shape[axis]), get_compute_dtype(probabilities, targets if is_dense else None), keywords
    )
    pixel_mask = None if reducer.mask is None else jnp.expand_dims(reducer.mask, pixel_axes)
    has_valid_inputs = jnp.ones((1, 1), bool)
    if valid is not None:
        flags = _expand_valid_mask(jnp.asarray(valid), shape, axis)
        pixel_mask = flags.astype(bool) if pixel_mask is None else flags.astype(bool) & pixel_mask
        if flags.dtype != bool:
            message = "valid must be boolean or 0/1, but holds {}."
            has_valid_inputs &= register_check((flags == 0) | (flags == 1), flags, message).all(pixel_axes)
    if not is_dense:
        is_used = None if pixel_mask is None else pixel_mask.any(axis)
        labels = check_labels(is_used, targets, shape[axis], "Exclude pixels with valid=labels != -100.")
        targets = jnp.expand_dims(labels, axis)
        has_valid_inputs &= targets.min(pixel_axes, initial=0) != INVALID_LABEL

    # Without the barrier, a preceding softmax would materialize each term of the gradient.
    predictions = prevent_cse_on_cpu(probabilities.astype(reducer.dtype))

    def recompute_inputs() -> tuple[Array, ...]:
        """Block CSE, so that a CPU does not materialize the intermediates that two sums share."""
        p, (t, mask) = prevent_primal_cse_on_cpu(predictions), prevent_cse_on_cpu((targets, pixel_mask))
        return tuple(
            apply_mask(mask, array.astype(reducer.dtype))
            for array in (p, t if is_dense else ClassAxis(axis).get_indices(p) == t)
        )

    def sum_pixels(values: Array) -> Array:
        return (
            sum_fused(values, max(pixel_axes, key=shape.__getitem__)).sum(pixel_axes)
            if pixel_axes
            else values
        )

    p, t = recompute_inputs()
    is_in_range = _check_probabilities(p, "probabilities", "Apply a softmax or a sigmoid to logits.")
    if is_dense:
        is_in_range &= _check_probabilities(t, "targets", "Labels have no class axis.")
    true_positives = sum_pixels(
        (jnp.where(_is_below(p, t), p, t) if is_dense else p * t) + jnp.where(is_in_range, 0, jnp.nan)
    )
    alpha, beta, smooth = (jnp.asarray(option).astype(reducer.dtype) for option in (alpha, beta, smooth))
    p, t = recompute_inputs()
    # Summing the errors separately from the true positives avoids cancellation in a small loss.
    if is_dense:
        errors = sum_pixels(
            (p - t) * jnp.where(_is_below(p, t), -beta, apply_mask((p > t) | (t == 0), alpha))
        )
    else:  # For labels min(p, t) is p · t, which a CPU computes faster.
        errors = sum_pixels(alpha * p * (1 - t) + beta * (1 - p) * t)
    smoothed_overlap = set_nan_unless(
        apply_mask(reducer.mask, has_valid_inputs, True), true_positives + smooth / 2
    )
    return reducer.reduce(compute_fraction(errors, smoothed_overlap))


def _is_below(probabilities: Array, targets: Array) -> Array:
    """Where both are equal, a hard target gets the one-sided derivative, and a soft target gets 0."""
    return (probabilities < targets) | (targets == 1)


def _check_probabilities(values: Array, name: str, hint: str) -> Array:
    return register_check(is_probability(values), values, f"{name} must lie in [0, 1], but hold {{}}. {hint}")


def _check_class_axis(shape: Shape, targets_shape: Shape, axis: int) -> int:
    if not -len(shape) < axis < len(shape) or not axis:
        raise ValueError(
            f"The probabilities have shape {shape} and axis is {axis}, but examples must be on axis 0 and "
            "classes on another. Add a missing axis, as in probabilities[None] or probabilities[..., None]."
        )
    if targets_shape != shape and (targets_shape != remove_axis(shape, axis) or shape[axis] == 1):
        raise ValueError(
            f"The probabilities have shape {shape} and the targets {targets_shape}. Pass targets of the "
            "same shape or, with two classes or more, labels that lack the class axis (squeeze an axis of "
            f"size 1). The classes are assumed to be on axis={axis}."
        )
    return axis % len(shape)


def _expand_valid_mask(valid: Array, shape: Shape, axis: int) -> Array:
    flags = jnp.expand_dims(valid, axis) if valid.ndim == len(shape) - 1 else valid
    flags = flags if flags.ndim else flags.reshape((1,) * len(shape))
    if flags.ndim != len(shape) or not is_broadcastable(flags.shape, shape):
        raise ValueError(
            f"valid has shape {valid.shape}, but must have shape {remove_axis(shape, axis)} or {shape}; "
            "an axis of size 1 broadcasts."
        )
    return flags
