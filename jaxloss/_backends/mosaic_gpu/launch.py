"""What a kernel's backend needs before it imports Pallas, which is slow to import and experimental."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxloss._backends.interface import CallSpec, RowCall, RowOp
from jaxloss._backends.tuning import GpuSpec
from jaxloss._jax import compat
from jaxloss._numerics.logit_transform import SOFTCAP_NAMES

DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
MIN_CLASS_COUNT = 256
WARPGROUP_SIZE = 128
MIN_COMPUTE_CAPABILITY = 8.0
MIN_CLUSTER_CAPABILITY = 9.0
MAX_CLUSTER_SIZE = 8
_DRIVER_BYTES = 1024  # shared memory that CUDA reserves for each block
_SCRATCH_BYTES = 4 * 1024  # shared memory for the reductions, the barrier and alignment


class UnsupportedError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f'implementation="mosaic" cannot run: {reason}. Use "auto" or "xla".')


def find_unsupported_gpu_reason(gpu: GpuSpec) -> str | None:
    capability = gpu.compute_capability
    if capability < MIN_COMPUTE_CAPABILITY:
        return f"it needs compute capability {MIN_COMPUTE_CAPABILITY} (an A100) or newer, not {capability}"
    return None


def get_logits_dtype(call_spec: CallSpec) -> np.dtype:
    return call_spec.compute_dtype if call_spec.is_linear else call_spec.dtype


def find_unsupported_rows_reason(gpu: GpuSpec, call_spec: CallSpec) -> str | None:
    """Why no kernel for a softmax op can run this call."""
    class_count = call_spec.shape[-1]
    for dtype in (get_logits_dtype(call_spec), call_spec.compute_dtype):
        if dtype not in DTYPES:
            return f"it takes bfloat16, float16 or float32 arrays, not {dtype}"
    if call_spec.axis != -1:
        return "the classes must be on the last axis"
    if call_spec.has_split_classes or not isinstance(class_count, int):
        return "each device must hold whole rows of a static width, but the classes may be sharded"
    return find_too_few_classes_reason(class_count) or find_unsupported_gpu_reason(gpu)


def find_too_few_classes_reason(class_count: int) -> str | None:
    if class_count < MIN_CLASS_COUNT:
        return f"it needs {MIN_CLASS_COUNT} classes or more, not {class_count}"
    return None


def get_scalar_data(op: RowOp, call: RowCall) -> dict[str, Array] | None:
    """The data that the op's own functions read, or None if a kernel cannot run those functions."""
    names = call.data.keys() - {"targets", "temperature", *SOFTCAP_NAMES}
    data = {name: call.data[name] for name in sorted(names)}
    is_scalar = all(array.shape[-1] == 1 and array.dtype == jnp.float32 for array in data.values())
    return data if is_scalar and not op.runs_user_code else None


def get_cache_bytes(shared_memory_bytes: int, blocks_per_sm: int = 2) -> int:
    """With two blocks on an SM, one loads while the other reduces or stores."""
    return (shared_memory_bytes + _DRIVER_BYTES) // blocks_per_sm - _DRIVER_BYTES - _SCRATCH_BYTES


def list_distinct_configs(
    configs: Sequence[Any], get_tiling: Callable[[Any], Hashable]
) -> list[dict[str, Any]]:
    """The first config for each tiling, as in a tuning table."""
    by_tiling: dict[Hashable, Any] = {}
    for config in configs:
        by_tiling.setdefault(get_tiling(config), config)
    return [config._asdict() for config in by_tiling.values()]


def limit_to_interpreter_threads(config: Any) -> Any:
    """In the interpreter, the caller and each warpgroup block one of XLA's CPU threads. Too few deadlock."""
    if not compat.is_mosaic_interpreted():
        return config
    warpgroup_count = min(config.warpgroup_count, count_interpreter_threads())
    cluster_size = min(config.cluster_size, count_interpreter_threads() // warpgroup_count)
    return config._replace(warpgroup_count=warpgroup_count, cluster_size=cluster_size)


def count_interpreter_threads() -> int:
    """Those that are left for warpgroups."""
    return max(1, compat.get_cpu_thread_count() - 1)


def require_cuda(operand: Array) -> Array:
    """An identity that checks the platform, which is known only in lowering: a CPU may export for a GPU."""
    return operand if compat.is_mosaic_interpreted() else _require_cuda.bind(operand)


def _raise_platform_error(context: mlir.LoweringRuleContext, *_: object) -> NoReturn:
    platforms = " and ".join(context.module_context.platforms)
    raise UnsupportedError(
        f"it needs an NVIDIA GPU or force_gpu_interpret_mode, and this program is for {platforms}"
    )


_require_cuda = Primitive("jaxloss_require_cuda")
_require_cuda.def_abstract_eval(lambda value: value)
_require_cuda.def_impl(jax.jit(_require_cuda.bind))
mlir.register_lowering(_require_cuda, _raise_platform_error)
mlir.register_lowering(_require_cuda, lambda _, value: [value], platform="cuda")
