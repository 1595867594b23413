"""Tests that need a separate process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]


def start_process(*arguments, **environment_overrides):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)} | environment_overrides
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def wait_for_output(process, timeout=200):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


@pytest.mark.extended
def test_over_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    workers = [
        start_process("tests/sharded/two_processes.py", port, rank, JAX_NUM_CPU_DEVICES="2") for rank in "01"
    ]
    try:
        assert all("of 2 agrees" in wait_for_output(worker) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.skipif(
    "jax_cpu_flush_subnormals" not in jax.config.values, reason="this JAX always flushes them"
)
def test_subnormal_weights_and_counts():
    script = """
import jax, numpy as np, jaxloss
tiny = np.float32([1e-40, 3e-40])
mse = jax.value_and_grad(jaxloss.mse)(np.float32([1, 2]), [0, 0], weights=tiny)
dice = jax.value_and_grad(jaxloss.dice)(tiny.reshape(1, 1, 2), np.float32([[[0, 2e-40]]]), smooth=0)
assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((mse, dice)))
print(f"{mse[0]:.3f} {mse[1][1]:.3f} {dice[0]:.3f}")
"""
    assert (
        wait_for_output(start_process("-c", script, JAX_CPU_FLUSH_SUBNORMALS="0")).strip()
        == "3.250 3.000 0.600"
    )


def test_importing_initializes_no_device_and_changes_no_setting():
    script = """
import jax, optax
before = dict(jax.config.values)
import jaxloss
print(before.items() <= jax.config.values.items())
"""
    # Any use of a device would fail on a platform that does not exist.
    assert wait_for_output(start_process("-c", script, JAX_PLATFORMS="none")).strip() == "True"
