"""Validate each implementation against float64, then time them all."""

import math
import re
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import jax

from jaxloss.bench.cases import Case, LossFunction
from jaxloss.bench.inputs import Inputs
from jaxloss.bench.reference import Reference, compare_output, compute_reference
from jaxloss.bench.timing import Implementation, compile_implementation, time_interleaved

type Builder = Callable[[], Implementation]
"""Defers building an implementation, which may run out of memory."""
type Builders = dict[str, Builder]

ROOFLINE, OPTAX_NO_CAST = "floor", "optax, no cast"  # keys of a result's "contestants"
INCORRECT_RESULT = "incorrect result"


def measure(
    case: Case, seconds: float, get_extra_builders: Callable[..., Builders] = lambda *_: {}
) -> dict[str, Any]:
    """Time jaxloss, optax, the roofline and `get_extra_builders(case, inputs)` for about `seconds` each."""
    inputs = case.create_inputs()
    reference = compute_reference(case, inputs)
    implementations: dict[str, Implementation] = {}
    metrics: dict[str, dict[str, Any]] = {}
    for name, build in (get_default_builders(case, inputs) | get_extra_builders(case, inputs)).items():
        try:
            implementation, metrics[name] = build_and_validate(case, name, build, reference)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            metrics[name] = {"failure": "out of memory"}
            continue
        if implementation:
            implementations[name] = implementation
        elif is_jaxloss(name):
            raise ArithmeticError(f"{name} does not match the float64 reference on {case}: {metrics[name]}")
    for name, timings in time_interleaved(implementations, seconds).items():
        metrics[name] |= timings
    return create_result(case, inputs, metrics)


def is_jaxloss(name: str) -> bool:
    return name.startswith("jaxloss")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or re.search("out of memory|allocate", str(error), re.I) is not None


def create_jax_builder(case: Case, inputs: Inputs, function: LossFunction, donate: bool = True) -> Builder:
    program = case.build_program(function)
    if case.call == "eager":
        return lambda: Implementation(partial(program, *inputs))
    return lambda: compile_implementation(program, inputs, donate and _should_donate(case))


def _should_donate(case: Case) -> bool:
    """A GPU has no page faults to avoid, and no memory for one retained gradient per implementation."""
    return case.gradient and jax.default_backend() == "cpu"


def get_default_builders(case: Case, inputs: Inputs) -> Builders:
    builders = {"jaxloss": create_jax_builder(case, inputs, case.build_jaxloss_function())}
    for baseline in ["optax"] if case.dtype == "float32" else ["optax", OPTAX_NO_CAST]:
        for formulation, function in case.build_optax_functions(upcast=baseline != OPTAX_NO_CAST).items():
            builders[f"{baseline}/{formulation}"] = create_jax_builder(case, inputs, function)
    if case.spec.has_independent_rows:
        builders[ROOFLINE] = lambda: compile_implementation(case.run_roofline, inputs, _should_donate(case))
    return builders


def build_and_validate(
    case: Case, name: str, build: Builder, reference: Reference
) -> tuple[Implementation | None, dict[str, Any]]:
    """Return the warmed-up implementation, or None if its output is incorrect, and its metrics."""
    implementation = build()
    output = implementation.synchronize(implementation.run())
    if name == ROOFLINE:
        return implementation, dict(implementation.metrics)
    is_correct, errors = compare_output(case, output, reference, strict=is_jaxloss(name))
    if not is_correct:
        return None, {"failure": INCORRECT_RESULT} | errors
    return implementation, implementation.metrics | errors


def create_result(case: Case, inputs: Inputs, metrics: dict[str, dict[str, Any]]) -> dict[str, Any]:
    read = [array for array in jax.tree.leaves(inputs) if array.size == math.prod(case.shape)]
    written = jax.tree.leaves(inputs.primals) if case.gradient else []
    is_memory_bound = case.spec.has_independent_rows and not case.features
    byte_count = sum(array.nbytes for array in read + written) if is_memory_bound else 0
    groups: dict[str, dict[str, Any]] = {}
    for key, values in metrics.items():
        name, _, formulation = key.partition("/")
        groups.setdefault(name, {})[formulation] = values
    fastest = {name: _select_fastest(formulations) for name, formulations in groups.items()}
    return {"name": str(case), "case": asdict(case), "bytes": byte_count, "contestants": fastest}


def _select_fastest(formulations: dict[str, dict[str, Any]]) -> dict[str, Any]:
    fastest = min(formulations, key=lambda name: formulations[name].get("seconds", math.inf))
    details = {"formulation": fastest, "formulations": formulations} if len(formulations) > 1 else {}
    return formulations[fastest] | details
