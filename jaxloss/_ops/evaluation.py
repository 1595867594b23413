"""Evaluate a row op on a backend, or by its reference."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxloss._backends.interface import Backend, Gradients, Outputs, RowCall, RowOp
from jaxloss._jax import compat
from jaxloss._numerics.dtypes import get_compute_dtype, is_float
from jaxloss._numerics.masking import MASK_FILL_VALUE, apply_mask, stop_masked_gradient
from jaxloss._numerics.optionals import fill_missing, select_by_flags, sum_optional


def evaluate_op(op: RowOp, backend: Backend | None, call: RowCall) -> tuple[Outputs, Gradients]:
    """The outputs, which are 0 in a masked row, and the gradients. No `backend` means the reference."""
    outputs: Outputs = {}
    gradients: Gradients = (None,) * len(call.logits)
    fast_ops = [] if backend is None or op.is_reference_only else filter(None, (op, op.delegate))
    for fast_op in (*fast_ops, None):
        remaining = [name for name in call.outputs if name not in outputs]
        names = tuple(name for name in remaining if fast_op is None or name in fast_op.outputs)
        if not names:
            continue
        cotangents = {
            name: 1.0 if cotangent is None else cotangent
            for name, cotangent in call.cotangents.items()
            if name in names and any(call.needs_grad)
        }
        needs_grad = tuple(flag and bool(cotangents) for flag in call.needs_grad)
        part = call._replace(outputs=names, cotangents=cotangents, needs_grad=needs_grad)
        if fast_op is None or backend is None:
            values, part_gradients = _evaluate_reference(op, part)
        elif fast_op.evaluate:
            values, part_gradients = fast_op.evaluate(backend, part)
        else:
            values, part_gradients = backend.evaluate_softmax(fast_op, part)
        outputs |= {name: apply_mask(call.mask, values[name]) for name in names}
        gradients = tuple(map(sum_optional, gradients, select_by_flags(part_gradients, needs_grad)))
    return compat.cast_to_varying(outputs, compat.get_varying_axes((call.data, call.mask))), gradients


def _evaluate_reference(op: RowOp, call: RowCall) -> tuple[Outputs, Gradients]:
    dtype, mask = get_compute_dtype(call.logits, call.data), call.mask
    logits = tuple(array.astype(dtype) for array in call.logits)
    data = {
        name: stop_masked_gradient(mask, array.astype(dtype)) if is_float(array) else array
        for name, array in call.data.items()
    }
    varying_axes = compat.get_varying_axes((call.data, mask, call.cotangents))

    def compute_outputs(differentiated: Gradients) -> tuple[Outputs, Outputs]:
        inputs = (apply_mask(mask, array, MASK_FILL_VALUE) for array in fill_missing(differentiated, logits))
        outputs = compat.cast_to_varying(op.reference(call.class_axis, *inputs, **data), varying_axes)
        return {name: apply_mask(mask, outputs[name]) for name in call.cotangents}, outputs

    if not call.cotangents:
        return compute_outputs(logits)[1], (None,) * len(logits)
    masked, pull_back, outputs = jax.vjp(
        compute_outputs, select_by_flags(logits, call.needs_grad), has_aux=True
    )

    def create_seed(output: Array, cotangent: Array | float) -> Array:
        # Where types do not say that devices share an output, JAX adds up a cotangent from each.
        shared_axes = compat.get_varying_axes(logits) - compat.get_varying_axes(output)
        copy_count = lax.axis_size(
            tuple(axis for axis in call.class_axis.mesh_axes if axis not in shared_axes)
        )
        return jnp.full_like(output, 1 / copy_count) * cotangent

    return outputs, pull_back({name: create_seed(masked[name], call.cotangents[name]) for name in masked})[0]
