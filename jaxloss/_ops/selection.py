"""The one place where a call's backend is selected."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from jaxloss._backends.cpu.backend import CPU_BACKEND, CPU_CHUNK_BACKEND
from jaxloss._backends.gpu import GPU_BACKEND
from jaxloss._backends.interface import Backend, CallSpec, Implementation, RowOp
from jaxloss._backends.linear_interface import LinearBackend
from jaxloss._backends.mosaic_gpu.ctc.backend import CtcKernelBackend
from jaxloss._backends.mosaic_gpu.labels.backend import LabelKernelBackend
from jaxloss._backends.mosaic_gpu.launch import UnsupportedError
from jaxloss._backends.mosaic_gpu.linear.backend import LinearKernelBackend
from jaxloss._backends.mosaic_gpu.rows.backend import RowKernelBackend
from jaxloss._backends.tuning import GpuSpec, get_default_gpu
from jaxloss._backends.xla import XLA_BACKEND

KERNELS: dict[str, Callable[[GpuSpec, Any], Backend | LinearBackend]] = {
    "ctc_kernel": CtcKernelBackend,
    "linear_kernel": LinearKernelBackend,
    "label_kernel": LabelKernelBackend,
    "row_kernel": RowKernelBackend,
}
"""By their names in the tuning tables. Each is constructed from the GPU and an entry's `config`.

With no entry, `implementation="mosaic"` takes the first that can run the call.
"""
_LINEAR_KERNEL_OPTIONS = frozenset({"labels", "softcap", "temperature"})
_XLA_BACKENDS = CPU_BACKEND, CPU_CHUNK_BACKEND, GPU_BACKEND, XLA_BACKEND
_recorded_calls: ContextVar[list[tuple[RowOp, CallSpec]] | None] = ContextVar("recorded_calls", default=None)


@contextlib.contextmanager
def record_calls() -> Iterator[list[tuple[RowOp, CallSpec]]]:
    """Collect the calls that reach `select_backend`. The first describes the arguments of the public loss."""
    calls: list[tuple[RowOp, CallSpec]] = []
    token = _recorded_calls.set(calls)
    try:
        yield calls
    finally:
        _recorded_calls.reset(token)


def select_backend(op: RowOp, call_spec: CallSpec, implementation: Implementation) -> Backend | LinearBackend:
    """A kernel if it is requested or in the tuning table, and else the first XLA backend that can run."""
    if (calls := _recorded_calls.get()) is not None:
        calls.append((op, call_spec))
    for kernel in () if implementation == "xla" else _list_tuned_kernels(op, call_spec):
        if kernel.find_unsupported_reason(op, call_spec) is None:
            return kernel
    if implementation == "mosaic":
        return _select_untuned_kernel(op, call_spec)
    return next(
        backend for backend in _XLA_BACKENDS if backend.find_unsupported_reason(op, call_spec) is None
    )


def may_select_kernel(implementation: Implementation) -> bool:
    return implementation == "mosaic" or (implementation == "auto" and bool(get_default_gpu().tuning_table))


def _select_untuned_kernel(op: RowOp, call_spec: CallSpec) -> Backend | LinearBackend:
    """If none can run the call, the error has the reason of the most general kernel for the op."""
    kernels = [create_kernel(call_spec.gpu, None) for create_kernel in KERNELS.values()]
    reason: str | None = f"no kernel implements {op.name}"
    for kernel in (kernel for kernel in kernels if kernel.implements_op(op)):
        if (reason := kernel.find_unsupported_reason(op, call_spec)) is None:
            return kernel
    raise UnsupportedError(str(reason))


def _list_tuned_kernels(op: RowOp, call_spec: CallSpec) -> Iterator[Backend | LinearBackend]:
    """Those of the entries that cover the call, in the table's order."""
    if call_spec.platform != "cuda" or not call_spec.is_materialized:
        return
    if not all(isinstance(size, int) for size in call_spec.shape):
        return
    feature_count = call_spec.matmul and call_spec.matmul.feature_count
    for entry in call_spec.gpu.tuning_table:
        if (entry.is_linear, entry.dtype) != (call_spec.is_linear, call_spec.dtype.name):
            continue
        kernel = KERNELS[entry.backend](call_spec.gpu, entry.config)
        if isinstance(kernel, LinearBackend):
            # It is the same machine code for every op, and runs on any shard of the classes.
            is_same_call = call_spec.options & _LINEAR_KERNEL_OPTIONS <= set(entry.options)
        else:
            is_same_op = entry.op == op.name and not call_spec.has_split_classes
            is_same_call = is_same_op and call_spec.options <= set(entry.options)
        if is_same_call and entry.covers_sizes(call_spec.shape, feature_count):
            yield kernel
