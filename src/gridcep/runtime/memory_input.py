"""A data frame or a list of dicts as the input of a job."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from gridcep.formats.frames import conform, table_schema, text_fallback
from gridcep.formats.options import ReadOptions
from gridcep.formats.profile import Fallback
from gridcep.model.events import Batch, Reject, times
from gridcep.model.types import TEXT
from gridcep.plan.basic import Source

_BATCH_EVENTS = 1 << 17


class MemoryInput:
    fraction_read = 1.0

    def __init__(self, data: object, options: ReadOptions | None = None) -> None:
        # An iterator or a stream of batches can be read only once, and a job reads its input twice.
        if isinstance(data, pa.RecordBatchReader):
            data = data.read_all()
        self._data = list(data) if isinstance(data, Iterator) else data
        self._options = options or ReadOptions()

    def declare(self, names: list[str]) -> None:
        """Columns in memory have names already."""

    def schema(self, time_column: str | None, needs_real_time: bool) -> pa.Schema:
        return table_schema(self._data, time_column, needs_real_time, epoch_unit=self._options.epoch_unit)

    def settle(self, only_names: bool) -> bool:
        return False

    def fallback(self, column: pa.Field) -> Fallback:
        return text_fallback(self._data, column.name) if column.type == TEXT else Fallback()

    def batches(self, source: Source, on_reject: Callable[[Reject], None]) -> Iterator[Batch]:
        options = self._options
        batch = conform(
            self._data,
            source,
            options.timezone,
            on_reject,
            epoch_unit=options.epoch_unit,
            date_order=options.date_order,
        )
        batch = in_order(batch)
        for start in range(0, batch.num_rows, _BATCH_EVENTS):
            yield batch.slice(start, _BATCH_EVENTS)

    def close(self) -> None:
        """Nothing is open."""


def in_order(batch: Batch) -> Batch:
    time = times(batch)
    return batch.take(pa.array(np.argsort(time, kind="stable"))) if (time[1:] < time[:-1]).any() else batch
