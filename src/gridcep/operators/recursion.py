"""Runs the step of a recursive query again and again, once its inputs have ended."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from gridcep.compute.keys import KeyTable
from gridcep.model.errors import DataError
from gridcep.model.events import PORT, Batch, concat, seqs, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.operators.build import build_operator
from gridcep.operators.contract import Operator
from gridcep.operators.ordering import Reorder, tag
from gridcep.plan.graph import upstream
from gridcep.plan.recursion import MOST_ROUNDS, MOST_ROWS, Recursion
from gridcep.plan.stage import Stage
from gridcep.state.tables import event_table, events_in


class RecursionOperator(Operator):
    def __init__(self, stage: Recursion) -> None:
        super().__init__()
        self._stage = stage
        self._batches: list[Batch] = []

    def push(self, batch: Batch) -> list[Batch]:
        self._batches.append(batch)
        return []

    def finish(self) -> list[Batch]:
        if not self._batches:
            return []
        stage, given, self._batches = self._stage, concat(self._batches), []
        given = given.take(np.lexsort((seqs(given), times(given))))
        ports = np.asarray(given.column(PORT)) if len(stage.inputs) > 1 else np.zeros(given.num_rows)
        feeds = {
            source.id: [given.filter(ports == port).select(source.schema.names)]
            for port, source in enumerate(stage.sources)
        }
        seen = KeyTable([column.type for column in stage.sources[0].columns] if stage.distinct else [])
        found, results, total = feeds[stage.sources[0].id], list[Batch](), 0
        while count := sum(batch.num_rows for batch in found):
            if len(results) == MOST_ROUNDS or total + count > MOST_ROWS:
                raise DataError(
                    f"The recursion of {stage.name} has not ended after {len(results):,} rounds and "
                    f"{total + count:,} rows. "
                    "If its table has a cycle, write UNION without ALL, or limit the depth.",
                    stage.place,
                )
            columns = concat(found).select(stage.schema.names[:-2]).columns
            if stage.distinct:
                # No key is released, so the new ones get the next slots.
                known, (slots, firsts) = len(seen), np.unique(seen.slots(columns), return_index=True)
                columns = [values.take(firsts[slots >= known]) for values in columns]
            if not (count := len(columns[0])):
                break
            hidden = [np.full(count, BEGINNING), np.arange(total, total := total + count)]
            results.append(pa.record_batch([*columns, *hidden], schema=stage.schema))
            found = _run(stage.step, feeds | {stage.sources[0].id: results[-1:]})
        return results

    def watermark(self) -> int:
        return BEGINNING

    def held(self) -> int:
        return sum(batch.num_rows for batch in self._batches)

    def snapshot(self) -> State:
        return super().snapshot() | {"tables": {"events": event_table(self._batches)}}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._batches = list(map(events_in, state["tables"]["events"]))


def _run(last: Stage, feeds: Mapping[str, Sequence[Batch]]) -> list[Batch]:
    """A whole plan, one stage after the other."""
    outputs = {name: [batch for batch in batches if batch.num_rows] for name, batches in feeds.items()}
    for stage in upstream([last], stop=feeds):
        operator = build_operator(stage)
        inputs = [(port, batch) for port, source in enumerate(stage.inputs) for batch in outputs[source.id]]
        if stage.needs_order:
            reorder = Reorder(stage, [False] * len(stage.inputs))
            for port, batch in inputs:
                reorder.add(port, batch)
            batches = [merged] if (merged := reorder.flush([FOREVER] * len(stage.inputs))) is not None else []
        else:
            batches = [tag(stage, port, batch) for port, batch in inputs]
        results = [*(result for batch in batches for result in operator.push(batch)), *operator.finish()]
        outputs[stage.id] = [result for result in results if result.num_rows]
    return outputs[last.id]
