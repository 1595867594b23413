"""The tuning tables, which list the calls for which "auto" selects a kernel on each GPU architecture."""

import functools
import json
import math
import re
from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple

import jax
from jax.extend.backend import get_default_device

from jaxloss._jax import compat

FORMAT_VERSION = 1


class TuningEntry(NamedTuple):
    """Calls for which a kernel has run, correct and faster than XLA. A bound of None is no bound."""

    op: str
    is_linear: bool
    dtype: str
    options: tuple[str, ...]
    """A call may use any subset of these."""
    min_class_count: int
    max_class_count: int | None
    min_element_count: int
    backend: str
    config: tuple[tuple[str, Any], ...]
    # Only a linear entry has these bounds, which a table's file may omit.
    min_feature_count: int = 0
    max_feature_count: int | None = None
    min_token_count: int = 0

    @property
    def has_feature_band(self) -> bool:
        return self.min_feature_count > 0 or self.max_feature_count is not None

    def covers_sizes(self, shape: tuple[int, ...], feature_count: int | None) -> bool:
        """No band includes a `feature_count` that is None or symbolic."""
        return (
            _is_in_band(shape[-1], self.min_class_count, self.max_class_count)
            and math.prod(shape) >= self.min_element_count
            and math.prod(shape[:-1]) >= self.min_token_count
            and (
                not self.has_feature_band
                or _is_in_band(feature_count, self.min_feature_count, self.max_feature_count)
            )
        )


def _is_in_band(count: int | None, minimum: int, maximum: int | None) -> bool:
    return isinstance(count, int) and minimum <= count <= (maximum or math.inf)


type TuningTable = tuple[TuningEntry, ...]
"""The first entry that covers a call, and whose kernel can run it, is selected."""


class GpuSpec(NamedTuple):
    """The defaults are those of an H100, which Mosaic compiles for if the default device is no GPU."""

    compute_capability: float = 9.0
    shared_memory_bytes: int = 227 * 1024
    """The most that one block can use."""
    tuning_table: TuningTable = ()
    sm_count: int = 132


_loaded_tables: dict[str, TuningTable] = {}
"""By compute capability. Each replaces the packaged table."""


def get_compute_capability() -> str | None:
    """That of the default device, or None for a CPU, a TPU or an AMD GPU."""
    capability = str(getattr(get_default_device(), "compute_capability", ""))
    return capability if re.fullmatch(r"\d+\.\d+", capability) else None


def get_default_gpu() -> GpuSpec:
    if (capability := get_compute_capability()) is None:
        return GpuSpec()
    packaged_table = load_packaged_tables().get(capability, ()) if compat.HAS_TESTED_MOSAIC else ()
    shared_memory_bytes = getattr(
        get_default_device(), "shared_memory_per_block_optin", GpuSpec().shared_memory_bytes
    )
    table = _loaded_tables.get(capability, packaged_table)
    sm_count = getattr(get_default_device(), "core_count", GpuSpec().sm_count)
    return GpuSpec(float(capability), shared_memory_bytes, table, sm_count)


def set_default_table(table: TuningTable) -> None:
    """Replace the table of the default device, which must be an NVIDIA GPU."""
    capability = get_compute_capability()
    assert capability is not None
    _loaded_tables[capability] = table
    jax.clear_caches()  # The table is not in the key of a traced function.


@functools.cache
def load_packaged_tables() -> dict[str, TuningTable]:
    """By compute capability."""
    paths = (resources.files("jaxloss._backends.mosaic_gpu") / "tables").iterdir()
    return dict(parse_table(json.loads(path.read_bytes())) for path in paths if path.name.endswith(".json"))


def format_table(capability: str, measured_on: str, table: TuningTable) -> dict[str, Any]:
    """The JSON content of a table's file."""
    return {
        "format_version": FORMAT_VERSION,
        "compute_capability": capability,
        "measured_on": measured_on,
        "entries": list(map(_format_entry, table)),
    }


def _format_entry(entry: TuningEntry) -> dict[str, Any]:
    fields = entry._asdict() | {"config": dict(entry.config)}
    return {name: value for name, value in fields.items() if value != _ENTRY_DEFAULTS.get(name, ...)}


def parse_table(content: Any) -> tuple[str, TuningTable]:
    """The compute capability and the entries in the JSON `content`. Raises ValueError if it is malformed."""
    _check_fields("the table", content, _VERSION_FIELDS)
    _check_fields("the table", content, _TABLE_FIELDS)
    entries = (_parse_entry(f"entries[{index}]", fields) for index, fields in enumerate(content["entries"]))
    return content["compute_capability"], tuple(entries)


def freeze_config(config: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    """The hashable form of a `config`. JSON stores a tuple as a list."""
    return tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in config.items())


type _FieldRules = dict[str, tuple[str, Callable[[Any], bool]]]
"""The description and the predicate of each field's valid values."""

_STRING = "a string", lambda value: isinstance(value, str)
_COUNT = "a non-negative integer", lambda value: type(value) is int and value >= 0
_UPPER_BOUND = "a positive integer or null", lambda value: value is None or (type(value) is int and value > 0)
_VERSION_FIELDS: _FieldRules = {
    "format_version": (f"{FORMAT_VERSION} for this version of jaxloss", lambda value: value == FORMAT_VERSION)
}
_TABLE_FIELDS: _FieldRules = {
    "compute_capability": ('a string such as "9.0"', _STRING[1]),
    "entries": ("a list", lambda value: isinstance(value, list)),
}
_ENTRY_FIELDS: _FieldRules = {
    "op": _STRING,
    "is_linear": ("true or false", lambda value: isinstance(value, bool)),
    "dtype": _STRING,
    "options": ("a list of strings", lambda value: isinstance(value, list) and all(map(_STRING[1], value))),
    "min_class_count": _COUNT,
    "max_class_count": _UPPER_BOUND,
    "min_element_count": _COUNT,
    "backend": _STRING,
    "config": ("an object", lambda value: isinstance(value, dict)),
    "min_feature_count": _COUNT,
    "max_feature_count": _UPPER_BOUND,
    "min_token_count": _COUNT,
}
_ENTRY_DEFAULTS = TuningEntry._field_defaults


def _check_fields(location: str, fields: Any, rules: _FieldRules) -> None:
    if not isinstance(fields, dict):
        raise ValueError(f"{location} must be a JSON object, but is {json.dumps(fields):.60}")
    for name, (description, is_valid) in rules.items():
        if name not in fields:
            raise ValueError(f'{location} has no field "{name}"')
        if not is_valid(fields[name]):
            raise ValueError(
                f'"{name}" of {location} must be {description}, but is {json.dumps(fields[name]):.60}'
            )


def _parse_entry(location: str, fields: Any) -> TuningEntry:
    fields = _ENTRY_DEFAULTS | fields if isinstance(fields, dict) else fields
    _check_fields(location, fields, _ENTRY_FIELDS)
    if unknown_names := sorted(fields.keys() - _ENTRY_FIELDS.keys()):
        raise ValueError(f'{location} has the unknown field "{unknown_names[0]}"')
    entry = TuningEntry(**fields)
    for name in ("class_count", "feature_count"):
        if fields[f"min_{name}"] > (fields[f"max_{name}"] or math.inf):
            raise ValueError(f'"min_{name}" of {location} is above its "max_{name}"')
    for name, default in _ENTRY_DEFAULTS.items():
        if fields[name] != default and not entry.is_linear:
            raise ValueError(f'{location} has a "{name}", so its "is_linear" must be true')
    return entry._replace(options=tuple(entry.options), config=freeze_config(fields["config"]))
