"""The SASS of the softmax kernels. It needs the CUDA plugin and nvdisasm, not a GPU."""

import functools

import jax
import pytest

import jaxloss

pytest.importorskip("jax_plugins.xla_cuda13")
from benchmarks import sass
from benchmarks.gpu_specs import GPU_SPECS, use_default_gpu
from benchmarks.hlo import analyze_hlo
from jaxloss._backends.mosaic_gpu import launch
from jaxloss._backends.mosaic_gpu.labels import tiling
from jaxloss._backends.mosaic_gpu.labels.backend import LabelKernelBackend
from jaxloss._backends.tuning import get_default_gpu

pytestmark = pytest.mark.extended
MAX_INSTRUCTIONS = {"plain": 22, "softcap": 50}


def check_loads_and_spills(kernel, gradient=True):
    assert kernel.spilled_bytes == 0
    assert kernel.wide_loads > 0
    # The label, its logit, the scale, the options, and the two ends of a row in each of four loops.
    assert kernel.narrow_loads <= 14
    assert (kernel.wide_stores > 0) == gradient


def compile_and_check(gpu, class_count, options, gradient=True, **keywords):
    kernel = sass.compile_kernel(gpu, class_count, options, gradient, **keywords)
    check_loads_and_spills(kernel, gradient)
    assert kernel.architecture == f"sm_{GPU_SPECS[gpu].major}{GPU_SPECS[gpu].minor}"
    assert {loop.writes_gradient for loop in kernel.loops} == {False, gradient}
    assert kernel.count_blocks_per_sm(GPU_SPECS[gpu]) >= 2
    assert kernel.loads_in_flight >= (3 if options == "all" else 4)
    return kernel


@pytest.mark.parametrize("options", MAX_INSTRUCTIONS)
@pytest.mark.parametrize("class_count", [32000, 50257, 131071, 262144])
def test_instructions_and_occupancy(class_count, options):
    # The two larger class counts exceed 2³¹ elements.
    assert (
        compile_and_check("H100", class_count, options, row_count=20_000).instructions
        <= MAX_INSTRUCTIONS[options]
    )


@pytest.mark.parametrize(
    ("class_count", "dtype", "options", "gradient"),
    [
        (131071, "bfloat16", "all", True),
        (50257, "bfloat16", "temperature", True),
        (50257, "float32", "plain", True),
        (50257, "float32", "all", True),
        (32000, "bfloat16", "plain", False),
        (131071, "bfloat16", "all", False),
        (50257, "float16", "plain", False),
        (50257, "float16", "all", False),
    ],
)
def test_other_dtypes_and_options(class_count, dtype, options, gradient):
    compile_and_check("H100", class_count, options, gradient, dtype=dtype)


def compile_row_kernel(gpu, class_count, loss, options="plain", **keywords):
    kernel = sass.compile_kernel(gpu, class_count, options, kernel="row_kernel", loss=loss, **keywords)
    assert kernel.architecture == f"sm_{GPU_SPECS[gpu].major}{GPU_SPECS[gpu].minor}"
    assert kernel.spilled_bytes == 0
    assert kernel.wide_loads > 0
    assert kernel.wide_stores > 0
    assert kernel.count_blocks_per_sm(GPU_SPECS[gpu]) >= 1
    assert kernel.passes == (2 if loss in ("labels", "entropy") else 3)
    return kernel


@pytest.mark.parametrize(
    ("loss", "class_count", "max_instructions"),
    [
        ("labels", 262143, 23),
        ("distributions", 50257, 36),
        ("entropy", 32000, 28),
        ("kl", 128256, 72),
        ("js", 128256, 120),
    ],
)
def test_row_kernel_instructions_and_occupancy(loss, class_count, max_instructions):
    kernel = compile_row_kernel("H100", class_count, loss, row_count=20_000)
    assert max_instructions / 2 < kernel.instructions <= max_instructions
    assert kernel.count_blocks_per_sm(GPU_SPECS["H100"]) >= 2


def test_row_kernel_on_float32_rows_that_no_cluster_holds():
    compile_row_kernel("H100", 262144, "kl", dtype="float32")


def test_a_row_too_narrow_for_a_loop():
    check_loads_and_spills(sass.compile_kernel("H100", 1000, "all", dtype="float32", row_count=77))


@pytest.mark.parametrize("gpu", ["A100", "L4", "B200", "RTX5090"])
def test_other_gpus(gpu):
    compile_and_check(gpu, 131071, "all")
    compile_row_kernel(gpu, 50257, "js")
    compile_row_kernel(gpu, 262143, "distributions", "all")


@pytest.mark.parametrize(("gpu", "kib"), [("H100", 109), ("A100", 77), ("L4", 45)])
def test_cache_size_depends_on_gpu_shared_memory(gpu, kib):
    with use_default_gpu(gpu):
        assert launch.get_cache_bytes(get_default_gpu().shared_memory_bytes) == kib * 1024


@pytest.mark.parametrize(("gpu", "passes"), [("H100", 2), ("A100", 3), ("T4", 3)])
def test_default_implementation_depends_on_gpu(gpu, passes):
    specs = ((8192, 50257), "bfloat16"), ((8192,), "int32")
    with use_default_gpu(gpu):
        assert analyze_hlo(gpu, jax.value_and_grad(jaxloss.softmax_cross_entropy), *specs).passes == passes


def test_the_kernel_compiles_with_every_option():
    loss = functools.partial(jaxloss.softmax_cross_entropy, implementation="mosaic", **sass.OPTIONS["all"])
    with use_default_gpu("H100"):
        assert (
            analyze_hlo(
                "H100", jax.value_and_grad(loss), ((8192, 50257), "bfloat16"), ((8192,), "int32")
            ).passes
            == 2
        )


def test_the_row_kernel_compiles():
    loss = functools.partial(jaxloss.js_divergence, implementation="mosaic", temperature=2.0)
    with use_default_gpu("H100"):
        assert analyze_hlo("H100", jax.value_and_grad(loss), *[((8192, 50257), "bfloat16")] * 2).passes == 3


def test_a_cluster_with_a_prefetch_compiles(monkeypatch):
    blocks = tiling.KernelConfig(2, 4, 109 * 1024, cluster_size=8, prefetch=True)
    monkeypatch.setattr(LabelKernelBackend, "get_kernel_config", lambda *_: blocks)
    row = tiling.tile_row(151_937, 2, blocks, with_gradient=True)
    assert (row.block_count, row.is_fully_cached) == (3, True)
    loss = jax.value_and_grad(lambda *arrays: jaxloss.softmax_cross_entropy(*arrays, implementation="mosaic"))
    with use_default_gpu("H100"):
        assert analyze_hlo("H100", loss, ((8192, 151_937), "bfloat16"), ((8192,), "int32")).passes == 2


def test_t4_is_rejected():
    specs = jax.ShapeDtypeStruct((8, 50257), "bfloat16"), jax.ShapeDtypeStruct((8,), "int32")
    with use_default_gpu("T4"), pytest.raises(ValueError, match=r"compute capability 8\.0 .* not 7\.5"):
        jax.eval_shape(
            lambda *arrays: jaxloss.softmax_cross_entropy(*arrays, implementation="mosaic"), *specs
        )


def test_instruction_count_of_a_known_listing():
    listing = """
        /*0000*/ LDG.E R0, [R2] ;
.L_x_0:
        /*0010*/ LDG.E.128 R4, [R2] ;
        /*0020*/ LDG.E.128 R8, [R2+0x800] ;
        /*0030*/ MUFU.EX2 R1, R7 ;
        /*0040*/ LDG.E.128 R12, [R2+0x1000] ;
        /*0050*/ STG.E.128 [R2], R8 ;
        /*0060*/ @P0 BRA `(.L_x_0) ;
        /*0070*/ EXIT ;
    """
    assert sass.parse_vector_loops(listing, vector_size=8) == [sass.VectorLoop(True, 6 / 24, 2)]
