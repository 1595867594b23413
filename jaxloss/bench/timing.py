"""Interleaved timing of several implementations."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SAMPLE_SECONDS = 0.01
_WARMUP_SECONDS = 0.012
_NO_WARMUP_THRESHOLD_SECONDS = 0.25  # the previous implementation does not affect a call this long
_MIN_SAMPLE_COUNT = 3


@dataclass
class Implementation:
    run: Callable[[], Any]
    synchronize: Callable[[Any], Any] = jax.block_until_ready
    metrics: dict[str, float] = field(default_factory=dict)


def compile_implementation(function: Callable[..., Any], arguments: tuple, donate: bool) -> Implementation:
    """Compile `function`. With `donate`, each call reuses the previous outputs to avoid page faults."""
    start_time = time.perf_counter()
    if not donate:
        program = jax.jit(function).lower(*arguments).compile()
        run = lambda: program(*arguments)  # noqa: E731
    else:
        avals = jax.eval_shape(function, *arguments)
        jitted = jax.jit(lambda _, *inputs: function(*inputs), donate_argnums=0, keep_unused=True)
        program = jitted.lower(avals, *arguments).compile()
        allocate = partial(jax.tree.map, lambda aval: jnp.zeros(aval.shape, aval.dtype), avals)
        outputs: list[Any] = []

        def run() -> Any:
            outputs.append(program(outputs.pop() if outputs else allocate(), *arguments))
            return outputs[0]

    seconds, memory = time.perf_counter() - start_time, program.memory_analysis()
    assert memory is not None
    metrics = {"compile_seconds": seconds, "temporary_bytes": memory.temp_size_in_bytes}
    return Implementation(run, metrics=metrics)


def time_interleaved(
    implementations: dict[str, Implementation],
    seconds: float,
    on_start: Callable[[str], None] = lambda _: None,
) -> dict[str, dict[str, float]]:
    """Return percentiles of the seconds per call. `on_start` receives each name before it is timed."""
    estimates = {}
    for name, implementation in implementations.items():
        on_start(name)
        duration = _time_calls(implementation, 1)
        estimates[name] = min(duration, _time_calls(implementation, 2)) if duration < 0.01 else duration
    call_counts = {name: int(np.clip(_SAMPLE_SECONDS / estimates[name], 1, 200)) for name in estimates}
    samples = {name: [duration] if duration > 1 else [] for name, duration in estimates.items()}
    rng = random.Random(0)
    deadline = time.perf_counter() + seconds * len(implementations)
    while time.perf_counter() < deadline or any(len(samples[name]) < _MIN_SAMPLE_COUNT for name in samples):
        for name in rng.sample(list(implementations), len(implementations)):
            on_start(name)
            # The previous implementation's threads still spin, and the cache holds its arrays.
            warmup_end = time.perf_counter() + _WARMUP_SECONDS
            while estimates[name] < _NO_WARMUP_THRESHOLD_SECONDS and time.perf_counter() < warmup_end:
                _time_calls(implementations[name], 1)
            samples[name].append(_time_calls(implementations[name], call_counts[name]))
    return {
        name: dict(zip(("p10", "seconds", "p90"), np.percentile(times, [10, 50, 90]).tolist(), strict=True))
        for name, times in samples.items()
    }


def _time_calls(implementation: Implementation, call_count: int) -> float:
    start_time = time.perf_counter()
    for _ in range(call_count - 1):
        implementation.run()
    implementation.synchronize(implementation.run())
    return (time.perf_counter() - start_time) / call_count
