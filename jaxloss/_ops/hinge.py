"""The multiclass hinge. Other classes that tie for the highest score share their gradient evenly."""

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.class_axis import ClassAxis
from jaxloss._backends.interface import Backend, Gradients, Outputs, RowCall, RowOp
from jaxloss._numerics.barriers import add_barrier
from jaxloss._numerics.masking import apply_mask


def compute_hinge(margin: Array) -> Array:
    return jnp.where(margin >= 1, 0, 1 - margin)


def _compute_reference(class_axis: ClassAxis, scores: Array, *, labels: Array) -> Outputs:
    others = jnp.where(class_axis.is_label(scores, labels), -jnp.inf, scores)
    is_max = others == class_axis.max_or_nan(others)
    max_other = class_axis.sum(jnp.where(is_max, others, 0)) / class_axis.sum(is_max.astype(others.dtype))
    return {"loss": compute_hinge(class_axis.select(scores, labels) - max_other)}


def _evaluate(backend: Backend, call: RowCall) -> tuple[Outputs, Gradients]:
    (scores,), labels, class_axis = call.logits, call.data["labels"], call.class_axis
    if scores.dtype.itemsize == 1:  # Such a dtype may have no infinity.
        scores = scores.astype(jnp.bfloat16)
    others, label_score = (
        jnp.where(class_axis.is_label(scores, labels), -jnp.inf, scores),
        class_axis.select(scores, labels),
    )
    max_other, tie_count, is_max = backend.find_max_ties(class_axis, others)
    loss = compute_hinge(label_score - max_other.astype(label_score.dtype))
    if not call.cotangents:
        return {"loss": loss}, (None,)
    derivative = apply_mask(call.mask, jnp.sign(loss) * call.cotangents["loss"])
    at_max = jnp.where(derivative == 0, 0, derivative / tie_count)
    if not class_axis.local:
        others = add_barrier((scores, at_max))[0]
    at_others = jnp.where(others == max_other, at_max, 0 * at_max) if is_max is None else is_max * at_max
    return {"loss": loss}, (jnp.where(class_axis.is_label(scores, labels), -derivative, at_others),)


MULTICLASS_HINGE = RowOp("multiclass_hinge", _compute_reference, evaluate=_evaluate)
