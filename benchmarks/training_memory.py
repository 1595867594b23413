"""Measure the peak memory of a training loop in a subprocess. On a CPU this requires Linux."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax

from jaxloss.bench.training import TrainingTask


def measure_peak_bytes(task: TrainingTask, loop_name: str) -> int:
    output = subprocess.check_output(
        [sys.executable, "-m", __name__, loop_name],
        input=pickle.dumps(task),
        cwd=Path(__file__).parents[1],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
    return int(output)


def _read_peak_bytes() -> int:
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    # getrusage would include the peak of the parent process.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    task = pickle.load(sys.stdin.buffer)
    task.build_loops()[sys.argv[1]](task.init_params)
    print(_read_peak_bytes())
