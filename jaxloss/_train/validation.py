"""Evaluate on validation data."""

import numpy as np

from jaxloss._train.history import History
from jaxloss._train.objective import LOSS
from jaxloss._train.steps import UNLIMITED, DataSource, Leaves, PendingRange, Position, Records, StepCache

VALUE_PREFIX, WEIGHT_PREFIX = "value ", "weight "
"""A validation step records each scalar and its weight, under its name with these prefixes."""


class Validator:
    def __init__(self, source: DataSource, step_cache: StepCache) -> None:
        self._source, self._step_cache = source, step_cache
        self.history, self.evaluation_count = History(step=np.zeros(0, int), loss=np.zeros(0)), 0

    def count_evaluations_since_best(self) -> int:
        """The number of evaluations after the lowest loss. NaN is never the lowest."""
        losses = np.concatenate([[np.inf], self.history.get_prefix(self.evaluation_count)["loss"]])
        return self.evaluation_count - int(np.nanargmin(losses))

    def evaluate_model(self, leaves: Leaves, step_count: int) -> None:
        sums: Records = {}

        def accumulate_sums(pending: PendingRange) -> None:
            records, (store, start, batch_count) = pending.fetch_records(), pending.step_range
            batch_sizes = store.get_batch_sizes(start, batch_count)
            for name in (key.removeprefix(VALUE_PREFIX) for key in records if key.startswith(VALUE_PREFIX)):
                weights = records[WEIGHT_PREFIX + name].astype(np.float64)
                weights = np.where(np.isnan(weights), batch_sizes, weights)
                if (weights < 0).any():
                    raise ValueError(
                        f"The weight of {name or 'the loss'} is negative or not finite in validation. "
                        "Pass Weighted a count, or a sum of weights."
                    )
                # A batch of weight 0 may have any value, such as 0 / 0.
                values = np.where(weights > 0, records[VALUE_PREFIX + name], 0)
                sums[name] = sums.get(name, 0) + np.array([values @ weights, weights.sum()])

        self._step_cache.invariants, pending_ranges = leaves, []
        for step_range in self._source.iterate_ranges(Position(0, 0), 1, lambda: UNLIMITED):
            pending_ranges.append(step_range.dispatch(self._step_cache, [])[1])
            if len(pending_ranges) > 1:
                accumulate_sums(pending_ranges.pop(0))
        accumulate_sums(pending_ranges.pop())
        self._step_cache.invariants = None  # Otherwise it would retain a third copy of the state.
        means = {
            "loss" if name == LOSS else name: np.array([total / (weight or 1)])
            for name, (total, weight) in sums.items()
        }
        self.history.write_rows(self.evaluation_count, means | {"step": np.array([step_count])})
        self.evaluation_count += 1
