"""Count the softmax kernels' SASS instructions: `JAX_PLATFORMS=cpu python -m benchmarks.sass`.

It requires the CUDA plugin and `nvidia-cuda-nvdisasm`, but no GPU. The results are counts, not timings.
"""

import argparse
import contextlib
import functools
import itertools
import math
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import jax
import jax.experimental.mosaic.gpu  # It sets CUDA_ROOT, which a patch of the environment would undo.
import jax.numpy as jnp
from tabulate import tabulate

import jaxloss
from benchmarks.gpu_specs import GPU_SPECS, GpuSpec, use_default_gpu
from benchmarks.hlo import analyze_hlo
from jaxloss._ops.selection import KERNELS

OPTIONS: dict[str, dict[str, float]] = {
    "plain": {},
    "softcap": {"softcap": 30.0},
    "smoothing": {"label_smoothing": 0.1},
    "temperature": {"temperature": 0.7},
    "all": {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0},
}
LOSSES: dict[str, Callable[..., jax.Array]] = {
    "labels": jaxloss.softmax_cross_entropy,
    "distributions": jaxloss.softmax_cross_entropy,
    "entropy": lambda logits, _, **keywords: jaxloss.softmax_entropy(logits, **keywords),
    "kl": jaxloss.kl_divergence,
    "js": jaxloss.js_divergence,
}
_DEFAULT_CLASS_COUNTS = (32000, 50257, 131072, 262144)
_BARRIER_BYTES = 8


class VectorLoop(NamedTuple):
    """An innermost loop that loads 128-bit vectors of logits and takes their exponentials."""

    writes_gradient: bool
    instructions: float
    """Per element, including the loads, stores, barriers and branch."""
    loads_in_flight: int | None
    """The maximum number of outstanding global loads per thread. None if the loop reads shared memory."""


class KernelStats(NamedTuple):
    architecture: str
    passes: float
    """Of the whole program, in its optimized HLO."""
    instructions: float
    """Per class, in the loops that take exponentials."""
    loops: list[VectorLoop]
    """The label kernel's."""
    registers: int
    threads: int
    shared_bytes: int
    spilled_bytes: int
    narrow_loads: int
    """Loads from device memory of under 128 bits, in the whole kernel."""
    wide_loads: int
    wide_stores: int

    @property
    def loads_in_flight(self) -> int:
        return min(
            (loop.loads_in_flight for loop in self.loops if loop.loads_in_flight is not None), default=0
        )

    def count_blocks_per_sm(self, spec: GpuSpec) -> int:
        """Registers are allocated in multiples of 8, and CUDA reserves 1 KiB of shared memory per block."""
        return min(
            2**16 // (8 * math.ceil(self.registers / 8) * self.threads),
            spec.threads_per_sm // self.threads,
            (spec.shared_kib + 1) // (math.ceil(self.shared_bytes / 1024) + 1),
        )


def compile_kernel(
    gpu: str,
    class_count: int,
    options: str = "plain",
    gradient: bool = True,
    dtype: str = "bfloat16",
    row_count: int = 8192,
    kernel: str = "label_kernel",
    loss: str = "labels",
) -> KernelStats:
    arguments = gpu, (row_count, class_count), options, gradient, dtype, kernel, loss
    return get_executor(gpu).submit(_compile_in_process, *arguments).result()


@functools.lru_cache(maxsize=1)
def get_executor(gpu: str) -> ProcessPoolExecutor:
    """Mosaic assembles for the first architecture that a process requests, so use one process per GPU."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _compile_in_process(
    gpu: str, shape: tuple[int, int], options: str, gradient: bool, dtype: str, kernel: str, loss: str
) -> KernelStats:
    function = functools.partial(LOSSES[loss], implementation="mosaic", **OPTIONS[options])
    program = jax.value_and_grad(function) if gradient else function
    targets = (shape[:1], "int32") if loss == "labels" else (shape, dtype)
    # The packaged table's entry for labels names the label kernel.
    kernels = {} if kernel == "label_kernel" else {"label_kernel": lambda gpu, _: KERNELS[kernel](gpu, None)}
    results = []
    with use_default_gpu(gpu), mock.patch.dict(KERNELS, kernels):
        dump = capture_compiler_output(
            lambda: results.append(analyze_hlo(gpu, program, (shape, dtype), targets))
        )
    if "EXIT" not in dump:
        raise RuntimeError("The compiler printed no SASS. Install nvidia-cuda-nvdisasm.")
    static_bytes, vector_size = (
        sum(map(int, re.findall(r"(\d+) bytes smem", dump))),
        16 // jnp.dtype(dtype).itemsize,
    )
    loops = parse_vector_loops(dump, vector_size) if kernel == "label_kernel" else []
    return KernelStats(
        architecture=re.findall(r"for '(sm_\d+)", dump)[0],
        passes=results[0].passes,
        instructions=_count_label_instructions(loops)
        if loops
        else _count_row_instructions(dump, vector_size, 1 if loss in ("labels", "entropy") else 2),
        loops=loops,
        registers=_parse_maximum(r"Used (\d+) registers", dump),
        threads=_parse_maximum(r"\.maxntid (\d+)", dump),
        shared_bytes=_parse_maximum(r"smem_scratch_bytes=(\d+)", dump) + _BARRIER_BYTES + static_bytes,
        spilled_bytes=count_spilled_bytes(dump),
        narrow_loads=len(re.findall(r"LDG\.(?!\S*128)", dump)),
        wide_loads=len(re.findall(r"LDG\S*\.128", dump)),
        wide_stores=len(re.findall(r"STG\S*\.128", dump)),
    )


def _count_label_instructions(loops: list[VectorLoop]) -> float:
    """The most expensive reduction loop plus the most expensive gradient loop."""
    return sum(
        max((loop.instructions for loop in loops if loop.writes_gradient == writes), default=0)
        for writes in (False, True)
    )


def _count_row_instructions(code: str, vector_size: int, input_count: int) -> float:
    """Each loop of the row kernel is one pass. For each vector, it loads each input or stores a gradient."""
    total = 0.0
    for body in _find_innermost_loops(code):
        text = "\n".join(body)
        vector_count = text.count("STG.E.128") or text.count("LDS.128") / input_count
        if vector_count and "MUFU.EX2" in text and "SHFL" not in text:
            total += len(body) / (vector_count * vector_size)
    return total


def capture_compiler_output(build: Callable[[], object]) -> str:
    """Return what Mosaic prints while `build` compiles, including the output of native code."""
    dump_flags = {f"MOSAIC_GPU_DUMP_{name}": "1" for name in ("RESOURCES", "PTX", "PTXAS", "SASS")}
    with tempfile.TemporaryFile("w+") as file, mock.patch.dict(os.environ, dump_flags):
        sys.stdout.flush()
        original_stdout = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            with contextlib.redirect_stdout(file):
                build()
        finally:
            os.dup2(original_stdout, 1)
            os.close(original_stdout)
        file.seek(0)
        return file.read()


def count_spilled_bytes(dump: str) -> int:
    return sum(_parse_maximum(rf"(\d+) bytes spill {direction}", dump) for direction in ("stores", "loads"))


def _parse_maximum(pattern: str, text: str) -> int:
    """Over the program's launches. A float16 value and its gradient take one each."""
    return max(map(int, re.findall(pattern, text)))


def parse_vector_loops(code: str, vector_size: int) -> list[VectorLoop]:
    """Parse the vector loops in nvdisasm's listing, where a 128-bit load holds `vector_size` elements."""
    loops = []
    for body in _find_innermost_loops(code):
        text = "\n".join(body)
        global_load_count, shared_load_count = (
            len(re.findall(rf"{name}\S*\.128", text)) for name in ("LDG", "LDS")
        )
        if "MUFU.EX2" in text:
            if not global_load_count + shared_load_count:
                raise ValueError("cannot count the elements of a loop that has MUFU.EX2 but no 128-bit load")
            instructions = len(body) / (vector_size * (global_load_count + shared_load_count))
            writes = bool(re.search(r"STG\S*\.128", text))
            loops.append(
                VectorLoop(writes, instructions, _count_loads_in_flight(body) if global_load_count else None)
            )
    return loops


def _find_innermost_loops(code: str) -> list[list[str]]:
    """A loop extends from a label to a backward branch to that label."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for label, instruction in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/ +(.+)", code, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        target = re.search(r"BRA.*`\((\S+)\)", instruction)
        if target and target[1] in labels:
            loops.append((labels[target[1]], len(instructions)))
    return [
        instructions[start:end]
        for start, end in loops
        if not any(start <= inner_start and inner_end < end for inner_start, inner_end in loops)
    ]


def _count_loads_in_flight(body: list[str]) -> int:
    pending: list[set[int]] = []
    max_pending = 0
    for instruction in body:
        registers = [int(index) for index in re.findall(r"\bR(\d+)", instruction)]
        if re.search(r"LDG\S*\.128", instruction):
            pending.append(set(range(registers[0], registers[0] + 4)))
            max_pending = max(max_pending, len(pending))
        else:
            pending = [load for load in pending if load.isdisjoint(registers)]
    return max_pending


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", default=["H100"], choices=GPU_SPECS)
    parser.add_argument("--classes", nargs="+", default=_DEFAULT_CLASS_COUNTS, type=int)
    parser.add_argument("--options", nargs="+", default=["plain"], choices=OPTIONS)
    parser.add_argument("--kernel", default="label_kernel", choices=["label_kernel", "row_kernel"])
    parser.add_argument("--losses", nargs="+", default=["labels"], choices=LOSSES)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--value-only", action="store_true")
    arguments = parser.parse_args()
    table = []
    for gpu, loss, class_count, options in itertools.product(
        arguments.gpus, arguments.losses, arguments.classes, arguments.options
    ):
        kernel = compile_kernel(
            gpu,
            class_count,
            options,
            not arguments.value_only,
            arguments.dtype,
            kernel=arguments.kernel,
            loss=loss,
        )
        table.append(
            {
                "gpu": gpu,
                "loss": loss,
                "classes": class_count,
                "options": options,
                "passes": kernel.passes,
                "instructions": kernel.instructions,
                "loads in flight": kernel.loads_in_flight or None,
                "blocks per SM": kernel.count_blocks_per_sm(GPU_SPECS[gpu]),
                "threads": kernel.threads,
                "registers": kernel.registers,
                "shared KiB": kernel.shared_bytes / 1024,
                "spilled bytes": kernel.spilled_bytes,
            }
        )
    print(tabulate(table, "keys", floatfmt=".1f"))


if __name__ == "__main__":
    main()
