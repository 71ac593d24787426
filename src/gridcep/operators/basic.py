"""The operators of sources, filters with projections, unions and sorts."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.evaluate import evaluate, holds
from gridcep.model.events import PORT, SEQ, SOURCE_POSITIONS, TIME, Batch, concat, seqs
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.operators.contract import Operator
from gridcep.operators.ordering import sort_order
from gridcep.plan.basic import Select, Sort, Source, Union
from gridcep.plan.graph import upstream
from gridcep.state.tables import event_table, events_in


class SourceOperator(Operator):
    """Where a raw stream fans out to the stages that read it."""

    def __init__(self, stage: Source) -> None:
        super().__init__()

    def push(self, batch: Batch) -> list[Batch]:
        return [batch]


class SelectOperator(Operator):
    def __init__(self, stage: Select) -> None:
        super().__init__()
        self._stage = stage
        self._needed = sorted({TIME, SEQ}.union(*(column.expr.columns() for column in stage.columns)))

    def push(self, batch: Batch) -> list[Batch]:
        stage = self._stage
        if stage.where is not None:
            passed = holds(stage.where, batch)
            count = passed.true_count
            if not count:
                return []
            if count < batch.num_rows:
                batch = batch.select(self._needed).filter(passed)
        columns = [evaluate(column.expr, batch) for column in stage.columns]
        return [
            pa.RecordBatch.from_arrays([*columns, batch.column(TIME), batch.column(SEQ)], schema=stage.schema)
        ]


class UnionOperator(Operator):
    """Gives each input a range of SEQ of its own, so that equal times keep the order of the inputs."""

    def __init__(self, stage: Union) -> None:
        super().__init__()
        self._schema = stage.schema
        spans: dict[str, int] = {}
        for earlier in upstream([stage]):
            widest = max((spans[source.id] for source in earlier.inputs), default=SOURCE_POSITIONS)
            spans[earlier.id] = widest * len(earlier.inputs) if isinstance(earlier, Union) else widest
        self._stride = min(spans[stage.id], FOREVER) // len(stage.inputs)

    def push(self, batch: Batch) -> list[Batch]:
        port = np.asarray(batch.column(PORT)) if PORT in batch.schema.names else 0
        shifted = pa.array(seqs(batch) % self._stride + port * self._stride)
        columns = [shifted if name == SEQ else batch.column(name) for name in self._schema.names]
        return [pa.RecordBatch.from_arrays(columns, schema=self._schema)]


class SortOperator(Operator):
    def __init__(self, stage: Sort) -> None:
        super().__init__()
        self._stage = stage
        self._batches: list[Batch] = []
        self._rows = 0

    def push(self, batch: Batch) -> list[Batch]:
        self._batches.append(batch.select(self._stage.schema.names))
        self._rows += batch.num_rows
        limit = self._stage.limit
        if limit is not None and self._rows > 2 * limit:
            self._batches = [self._sorted()]
            self._rows = limit
        return []

    def finish(self) -> list[Batch]:
        if not self._rows:
            return []
        batch, column = self._sorted(), self._stage.time_column
        self._batches, self._rows = [], 0
        if column is None:
            time = pa.array(np.full(batch.num_rows, BEGINNING if self._stage.timeless else 0))
        else:
            time = _fill_missing_times(batch.column(column).cast(pa.int64()))
        replaced = {TIME: time, SEQ: pa.array(np.arange(batch.num_rows))}
        columns = [replaced.get(name, batch.column(name)) for name in batch.schema.names]
        return [pa.RecordBatch.from_arrays(columns, schema=self._stage.schema)]

    def watermark(self) -> int:
        return BEGINNING

    def held(self) -> int:
        return self._rows

    def snapshot(self) -> State:
        return super().snapshot() | {"tables": {"events": event_table(self._batches)}}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._batches = list(map(events_in, state["tables"]["events"]))
        self._rows = sum(batch.num_rows for batch in self._batches)

    def _sorted(self) -> Batch:
        batch = concat(self._batches)
        order = sort_order(batch, before=(), keys=self._stage.keys, after=(TIME, SEQ))
        return batch.take(order[: self._stage.limit])


def _fill_missing_times(time: pa.Array) -> pa.Array:
    """Rows without a time were sorted to one end; they take their neighbour's."""
    if not time.null_count:
        return time
    return pc.fill_null_backward(pc.fill_null_forward(time)).fill_null(0)
