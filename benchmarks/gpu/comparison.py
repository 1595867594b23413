"""Measure one case so that one implementation's failure does not prevent timing the others."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cases import ExtendedCase
from jaxloss.bench import isolation, measure
from jaxloss.bench.inputs import Inputs
from jaxloss.bench.reference import Reference, compute_reference
from jaxloss.bench.timing import Implementation, time_interleaved

_SECONDS_PER_IMPLEMENTATION = 0.1


class ComparisonJob(NamedTuple):
    suite: str
    case: ExtendedCase
    builder_factories: tuple[Callable[[ExtendedCase, Inputs], measure.Builders], ...] = ()
    """Each returns implementations to time in addition to jaxloss, optax and the roofline."""
    create_context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext

    def __str__(self) -> str:
        return f"{self.suite}: {self.case}"


def run_comparison(
    job: ComparisonJob, excluded: dict[str, str], log_path: Path, timeout: float, deadline: float
) -> isolation.ProcessResult:
    """Time the implementations in one subprocess. If one crashes or times out, restart without it.

    Its failure is added to `excluded` in place, so the caller has it even after a TimeoutError.
    """
    while True:
        result = isolation.run_in_subprocess(
            functools.partial(_measure_case, job, excluded), log_path, timeout, deadline
        )
        if result.failure is None or result.active_name is None:
            return result
        excluded[result.active_name] = result.failure
        with log_path.open("a") as file:
            print(f"== {result.active_name}: {result.failure}. Restarting without it.", file=file)


def _measure_case(
    job: ComparisonJob, excluded: dict[str, str], on_start: isolation.ProgressCallback
) -> dict[str, Any]:
    case, inputs = job.case, job.case.create_inputs()
    reference = compute_reference(case, inputs)
    builders = measure.get_default_builders(case, inputs)
    for get_builders in job.builder_factories:
        builders |= get_builders(case, inputs)
    implementations: dict[str, Implementation] = {}
    metrics: dict[str, dict[str, Any]] = {}
    with job.create_context():
        for name, build in builders.items():
            if name in excluded:
                metrics[name] = {"failure": excluded[name]}
                continue
            on_start(name)
            implementation, metrics[name] = _try_build_and_validate(case, name, build, reference)
            print(f"== {name}: {metrics[name]}", file=sys.stderr, flush=True)
            if implementation:
                implementations[name] = implementation
        for name, timings in time_interleaved(implementations, _SECONDS_PER_IMPLEMENTATION, on_start).items():
            metrics[name] |= timings
    on_start(None)
    return {"suite": job.suite} | measure.create_result(case, inputs, metrics)


def _try_build_and_validate(
    case: ExtendedCase, name: str, build: Callable[[], Implementation], reference: Reference
) -> tuple[Implementation | None, dict[str, Any]]:
    try:
        return measure.build_and_validate(case, name, build, reference)
    except Exception as error:
        return None, {"failure": isolation.describe_recoverable_error(error)}
