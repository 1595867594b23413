"""The cosine distance and the triplet loss between embeddings."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.interface import Backend, Gradients, Outputs, RowCall, RowOp
from jaxloss._numerics.barriers import force_recompute
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.masking import apply_mask
from jaxloss._ops.norms import compute_norm, normalize_vectors


def _compute_reference_cosine(feature_axis: ClassAxis, *pair: Array) -> Outputs:
    """Half the squared distance between unit vectors is 1 - cos, and does not cancel at a small angle."""
    (first, is_first_zero), (second, is_second_zero) = (
        normalize_vectors(feature_axis, vectors) for vectors in pair
    )
    squares = feature_axis.sum(jnp.square(first - second))
    return {"loss": jnp.where(is_first_zero | is_second_zero, 1 + 0 * squares, squares / 2)}


def _evaluate_cosine(backend: Backend, call: RowCall) -> tuple[Outputs, Gradients]:
    dtype = get_compute_dtype(call.logits)
    norms = [
        backend.compute_norm(call, lambda array: array.astype(dtype), (vectors,)) for vectors in call.logits
    ]
    is_zero = (norms[0].scaled_norm == 0) | (norms[1].scaled_norm == 0)

    def compute_unit_vectors(previous: object) -> list[Array]:
        pairs = zip(*force_recompute(previous, norms, call.logits), strict=True)
        return [norm.normalize(vectors.astype(dtype)) for norm, vectors in pairs]

    first, second = compute_unit_vectors(norms)
    squares = call.class_axis.sum_branchless((first - second) * (first - second))
    loss = jnp.where(is_zero, 1 + 0 * squares, squares / 2)
    if not call.cotangents:
        return {"loss": loss}, (None, None)
    scale = jnp.where(is_zero, 0, jnp.ones_like(loss) * call.cotangents["loss"])
    first, second = compute_unit_vectors(loss)
    return {"loss": loss}, tuple(
        apply_mask(call.mask, ((unit - other) - loss * unit) * norm.normalize(scale))
        for unit, other, norm in zip((first, second), (second, first), norms, strict=True)
    )


COSINE = RowOp("cosine_distance", _compute_reference_cosine, evaluate=_evaluate_cosine)


def _compute_triplet_loss(margin: Array, to_positive: Array, to_negative: Array) -> Array:
    violation = margin + (to_positive - to_negative)
    return jnp.where(violation <= 0, 0, violation)


def _compute_reference_triplet(
    order: float, feature_axis: ClassAxis, anchor: Array, *others: Array, margin: Array
) -> Outputs:
    to_positive, to_negative = (compute_norm(feature_axis, anchor - other, order) for other in others)
    nan_factor = jnp.where(jnp.isnan(margin + to_positive + to_negative), jnp.nan, 1)
    return {"loss": _compute_triplet_loss(margin, to_positive, to_negative) * nan_factor}


def _evaluate_euclidean_triplet(backend: Backend, call: RowCall) -> tuple[Outputs, Gradients]:
    dtype = get_compute_dtype(call.logits)

    def subtract_vectors(anchor: Array, other: Array) -> Array:
        return anchor.astype(dtype) - other.astype(dtype)

    norms = [
        backend.compute_norm(call, subtract_vectors, (call.logits[0], other)) for other in call.logits[1:]
    ]
    loss = _compute_triplet_loss(call.data["margin"], norms[0].value, norms[1].value)
    if not call.cotangents:
        return {"loss": loss}, (None,) * 3
    norms, (anchor, *others) = force_recompute(loss, norms, call.logits)
    positive, negative = (
        norm.normalize(subtract_vectors(anchor, other)) for norm, other in zip(norms, others, strict=True)
    )
    scale, gradients = jnp.sign(loss) * call.cotangents["loss"], (positive - negative, -positive, negative)
    return {"loss": loss}, tuple(apply_mask(call.mask, gradient * scale) for gradient in gradients)


@functools.cache
def get_triplet_op(order: float) -> RowOp:
    evaluate = _evaluate_euclidean_triplet if order == 2 else None
    return RowOp("triplet", functools.partial(_compute_reference_triplet, order), evaluate=evaluate)
