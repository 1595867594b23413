"""A CPU that reports a compute capability, and a kernel whose config selects how it fails."""

import contextlib
import os
import signal
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import jax
from platforms import emulate_platform

from jaxloss._backends import tuning
from jaxloss._backends.gpu import GpuBackend
from jaxloss._ops import selection
from jaxloss.bench.tune import worker


@contextlib.contextmanager
def emulate_gpu(compute_capability):
    """Also restores the tuning table on exit."""
    device = SimpleNamespace(compute_capability=compute_capability)
    with (
        mock.patch.object(tuning, "get_default_device", return_value=device),
        mock.patch.dict(tuning._loaded_tables),
    ):
        yield
    jax.clear_caches()


@contextlib.contextmanager
def use_fake_kernel(*modes, linear_modes=()):
    """Make "fake" the only kernel, with a candidate for each of the `modes`. Yields the modes that it ran.

    With `linear_modes` there is also "fake_linear", which `tune` treats as a linear backend.
    """
    traced_modes = []

    @dataclass(frozen=True)
    class FakeKernel(GpuBackend):
        gpu: tuning.GpuSpec
        config: tuple | None
        is_kernel = True

        def find_unsupported_reason(self, op, call_spec):
            return "its config is unsupported" if self.config == (("mode", "unsupported"),) else None

        def list_configs(self, op, call_spec):
            return [{"mode": mode} for mode in modes]

        def evaluate_softmax(self, op, call):
            traced_modes.append(mode := dict(self.config)["mode"])
            if mode == "raises":
                raise RuntimeError("too much shared memory")
            if mode == "faults":  # As after an illegal address on a GPU, every later call fails too.
                jax.numpy.zeros = mock.Mock(side_effect=RuntimeError("illegal address"))
                jax.numpy.zeros(1)
            if mode == "crashes":
                os.kill(os.getpid(), signal.SIGKILL)
            if mode == "hangs":
                threading.Event().wait()
            outputs, (gradient, *others) = super().evaluate_softmax(op, call)
            if mode == "overflows":
                outputs["loss"] = jax.numpy.where(outputs["loss"] > 80, jax.numpy.inf, outputs["loss"])
            return outputs, (gradient.at[-1].set(0) if mode == "incorrect" else gradient, *others)

    class FakeLinearKernel(FakeKernel):
        def find_unsupported_reason(self, op, call_spec):
            if call_spec.matmul is None or call_spec.matmul.feature_count % 2:
                return "it needs an even feature count"
            return None

        def list_configs(self, op, call_spec):
            return [{"mode": mode} for mode in linear_modes]

    kernels = {"fake": FakeKernel} | ({"fake_linear": FakeLinearKernel} if linear_modes else {})

    def create_timings(implementations, _):
        seconds = {name: 2 if name == "xla" else 3 if "slower" in name else 1 for name in implementations}
        return {name: dict.fromkeys(("p10", "seconds", "p90"), value) for name, value in seconds.items()}

    with (
        emulate_gpu("8.0"),
        emulate_platform("cuda"),
        mock.patch.dict(selection.KERNELS, kernels, clear=True),
        mock.patch.object(worker, "LinearBackend", FakeLinearKernel),
        mock.patch.object(worker, "time_interleaved", create_timings),
    ):
        yield traced_modes
