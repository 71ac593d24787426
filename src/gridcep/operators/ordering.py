"""Restores the order of events behind the watermark, and merges several inputs into one."""

from collections.abc import Container, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gridcep.compute.evaluate import evaluate
from gridcep.model.events import PORT, TIME, Batch, concat, seqs, times
from gridcep.model.expr import SortKey
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.plan.stage import Stage


class Reorder:
    """Holds events until nothing can still arrive that belongs before them.

    The order is by time, then the stage's tie keys, then port, then SEQ. `ties_in_order` says for each port
    whether its events of equal time arrive by SEQ: those need not wait for time to move on.
    """

    def __init__(self, stage: Stage, ties_in_order: Sequence[bool]) -> None:
        self._stage = stage
        self._ties_in_order = ties_in_order
        self._buffers = [_Buffer() for _ in stage.inputs]
        self.rows = 0

    def add(self, port: int, batch: Batch) -> None:
        self._buffers[port].add(batch)
        self.rows += batch.num_rows

    def deadline(self) -> int | None:
        """The watermark that is sure to release the earliest event."""
        return min(buffer.earliest for buffer in self._buffers) + 1 if self.rows else None

    def release(self, watermarks: Sequence[int], ended: Container[int] = ()) -> Batch | None:
        """The events that these watermarks, one for each port, have settled. `ended` ports delay no tie."""
        if not self.rows:
            return None
        now = min(watermarks)
        ties_settled = not self._stage.tie_keys
        parts = []
        for port, buffer in enumerate(self._buffers):
            passed = watermarks[port] > now or port in ended
            inclusive = ties_settled and (passed or self._ties_in_order[port])
            parts.append(buffer.take_before(now + inclusive))
            ties_settled = ties_settled and passed
        return self._merge(parts)

    def flush(self, watermarks: Sequence[int]) -> Batch | None:
        """Everything but a table's rows from after the last event, which would move time on."""
        streams = [
            (b, watermark)
            for b, watermark in zip(self._buffers, watermarks, strict=True)
            if watermark < FOREVER
        ]
        last = max((max(watermark, buffer.latest()) for buffer, watermark in streams), default=FOREVER)
        merged = self._merge([buffer.take_before(last + 1) for buffer in self._buffers])
        self._buffers = [_Buffer() for _ in self._buffers]
        self.rows = 0
        return merged

    def put_back(self, batch: Batch) -> None:
        """Takes back the last of the events that were just released."""
        inputs = self._stage.inputs
        for port, buffer in enumerate(self._buffers):
            own = batch
            if len(inputs) > 1:
                own = batch.select(inputs[port].schema.names).filter(np.asarray(batch.column(PORT)) == port)
            if own.num_rows:
                self._buffers[port] = _Buffer()
                for part in (own, *buffer.batches):
                    self._buffers[port].add(part)
        self.rows += batch.num_rows

    def waiting(self) -> list[Batch]:
        return [
            tag(self._stage, port, batch) for port, own in enumerate(self._buffers) for batch in own.batches
        ]

    def shed(self, count: int) -> Batch | None:
        """Gives up the oldest events of the port that holds the most."""
        fullest = max(self._buffers, key=lambda buffer: buffer.rows)
        lost = fullest.take_first(count)
        self.rows -= 0 if lost is None else lost.num_rows
        return lost

    def snapshot(self) -> State:
        return {"ports": [buffer.batches for buffer in self._buffers]}

    def restore(self, state: State) -> None:
        for port, batches in enumerate(state["ports"]):
            for batch in batches:
                self.add(port, batch)

    def _merge(self, parts: Sequence[Batch | None]) -> Batch | None:
        tagged = [tag(self._stage, port, part) for port, part in enumerate(parts) if part is not None]
        if not tagged:
            return None
        batch = concat(tagged)
        self.rows -= batch.num_rows
        time = times(batch)
        # Both sorts are stable, which keeps port and SEQ in order.
        if self._stage.tie_keys and (len(tagged) > 1 or (time[1:] == time[:-1]).any()):
            return batch.take(sort_order(batch, before=(TIME,), keys=self._stage.tie_keys, after=()))
        return batch.take(pa.array(np.argsort(time, kind="stable"))) if len(tagged) > 1 else batch


class _Buffer:
    """One port's events. They are sorted only when some are due, and only if they came out of order."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.rows = 0
        self.earliest = FOREVER + 1
        self._last = (BEGINNING, BEGINNING)
        self._sorted = True

    def add(self, batch: Batch) -> None:
        time, seq = times(batch), seqs(batch)
        in_order = _ascending(time, seq)
        self._sorted = self._sorted and in_order and (not self.rows or self._last <= (time[0], seq[0]))
        self.earliest = min(self.earliest, int(time[0] if in_order else time.min()))
        self._last = (int(time[-1]), int(seq[-1]))
        self.batches.append(batch)
        self.rows += batch.num_rows

    def latest(self) -> int:
        self._sort()
        return self._last[0] if self.rows else BEGINNING

    def take_before(self, limit: int) -> Batch | None:
        if limit <= self.earliest:
            return None
        self._sort()
        count = 0
        for batch in self.batches:
            due = int(times(batch).searchsorted(limit))
            count += due
            if due < batch.num_rows:
                break
        return self.take_first(count)

    def take_first(self, count: int) -> Batch | None:
        self._sort()
        taken = []
        for batch in self.batches:
            if count < batch.num_rows:
                break
            taken.append(batch)
            count -= batch.num_rows
        del self.batches[: len(taken)]
        if count and self.batches:
            taken.append(self.batches[0].slice(0, count))
            self.batches[0] = self.batches[0].slice(count)
        self.rows -= sum(batch.num_rows for batch in taken)
        self.earliest = int(times(self.batches[0])[0]) if self.rows else FOREVER + 1
        return concat(taken) if taken else None

    def _sort(self) -> None:
        if not self._sorted:
            batch = concat(self.batches)
            batch = batch.take(pa.array(np.lexsort((seqs(batch), times(batch)))))
            self.batches, self._sorted = [batch], True
            self._last = (int(times(batch)[-1]), int(seqs(batch)[-1]))


def _ascending(time: NDArray[np.int64], seq: NDArray[np.int64]) -> bool:
    if len(time) == 1:
        return True
    if (time[1:] < time[:-1]).any():
        return False
    back = seq[1:] < seq[:-1]
    return not (back.any() and (back & (time[1:] == time[:-1])).any())


def tag(stage: Stage, port: int, batch: Batch) -> Batch:
    """A batch of one input in the shape that all inputs of the stage share."""
    if len(stage.inputs) == 1:
        return batch
    present = set(stage.inputs[port].schema.names)
    columns = [
        batch.column(column.name) if column.name in present else pa.nulls(batch.num_rows, column.type)
        for column in stage.input_schema
        if column.name != PORT
    ]
    ports = pa.array(np.full(batch.num_rows, port, np.int64))
    return pa.RecordBatch.from_arrays([*columns, ports], schema=stage.input_schema)


def sort_order(
    batch: Batch, *, before: Sequence[str], keys: Sequence[SortKey], after: Sequence[str]
) -> pa.Array:
    """Row numbers in the stable order of the columns `before`, then `keys`, then the columns `after`."""
    columns = [(batch.column(name), "ascending") for name in before]
    for key in keys:
        values = evaluate(key.expr, batch)
        if values.null_count:
            columns.append((values.is_null(), "descending" if key.nulls_first else "ascending"))
        if values.null_count < len(values):
            columns.append((values, "descending" if key.descending else "ascending"))
    columns += [(batch.column(name), "ascending") for name in after]
    table = pa.table({str(index): values for index, (values, _) in enumerate(columns)})
    return pc.sort_indices(table, [(str(index), direction) for index, (_, direction) in enumerate(columns)])
