import contextlib
import gc
import io
import logging
import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from platforms import emulate_platform

from jaxloss._api import row_loss
from jaxloss._backends.mosaic_gpu.launch import MIN_COMPUTE_CAPABILITY
from jaxloss._backends.tuning import GpuSpec
from jaxloss._ops import selection

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# The interpreter needs a CPU thread for each warpgroup of the Mosaic kernel, and one more.
os.environ.setdefault("PJRT_NPROC", "4")
# Several workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tracing dominates the run time of a test, and these two settings speed it up.
jax.config.update("jax_include_full_tracebacks_in_locations", False)
gc.set_threshold(200_000)


# A process chooses its CPU devices once, so the sharded suite is a separate run.
collect_ignore = [] if "JAX_NUM_CPU_DEVICES" in os.environ else ["sharded"]


def pytest_collection_modifyitems(items):
    """Run each conformance case's tests together, so that one worker compiles their shared programs."""
    indices = [index for index, item in enumerate(items) if item.path.name == "test_conformance.py"]
    by_case = sorted((items[index] for index in indices), key=lambda item: item.name.partition("[")[2])
    for index, item in zip(indices, by_case, strict=True):
        items[index] = item


@pytest.fixture(autouse=True)
def _use_highest_matmul_precision_on_gpu():
    """TF32 would not match a float64 reference. Tests of the default precision override this."""
    with jax.default_matmul_precision("highest" if jax.default_backend() == "gpu" else None):
        yield


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(scope="module")
def unoptimized():
    """Disable LLVM's optimizations, which only add compile time to tests on small inputs."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def race_check(capfd):
    """A context manager that runs the kernel in the interpreter, and fails on exit after a data race."""
    from jax._src import callback, effects
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # The interpreter's callbacks are effects, which jax.checkpoint rejects. A GPU has none.
    effects.remat_allowed_effects.add_type(callback.OrderedIOEffect)
    # JAX 0.11 prints a race and continues. Later releases log it, or raise and corrupt interpreter state.
    race_options = {"on_race": "warn"} if hasattr(plgpu.InterpretGPUParams, "on_race") else {}

    @contextlib.contextmanager
    def run_in_interpreter():
        # caplog clears a test's records before fixture teardown.
        handler = logging.StreamHandler(io.StringIO())
        logging.root.addHandler(handler)
        try:
            with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True, **race_options)):
                yield
                jax.effects_barrier()
        finally:
            logging.root.removeHandler(handler)
        output = "".join(capfd.readouterr()) + handler.stream.getvalue()
        assert "RACE DETECTED" not in output.upper(), f"the kernel has a race:\n{output[:2000]}"

    return run_in_interpreter


@pytest.fixture
def mosaic(race_check):
    """Run the kernel on the GPU if there is one, or else in the interpreter with race detection."""
    is_gpu = jax.default_backend() == "gpu"
    if is_gpu and float(jax.devices()[0].compute_capability) < MIN_COMPUTE_CAPABILITY:
        pytest.skip("the Mosaic kernel needs a newer GPU")
    with contextlib.nullcontext() if is_gpu else race_check():
        yield


@pytest.fixture
def set_tuning_table(monkeypatch):
    """Trace as on an H100 that has the given table."""

    def set_table(table):
        gpu = GpuSpec(tuning_table=tuple(table))
        for module in (row_loss, selection):
            monkeypatch.setattr(module, "get_default_gpu", lambda: gpu)
        jax.clear_caches()

    yield set_table
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _clear_compilation_caches():
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that records the duration of each XLA compilation."""
    events = []

    def record_compilation(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield events
    jax.monitoring.clear_event_listeners()


@pytest.fixture(params=["cpu", "cuda", "tpu"])
def platform(request):
    """Trace the test's programs for each platform in turn."""
    with emulate_platform(request.param):
        yield request.param


@pytest.fixture(params=["cpu", "cuda"])
def run_tiled(request):
    """Return losses and gradients for a few rows, tiled until the platform's tuned backend is selected."""

    def compute_losses_and_gradient(loss, *arrays, **keywords):
        def tile_rows(array):
            array = np.asarray(array)
            return np.tile(array.astype(np.float32 if array.dtype.kind == "f" else np.int32), (1400, 1))

        def compute_sum(*arrays):
            losses = loss(*arrays, reduction="none", **keywords)
            return losses.sum(), losses

        step = jax.jit(jax.grad(compute_sum, has_aux=True))
        with emulate_platform(request.param):
            gradient, losses = step(*map(tile_rows, arrays))
        return losses[: len(arrays[0])], gradient[: len(arrays[0])]

    return compute_losses_and_gradient
