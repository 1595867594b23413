"""The last state that passed the finite check, and the steps that have been dispatched since.

The steps update one copy of the state in place. If that copy fails the check, they are replayed from
the snapshot, and bisected to find the step that diverged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxloss._train.arrays import copy_arrays
from jaxloss._train.finite_check import FiniteChecker
from jaxloss._train.history import History
from jaxloss._train.objective import LOSS
from jaxloss._train.steps import Leaves, PendingRange, Position, Records, StepCache, StepRange

# A check and a copy cost about as much as one step. A stream's batches are retained until the next check.
_MAX_UNCHECKED_STEPS = 256
_MAX_UNCHECKED_BYTES = 2**25
_MIN_RANGES_PER_CHECK = 8


class NonFiniteStepError(Exception):
    """The single step of `step_range`, run from the snapshot, fails the finite check."""

    def __init__(self, step_range: StepRange) -> None:
        self.step_range = step_range


class Snapshot(NamedTuple):
    leaves: Leaves
    position: Position
    step_count: int


class _RollbackState(NamedTuple):
    """Replaced atomically, so that a `KeyboardInterrupt` cannot leave its fields inconsistent."""

    snapshot: Snapshot
    unchecked_leaves: Leaves | None = None
    pending_ranges: tuple[PendingRange, ...] = ()


class RollbackManager:
    def __init__(
        self, leaves: Leaves, start: Position, step_cache: StepCache, checker: FiniteChecker
    ) -> None:
        self.step_cache, self.checker = step_cache, checker
        self._state = _RollbackState(Snapshot(leaves, start, 0))
        self.history = History(**{LOSS: np.zeros(0, np.float32)})

    @property
    def snapshot(self) -> Snapshot:
        return self._state.snapshot

    def submit_range(self, step_range: StepRange) -> None:
        """Dispatch `step_range`, and block only on the previous range, so that the device is never idle."""
        unchecked = [pending.step_range for pending in self._state.pending_ranges]
        if len(unchecked) >= _MIN_RANGES_PER_CHECK and (
            sum(earlier.step_count for earlier in unchecked) >= _MAX_UNCHECKED_STEPS
            or sum(earlier.store.retained_bytes for earlier in unchecked) >= _MAX_UNCHECKED_BYTES
        ):
            self.commit_steps()
        self._dispatch_range(step_range)
        if not np.isfinite(self.fetch_latest_records()[LOSS]).all():
            self.commit_steps()

    def fetch_latest_records(self) -> Records:
        """The newest records that are available without blocking on the last dispatched range."""
        if len(self._state.pending_ranges) > 1:
            return self._state.pending_ranges[-2].fetch_records()
        return {
            name: values[-1:] for name, values in self.history.get_prefix(self.snapshot.step_count).items()
        }

    def commit_steps(self) -> None:
        """Advance the snapshot past all pending steps, or up to the one that raises `NonFiniteStepError`."""
        snapshot, leaves, pending_ranges = self._state
        ranges = [pending.step_range for pending in pending_ranges]
        if leaves is None:
            return
        if any(leaf.is_deleted() for leaf in leaves):  # Interrupted just after a dispatch donated them.
            return self._replay_ranges(ranges)
        range_records = [pending.fetch_records() for pending in pending_ranges]
        records = jax.tree.map(lambda *parts: np.concatenate(parts), *range_records)
        if self.checker.is_valid(snapshot.leaves, leaves, records[LOSS]):
            self.history.write_rows(snapshot.step_count, records)
            step_count = snapshot.step_count + len(records[LOSS])
            self._state = _RollbackState(Snapshot(leaves, ranges[-1].end, step_count))
            return
        self._state = _RollbackState(snapshot)
        del snapshot, leaves  # Otherwise each level of the recursion would retain copies of the state.
        if len(ranges) == 1 and ranges[0].step_count <= 1:
            raise NonFiniteStepError(ranges[0])
        parts = ranges if len(ranges) > 1 else ranges[0].split_in_half()
        self._replay_ranges(parts[: len(parts) // 2])
        self._replay_ranges(parts[len(parts) // 2 :])

    def dispatch_on_copy(self, step_range: StepRange) -> tuple[Leaves, PendingRange]:
        """Run steps on a copy of the snapshot, without recording them."""
        return step_range.dispatch(self.step_cache, copy_arrays(self.snapshot.leaves))

    def _dispatch_range(self, step_range: StepRange) -> None:
        snapshot, leaves, pending_ranges = self._state
        if leaves is None:
            leaves, pending = self.dispatch_on_copy(step_range)
        else:
            leaves, pending = step_range.dispatch(self.step_cache, leaves)
        self._state = _RollbackState(snapshot, leaves, (*pending_ranges, pending))

    def _replay_ranges(self, ranges: Sequence[StepRange]) -> None:
        self._state = _RollbackState(self.snapshot)
        for step_range in ranges:
            self._dispatch_range(step_range)
        self.commit_steps()
