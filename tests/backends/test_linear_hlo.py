"""The optimized HLO and machine code of the linear losses for an H100. It needs no GPU."""

import functools

import jax
import pytest

import jaxloss

pytest.importorskip("jax_plugins.xla_cuda13")
from benchmarks.gpu_specs import GPU_SPECS, create_aot_sharding, use_default_gpu
from benchmarks.hlo import list_launches
from benchmarks.linear_hlo import LinearProgram, analyze_linear_program
from jaxloss._backends.mosaic_gpu.linear.backend import _CONFIGS

pytestmark = pytest.mark.extended
MIB, GIB = 2**20, 2**30


def analyze_kernel(program, max_instructions):
    stats = analyze_linear_program(program)
    assert stats.matmul_count == (3 if program.gradient else 1)
    assert stats.pass_count == (program.has_bias and program.gradient)
    assert (stats.spilled_bytes, stats.is_serialized) == (0, False)
    assert max_instructions / 2 < stats.instructions <= max_instructions
    return stats


def test_the_linear_kernel_compiles_to_three_matmuls():
    """The temporaries have no room for a float32 gradient of the kernel."""
    assert analyze_kernel(LinearProgram(), 12).temporary_bytes < 2.2 * GIB


@pytest.mark.parametrize(
    ("program", "max_instructions"),
    [
        (LinearProgram(8190, 768, 50257, is_tied=True, config=_CONFIGS[1]), 14),
        (LinearProgram(4096, 2304, 32000, has_bias=True, has_predictions=True, softcap=30.0), 36),
        (LinearProgram(4096, 512, 8192, is_tied=True, dtype="float32", config=_CONFIGS[2]), 16),
    ],
    ids=["unaligned", "options", "float32"],
)
def test_other_variants(program, max_instructions):
    analyze_kernel(program, max_instructions)


def test_the_value_alone_has_one_matmul_and_no_logits():
    assert analyze_kernel(LinearProgram(32768, gradient=False), 11).temporary_bytes < 128 * MIB


def test_temporaries_grow_only_by_arrays_like_hidden():
    small, large = (analyze_linear_program(LinearProgram(count, is_tied=True)) for count in (32768, 327680))
    assert small.temporary_bytes <= 3 * GIB
    assert large.temporary_bytes - small.temporary_bytes <= 1.01 * 4 * 2560 * (327680 - 32768)


def compile_text(loss, *arguments):
    sharding = create_aot_sharding(GPU_SPECS["H100"])
    specs = [jax.ShapeDtypeStruct(*argument, sharding=sharding) for argument in arguments]
    with use_default_gpu("H100"):
        return jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*specs).compile().as_text()


@pytest.mark.parametrize("token_count", [2048, 8000])
def test_xla_with_no_mask_has_no_gather_and_one_chunk_no_accumulator(token_count):
    loss = functools.partial(jaxloss.linear_cross_entropy, implementation="xla")
    text = compile_text(
        loss, ((token_count, 2560), "bfloat16"), ((2560, 128256), "bfloat16"), ((token_count,), "int32")
    )
    launches = list_launches(text)
    assert " scatter(" not in text
    assert not any(" gather(" in launch.code and ",2560]" in launch.result_types for launch in launches)
    assert any("f32[2560,128256]" in launch.result_types for launch in launches) == (token_count > 2048)


def test_a_linear_divergence_reads_its_logits_only_in_the_row_kernel():
    loss = functools.partial(jaxloss.linear_kl_divergence, implementation="mosaic")
    launches = list_launches(compile_text(loss, *[((2048, 256), "bfloat16"), ((256, 32000), "bfloat16")] * 2))
    readers = [
        launch
        for launch in launches
        if "f32[65536000]" in launch.operand_types.replace("2048,32000", "65536000")
    ]
    assert ["mosaic_gpu" in launch.code for launch in readers] == [True]
