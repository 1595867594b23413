"""The GPU jobs at small sizes on a CPU, with the kernel interpreted, after a fault injection job."""

import contextlib
import os
import signal
import threading
from dataclasses import replace

import jax

from benchmarks.cases import ExtendedCase
from benchmarks.gpu import schedule
from benchmarks.gpu.comparison import ComparisonJob
from benchmarks.gpu.testing import PytestJob
from jaxloss.bench.inputs import Inputs
from jaxloss.bench.measure import Builders
from jaxloss.bench.timing import Implementation


def create_jobs() -> list[PytestJob | ComparisonJob]:
    fault_job = ComparisonJob("faults", ExtendedCase("mse", (4, 4)), (_get_faulty_builders,))
    return [fault_job, *{str(job): job for job in map(_shrink_job, schedule.create_jobs())}.values()]


def _shrink_job(job: PytestJob | ComparisonJob) -> PytestJob | ComparisonJob:
    if isinstance(job, PytestJob):
        return job._replace(keywords=f"({job.keywords}) and empty_mean and softmax", worker_count=1)
    return job._replace(
        case=replace(
            job.case, shape=(4, *(10 for _ in job.case.shape[2:]), 1031), features=min(job.case.features, 8)
        ),
        create_context=_use_interpreter if "mosaic" in job.case.spec.kernels else job.create_context,
    )


def _use_interpreter() -> contextlib.AbstractContextManager:
    from jax.experimental.pallas import mosaic_gpu as plgpu  # Not every supported JAX version has it.

    return plgpu.force_gpu_interpret_mode()


def _get_faulty_builders(case: ExtendedCase, inputs: Inputs) -> Builders:
    loss, gradient = jax.value_and_grad(case.spec.function)(inputs.primals, inputs.constants)
    outputs = [(loss, gradient)]

    def crash_when_timed() -> tuple:
        if not outputs:
            os.kill(os.getpid(), signal.SIGKILL)
        return outputs.pop()

    return {
        "raises": lambda: Implementation(lambda: 1 / 0),
        "zero gradient": lambda: Implementation(lambda: (loss, 0 * gradient)),
        "hangs": lambda: Implementation(threading.Event().wait),
        "crashes": lambda: Implementation(crash_when_timed),
    }
