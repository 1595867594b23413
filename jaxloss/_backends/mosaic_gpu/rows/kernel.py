"""Any softmax op in Pallas Mosaic GPU: a block, or a cluster of them, holds a row in shared memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu.grid import map_over_rows
from jaxloss._backends.mosaic_gpu.rows import exchange
from jaxloss._backends.mosaic_gpu.rows.passes import (
    KernelInputs,
    KernelResults,
    KernelSpec,
    RowProgram,
    write_zeros,
)
from jaxloss._backends.mosaic_gpu.rows.segments import CachedInput, Row
from jaxloss._backends.mosaic_gpu.rows.term_cache import LOW_BITS_DTYPE, TermCache


def run_kernel(spec: KernelSpec, inputs: KernelInputs) -> tuple[KernelResults, tuple[Any, ...]]:
    """Each row's results, as [rows, 1], and the gradients. A masked row's results are undefined."""
    tiling, (row_count, class_count) = spec.tiling, inputs.logits[0].shape
    pass_count = 1 + (len(spec.op.compute_terms) if spec.op else 0)
    logits, distributions = jax.tree.map(jnp.ravel, inputs[:2])
    operands, in_tree = jax.tree.flatten(inputs._replace(logits=logits, distributions=distributions))
    out_types, out_tree = jax.tree.flatten(
        (
            jax.ShapeDtypeStruct((row_count, exchange.MAX_VALUE_COUNT), np.float32),
            tuple(
                None if dtype is None else jax.ShapeDtypeStruct((row_count * class_count,), dtype)
                for dtype in spec.gradient_dtypes
            ),
            exchange.get_block_values_type(tiling, pass_count, row_count),
        )
    )
    result_trees: list[Any] = []  # The op's passes name their sums only as they are traced.

    def softmax_op(*refs: Any) -> None:
        input_refs: KernelInputs = jax.tree.unflatten(in_tree, refs[: len(operands)])
        results_ref, gradient_refs, block_values = jax.tree.unflatten(out_tree, refs[len(operands) : -1])
        caches, low_bits, scratch = refs[-1]
        term_cache = TermCache(caches[1], low_bits) if tiling.caches_term else None
        paddings = [-np.inf] * len(logits) + [0.0]
        row = Row(tiling, list(map(CachedInput, jax.tree.leaves(input_refs[:2]), caches, paddings)))

        def run_row() -> None:
            program = RowProgram(spec, input_refs, exchange.Exchange(row, scratch, block_values), term_cache)
            results = program.run_passes(gradient_refs)
            pl.when(row.worker == 0)(lambda: exchange.store_scalars(results_ref, (row.index,), results))
            result_trees.append(jax.tree.structure(results))

        if input_refs.mask is None:
            run_row()
        else:
            is_masked = input_refs.mask[row.index] == 0
            jax.lax.cond(is_masked, lambda: write_zeros(row, jax.tree.leaves(gradient_refs)), run_row)

    cache_shape = (tiling.block_cache_size,)
    scratch_types = (
        [plgpu.SMEM(cache_shape, array.dtype) for array in jax.tree.leaves(inputs[:2])],
        plgpu.SMEM(cache_shape, LOW_BITS_DTYPE)
        if tiling.caches_term and logits[1].dtype != np.float32
        else None,
        exchange.get_scratch_types(tiling, pass_count),
    )
    grid = row_count, tiling.block_count, tiling.warpgroup_count
    outputs = map_over_rows(softmax_op, out_types, [scratch_types], *grid)(*operands)
    packed, gradients, _ = jax.tree.unflatten(out_tree, outputs)
    results = result_trees[-1].unflatten(
        packed[:, index : index + 1] for index in range(result_trees[-1].num_leaves)
    )
    return results, jax.tree.map(lambda gradient: gradient.reshape(row_count, class_count), gradients)
