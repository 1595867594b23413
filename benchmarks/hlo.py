"""Count the memory traffic in optimized GPU HLO: `JAX_PLATFORMS=cpu python -m benchmarks.hlo`.

It requires the CUDA plugin, but no GPU. The results are byte counts, not timings.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from tabulate import tabulate

import jaxloss
from benchmarks.cases import ExtendedCase
from benchmarks.gpu_specs import GPU_SPECS, create_aot_sharding
from benchmarks.losses.domains import FRAMES_PER_LABEL
from jaxloss.bench.cases import LossFunction

_ITEM_SIZES = {
    "pred": 1,
    "s8": 1,
    "u8": 1,
    "bf16": 2,
    "f16": 2,
    "f32": 4,
    "s32": 4,
    "u32": 4,
    "s64": 8,
    "u64": 8,
}


class HloStats(NamedTuple):
    passes: float
    """Reads and writes of arrays as large as the first argument, in units of its size. Loops count once."""
    temporary_bytes: int


def analyze_hlo(gpu: str, function: Callable[..., Any], *arguments: tuple[tuple[int, ...], str]) -> HloStats:
    """Compile `function` for arguments given as (shape, dtype)."""
    specs = [
        jax.ShapeDtypeStruct(*argument, sharding=create_aot_sharding(GPU_SPECS[gpu]))
        for argument in arguments
    ]
    return analyze_program(jax.jit(function).lower(*specs).compile(), specs[0])


def analyze_program(compiled: jax.stages.Compiled, first_argument: jax.ShapeDtypeStruct) -> HloStats:
    """With several devices, a pass is over one device's shard of `first_argument`."""
    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert text
    assert memory
    element_count = math.prod(first_argument.sharding.shard_shape(first_argument.shape))
    return HloStats(
        _count_traffic_bytes(text, element_count) / (element_count * first_argument.dtype.itemsize),
        memory.temp_size_in_bytes,
    )


class Launch(NamedTuple):
    """A fusion, a custom call or a copy."""

    result_types: str
    operand_types: str
    code: str
    """Its attributes, and the instructions that it fuses."""


def list_launches(text: str) -> list[Launch]:
    computations = {
        block.split()[block.startswith("ENTRY")]: block for block in text.split("\n\n") if block.strip()
    }

    def get_callee_text(code: str) -> str:
        """Recurse, because a fusion can contain other fusions."""
        bodies = (computations[callee] for callee in re.findall(r"calls=(%[\w.-]+)", code))
        return "".join(body + get_callee_text(body) for body in bodies)

    fused = set(re.findall(r"calls=(%[\w.-]+)", text))
    launched = "\n".join(block for name, block in computations.items() if name not in fused)
    types = dict(re.findall(r"(%\S+) = (.+?) [a-z-]+\(", launched))
    return [
        Launch(
            types[name],
            " ".join(types[operand] for operand in re.findall(r"%[\w.-]+", operands)),
            f"{attributes}\n{get_callee_text(attributes)}",
        )
        for name, operands, attributes in re.findall(
            r"(%\S+) = .+? (?:fusion|custom-call|copy)\((.*?)\)(.*)", launched
        )
    ]


def _count_traffic_bytes(text: str, element_count: int) -> int:
    def count_large_array_bytes(types: str) -> int:
        arrays = [
            (dtype, math.prod(map(int, sizes.split(","))))
            for dtype, sizes in re.findall(r"(\w+)\[([\d,]+)\]", types)
        ]
        return sum(_ITEM_SIZES[dtype] * count for dtype, count in arrays if 2 * count > element_count)

    total = 0
    for result_types, operand_types, code in list_launches(text):
        # A gather or scatter accesses only a few elements per row of its large operand.
        inner_types = re.findall(r"= (.+?) (?!parameter|bitcast)[a-z-]+\(", code)
        written_bytes = count_large_array_bytes(result_types)
        reads_all = written_bytes or (" reduce(" in code and any(map(count_large_array_bytes, inner_types)))
        is_sparse = " scatter(" in code or (" gather(" in code and not reads_all)
        total += 0 if is_sparse else written_bytes + count_large_array_bytes(operand_types)
    return total


def build_masked_z_loss(implementation: Any) -> Callable[..., jax.Array]:
    return lambda logits, labels: jaxloss.softmax_cross_entropy(
        logits, labels, where=labels != -100, z_loss=1e-4, implementation=implementation
    )


def analyze_linear_cross_entropy(tied: bool, implementation: Any) -> HloStats:
    """Analyze value and gradients on an H100, for 32,768 tokens, 2,560 features and 128,256 classes."""

    def compute_loss(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
        return jaxloss.linear_cross_entropy(
            hidden, kernel.T if tied else kernel, labels, where=labels != -100, implementation=implementation
        )

    shapes = (32768, 2560), (128256, 2560) if tied else (2560, 128256)
    return analyze_hlo(
        "H100",
        jax.value_and_grad(compute_loss, (0, 1)),
        *((shape, "bfloat16") for shape in shapes),
        ((32768,), "int32"),
    )


class PassBudget(NamedTuple):
    """The maximum number of passes for the value and gradient of a loss in bfloat16."""

    name: str
    max_passes: int
    soft: bool = False

    def create_case(self, class_count: int, row_count: int = 8192) -> ExtendedCase:
        return ExtendedCase(self.name, (row_count, class_count), "bfloat16", soft=self.soft)


def analyze_case(gpu: str, case: ExtendedCase, function: LossFunction) -> HloStats:
    """Analyze the program that the benchmark times. The input shapes are inferred from a small case."""
    small_case = replace(
        case, shape=(*(3, 35, 11)[: len(case.shape) - 1], 37), features=5 * bool(case.features)
    )
    sizes = dict(zip((*small_case.shape, small_case.features), (*case.shape, case.features), strict=True))
    sizes[35 // FRAMES_PER_LABEL] = case.shape[1] // FRAMES_PER_LABEL
    arrays, tree = jax.tree.flatten(small_case.create_inputs())
    arguments = [
        (
            tuple(sizes.get(size, size) for size in array.shape),
            case.dtype if array.shape == small_case.shape else array.dtype.name,
        )
        for array in arrays
    ]
    return analyze_hlo(
        gpu, lambda *arrays: case.build_program(function)(*jax.tree.unflatten(tree, arrays)), *arguments
    )


def analyze_fused_linear_loss(name: str) -> HloStats:
    """Like `analyze_linear_cross_entropy`, for the fused linear loss `name`."""
    case = ExtendedCase(name, (32768, 128256), "bfloat16", features=2560, masked=0.6)
    return analyze_case("H100", case, case.build_jaxloss_function())


PASS_BUDGETS = {
    budget.name + ", soft" * budget.soft: budget
    for budget in (
        PassBudget("softmax_cross_entropy", 3),
        PassBudget("softmax_cross_entropy", 5, soft=True),
        PassBudget("softmax_cross_entropy, top-k", 3),
        PassBudget("cross_entropy", 3),
        PassBudget("cross_entropy", 5, soft=True),
        PassBudget("softmax_entropy", 3),
        PassBudget("kl_divergence", 7),
        PassBudget("js_divergence", 7),
        *(PassBudget(name, 3) for name in ("multiclass_hinge", "mse", "mae", "huber", "hinge")),
        *(PassBudget(name, 3) for name in ("binary_cross_entropy", "sigmoid_cross_entropy")),
        *(PassBudget(name, 3) for name in ("log_cosh", "pinball", "poisson_nll", "poisson_nll, full")),
        *(PassBudget(name, 3) for name in ("sigmoid_focal", "softmax_focal")),
        PassBudget("gaussian_nll", 5),
        PassBudget("cosine_distance", 7),
        PassBudget("triplet", 9),
    )
}
OTHER_SHAPE_CASES = (
    ExtendedCase("dice of a softmax", (16, 512, 512, 21), "bfloat16"),
    ExtendedCase("ctc", (64, 1000, 5000), "bfloat16"),
    ExtendedCase("info_nce, symmetric", (65536, 512), "bfloat16"),
)
FUSED_LINEAR_LOSSES = (
    "linear_kl_divergence",
    "linear_js_divergence",
    "linear_token_loss, GRPO with entropy",
    "linear_cross_entropy, top-k",
)


def _create_row(name: str, case: ExtendedCase, **keywords: str) -> tuple:
    value_stats, jaxloss_stats = (
        analyze_case("H100", replace(case, gradient=gradient), case.build_jaxloss_function(**keywords))
        for gradient in (False, True)
    )
    optax_stats = min(
        analyze_case("H100", case, function) for function in case.build_optax_functions().values()
    )
    return (
        name,
        value_stats.passes,
        jaxloss_stats.passes,
        optax_stats.passes,
        *(stats.temporary_bytes / 2**20 for stats in (jaxloss_stats, optax_stats)),
    )


def main() -> None:
    table = [_create_row(name, budget.create_case(50257)) for name, budget in PASS_BUDGETS.items()]
    table.insert(
        1,
        _create_row(
            "the same in Mosaic",
            PASS_BUDGETS["softmax_cross_entropy"].create_case(50257),
            implementation="mosaic",
        ),
    )
    table += [_create_row(str(case), case) for case in OTHER_SHAPE_CASES]
    headers = [
        "loss",
        "passes, value",
        "with gradient",
        "optax, best formulation",
        "temporary MiB",
        "optax temporary MiB",
    ]
    print(tabulate(table, headers, "github", floatfmt=".0f"), end="\n\n")
    linear_stats = {"linear_cross_entropy": analyze_linear_cross_entropy(False, "auto")} | {
        name: analyze_fused_linear_loss(name) for name in FUSED_LINEAR_LOSSES
    }
    rows = [(name, stats.temporary_bytes / 2**30) for name, stats in linear_stats.items()]
    print(tabulate(rows, ["loss", "temporary GiB"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
