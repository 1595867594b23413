"""The parent process of `tune`. It never initializes JAX, so the subprocess has the whole GPU."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

from jaxloss._backends import tuning
from jaxloss.bench import isolation, report
from jaxloss.bench.tune import entries, worker
from jaxloss.bench.tune.cases import Step
from jaxloss.bench.tune.results import Measurement, parse_measurement


class TuningError(Exception):
    """Tuning cannot start or continue. The message names the cause."""


def run_tuning(
    output_path: Path,
    steps: Sequence[Step],
    seconds: float,
    timeout: float,
    create_context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> None:
    """Run `steps` for up to `seconds`, within `create_context()`, and write the table after each result."""
    if os.name != "posix":
        raise TuningError("no usable GPU: JAX supports NVIDIA GPUs only on Linux, including WSL")
    deadline = time.monotonic() + seconds
    run, log_path = _TuningRun(output_path, steps), output_path.with_name(f"{output_path.name}.log")
    try:
        log_path.touch()
    except OSError as error:
        raise TuningError(f"cannot write to the directory {output_path.parent}: {error.strerror}") from None
    with contextlib.suppress(TimeoutError, KeyboardInterrupt):
        while run.device is None or run.list_pending_cases():
            run.active_case = None
            function = partial(worker.run_steps, steps, run.measurements, create_context)
            result = isolation.run_in_subprocess(function, log_path, timeout, deadline, run.receive_message)
            if result.value is not None:
                raise TuningError(f"no usable GPU: {result.value}")
            if result.failure is not None:
                if run.active_case is None:
                    raise TuningError(f"JAX failed to initialize: {result.failure}. See {log_path}")
                run.record_failure(run.active_case, result.active_name, result.failure)
    run.print_summary(log_path)


class _TuningRun:
    """The measurements so far, and the output file that holds them."""

    def __init__(self, output_path: Path, steps: Sequence[Step]) -> None:
        self.output_path, self.steps = output_path, steps
        self.saved_description, self.measurements = _read_measurements(output_path)
        self.device: worker.DeviceInfo | None = None
        self.active_case: str | None = None
        self.printed_lines = set(self._list_result_lines())

    def receive_message(self, message: worker.DeviceInfo | Measurement) -> None:
        if isinstance(message, Measurement):
            self.active_case, self.measurements[message.case] = message.case, message
            self._save_new_results()
        elif self.device is None:
            if self.saved_description not in (None, message.description):
                raise TuningError(
                    f"{self.output_path} was measured on {self.saved_description}, but this is "
                    f"{message.description}. Use another OUTPUT_FILE, or delete it"
                )
            self.device = message
            print(f"Tuning on {message.description}", flush=True)

    def record_failure(self, case: str, candidate_name: str | None, failure: str) -> None:
        """Attribute the end of the subprocess to the active candidate, or else to the case."""
        measurement = self.measurements[case]
        candidates = {str(candidate): candidate for candidate in measurement.candidates or ()}
        (measurement if candidate_name is None else candidates[candidate_name]).failure = failure
        self._save_new_results()

    def list_pending_cases(self) -> list[str]:
        pending = (
            name
            for case, is_exhaustive in self.steps
            if self.measurements.get(name := str(case), Measurement(name)).is_pending(is_exhaustive)
        )
        return list(dict.fromkeys(pending))

    def print_summary(self, log_path: Path) -> None:
        if pending_cases := self.list_pending_cases():
            shapes: dict[str, list[str]] = {}
            for case in pending_cases:
                name, _, shape = case.rpartition(" ")
                is_started = case in self.measurements and self.measurements[case].tried_candidates
                shapes.setdefault(name, []).append(shape + "*" * bool(is_started))
            print("\nNo time for these cases, or with * for some of their candidates. Run again to resume.")
            print(tabulate([(name, " ".join(values)) for name, values in shapes.items()], tablefmt="plain"))
        measurements = list(self.measurements.values())
        if self.device is None or not self._has_candidate_results():
            raise TuningError(
                f"no candidate was tried, so {self.output_path} was not written. See {log_path}"
            )
        for entry in self.device.packaged_table:
            if entries.is_contradicted(entry, measurements):
                print(f"\nThe measurements contradict this packaged entry, so it is left out: {entry}")
        rows = list(map(_format_row, self._write_table()))
        print("\n" + tabulate(rows, "keys"))
        print(f"\nWrote {len(rows)} entries. Use them with jaxloss.load_tuning({str(self.output_path)!r}).")

    def _has_candidate_results(self) -> bool:
        return any(measurement.tried_candidates for measurement in self.measurements.values())

    def _list_result_lines(self) -> list[str]:
        lines = []
        for case, measurement in self.measurements.items():
            lines += [f"{case}: {tried}: {tried.describe_result()}" for tried in measurement.tried_candidates]
            if measurement.failure is not None:
                lines.append(f"{case}: setup failed: {measurement.failure}")
            elif measurement.candidates == []:
                lines.append(f"{case}: no kernel can run it")
        return lines

    def _save_new_results(self) -> None:
        new_lines = [line for line in self._list_result_lines() if line not in self.printed_lines]
        if new_lines and self._has_candidate_results():
            self._write_table()
        for line in new_lines:
            print(line, flush=True)
        self.printed_lines.update(new_lines)

    def _write_table(self) -> tuning.TuningTable:
        assert self.device is not None
        measurements = list(self.measurements.values())
        table = entries.derive_table(measurements, self.device.packaged_table)
        content = tuning.format_table(self.device.compute_capability, self.device.description, table)
        details = {"skipped": self.list_pending_cases(), "measurements": list(map(asdict, measurements))}
        report.write_json(self.output_path, content | details)
        return table


def _format_row(entry: tuning.TuningEntry) -> dict[str, Any]:
    return {
        "op": entry.op,
        "is_linear": entry.is_linear,
        "dtype": entry.dtype,
        "options": " ".join(entry.options),
        "classes": f"{entry.min_class_count}..{entry.max_class_count or ''}",
        "features": f"{entry.min_feature_count}..{entry.max_feature_count or ''}" * entry.has_feature_band,
        "min_element_count": entry.min_element_count or None,
        "min_token_count": entry.min_token_count or None,
        "backend": entry.backend,
    }


def _read_measurements(path: Path) -> tuple[str | None, dict[str, Measurement]]:
    """The device description and the measurements of an earlier run. No other file may be replaced."""
    if not path.exists():
        return None, {}
    try:
        content = json.loads(path.read_bytes())
        tuning.parse_table(content)
        measurements = list(map(parse_measurement, content["measurements"]))
        return content["measured_on"], {measurement.case: measurement for measurement in measurements}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TuningError(
            f"{path} exists, and is not the output of an earlier run ({type(error).__name__}: {error}). "
            "Use another OUTPUT_FILE"
        ) from None
