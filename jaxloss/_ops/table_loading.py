"""Load a tuning table, after checking it against the default GPU, the ops and the kernels."""

import json
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxloss._backends import tuning
from jaxloss._backends.interface import CallSpec, MatmulSpec, RowOp
from jaxloss._numerics.logit_transform import SOFTCAP_NAMES
from jaxloss._ops.selection import KERNELS

_DTYPE_NAMES = "bfloat16", "float16", "float32"
_OPTION_NAMES = "labels", "distributions", "probabilities", "smoothing", "z_loss", "beta", "temperature"
_PROBE_BATCH_SHAPE = 8, 512  # Two axes, so that it is also a batch of sequences.
_MIN_PROBE_CLASS_COUNT = 256


def load_tuning(path: str | os.PathLike[str]) -> None:
    """Make `implementation="auto"` select GPU kernels by the tuning table in the file `path`.

    The table replaces the current one. `python -m jaxloss tune` writes such a file, and copies into it the
    entries of the packaged table that its measurements did not contradict.

    This clears JAX's caches, so each jitted function is traced and compiled again at its next call. A program
    from `lower` or `jax.export` keeps its kernels. Call it at startup, in every process of a job.

    Args:
        path: A JSON tuning table for the compute capability of the default device.

    Returns:
        None.

    Raises:
        OSError: The file cannot be read.
        ValueError: The table is malformed, is for another GPU architecture or format version, or names an
            unknown op, option, kernel or config. The current table stays in use.

    Examples:
        >>> load_tuning("tuning.json")  # doctest: +SKIP
    """
    try:
        capability, table = tuning.parse_table(json.loads(Path(path).read_bytes()))
        _check_capability(capability)
        for index, entry in enumerate(table):
            if (reason := _find_invalid_reason(entry)) is not None:
                raise ValueError(f"entries[{index}] {reason}")
    except ValueError as error:
        cause = "invalid JSON: " * isinstance(error, json.JSONDecodeError | UnicodeError)
        raise ValueError(f"Cannot load the tuning table {path}: {cause}{error}.") from None
    tuning.set_default_table(table)


def _check_capability(capability: str) -> None:
    actual = tuning.get_compute_capability()
    if actual is None:
        raise ValueError(
            f'it is for compute capability "{capability}", but the default device is no NVIDIA GPU'
        )
    if actual != capability:
        raise ValueError(
            f'it is for compute capability "{capability}", but the default GPU has "{actual}". '
            "Run `python -m jaxloss tune` on this GPU"
        )


def _find_ops() -> dict[str, RowOp]:
    """The ops that the modules of this package define, by name. Importing jaxloss imports them all."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(f"{__package__}.")]
    return {op.name: op for module in modules for op in vars(module).values() if isinstance(op, RowOp)}


def _find_invalid_reason(entry: tuning.TuningEntry) -> str | None:
    ops, gpu = _find_ops(), tuning.get_default_gpu()
    names: list[tuple[str, str, Collection[str]]] = [
        ("op", entry.op, ops),
        ("backend", entry.backend, KERNELS),
        ("dtype", entry.dtype, _DTYPE_NAMES),
        *(("option", option, _OPTION_NAMES + SOFTCAP_NAMES) for option in entry.options),
    ]
    for field, value, known_values in names:
        if value not in known_values:
            return f'has the unknown {field} "{value}"; available: {", ".join(sorted(known_values))}'
    class_count = entry.max_class_count or max(entry.min_class_count, _MIN_PROBE_CLASS_COUNT)
    call_spec = CallSpec(
        shape=(*_PROBE_BATCH_SHAPE, class_count),
        dtype=jnp.dtype(entry.dtype),
        compute_dtype=jnp.dtype(jnp.float32),
        axis=-1,
        options=frozenset(entry.options),
        is_linear=entry.is_linear,
        is_local=True,
        has_split_classes=False,
        is_materialized=True,
        gpu=gpu,
        matmul=MatmulSpec(max(1, entry.min_feature_count), jnp.dtype(entry.dtype))
        if entry.is_linear
        else None,
    )
    op, kernel = ops[entry.op], KERNELS[entry.backend](gpu, None)
    reason = kernel.find_unsupported_reason(op, call_spec)
    if reason is None:
        if config_reason := _find_invalid_config_reason(entry, kernel.list_configs(op, call_spec)):
            return config_reason
        reason = KERNELS[entry.backend](gpu, entry.config).find_unsupported_reason(op, call_spec)
    return reason and f"lists calls that {entry.backend} cannot run: {reason}"


def _find_invalid_config_reason(entry: tuning.TuningEntry, examples: list[dict[str, Any]]) -> str | None:
    """The config may have other values than the kernel's `examples`, but not other fields or types."""
    config = dict(entry.config)
    if config.keys() != examples[0].keys():
        return f"has the config fields {list(config)}, but {entry.backend} takes {list(examples[0])}"
    for name, value in config.items():
        values = [example[name] for example in examples]
        minimum = 0 if name.endswith("cache_bytes") else 1
        is_too_small = type(value) is int and value < minimum and value not in values
        if is_too_small or type(value) not in map(type, values):
            return (
                f'has the invalid config value "{name}": {json.dumps(value)}; '
                f"a valid one is {json.dumps(values[0])}"
            )
    return None
