"""Derive a table's entries from the measurements and the packaged table."""

import itertools
import math
from collections.abc import Sequence

from jaxloss._backends.tuning import TuningEntry, TuningTable, freeze_config
from jaxloss.bench.tune.bands import Band, create_bands
from jaxloss.bench.tune.results import Measurement


def derive_table(measurements: Sequence[Measurement], packaged_table: TuningTable) -> TuningTable:
    """The measured entries, and then the packaged ones that are neither contradicted nor redundant.

    An entry with a feature band, which is a linear backend's, moves before the entries without one. If a
    kernel in the chunk loop was faster, it moves after them.
    """
    measurements = [measurement for measurement in measurements if measurement.tried_candidates]
    bands: list[Band] = []
    for _, group in itertools.groupby(sorted(measurements, key=_get_group_key), _get_group_key):
        bands += create_bands(list(group), lambda entry: not is_contradicted(entry, measurements))
    for index, entry in enumerate(packaged_table):
        if not is_contradicted(entry, measurements) and not any(
            _contains_entry(band.entry, entry) for band in bands
        ):
            bands.append(Band(entry, _is_packaged_fallback(entry, packaged_table[:index], measurements)))
    bands.sort(key=lambda band: (band.is_fallback, not band.entry.has_feature_band))
    return tuple(band.entry for band in bands)


def is_contradicted(entry: TuningEntry, measurements: Sequence[Measurement]) -> bool:
    """Whether its config was incorrect at any size, or its kernel failed or lost on a call that it covers."""
    for measurement in measurements:
        candidates = [tried for tried in measurement.tried_candidates if tried.backend == entry.backend]
        if not candidates or not _covers_arguments(entry, measurement):
            continue
        same_config = [
            tried for tried in candidates if dict(freeze_config(tried.config)) == dict(entry.config)
        ]
        if any(candidate.is_incorrect for candidate in same_config):
            return True
        # In a matmul case, the noise of the matmuls may hide the gain of a kernel in the chunk loop.
        is_noisy = measurement.feature_count > 0 and not candidates[0].is_linear
        if _covers_measurement(entry, measurement) and all(
            candidate.failure is not None if is_noisy else candidate.speedup < 1
            for candidate in same_config or candidates
        ):
            return True
    return False


def _get_group_key(measurement: Measurement) -> tuple:
    """A call takes the first entry that has its options, so fewer options come first."""
    options, is_matmul = measurement.options, measurement.feature_count > 0
    return *_get_op_key(measurement), is_matmul, len(options), options


def _is_packaged_fallback(
    entry: TuningEntry, earlier_entries: TuningTable, measurements: Sequence[Measurement]
) -> bool:
    """Whether the packaged table or a measurement prefers a kernel in the chunk loop to this `entry`."""
    return entry.has_feature_band and (
        any(
            _get_op_key(other) == _get_op_key(entry) and not other.has_feature_band
            for other in earlier_entries
        )
        or any(case.is_chunk_loop_faster and _covers_measurement(entry, case) for case in measurements)
    )


def _get_op_key(call: TuningEntry | Measurement) -> tuple[str, bool, str]:
    return call.op, call.is_linear, call.dtype


def _covers_arguments(entry: TuningEntry, call: TuningEntry | Measurement) -> bool:
    return _get_op_key(entry) == _get_op_key(call) and set(call.options) <= set(entry.options)


def _covers_measurement(entry: TuningEntry, measurement: Measurement) -> bool:
    feature_count = measurement.feature_count or None
    return _covers_arguments(entry, measurement) and entry.covers_sizes(measurement.shape, feature_count)


def _contains_entry(outer: TuningEntry, inner: TuningEntry) -> bool:
    """Another kernel's linear entry does not, since `inner` serves the calls that that kernel cannot run."""
    return (
        _covers_arguments(outer, inner)
        and (outer.backend == inner.backend or not outer.is_linear)
        and outer.min_element_count <= inner.min_element_count
        and outer.min_token_count <= inner.min_token_count
        and outer.min_class_count <= inner.min_class_count
        and (outer.max_class_count or math.inf) >= (inner.max_class_count or math.inf)
        and outer.min_feature_count <= inner.min_feature_count
        and (outer.max_feature_count or math.inf) >= (inner.max_feature_count or math.inf)
    )
