"""The KL divergence and the student's gradient on a CPU, in two to four exponentials a class.

With d = log(p / q) up to a constant, and u = d - Σ q · d, let t = q · (e^u - 1 - u) and T = Σ t. The
divergence is log1p(T), and p - q is (t + q · (u - T)) / (1 + T). No t is negative, and p's normalizer takes
no pass. The gradient's buffer holds t, and before that the target's exponentials, unless both fit the cache.

That gradient's error grows with -d, as an exponential's does with its exponent, and T can overflow. So a row
with a class far below the target's is recomputed by the XLA backend.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxloss._backends.cpu.blocking import map_over_row_blocks
from jaxloss._backends.cpu.buffers import fits_in_cache, materialize_and_sum
from jaxloss._backends.cpu.recompute import recompute_failed_rows
from jaxloss._backends.interface import Gradients, Outputs, RowCall, RowOp
from jaxloss._backends.xla import XLA_BACKEND, create_softmax_inputs
from jaxloss._numerics.barriers import add_barrier, add_dependency
from jaxloss._numerics.divergence_terms import split_max_difference, subtract_logits
from jaxloss._numerics.dtypes import get_compute_dtype
from jaxloss._numerics.exponential import exp
from jaxloss._numerics.limits import clamp_positive_infinity
from jaxloss._numerics.logarithms import log1p
from jaxloss._numerics.masking import apply_mask
from jaxloss._numerics.series import SERIES_BOUND, compute_exp_remainder
from jaxloss._numerics.softmax_stats import subtract_shift

_MIN_LOG_RATIO = -46.0


def is_supported(call: RowCall) -> bool:
    """A gradient needs a buffer of the compute dtype."""
    has_buffer = call.needs_grad == (True, False) and call.logits[0].dtype == get_compute_dtype(call.logits)
    return has_buffer or not call.cotangents


def evaluate_kl(op: RowOp, call: RowCall, is_in_loop: bool) -> tuple[Outputs, Gradients]:
    evaluate = partial(_evaluate_block, op, call, is_in_loop)
    arrays = call.logits, call.data, call.mask
    return (
        evaluate(*arrays) if call.cotangents else map_over_row_blocks(evaluate, call.class_axis.axis, *arrays)
    )


def _evaluate_block(
    op: RowOp, call: RowCall, is_in_loop: bool, logits: tuple[Array, ...], data: dict, mask: Array | None
) -> tuple[Outputs, Gradients]:
    class_axis, inputs = call.class_axis, create_softmax_inputs(op, call._replace(logits=logits, data=data))
    maxima = [clamp_positive_infinity(softmax_input.compute_max()) for softmax_input in inputs]
    offsets, max_difference = add_barrier(split_max_difference(maxima))

    def start_pass(previous: Array) -> tuple[Array, Array, Array]:
        """The student's and the target's shifted logits, and d."""
        values = [
            softmax_input.transform.apply_and_snap(array.astype(softmax_input.dtype), row_max)
            for softmax_input, array, row_max in zip(
                inputs, add_dependency(previous, logits), maxima, strict=True
            )
        ]
        student, target = map(subtract_shift, values, maxima)
        return student, target, subtract_logits(values, offsets) - max_difference

    exp_target = exp(start_pass(maxima[1])[1])
    exp_target, sum_exp = materialize_and_sum(exp_target, class_axis.axis)
    d = start_pass(sum_exp)[2]
    mean = (
        class_axis.sum(jnp.where(exp_target == 0, 0, jnp.where(d < _MIN_LOG_RATIO, jnp.nan, exp_target * d)))
        / sum_exp
    )
    # The first is q · e^u at the student's largest logit.
    student_factor, target_factor = add_barrier((exp(-mean) / sum_exp, 1 / sum_exp))

    # Inside a loop, XLA would not write t over the exponentials, since the fallback takes them.
    reuses_exp = not (is_in_loop and call.cotangents)
    student, target, d = start_pass(mean)
    q = (exp_target if reuses_exp else exp(target)) * target_factor
    u = jnp.where(q == 0, 1, d - mean)  # Where q is 0, it is neither near 0 nor infinite.
    terms = jnp.where(
        abs(u) < SERIES_BOUND, q * compute_exp_remainder(u), exp(student) * student_factor - (q + q * u)
    )
    terms, term_sum = materialize_and_sum(terms, class_axis.axis)

    def recompute_block(logits: tuple[Array, ...], data: dict[str, Array]) -> tuple[Array, ...]:
        """The unscaled gradient replaces t, and a `term_sum` of NaN marks such a row."""
        block = call._replace(
            logits=logits, data=data, mask=None, cotangents=dict.fromkeys(call.cotangents, 1.0)
        )
        outputs, (gradient, _) = XLA_BACKEND.evaluate_softmax(op, block)
        return outputs["loss"], *(() if gradient is None else (gradient, outputs["loss"] * jnp.nan))

    results = log1p(term_sum), *((terms, term_sum) if call.cotangents else ())
    has_failed = apply_mask(mask, jnp.isnan(term_sum))
    loss, *residuals = recompute_failed_rows(
        has_failed, results, recompute_block, class_axis.axis, logits, data
    )
    if not residuals:
        return {"loss": loss}, (None, None)
    terms, term_sum = residuals
    _, target, d = start_pass(loss)
    q = (exp_target if reuses_exp and fits_in_cache(exp_target) else exp(target)) * target_factor
    gradient = (terms + jnp.where(q == 0, 0, q * ((d - mean) - term_sum))) * add_barrier(1 / (1 + term_sum))
    gradient = inputs[0].transform.pull_back(add_dependency(loss, logits[0]), gradient)
    gradient = jnp.where(jnp.isnan(term_sum), terms, gradient) * call.cotangents["loss"]
    return {"loss": loss}, (apply_mask(mask, gradient), None)
