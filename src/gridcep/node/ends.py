"""The two ends of an application: where raw events enter, and where a query's results are received."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from gridcep.compute.evaluate import evaluate
from gridcep.model.events import LEAST_URGENT, MOST_URGENT, PRIORITY, RECEIVED, SEQ, TIME, Batch
from gridcep.model.qos import BELOW_QUALITY
from gridcep.model.state import State
from gridcep.model.time import FOREVER
from gridcep.model.types import BIGINT, BOOLEAN
from gridcep.node.clocks import Clocks
from gridcep.node.losses import Doubts
from gridcep.node.messages import Channel, End, Loss, Message, Watermark
from gridcep.operators.ordering import Reorder
from gridcep.plan.basic import Source, Union
from gridcep.plan.graph import Query
from gridcep.plan.stage import Stage

UNCERTAIN = "uncertain"

Deliver: TypeAlias = Callable[[Query, Batch], None]


def admit(source: Source, batch: Batch) -> Batch:
    """Gives raw events the priority that their data asks for, before they meet the first queue."""
    if source.priority_expr is None:
        return batch
    wanted = evaluate(source.priority_expr, batch).cast(BIGINT, safe=False).fill_null(source.priority)
    priorities = pa.array(np.clip(np.asarray(wanted), MOST_URGENT, LEAST_URGENT))
    columns = [priorities if name == PRIORITY else batch.column(name) for name in source.schema.names]
    return pa.RecordBatch.from_arrays(columns, schema=source.schema)


def fitted(batch: Batch, source: Source) -> Batch:
    """A column that the stream has gained since, or whose type has changed, is NULL."""
    schema = source.input_schema
    if batch.schema == schema:
        return batch
    present = set(batch.schema)
    columns = [batch.column(c.name) if c in present else pa.nulls(batch.num_rows, c.type) for c in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def built_in_events(source: Source, rows: Sequence[Mapping[str, Any]], time: int, first_seq: int) -> Batch:
    stamps = {TIME: time, RECEIVED: time, source.time_column or TIME: time}
    events = [{**row, **stamps, SEQ: first_seq + index} for index, row in enumerate(rows)]
    return pa.RecordBatch.from_pylist(events, schema=source.input_schema)


def result_schema(query: Query) -> pa.Schema:
    """What a consumer receives. A query that allows shedding says of each result whether it is uncertain."""
    marks = [name for name, given in ((UNCERTAIN, query.qos.shed), (BELOW_QUALITY, query.marked)) if given]
    return pa.schema([*query.stage.schema, *(pa.field(name, BOOLEAN) for name in marks)])


def is_shuffled(stage: Stage) -> bool:
    """Whether the order in which results leave depends on the scheduler: after a union, or by priority."""
    stage = stage.behind_filters()
    return isinstance(stage, Union) or (isinstance(stage, Source) and stage.priority_expr is not None)


class InOrder:
    """A channel that puts results back in order of time, for a run in which nobody is in a hurry."""

    lossy = False

    def __init__(self, stage: Stage, onward: Channel) -> None:
        self._reorder = Reorder(Union(inputs=(stage,)), [False])
        self._onward = onward

    def room(self) -> int:
        return self._onward.room()

    def send(self, message: Message) -> None:
        if not isinstance(message, Watermark | End | Loss):
            self._reorder.add(0, message)
            return
        if not isinstance(message, Loss):
            due = self._reorder.release([message.time if isinstance(message, Watermark) else FOREVER + 1])
            if due is not None:
                self._onward.send(due)
        self._onward.send(message)


class Consumer:
    """The channel that ends at a query's consumer."""

    lossy = False

    def __init__(self, query: Query, deliver: Deliver) -> None:
        self.query = query
        self.paused = False
        self.events = 0
        self.ended = False
        self._deliver = deliver
        self._doubts = Doubts()

    def room(self) -> int:
        return 0 if self.paused else FOREVER

    def send(self, message: Message) -> None:
        match message:
            case Watermark(time):
                self._doubts.forget_before(time)
            case Loss(earliest, latest, falsifies, keys):
                if falsifies:
                    self._doubts.add(earliest, latest, keys)
            case End():
                self.ended = True
            case Clocks():
                pass
            case _:
                self.events += message.num_rows
                if self.query.qos.shed:
                    message = message.append_column(UNCERTAIN, pa.array(self._doubts.cover(message)))
                self._deliver(self.query, message)

    def snapshot(self) -> State:
        return {"events": self.events, "doubts": self._doubts.spans}

    def restore(self, state: State) -> None:
        self.events = state["events"]
        self._doubts = Doubts(state["doubts"])
