"""Distance and contrastive losses on embeddings."""

import numbers
from typing import Annotated, Any, Unpack

import jax.numpy as jnp
from jax import Array

from jaxloss._api.compilation import compile_loss
from jaxloss._api.inputs import Data
from jaxloss._api.logits_loss import VectorLoss
from jaxloss._api.options import (
    FINITE_POSITIVE,
    Axis,
    Implementation,
    Keywords,
    NonNegative,
    Precision,
    Static,
)
from jaxloss._api.reduction import Reducer
from jaxloss._backends.class_axis import ClassAxis
from jaxloss._jax.indexing import flatten_and_replicate
from jaxloss._losses import contrastive_passes
from jaxloss._numerics.dtypes import get_compute_dtype, is_float
from jaxloss._numerics.masking import apply_mask
from jaxloss._ops import distances, norms

type Vectors = Annotated[Data, "... features"]
type NormOrder = Annotated[
    float, Static(lambda value: isinstance(value, numbers.Real) and float(value) >= 1, "at least 1, or inf")
]


@compile_loss
def cosine_distance(
    predictions: Vectors, targets: Vectors, *, axis: Axis = -1, **keywords: Unpack[Keywords]
) -> Array:
    """Cosine distance: 1 - ⟨prediction, target⟩ / (‖prediction‖ · ‖target‖).

    There is no epsilon: vectors may have any magnitude that their dtype represents. A zero vector gives 1,
    with a gradient of 0.

    Args:
        predictions: Vectors with their features on `axis`.
        targets: Vectors with the shape of `predictions`.
        axis: The feature axis.

    Returns:
        A scalar, or with `reduction="none"` one loss per pair of vectors.

    Examples:
        >>> print(cosine_distance([3e20, 4e20], [1.0, 0.0]))
        0.4
    """
    return VectorLoss((predictions, targets), keywords, axis).compute_loss(distances.COSINE)


@compile_loss
def triplet(
    anchors: Vectors,
    positives: Vectors,
    negatives: Vectors,
    *,
    margin: NonNegative = 1.0,
    p: NormOrder = 2,
    **keywords: Unpack[Keywords],
) -> Array:
    """Triplet margin loss: max(0, margin + ‖anchor - positive‖ - ‖anchor - negative‖).

    Args:
        anchors: Vectors of shape [..., D].
        positives: Vectors that should be close to `anchors`, with the same shape.
        negatives: Vectors that should be far from `anchors`, with the same shape.
        margin: Non-negative difference between the two distances at which the loss reaches 0.
        p: Order of the norm, a static value from 1 to inf.

    Returns:
        A scalar, or with `reduction="none"` one loss per triplet.

    Examples:
        >>> print(triplet([0, 0], [1, 2], [-1, -1], p=1))
        2.0
    """
    return VectorLoss((anchors, positives, negatives), keywords).compute_loss(
        distances.get_triplet_op(p), margin=margin
    )


@compile_loss
def info_nce(
    queries: Annotated[Data, "pairs ... features"],
    keys: Annotated[Data, "pairs+negatives ... features"],
    *,
    temperature: Annotated[Data, FINITE_POSITIVE] = 0.1,
    symmetric: bool = False,
    precision: Precision = None,
    implementation: Implementation = "auto",
    **keywords: Unpack[Keywords],
) -> Array:
    """InfoNCE loss: -log softmax(cos(query i, keys) / temperature)[i] for each query i.

    All leading axes form one batch; use `vmap` for separate batches. A masked pair is also excluded from the
    negatives. The matrix of cosines is never materialized.

    Args:
        queries: Vectors of shape [N, ..., D].
        keys: Vectors of shape [M, ..., D], with M ≥ N. Key i is the positive of query i, and all other keys
            are its negatives.
        temperature: Positive divisor of the cosines. It may be learned.
        symmetric: Whether to average each loss with the loss of key i among the queries, as CLIP does.
        precision: Precision of the matmuls. None selects "highest", or JAX's default if both inputs are in
            half precision.

    Returns:
        A scalar, or with `reduction="none"` one loss per query.

    Examples:
        >>> print(info_nce([[1.0, 0.0], [0.0, 2.0]], [[3.0, 0.0], [1.0, 1.0]], temperature=0.5))
        0.330085
    """
    queries, keys = jnp.asarray(queries), jnp.asarray(keys)
    _check_shapes(queries.shape, keys.shape)
    reducer = Reducer(queries.shape[:-1], get_compute_dtype(queries, keys), keywords)
    if precision is None and not all(
        is_float(array) and array.dtype.itemsize < 4 for array in (queries, keys)
    ):
        precision = "highest"  # A low temperature magnifies TF32's rounding of the cosines.
    keys, key_mask = flatten_and_replicate(keys), None
    if reducer.mask is not None:
        key_mask = flatten_and_replicate(jnp.broadcast_to(reducer.mask, reducer.shape)[..., None])
        key_mask = jnp.pad(key_mask, [(0, keys.shape[0] - key_mask.shape[0]), (0, 0)], constant_values=True)
    queries, keys = (
        _normalize_vectors(queries, reducer.expand_mask(-1), reducer.dtype),
        _normalize_vectors(keys, key_mask, reducer.dtype),
    )
    # Scale the queries, so that a learned temperature gets its gradient from theirs, without a second chunk
    # loop.
    queries /= jnp.asarray(temperature).astype(reducer.dtype)
    pairs = contrastive_passes.Pairs(queries, keys, key_mask, reducer.mask, reducer.weights)
    compute_loss = (
        contrastive_passes.compute_symmetric_loss if symmetric else contrastive_passes.compute_query_loss
    )
    return compute_loss(contrastive_passes.Config(reducer.reduction, precision, implementation), pairs)


def _check_shapes(query_shape: tuple[int, ...], key_shape: tuple[int, ...]) -> None:
    if (
        not query_shape
        or not query_shape[-1]
        or (
            key_shape != query_shape
            and (len(key_shape) < 2 or key_shape[1:] != query_shape[1:] or key_shape[0] < query_shape[0])
        )
    ):
        raise ValueError(
            f"queries has shape {query_shape} and keys {key_shape}, but they must be [N, ..., D] and "
            "[M, ..., D], with M at least N: first each query's positive, and then any additional negatives."
        )


def _normalize_vectors(vectors: Array, mask: Array | None, dtype: Any) -> Array:
    return norms.normalize_vectors(ClassAxis(-1), apply_mask(mask, vectors.astype(dtype)))[0]
