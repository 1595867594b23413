import contextlib
import re
from unittest import mock

import jax

from jaxloss._api import elementwise
from jaxloss._backends import xla
from jaxloss._backends.cpu import reductions
from jaxloss._jax import platforms


@contextlib.contextmanager
def isolate_trace_cache(cache_key):
    """Add `cache_key` to JAX's tracing cache key, through a setting that no loss reads."""
    previous_offset = jax.config.jax_random_seed_offset
    jax.config.update("jax_random_seed_offset", cache_key)
    try:
        yield
    finally:
        jax.config.update("jax_random_seed_offset", previous_offset)


@contextlib.contextmanager
def emulate_platform(platform):
    """Trace the code for `platform`, to run them on the current device."""

    def select_branch(*args, default, **branches):
        return branches.get(platform, default)(*args)

    with (
        isolate_trace_cache(1 + ["cpu", "cuda", "tpu"].index(platform)),
        mock.patch.object(jax.lax, "platform_dependent", select_branch),
        mock.patch.object(
            platforms, "get_target_platform", return_value="other" if platform == "tpu" else platform
        ),
    ):
        yield


def find_matmul_precisions(function, *args):
    """The precision of each matmul in the program for an NVIDIA GPU."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    matmuls = re.findall(r"stablehlo\.dot_general.*", text)
    return {next(iter(re.findall(r"precision = \[(\w+)", matmul)), "DEFAULT") for matmul in matmuls}


@contextlib.contextmanager
def force_backend(backend):
    """Select the tuned "cpu" or "gpu" backend at any input size. Other values have no effect."""
    with contextlib.ExitStack() as stack:
        if backend in ("cpu", "gpu"):
            stack.enter_context(emulate_platform({"cpu": "cpu", "gpu": "cuda"}[backend]))
            stack.enter_context(isolate_trace_cache({"cpu": 4, "gpu": 5}[backend]))
            for module in (reductions, elementwise):
                stack.enter_context(mock.patch.object(module, "MIN_TUNED_ELEMENT_COUNT", 1))
            stack.enter_context(mock.patch.object(xla, "MAX_SHARED_ELEMENT_COUNT", 0))
        yield
