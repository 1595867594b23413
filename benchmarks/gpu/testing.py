"""Run part of the test suite on the GPU."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

_TEST_DIRECTORIES = [f"tests/{name}" for name in ("api", "losses", "linear", "ops", "numerics", "backends")]
# These compile ahead of time, and do not use the GPU.
_IGNORED_FILES = [f"tests/backends/test_{name}.py" for name in ("gpu_hlo", "mosaic_sass", "call_patterns")]


class PytestJob(NamedTuple):
    name: str
    keywords: str
    """The expression for pytest's -k."""
    time_limit: float
    worker_count: int = 8

    def __str__(self) -> str:
        return f"tests: {self.name}"


def run_tests(job: PytestJob, log_path: Path, timeout: float, deadline: float) -> dict[str, Any]:
    """Raises TimeoutError at the `time.monotonic` deadline."""
    seconds = max(1, min(job.time_limit, deadline - time.monotonic()))
    # A test that hangs or crashes terminates only its worker, which pytest replaces.
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-m", "", "-k", job.keywords]
    command += [f"-n{job.worker_count}", f"--timeout={timeout}", "--timeout-method=thread"]
    command += [*(f"--ignore={path}" for path in _IGNORED_FILES), *_TEST_DIRECTORIES]
    with log_path.open("a") as file:
        process = subprocess.run(
            ["timeout", "-s", "INT", "-k", "10", str(seconds), *command],
            cwd=Path(__file__).parents[2],
            stdout=file,
            stderr=subprocess.STDOUT,
        )
    if process.returncode and time.monotonic() >= deadline:
        raise TimeoutError
    summary = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
    return {"exit_status": process.returncode, "summary": summary.strip("= ")}
