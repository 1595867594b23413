"""Compile `linear_cross_entropy` for an H100: `JAX_PLATFORMS=cpu python -m benchmarks.linear_hlo`.

It requires the CUDA plugin and `nvidia-cuda-nvdisasm`, but no GPU. The results are counts, not timings.
"""

import re
from typing import Any, NamedTuple
from unittest import mock

import jax
from tabulate import tabulate

import jaxloss
from benchmarks import sass
from benchmarks.gpu_specs import GPU_SPECS, create_aot_sharding, use_default_gpu
from benchmarks.hlo import Launch, list_launches
from jaxloss._backends import tuning
from jaxloss._backends.mosaic_gpu.linear import backend
from jaxloss._backends.mosaic_gpu.linear.tiling import LinearKernelConfig

_DEFAULT_CONFIG = backend.LinearKernelBackend(tuning.GpuSpec(), None).get_kernel_config()


class LinearProgram(NamedTuple):
    token_count: int = 8192
    feature_count: int = 2560
    class_count: int = 128256
    gradient: bool = True
    is_tied: bool = False
    has_bias: bool = False
    has_predictions: Any = False
    softcap: float | None = None
    dtype: str = "bfloat16"
    implementation: Any = "mosaic"
    config: LinearKernelConfig = _DEFAULT_CONFIG

    def compute_loss(self, hidden: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array) -> Any:
        result = jaxloss.linear_cross_entropy(
            hidden,
            kernel.T if self.is_tied else kernel,
            labels,
            bias=bias if self.has_bias else None,
            softcap=self.softcap,
            return_aux=self.has_predictions,
            implementation=self.implementation,
        )
        return (result[0], result[1].predictions) if self.has_predictions else (result, None)

    def compile_program(self) -> jax.stages.Compiled:
        kernel_shape = (self.feature_count, self.class_count)[:: -1 if self.is_tied else 1]
        shapes = (
            (self.token_count, self.feature_count),
            kernel_shape,
            (self.class_count,),
            (self.token_count,),
        )
        arguments = [
            jax.ShapeDtypeStruct(shape, dtype, sharding=create_aot_sharding(GPU_SPECS["H100"]))
            for shape, dtype in zip(shapes, [self.dtype] * 3 + ["int32"], strict=True)
        ]
        step = jax.value_and_grad(self.compute_loss, (0, 1, 2), has_aux=True)
        return jax.jit(step if self.gradient else self.compute_loss).lower(*arguments).compile()


class LinearStats(NamedTuple):
    matmul_count: int
    """A loop counts once. The linear kernel's retry does not count."""
    pass_count: int
    """The other launches that read or write all of a chunk's logits, or their gradient."""
    temporary_bytes: int
    spilled_bytes: int
    is_serialized: bool
    """Whether ptxas made each `wgmma` wait for the one before it."""
    instructions: float
    """Those of the linear kernel after its last `wgmma`, for each logit."""


def analyze_linear_program(program: LinearProgram) -> LinearStats:
    """With no tuning table. The last three fields are 0 if this process has already assembled the kernel."""
    return sass.get_executor("H100").submit(_analyze_in_process, program).result()


def _analyze_in_process(program: LinearProgram) -> LinearStats:
    programs: list[Any] = []
    jax.clear_caches()
    with (
        use_default_gpu("H100"),
        mock.patch.object(tuning, "load_packaged_tables", dict),
        mock.patch.object(backend.LinearKernelBackend, "get_kernel_config", return_value=program.config),
    ):
        dump = sass.capture_compiler_output(lambda: programs.append(program.compile_program()))
    launches = list_launches(programs[0].as_text())
    kernel_count = sum("mosaic_gpu" in launch.code for launch in launches)
    others = [launch for launch in launches if not re.search(r"mosaic_gpu|__cublas| dot\(", launch.code)]
    epilogue = dump.rpartition("HGMMA")[2].partition("EXIT")[0] if "HGMMA" in dump else ""
    logit_count = program.config.consumer_token_count * program.config.tile_class_count // 128
    return LinearStats(
        len(launches) - len(others) - kernel_count // 2,
        sum(_accesses_logits(program, launch) for launch in others),
        programs[0].memory_analysis().temp_size_in_bytes,
        sass.count_spilled_bytes(dump) if epilogue else 0,
        "serialized" in dump,
        len(re.findall(r"/\*[0-9a-f]{4,}\*/ +\S", epilogue)) / logit_count,
    )


def _accesses_logits(program: LinearProgram, launch: Launch) -> bool:
    """The scatter of the labels writes one element a row, in place."""
    shapes = re.findall(r"\[(\d+),(\d+)\]", launch.result_types + launch.operand_types)
    sizes = [sorted(map(int, shape)) for shape in shapes]
    return " scatter(" not in launch.code and any(
        smaller not in (1, program.feature_count) and larger >= program.class_count
        for smaller, larger in sizes
    )


_PROGRAMS = {
    "8,192 tokens": LinearProgram(),
    "the same in XLA": LinearProgram(implementation="xla"),
    "the value alone": LinearProgram(gradient=False),
    "a soft cap": LinearProgram(softcap=30.0),
    "32,768 tokens": LinearProgram(32768),
    "327,680 tokens": LinearProgram(327680),
    "768 × 50,257, tied": LinearProgram(8192, 768, 50257, is_tied=True),
    "768 × 50,257, tied, the value alone": LinearProgram(8192, 768, 50257, gradient=False, is_tied=True),
    "2,560 × 50,257, the value alone": LinearProgram(class_count=50257, gradient=False),
}


def main() -> None:
    all_stats = {name: analyze_linear_program(program) for name, program in _PROGRAMS.items()}
    rows = [
        [name, *stats[:2], stats.temporary_bytes // 2**20, *stats[3:]] for name, stats in all_stats.items()
    ]
    headers = "case", "matmuls", "other passes", "temporary MiB", *LinearStats._fields[3:]
    print(tabulate(rows, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
