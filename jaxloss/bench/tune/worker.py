"""The subprocess of `tune`, which alone uses the GPU. It runs until it is done or a candidate fails badly."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

import jaxloss
from jaxloss._backends import tuning
from jaxloss._backends.interface import CallSpec, RowOp
from jaxloss._backends.linear_interface import LinearBackend
from jaxloss._backends.mosaic_gpu.launch import find_unsupported_gpu_reason
from jaxloss._ops import selection
from jaxloss.bench import isolation, measure, report
from jaxloss.bench.inputs import Inputs
from jaxloss.bench.reference import Reference, compute_reference
from jaxloss.bench.timing import Implementation, time_interleaved
from jaxloss.bench.tune import variants
from jaxloss.bench.tune.cases import Step, TuningCase
from jaxloss.bench.tune.results import Candidate, Measurement

_SECONDS_PER_IMPLEMENTATION = 0.2
_NOT_SELECTED = "the loss did not select the kernel"


class DeviceInfo(NamedTuple):
    compute_capability: str
    description: str
    packaged_table: tuning.TuningTable


def run_steps(
    steps: Sequence[Step],
    measurements: dict[str, Measurement],
    create_context: Callable[[], AbstractContextManager],
    send: isolation.ProgressCallback,
) -> str | None:
    """Send the `DeviceInfo`, and then each `Measurement` as it changes. Return why the device is unusable."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # With one visible device, no other is initialized and no call goes through the partitioner.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with create_context():
        device_name, gpu = report.device_name(), tuning.get_default_gpu()
        if (capability := tuning.get_compute_capability()) is None:
            return f"it needs an NVIDIA GPU, but JAX's default device is {device_name}"
        if reason := find_unsupported_gpu_reason(gpu):
            return reason
        description = f"{device_name}, JAX {jax.__version__}, jaxloss {jaxloss.__version__}"
        send(DeviceInfo(capability, description, gpu.tuning_table))
        for step in steps:
            measurement = measurements.setdefault(str(step.case), Measurement(str(step.case)))
            if measurement.is_pending(step.is_exhaustive) and not _run_step(step, measurements, send):
                break
    return None


def trace_case(case: TuningCase) -> Measurement:
    """Find the call that the case's loss makes, and its candidates: each kernel's first config, and so on."""
    calls = _record_calls(case, ())
    if not calls:
        return Measurement(str(case), candidates=[])
    op, call_spec = calls[0]
    kernels = {name: create_kernel(call_spec.gpu, None) for name, create_kernel in selection.KERNELS.items()}
    by_kernel = [
        [
            Candidate(name, config, is_linear=isinstance(kernel, LinearBackend))
            for config in kernel.list_configs(op, call_spec)
        ]
        for name, kernel in kernels.items()
        if kernel.find_unsupported_reason(op, call_spec) is None
    ]
    candidates = [candidate for rank in itertools.zip_longest(*by_kernel) for candidate in rank if candidate]
    linear_candidates = [candidate for candidate in candidates if candidate.is_linear]
    if not case.is_matmul:
        candidates = [candidate for candidate in candidates if not candidate.is_linear]
    elif linear_candidates:  # The other kernels are tuned in other cases, and only compared in this one.
        candidates = linear_candidates + [
            first for ranked in by_kernel for first in ranked[:1] if not first.is_linear
        ]
    else:
        candidates = []
    key = op.name, call_spec.is_linear, call_spec.dtype.name, tuple(sorted(call_spec.options))
    return Measurement(
        str(case), *key, call_spec.shape, candidates, feature_count=case.features * case.is_matmul
    )


def _record_calls(case: TuningCase, table: tuning.TuningTable) -> list[tuple[RowOp, CallSpec]]:
    """Put `table` in use, and trace the loss with no arrays."""
    tuning.set_default_table(table)
    inputs = jax.eval_shape(case.create_inputs)
    with selection.record_calls() as calls:
        jax.eval_shape(case.build_jaxloss_function(), *inputs)
    return calls


def _run_step(step: Step, measurements: dict[str, Measurement], send: isolation.ProgressCallback) -> bool:
    """Return False if this process must be replaced: an incorrect kernel may have overwritten any array."""
    case, measurement = step.case, measurements[str(step.case)]
    send(measurement)
    if measurement.candidates is None:
        measurement = measurements[str(case)] = trace_case(case)
        send(measurement)
    baseline = None
    for candidate in measurement.candidates or ():
        if candidate not in measurement.list_pending_candidates(step.is_exhaustive):
            continue
        earlier_runs = _list_earlier_runs(candidate, measurements)
        if sum(run.failure == isolation.TIMED_OUT for run in earlier_runs) >= isolation.MAX_TIMEOUT_COUNT:
            candidate.failure = isolation.SKIPPED_AFTER_TIMEOUTS
        else:
            baseline = baseline or _create_baseline(case)
            print(f"== {case}: {candidate}", flush=True)
            send(str(candidate))
            try:
                _force_candidate(measurement, candidate)
                if candidate.is_linear:
                    _check_variants(case, candidate, earlier_runs, send)
                if candidate.failure is None:
                    _measure_candidate(case, candidate, baseline)
            except Exception as error:
                candidate.failure = isolation.describe_recoverable_error(error)
            send(None)
        send(measurement)
        if candidate.is_incorrect:
            return False
    return True


def _list_earlier_runs(candidate: Candidate, measurements: dict[str, Measurement]) -> list[Candidate]:
    """The results of the same kernel and config on other cases."""
    return [
        tried
        for measurement in measurements.values()
        for tried in measurement.tried_candidates
        if str(tried) == str(candidate)
    ]


class _Baseline(NamedTuple):
    inputs: Inputs
    reference: Reference
    xla: Implementation


def _create_baseline(case: TuningCase) -> _Baseline:
    tuning.set_default_table(())
    inputs = case.create_inputs()
    reference = compute_reference(case, inputs)
    xla, metrics = _build_and_validate(case, inputs, reference)
    if xla is None:
        raise ArithmeticError(f"XLA does not match the float64 reference: {metrics}")
    return _Baseline(inputs, reference, xla)


def _force_candidate(measurement: Measurement, candidate: Candidate) -> None:
    """Make "auto" select it at any size, since the variants have other sizes than the case."""
    entry = measurement.create_entry(candidate, 0)._replace(min_class_count=0, max_class_count=None)
    tuning.set_default_table((entry._replace(**entry._field_defaults),))


def _has_selected_kernel(calls: list[tuple[RowOp, CallSpec]]) -> bool:
    return any(selection.select_backend(*call, "auto").is_kernel for call in calls[:1])


def _check_variants(
    case: TuningCase, candidate: Candidate, earlier_runs: list[Candidate], send: isolation.ProgressCallback
) -> None:
    """Set the candidate's failure at the first variant that is incorrect."""
    passed_names = {name for run in earlier_runs for name in run.passed_variants}
    for variant in variants.list_variants(case):
        if str(variant) in passed_names:
            continue
        print(f"== {variant}", flush=True)
        send(str(candidate))  # Each variant has its own timeout.
        with selection.record_calls() as calls:
            is_correct = variants.check_variant(variant)
        # JAX's cache hides the call of a variant that differs from an earlier one only in its outputs.
        if calls and not _has_selected_kernel(calls):
            candidate.failure = _NOT_SELECTED
        elif not is_correct:
            candidate.failure = measure.INCORRECT_RESULT
        if candidate.failure is not None:
            return
        candidate.passed_variants.append(str(variant))
    send(str(candidate))


def _measure_candidate(case: TuningCase, candidate: Candidate, baseline: _Baseline) -> None:
    with selection.record_calls() as calls:
        implementation, metrics = _build_and_validate(case, baseline.inputs, baseline.reference)
    if not _has_selected_kernel(calls):
        candidate.failure = _NOT_SELECTED
        return
    candidate.failure = metrics.pop("failure", None)
    # JSON has no NaN or infinity.
    candidate.metrics = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    if implementation is not None:
        implementations = {"xla": baseline.xla, str(candidate): implementation}
        timings = time_interleaved(implementations, _SECONDS_PER_IMPLEMENTATION)
        candidate.timings, candidate.xla_timings = timings[str(candidate)], timings["xla"]


def _build_and_validate(
    case: TuningCase, inputs: Inputs, reference: Reference
) -> tuple[Implementation | None, dict]:
    build = measure.create_jax_builder(case, inputs, case.build_jaxloss_function())
    return measure.build_and_validate(case, "jaxloss", build, reference)
