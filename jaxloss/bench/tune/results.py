"""The raw timings and failures of a tuning run, which its output file keeps."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from jaxloss._backends.tuning import TuningEntry, freeze_config
from jaxloss.bench.measure import INCORRECT_RESULT

_MIN_SPEEDUP = 1.03


@dataclass
class Candidate:
    """A kernel and its config on one case."""

    backend: str
    config: dict[str, Any]
    failure: str | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    """Its compile time, temporary memory and errors."""
    timings: dict[str, float] = field(default_factory=dict)
    xla_timings: dict[str, float] = field(default_factory=dict)
    """Sampled alternately with `timings`."""
    is_linear: bool = False
    """Whether it is a linear backend, which replaces the matmul. Any other runs in the chunk loop."""
    passed_variants: list[str] = field(default_factory=list)
    """The variants that were checked with this case. They are not checked again with another."""

    def __str__(self) -> str:
        return f"{self.backend}({', '.join(f'{name}={value}' for name, value in freeze_config(self.config))})"

    @property
    def is_pending(self) -> bool:
        return self.failure is None and not self.timings

    @property
    def is_incorrect(self) -> bool:
        return self.failure == INCORRECT_RESULT

    @property
    def speedup(self) -> float:
        """Over XLA, or 0 if it failed or is pending."""
        return self.xla_timings["seconds"] / self.timings["seconds"] if self.timings else 0.0

    @property
    def is_faster(self) -> bool:
        """Than XLA, by more than the noise."""
        return self.speedup >= _MIN_SPEEDUP and self.timings["p90"] < self.xla_timings["p10"]

    def describe_result(self) -> str:
        if self.failure is not None:
            return f"left out: {self.failure}"
        summary = f"{1e3 * self.timings['seconds']:.3f} ms, XLA {1e3 * self.xla_timings['seconds']:.3f} ms"
        return summary if self.is_faster else f"left out: not faster beyond noise: {summary}"


@dataclass
class Measurement:
    """One case. The fields from `op` to `shape` are those of its call to `select_backend`."""

    case: str
    op: str = ""
    is_linear: bool = False
    dtype: str = ""
    options: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    candidates: list[Candidate] | None = None
    """None until the case is traced."""
    failure: str | None = None
    """Of the inputs, the reference or the XLA baseline."""
    feature_count: int = 0
    """Of a matmul case, and 0 for any other."""

    @property
    def tried_candidates(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates or () if not candidate.is_pending]

    @property
    def is_chunk_loop_faster(self) -> bool:
        """Whether this is a matmul case whose fastest candidate is no linear backend."""
        fastest = max(self.tried_candidates, key=lambda candidate: candidate.speedup)
        return self.feature_count > 0 and not fastest.is_linear

    def is_pending(self, is_exhaustive: bool) -> bool:
        return self.failure is None and (
            self.candidates is None or bool(self.list_pending_candidates(is_exhaustive))
        )

    def list_pending_candidates(self, is_exhaustive: bool) -> list[Candidate]:
        """Unless `is_exhaustive`, one correct linear backend and one correct other kernel are enough."""
        timed_kinds = {tried.is_linear for tried in self.tried_candidates if tried.timings}
        return [
            candidate
            for candidate in self.candidates or ()
            if candidate.is_pending and (is_exhaustive or candidate.is_linear not in timed_kinds)
        ]

    def create_entry(self, candidate: Candidate, min_element_count: int) -> TuningEntry:
        """An entry for this case's width alone. A matmul case bounds the tokens instead of the elements."""
        key, width = (self.op, self.is_linear, self.dtype, self.options), self.shape[-1]
        config = freeze_config(candidate.config)
        entry = TuningEntry(*key, width, width, min_element_count, candidate.backend, config)
        if not self.feature_count:
            return entry
        return entry._replace(
            min_element_count=0,
            min_feature_count=self.feature_count,
            max_feature_count=self.feature_count,
            min_token_count=math.prod(self.shape[:-1]),
        )


def parse_measurement(fields: dict[str, Any]) -> Measurement:
    """Restore a saved measurement, except for the failure of its setup, so that it is tried again."""
    candidates = fields["candidates"] and [Candidate(**candidate) for candidate in fields["candidates"]]
    options, shape = tuple(fields["options"]), tuple(fields["shape"])
    return replace(Measurement(**fields), options=options, shape=shape, candidates=candidates, failure=None)
