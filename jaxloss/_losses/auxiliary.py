"""Per-row statistics that a classification loss can return with the loss."""

from typing import NamedTuple

from jax import Array

from jaxloss._api.inputs import Data
from jaxloss._api.row_loss import RowLoss
from jaxloss._backends.class_axis import INVALID_LABEL
from jaxloss._backends.interface import RowOp
from jaxloss._numerics.masking import apply_mask


class Aux(NamedTuple):
    """The statistics that a loss returns with `return_aux=True`.

    They are computed from the logits after the soft cap and the temperature. Each field but `total_weight`
    has the shape of the unreduced loss. Under `jit`, an unused field costs nothing.

    Attributes:
        logsumexp: The logsumexp of each row's logits, or 0 in a masked row. Differentiable.
        predictions: The index of each row's first largest logit, or -1 in a masked row.
        total_weight: The divisor of the mean, as a scalar.
        entropy: The entropy of each row's softmax, or 0 in a masked row. Differentiable.
        log_prob: Σ target · log_softmax(logits) before label smoothing, or 0 in a masked row. Differentiable.
    """

    logsumexp: Array
    predictions: Array
    total_weight: Array
    entropy: Array
    log_prob: Array


def evaluate_with_aux(
    row_loss: RowLoss, op: RowOp, data: dict[str, Data | None], return_aux: bool
) -> Array | tuple[Array, Aux]:
    extra_outputs = tuple(name for name in Aux._fields if return_aux and name != "total_weight")
    outputs = row_loss.evaluate(op, data, extra_outputs)
    loss = outputs.pop("loss")
    if not return_aux:
        return loss
    outputs["predictions"] = apply_mask(row_loss.mask, outputs["predictions"], INVALID_LABEL)
    return loss, Aux(total_weight=row_loss.total_weight, **outputs)
