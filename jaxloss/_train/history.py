"""The history of a run."""

import numpy as np

from jaxloss._train.steps import Records


class History:
    """Append-only columns. A prefix is a view, which needs no copy and never changes."""

    def __init__(self, **columns: np.ndarray) -> None:
        self._columns = columns

    def write_rows(self, start: int, records: Records) -> None:
        for name, values in records.items():
            column, end = self._columns.get(name, values[:0]), start + len(values)
            if len(column) < end:
                column = np.concatenate([column[:start].astype(values.dtype), np.zeros(end, values.dtype)])
            column[start:end] = values
            self._columns[name] = column

    def get_prefix(self, row_count: int) -> Records:
        return {name: column[:row_count] for name, column in self._columns.items()}
