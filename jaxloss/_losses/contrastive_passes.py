"""Chunked cross-entropy along the rows of `queries @ keys.T`, and optionally along its columns.

One chunk loop in each direction takes six matmuls for the gradients. A sum or mean needs only four: one for
the column losses, and three for a loop over the rows that adds the column gradient to the row gradient.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._api.inputs import Transposed
from jaxloss._api.linear_loss import LinearLoss
from jaxloss._backends.linear_interface import LinearOperands
from jaxloss._jax.indexing import flatten_and_replicate, get_flat_row_indices, unflatten_like
from jaxloss._jax.tangents import compute_sparse_jvp, is_perturbed
from jaxloss._numerics.masking import apply_mask
from jaxloss._ops.cross_entropy import CROSS_ENTROPY
from jaxloss._ops.symmetric_cross_entropy import COLUMN_STATS, SYMMETRIC_CROSS_ENTROPY


class Pairs(NamedTuple):
    queries: Array
    keys: Array
    """A matrix, replicated on every device."""
    key_mask: Array | None
    """The mask of the keys, as a column."""
    mask: Array | None
    weights: Array | None

    def swap_roles(self) -> "Pairs":
        keys = flatten_and_replicate(self.queries)
        key_mask = None if self.key_mask is None else self.key_mask[: keys.shape[0]]
        return self._replace(
            queries=unflatten_like(self.keys[: keys.shape[0]], self.queries), keys=keys, key_mask=key_mask
        )

    @property
    def may_have_one_key(self) -> bool:
        """A symbolic key count may be 1 at run time."""
        return not isinstance(self.keys.shape[0], int) or self.keys.shape[0] < 2

    def create_loss(
        self, reduction: str, precision: lax.PrecisionLike, implementation: str = "xla"
    ) -> LinearLoss:
        keys, key_mask = self.keys, None if self.key_mask is None else self.key_mask[:, 0]
        # `LinearLoss` requires two classes, so append masked keys.
        if self.may_have_one_key:
            key_mask = jnp.pad(jnp.ones(keys.shape[0], bool) if key_mask is None else key_mask, (0, 2))
            keys = jnp.pad(keys, [(0, 2), (0, 0)])
        bias = (
            None if key_mask is None else apply_mask(key_mask, jnp.zeros(keys.shape[0], keys.dtype), -jnp.inf)
        )
        keywords: Any = {"where": self.mask, "weights": self.weights, "reduction": reduction}
        layer = LinearOperands(self.queries, Transposed(keys), bias)
        return LinearLoss(
            (layer,),
            keywords | {"chunk_size": None, "precision": precision, "implementation": implementation},
        )

    @property
    def labels(self) -> Array:
        return get_flat_row_indices(self.queries)[..., None]


class Config(NamedTuple):
    reduction: str
    precision: lax.PrecisionLike
    implementation: str


def compute_query_loss(config: Config, pairs: Pairs) -> Array:
    return pairs.create_loss(*config).compute_loss(CROSS_ENTROPY, targets=pairs.labels)


def compute_symmetric_loss(config: Config, pairs: Pairs) -> Array:
    needs_two_loops = (
        config.reduction == "none" or pairs.may_have_one_key or config.implementation == "mosaic"
    )
    return (_average_directions if needs_two_loops else _compute_fused_loss)(config, pairs)


def _average_directions(config: Config, pairs: Pairs) -> Array:
    return (compute_query_loss(config, pairs) + compute_query_loss(config, pairs.swap_roles())) / 2


_compute_fused_loss: Any = jax.custom_jvp(_average_directions, nondiff_argnums=(0,))


@partial(_compute_fused_loss.defjvp, symbolic_zeros=True)
def _compute_fused_loss_jvp(
    config: Config, primals: tuple[Pairs], tangents: tuple[Pairs]
) -> tuple[Array, Array]:
    (pairs,) = primals
    if is_perturbed(tangents[0].weights):
        return compute_sparse_jvp(partial(_average_directions, config), primals, tangents)
    row_loss, unweighted = pairs.create_loss(*config), pairs._replace(weights=None)
    scale = apply_mask(row_loss.mask, jnp.broadcast_to(row_loss.scale / 2, row_loss.shape))[..., None]
    column_loss = unweighted.swap_roles().create_loss("none", config.precision)
    column_stats = column_loss.evaluate(COLUMN_STATS, {"targets": pairs.labels}, ("max", "log_sum"))
    losses, maxima, log_sums = (column_stats[name][..., None] for name in ("loss", "max", "log_sum"))

    def index_by_column(values: Array) -> Array:
        """Keys beyond the last query have no column loss."""
        values = flatten_and_replicate(values)[:, 0]
        return lax.broadcast_to_rank(jnp.pad(values, (0, len(pairs.keys) - len(values))), scale.ndim)

    data = {
        "scale": scale,
        "label_gradient": scale * jnp.expm1(-losses),
        "column_max": index_by_column(maxima),
        "column_factor": index_by_column(scale * jnp.exp(-log_sums)),
    }

    def compute_row_loss(pairs: Pairs) -> Array:
        return pairs.create_loss("sum", config.precision).compute_loss(
            SYMMETRIC_CROSS_ENTROPY, targets=pairs.labels, **data
        )

    value, tangent = compute_sparse_jvp(
        compute_row_loss, (unweighted,), (tangents[0]._replace(weights=None),)
    )
    value = row_loss.mark_if_mean(lax.stop_gradient(value + (scale * losses).sum()))
    return _attach_derivatives(config, value, pairs), tangent


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_derivatives(config: Config, value: Array, pairs: Pairs) -> Array:
    """Return the precomputed `value` of `_compute_fused_loss`, with the derivatives of that function."""
    return value


@partial(_attach_derivatives.defjvp, symbolic_zeros=True)
def _attach_derivatives_jvp(
    config: Config, primals: tuple[Array, Pairs], tangents: tuple[Array, Pairs]
) -> tuple[Array, Array]:
    return compute_sparse_jvp(partial(_compute_fused_loss, config), primals[1:], tangents[1:])
