"""A row's cross-entropy, whose gradient also holds the row's part of the columns' cross-entropies.

| Data | For each | Is |
|---|---|---|
| `targets`, `scale` | row | its label, and the factor on its loss |
| `label_gradient` | row | the gradient of its label's column loss at this row |
| `column_max` | column | its largest logit |
| `column_factor` | column | the factor on its loss, over Σ exp(logit - `column_max`) |

The last two are separate, since a large maximum would round away the log of the factor.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.interface import Backend, Cotangents, Gradients, Outputs, RowCall, RowOp, RowState
from jaxloss._backends.tiles import Tile
from jaxloss._backends.xla import create_softmax_inputs
from jaxloss._numerics.exponential import exp
from jaxloss._ops.cross_entropy import create_loss_gradient
from jaxloss._ops.evaluation import evaluate_op

_ROUNDING_ULPS = 8


def _compute_column_gradient(class_axis: ClassAxis, logits: Array, data: dict[str, Array]) -> Array:
    maxima, factors = data["column_max"], data["column_factor"]
    if class_axis.mesh_axes:
        indices = class_axis.get_indices(logits)
        maxima, factors = (
            jnp.take_along_axis(array, indices, -1, mode="clip") for array in (maxima, factors)
        )
    # The maxima come from the transposed matmul, which may round differently.
    exponents = logits - maxima
    is_max = exponents > -_ROUNDING_ULPS * float(jnp.finfo(logits.dtype).eps) * abs(maxima)
    exponents -= lax.stop_gradient(jnp.where(is_max, exponents, 0))
    return jnp.where(
        class_axis.is_label(logits, data["targets"]), data["label_gradient"], factors * exp(exponents)
    )


def _compute_reference(class_axis: ClassAxis, logits: Array, **data: Array) -> Outputs:
    nll = 0 - class_axis.select(class_axis.log_softmax(logits), data["targets"])
    is_label = class_axis.is_label(logits, data["targets"])
    # Off the label, the gradient is an exponential, and so is its own integral.
    integral = class_axis.sum(
        _compute_column_gradient(class_axis, logits, data) * jnp.where(is_label, logits, 1)
    )
    return {"loss": data["scale"] * nll + (integral - lax.stop_gradient(integral))}


def _create_gradient(state: RowState, cotangents: Cotangents) -> Callable[[Tile], list[Array]]:
    compute_row_gradient = create_loss_gradient(state.stats[0], {}, state.data["scale"])

    def compute_gradient(tile: Tile) -> list[Array]:
        column_gradient = _compute_column_gradient(tile.input.class_axis, tile.values, state.data)
        return [(compute_row_gradient(tile)[0] + column_gradient) * cotangents["loss"]]

    return compute_gradient


SYMMETRIC_CROSS_ENTROPY = RowOp(
    "symmetric_cross_entropy",
    _compute_reference,
    lambda state: {"loss": state.data["scale"] * state.stats[0].nll},
    _create_gradient,
)


def _compute_reference_stats(class_axis: ClassAxis, logits: Array, *, targets: Array) -> Outputs:
    row_max = class_axis.max(logits)
    loss = 0 - class_axis.select(class_axis.log_softmax(logits), targets)
    return {"loss": loss, "max": row_max, "log_sum": class_axis.logsumexp(logits - row_max)}


def _evaluate_stats(backend: Backend, call: RowCall) -> tuple[Outputs, Gradients]:
    """A linear loss's XLA backends all shift by the maximum."""
    if call.cotangents:  # Only a second derivative needs these gradients.
        return evaluate_op(COLUMN_STATS, None, call)
    stats = backend.compute_stats(*create_softmax_inputs(COLUMN_STATS, call))
    return {"loss": stats.nll, "max": stats.shift, "log_sum": stats.log_sum_exp}, (None,)


COLUMN_STATS = RowOp(
    "column_stats", _compute_reference_stats, evaluate=_evaluate_stats, outputs=("loss", "max", "log_sum")
)
"""Cross-entropy, with its logsumexp split into the maximum and the log of the shifted sum."""
