"""The launch of the linear kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss._backends.mosaic_gpu.linear import epilogue, pipeline, tiling
from jaxloss._backends.mosaic_gpu.linear.interface import KernelInputs, KernelResults, KernelSpec


@functools.partial(jax.jit, static_argnums=0)
def run_kernel(spec: KernelSpec, inputs: KernelInputs) -> KernelResults:
    """The sizes of `hidden` and `weights` must be multiples of those of a swizzled tile."""
    config, token_count = spec.config, len(inputs.hidden)
    class_count = inputs.weights.shape[0 if spec.is_tied else 1]
    schedule = tiling.create_schedule(config, token_count, class_count, spec.sm_count)
    # The tensor memory accelerator clips its copies at the ends of an array. Plain loads and stores do not.
    padded_token_count = schedule.token_tile_count * config.cluster_token_count
    tokens = _pad_vectors(epilogue.precompute_token_values(inputs.tokens), padded_token_count)
    bias = _pad_vectors(inputs.bias, schedule.class_tile_count * config.tile_class_count)
    operands, in_tree = jax.tree.flatten(inputs._replace(bias=bias, tokens=tokens))

    dtype, per_tile = spec.exp_dtype, (schedule.class_tile_count, padded_token_count)
    out_types, out_tree = jax.tree.flatten(
        KernelResults(
            None if dtype is None else jax.ShapeDtypeStruct((token_count, class_count), dtype),
            jax.ShapeDtypeStruct(per_tile, np.float32),
            jax.ShapeDtypeStruct(per_tile, np.float32),
            jax.ShapeDtypeStruct(per_tile, np.int32) if spec.with_argmax else None,
        )
    )

    def exponentiate_logits(*refs: Any) -> None:
        input_refs: KernelInputs = jax.tree.unflatten(in_tree, refs[: len(operands)])
        result_refs, (stages, buffers) = jax.tree.unflatten(out_tree, refs[len(operands) : -1]), refs[-1]
        matmul = pipeline.Pipeline(schedule, input_refs.hidden, input_refs.weights, spec.is_tied, stages)
        matmul.run_warpgroups(
            epilogue.Epilogue(spec, class_count, input_refs, result_refs, buffers).start_tile
        )

    stage_count = config.count_stages(spec.shared_memory_bytes, dtype is not None)
    buffer_counts = tiling.CONSUMER_COUNT, tiling.OUTPUT_BUFFER_COUNT
    scratch_types = (
        pipeline.get_stage_types(config, stage_count, inputs.hidden.dtype, spec.is_tied),
        None if dtype is None else pipeline.get_swizzled_type((*buffer_counts, *spec.part_shape), dtype),
    )
    outputs = plgpu.kernel(
        exponentiate_logits,
        out_type=out_types,
        scratch_types=[scratch_types],
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        grid=(schedule.cluster_count,),
        grid_names=("cluster",),
        cluster=(config.cluster_size,),
        cluster_names=("block",),
        num_threads=tiling.CONSUMER_COUNT + 1,
        thread_name="warpgroup",
    )(*operands)
    exp, *statistics = jax.tree.unflatten(out_tree, outputs)
    return KernelResults(exp, *jax.tree.map(lambda array: array[:, :token_count], statistics))


def _pad_vectors(vectors: Any, size: int) -> Any:
    def pad_vector(vector: Array) -> Array:
        return jnp.pad(vector, (0, size - len(vector)))

    return jax.tree.map(pad_vector, vectors)
