"""Interpolate between the measured class and feature counts of one op, dtype and set of options."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxloss._backends.tuning import TuningEntry
from jaxloss.bench.tune.results import Measurement

type _Point = tuple[int, int]
"""A class count and a feature count. The latter is 0 except in a matmul case."""
type _Interval = tuple[int, int]
"""It includes both ends."""


class Band(NamedTuple):
    entry: TuningEntry
    is_fallback: bool
    """Whether the entry is a linear backend's, and a kernel in the chunk loop was faster."""


def create_bands(group: list[Measurement], is_valid: Callable[[TuningEntry], bool]) -> list[Band]:
    """Disjoint bands, for each measured size and each gap around which one kernel was faster than XLA.

    A gap takes its config from the upper sizes, since resources that hold a row also hold a narrower one.
    """
    by_point: dict[_Point, list[Measurement]] = {}
    for measurement in group:
        by_point.setdefault((measurement.shape[-1], measurement.feature_count), []).append(measurement)
    ranked = {point: list(filter(is_valid, _rank_entries(cases))) for point, cases in by_point.items()}
    bands = []
    for classes, features in itertools.product(*map(_list_intervals, zip(*by_point, strict=True))):
        corners = _find_corners(by_point.keys(), classes, features)
        entry = _find_common_entry([ranked[corner] for corner in corners])
        if entry is not None:
            entry = _set_interval(_set_interval(entry, "class", classes), "feature", features)
            is_fallback = any(case.is_chunk_loop_faster for corner in corners for case in by_point[corner])
            bands += [Band(entry, is_fallback)] * is_valid(entry)
    return _merge_bands(_merge_bands(bands, "class"), "feature")


def _rank_entries(measurements: list[Measurement]) -> list[TuningEntry]:
    """For one point, the candidates that were faster at every size that they ran at, the fastest first.

    A matmul case gives entries only to linear backends.
    """
    runs = [
        (tried, measurement)
        for measurement in measurements
        for tried in measurement.tried_candidates
        if tried.is_linear or not measurement.feature_count
    ]
    ranked = []
    for name in dict.fromkeys(str(candidate) for candidate, _ in runs):
        candidates, cases = zip(*(run for run in runs if str(run[0]) == name), strict=True)
        if all(candidate.is_faster for candidate in candidates):
            element_count = _round_down(min(math.prod(case.shape) for case in cases))
            speedup = min(candidate.speedup for candidate in candidates)
            ranked.append((element_count, -speedup, cases[0].create_entry(candidates[0], element_count)))
    return [entry for *_, entry in sorted(ranked, key=lambda item: item[:2])]


def _round_down(count: int) -> int:
    """By about 3% at most, so that cases whose sizes differ by a few rows have the same bound."""
    shift = max(0, count.bit_length() - 6)
    return count >> shift << shift


def _list_intervals(counts: Iterable[int]) -> list[_Interval]:
    """Each of the `counts`, and each gap between two, in ascending order."""
    ordered = sorted(set(counts))
    gaps = [(lower + 1, upper - 1) for lower, upper in itertools.pairwise(ordered) if lower + 1 < upper]
    return sorted([(count, count) for count in ordered] + gaps)


def _find_corners(points: Iterable[_Point], classes: _Interval, features: _Interval) -> list[_Point]:
    """Of the smallest rectangle of `points` around the intervals, with the upper corner last, or []."""
    points = set(points)

    def list_rectangles() -> Iterator[tuple[tuple[int, int], list[_Point]]]:
        for (left, bottom), (right, top) in itertools.product(sorted(points), repeat=2):
            corners = list(itertools.product((left, right), (bottom, top)))
            is_enclosing = (
                left <= classes[0] <= classes[1] <= right and bottom <= features[0] <= features[1] <= top
            )
            if is_enclosing and points.issuperset(corners):
                yield (top - bottom, right - left), corners

    return min(list_rectangles(), default=((0, 0), []))[1]


def _find_common_entry(rankings: list[list[TuningEntry]]) -> TuningEntry | None:
    """The first in the last ranking whose kernel is in every other, with the largest of their minimums."""
    for entry in rankings[-1] if rankings else ():
        matches = [[other for other in ranking if other.backend == entry.backend] for ranking in rankings]
        if all(matches):
            return entry._replace(
                min_element_count=max(first.min_element_count for first, *_ in matches),
                min_token_count=max(first.min_token_count for first, *_ in matches),
            )
    return None


def _get_interval(entry: TuningEntry, axis: str) -> _Interval:
    return getattr(entry, f"min_{axis}_count"), getattr(entry, f"max_{axis}_count") or 0


def _set_interval(entry: TuningEntry, axis: str, interval: _Interval) -> TuningEntry:
    bounds: dict = {f"min_{axis}_count": interval[0], f"max_{axis}_count": interval[1] or None}
    return entry._replace(**bounds)


def _merge_bands(bands: list[Band], axis: str) -> list[Band]:
    """Join the bands that are adjacent on the "class" or "feature" `axis`, and otherwise equal."""
    merged: list[Band] = []
    for band in sorted(bands, key=lambda band: _get_interval(band.entry, axis)):
        start, end = _get_interval(band.entry, axis)
        for index, previous in enumerate(merged):
            previous_start, _ = _get_interval(previous.entry, axis)
            if previous == band._replace(entry=_set_interval(band.entry, axis, (previous_start, start - 1))):
                merged[index] = band._replace(entry=_set_interval(band.entry, axis, (previous_start, end)))
                break
        else:
            merged.append(band)
    return merged
