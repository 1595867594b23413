"""Test and time jaxloss on a GPU. A second run with the same OUTPUT_DIRECTORY resumes the first.

This process never initializes JAX, so each job has the whole GPU.
"""

import argparse
import json
import os
import re
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.gpu import comparison, dry_run, schedule, testing
from jaxloss.bench import isolation, report
from jaxloss.bench.measure import is_jaxloss


def main(argv: list[str] | None = None) -> int:
    parser = _create_parser()
    arguments = parser.parse_args(argv)
    deadline = time.monotonic() + arguments.seconds
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch and the test workers share the GPU
    jobs = dry_run.create_jobs() if arguments.dry_run else schedule.create_jobs()
    selected_jobs = [job for job in jobs if arguments.only.search(str(job))]
    if not selected_jobs:
        parser.error("--only matches none of these:\n" + "\n".join(map(str, jobs)))

    results_path = arguments.output_directory / "results.json"
    log_directory = arguments.output_directory / "logs"
    log_directory.mkdir(parents=True, exist_ok=True)
    environment = isolation.run_in_subprocess(
        schedule.get_environment, log_directory / "environment.log", arguments.timeout, float("inf")
    )
    if environment.failure:
        parser.error(
            f"JAX failed to initialize: {environment.failure}. See {log_directory / 'environment.log'}."
        )
    if not arguments.dry_run and environment.value["platform"] != "gpu":
        parser.error("JAX found no GPU. Pass --dry-run to run on a CPU.")
    header = environment.value | {"dry_run": arguments.dry_run}
    content = header | {"tests": {}, "errors": {}, "unfinished": {}, "skipped": [], "results": []}
    content |= json.loads(results_path.read_text(encoding="utf-8")) if results_path.exists() else {}
    if not header.items() <= content.items():
        parser.error(
            f"{results_path} has a different device, versions or --dry-run. Use a new OUTPUT_DIRECTORY."
        )

    def save_results() -> None:
        content["skipped"] = [str(job) for job in jobs if str(job) not in _get_job_statuses(content)]
        report.write_json(results_path, content)

    save_results()
    timeout_counts: Counter[str] = Counter()
    for job in selected_jobs:
        if time.monotonic() < deadline and (arguments.rerun or str(job) in content["skipped"]):
            print(f"\n== {job}", flush=True)
            log_path = log_directory / (re.sub(r"\W+", "-", str(job), flags=re.ASCII) + ".log")
            try:
                _run_job(job, content, timeout_counts, log_path, arguments.timeout, deadline)
            except TimeoutError:
                print("The --seconds budget is exhausted.")
            save_results()
    failed = [str(job) for job in selected_jobs if _get_job_statuses(content).get(str(job)) is False]
    print(f"\n{len(content['skipped'])} of {len(jobs)} jobs remain. Failed: {', '.join(failed) or 'none'}.")
    return 1 if failed else 0


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "output_directory", type=Path, metavar="OUTPUT_DIRECTORY", help="receives results.json and logs/"
    )
    add_argument(
        "--only",
        type=re.compile,
        default="",
        metavar="REGEX",
        help='run the jobs whose "suite: name" matches',
    )
    add_argument("--rerun", action="store_true", help="also run the completed jobs")
    add_argument("--seconds", type=float, default=480, help="total time budget (default: %(default)s)")
    add_argument(
        "--timeout", type=float, default=90, help="seconds per test or implementation (default: %(default)s)"
    )
    add_argument(
        "--dry-run", action="store_true", help="run on a CPU at small sizes; the timings are not meaningful"
    )
    return parser


def _run_job(
    job: testing.PytestJob | comparison.ComparisonJob,
    content: dict[str, Any],
    timeout_counts: Counter[str],
    log_path: Path,
    timeout: float,
    deadline: float,
) -> None:
    name = str(job)
    if isinstance(job, testing.PytestJob):
        content["tests"][name] = testing.run_tests(job, log_path, timeout, deadline)
        print(content["tests"][name]["summary"])
        return
    skipped = {
        key: isolation.SKIPPED_AFTER_TIMEOUTS
        for key, count in timeout_counts.items()
        if count >= isolation.MAX_TIMEOUT_COUNT
    }
    # Saved in results.json, so that a case with many timeouts makes progress on each run.
    excluded = content["unfinished"][name] = skipped | content["unfinished"].get(name, {})
    result = comparison.run_comparison(job, excluded, log_path, timeout, deadline)
    del content["unfinished"][name]
    if result.failure:
        content["errors"][name] = result.failure
        print(result.failure)
        return
    content["errors"].pop(name, None)
    other_results = [saved for saved in content["results"] if _get_job_name(saved) != name]
    content["results"] = [*other_results, result.value]
    implementations = result.value["contestants"]
    timeout_counts.update(
        key for key, metrics in implementations.items() if metrics.get("failure") == isolation.TIMED_OUT
    )
    print(report.table([result.value]))


def _get_job_name(result: dict[str, Any]) -> str:
    return f"{result['suite']}: {result['name']}"


def _get_job_statuses(content: dict[str, Any]) -> dict[str, bool]:
    """Return whether each completed job passed. A baseline's failure does not fail the job."""
    comparisons = {
        _get_job_name(result): not any(
            is_jaxloss(name) and "failure" in metrics for name, metrics in result["contestants"].items()
        )
        for result in content["results"]
    }
    tests = {name: result["exit_status"] == 0 for name, result in content["tests"].items()}
    return comparisons | tests | dict.fromkeys(content["errors"], False)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the subprocess is killed too
    sys.exit(main())
