"""Tuning tables that select a kernel at any size, and kernels that run on a CPU."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxloss._backends.gpu import GpuBackend
from jaxloss._backends.mosaic_gpu import launch
from jaxloss._backends.mosaic_gpu.linear import kernel as linear_kernel
from jaxloss._backends.mosaic_gpu.linear.interface import KernelResults
from jaxloss._backends.tuning import GpuSpec, load_packaged_tables
from jaxloss._numerics.limits import clamp_positive_infinity
from jaxloss._numerics.logit_transform import LogitTransform
from jaxloss._ops import selection

OPTIONS = "labels", "distributions", "temperature", "z_loss", "smoothing"


def create_table(**fields):
    """Hopper's entries for cross-entropy and KL, in bfloat16 and float32, with `fields` replaced."""
    defaults = {"options": OPTIONS, "min_class_count": 0, "min_element_count": 0}
    return [
        entry._replace(**defaults | {"op": op, "dtype": dtype} | fields)
        for entry in load_packaged_tables()["9.0"]
        for op in ("cross_entropy", "kl_divergence")
        for dtype in ("bfloat16", "float32")
    ]


def register_recording_kernel(monkeypatch):
    """Add a kernel named "recording", which runs XLA's code. Return a list of its logits' types."""
    inputs = []

    @dataclass(frozen=True)
    class RecordingKernel(GpuBackend):
        gpu: GpuSpec
        config: tuple
        is_kernel = needs_cotangents = True

        def find_unsupported_reason(self, op, call_spec):
            return None

        def evaluate_softmax(self, op, call):
            inputs.extend((logits.shape, logits.dtype.name) for logits in call.logits)
            return super().evaluate_softmax(op, call)

    monkeypatch.setitem(selection.KERNELS, "recording", RecordingKernel)
    return inputs


def create_linear_table():
    """Entries that select the linear kernel, at any size."""
    config = ("tile_token_count", 128), ("tile_class_count", 256), ("cluster_size", 2), ("ping_pong", False)
    table = create_table(backend="linear_kernel", config=config, options=("labels", "softcap", "temperature"))
    return [entry for entry in table if entry.is_linear and entry.op == "cross_entropy"]


def compute_linear_kernel_results(spec, inputs):
    """What the linear kernel computes, in plain JAX and as one tile."""
    weights = inputs.weights.T if spec.is_tied else inputs.weights
    logits = jnp.dot(inputs.hidden, weights, precision="highest", preferred_element_type=jnp.float32)
    logits += 0 if inputs.bias is None else inputs.bias
    label, shift, temperature, softcap = (
        None if array is None else array[:, None] for array in inputs.tokens
    )
    cap = LogitTransform(softcap)
    gaps = clamp_positive_infinity(cap.apply(logits)) - clamp_positive_infinity(cap.apply(shift))
    exp = jnp.exp(LogitTransform(None, temperature).apply(gaps))
    exp = jnp.where(jnp.arange(logits.shape[1]) == label, 0, exp)
    return KernelResults(
        None if spec.exp_dtype is None else cap.pull_back(logits, exp).astype(spec.exp_dtype),
        exp.sum(1)[None],
        logits.max(1)[None],
        logits.argmax(1)[None].astype(jnp.int32) if spec.with_argmax else None,
    )


def emulate_linear_kernel(monkeypatch):
    """Unless a GPU can run it. The interpreter is slow, and takes no mesh. Return its weights' shapes."""
    shapes, run_on_gpu = [], linear_kernel.run_kernel

    def run_kernel(spec, inputs):
        shapes.append(inputs.weights.shape)
        return (run_on_gpu if jax.default_backend() == "gpu" else compute_linear_kernel_results)(spec, inputs)

    monkeypatch.setattr(linear_kernel, "run_kernel", run_kernel)
    monkeypatch.setattr(launch, "require_cuda", lambda operand: operand)
    return shapes
