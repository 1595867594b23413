"""Run a function in a subprocess, and report which implementation was active if it crashes or times out."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxloss.bench.measure import is_out_of_memory

type ProgressCallback = Callable[[Any], None]
"""Sends the name of the implementation that starts running, None for setup and teardown, or a message."""

TIMED_OUT = "timed out"
MAX_TIMEOUT_COUNT = 2  # per implementation, so that one cannot use up a time budget
SKIPPED_AFTER_TIMEOUTS = "skipped after repeated timeouts"
_SETUP_TIMEOUT = 120  # for imports, GPU initialization and the reference


class ProcessResult(NamedTuple):
    value: Any = None
    failure: str | None = None
    active_name: str | None = None
    """The implementation that was running at the failure."""


def run_in_subprocess(
    function: Callable[[ProgressCallback], Any],
    log_path: Path,
    timeout: float,
    deadline: float,
    on_message: Callable[[Any], None] = lambda _: None,
) -> ProcessResult:
    """Allow `timeout` seconds per progress report. Raise TimeoutError at the monotonic `deadline`.

    `on_message` receives, in this process, each report that is not a name or None.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_child, args=(function, log_path, sender))
    process.start()
    sender.close()
    active_name = None
    try:
        while True:
            limit, remaining = (
                timeout if active_name else max(timeout, _SETUP_TIMEOUT),
                deadline - time.monotonic(),
            )
            if remaining <= 0 or not receiver.poll(min(limit, remaining)):
                if remaining < limit:
                    raise TimeoutError
                _log_stacks(process)
                return ProcessResult(failure=TIMED_OUT, active_name=active_name)
            message = receiver.recv()
            if isinstance(message, ProcessResult):
                return message._replace(active_name=active_name)
            if isinstance(message, str | None):
                active_name = message
            else:
                on_message(message)
    except EOFError:
        process.join(5)
        return ProcessResult(failure=f"crashed with exit status {process.exitcode}", active_name=active_name)
    finally:
        assert process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # includes compiler subprocesses
        process.kill()
        process.join()


def describe_recoverable_error(error: Exception) -> str:
    """Log an implementation's `error` in the subprocess, and return its failure. Raise after a GPU fault."""
    traceback.print_exception(error)
    # A GPU fault fails every later call. Raise it here, so that it is attributed to the active name.
    (jnp.zeros(1) + 1).block_until_ready()
    return "out of memory" if is_out_of_memory(error) else _format_error(error)


def _format_error(error: Exception) -> str:
    """Return one line for the results file. The log has the traceback."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _log_stacks(process: Any) -> None:
    os.kill(process.pid, signal.SIGTERM)
    process.join(2)


def _run_child(function: Callable[[ProgressCallback], Any], log_path: Path, sender: Connection) -> None:
    os.setsid()
    os.set_inheritable(sender.fileno(), False)  # an inherited pipe would stay open after a crash
    with log_path.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    try:
        sender.send(ProcessResult(function(sender.send)))
    except Exception as error:
        traceback.print_exc()
        sender.send(ProcessResult(failure=_format_error(error)))
