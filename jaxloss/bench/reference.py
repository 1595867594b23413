"""The float64 reference of a case, and the comparison of an implementation's output with it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloss.bench.cases import Case
from jaxloss.bench.inputs import Inputs, is_linear_operands

_BLOCK_ELEMENT_COUNT = 2**24
_CHECKED_ELEMENT_COUNT = 2**23
# Loose enough for a baseline that computes in half precision.
_LOOSE_LOSS_TOLERANCE, _LOOSE_GRADIENT_TOLERANCE = 0.05, 0.1


class Reference(NamedTuple):
    loss: float
    row_indices: list[np.ndarray]  # the checked rows of each gradient
    gradient_rows: list[np.ndarray]


def compute_reference(case: Case, inputs: Inputs) -> Reference:
    """Evaluate the first formulation in float64, one block of rows at a time."""
    row_count = block_size = case.shape[0]
    if case.spec.has_independent_rows:
        block_size = math.ceil(row_count / max(1, round(math.prod(case.shape) / _BLOCK_ELEMENT_COUNT)))
    objective = case.build_objective(next(iter(case.build_optax_functions().values())))
    weights = (
        np.ones(row_count) if inputs.mask is None else np.asarray(inputs.mask).reshape(row_count, -1).sum(1)
    )
    row_indices = list(map(_sample_row_indices, jax.tree.leaves(inputs.primals))) if case.gradient else []

    @jax.jit
    def evaluate_block(block: Inputs, start: int) -> list[Array]:
        block = jax.tree.map(lambda x: x.astype(float) if jnp.issubdtype(x.dtype, np.floating) else x, block)
        if not case.gradient:
            return [objective(*block)]
        loss, gradients = jax.value_and_grad(objective)(*block)
        starts = jax.tree.map(
            lambda x: (start, 0) if is_linear_operands(x) else start, gradients, is_leaf=is_linear_operands
        )
        return [loss, *map(_gather_rows, jax.tree.leaves(gradients), row_indices, jax.tree.leaves(starts))]

    totals: list[Any] = [0.0] * (1 + len(row_indices))
    with jax.enable_x64(True):
        for start in range(0, row_count, block_size):
            size = min(block_size, row_count - start)
            if weight := weights[start : start + size].sum():
                scale = 1.0 if case.spec.reduction == "sum" else float(weight / weights.sum())
                terms = evaluate_block(
                    inputs if size == row_count else _slice_rows(inputs, start, size), start
                )
                totals = [total + scale * term for total, term in zip(totals, terms, strict=True)]
        return Reference(float(totals[0]), row_indices, [np.asarray(total) for total in totals[1:]])


def compare_output(case: Case, output: tuple, reference: Reference, strict: bool) -> tuple[bool, dict]:
    """Return whether `output` is within tolerance, and its relative errors in the maximum norm."""
    errors = {"loss_error": abs(output[0].item() - reference.loss) / (abs(reference.loss) or 1)}
    has_matmul = case.features or not case.spec.has_independent_rows
    is_correct = errors["loss_error"] < ((1e-2 if has_matmul else 1e-4) if strict else _LOOSE_LOSS_TOLERANCE)
    if not case.gradient:
        return is_correct, errors
    finfo, gradient_errors = jnp.finfo(case.dtype), []
    for gradient, indices, expected in zip(jax.tree.leaves(output[1]), *reference[1:], strict=True):
        rows = gradient[indices]
        actual = np.asarray(rows.float().cpu() if hasattr(rows, "cpu") else rows).astype(np.float64)
        error, magnitude = abs(actual - expected), np.maximum(abs(expected), float(finfo.tiny))
        gradient_errors.append(error.max() / magnitude.max())
        is_correct &= bool(error.sum() < _LOOSE_GRADIENT_TOLERANCE * magnitude.sum())
        if strict and case.spec.has_continuous_gradient:
            # Scale by the mean, because the label's element dominates a wide row's gradient.
            # A matmul needs the maximum: its terms cancel, and a GPU rounds them to TF32.
            scale, tolerance = (magnitude.max(), 1e-2) if has_matmul else (magnitude.mean(), 1e-3)
            is_correct &= bool((error < max(tolerance, 2 * float(finfo.eps)) * (magnitude + scale)).all())
    return is_correct, errors | {"gradient_error": float(np.max(gradient_errors))}


def _sample_row_indices(array: Array) -> np.ndarray:
    """Select the first, last and random rows: a kernel may fail only at some alignments or offsets."""
    sample_size = len(array) * _CHECKED_ELEMENT_COUNT // array.size
    return np.union1d(np.random.default_rng(0).permutation(len(array))[:sample_size], [0, len(array) - 1])


def _slice_rows(inputs: Inputs, start: int, size: int) -> Inputs:
    def slice_leaf(leaf: Any) -> Any:
        if is_linear_operands(leaf):
            return leaf._replace(hidden=slice_leaf(leaf.hidden))
        return jax.lax.dynamic_slice_in_dim(leaf, start, size)

    return jax.tree.map(slice_leaf, inputs, is_leaf=is_linear_operands)


def _gather_rows(block: Array, indices: np.ndarray, start: int) -> Array:
    """Gather global row `indices` from a `block` that begins at row `start`. Other rows are zero."""
    local_indices = jnp.where(indices < start, len(block), indices - start)
    return jnp.take(block, local_indices, 0, mode="fill", fill_value=0)
