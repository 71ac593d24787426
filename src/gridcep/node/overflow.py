"""Which of a unit's queued events go when it is full."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.python_calls import PythonCall
from gridcep.model.events import SEQ, SOURCE_POSITIONS, Batch, concat, seqs, times
from gridcep.model.expr import Literal, Named, columns_of
from gridcep.node.queues import EventQueue
from gridcep.operators.build import build_operator
from gridcep.plan.basic import Select
from gridcep.plan.stage import Stage

Rate: TypeAlias = Callable[[Batch], NDArray[np.float64]]

# Choosing looks at all that is queued, so one in this many goes at once.
_SHARE = 16


def shed_least_useful(
    queues: Sequence[EventQueue],
    count: int,
    prepare: Callable[[int, Batch], Batch],
    usefulness: Rate | None,
) -> list[Batch]:
    """Drops at least `count` of the least urgent events, and all useless ones, and gives them.

    The events of all queues are rated together, since one may start what another completes. Of equally
    useful ones, the latest go first. `prepare` puts the nth queue's events in the operator's shape.
    """
    priority = max(queue.least_urgent() for queue in queues)
    queued = {n: q.sheddable() for n, q in enumerate(queues) if q.rows and q.least_urgent() == priority}
    events = concat([prepare(number, batch) for number, batch in queued.items()])
    ranks = [-np.arange(events.num_rows)] + [-times(events)] * (len(queued) > 1)
    count = max(count, events.num_rows // _SHARE)
    if usefulness is not None:
        ranks.append(scores := usefulness(events))
        count = max(count, int(np.count_nonzero(scores == 0)))
    doomed = np.lexsort(ranks)[:count]
    lost, losses = np.zeros(events.num_rows, bool), []
    lost[doomed] = True
    for number, batch in queued.items():
        own, lost = lost[: batch.num_rows], lost[batch.num_rows :]
        if own.any():
            queues[number].drop(own)
            losses.append(batch.filter(pa.array(own)))
    return losses


class Preview:
    """What a stage without state makes of events, as far as its readers need it to rate them."""

    def __init__(self, stage: Stage, wanted: Collection[str]) -> None:
        self.wanted = wanted
        self.reads = set(wanted)
        # A user's function may be the very work that there is no time for.
        self.is_cheap = True
        if isinstance(stage, Select):
            blank = (
                c if c.name in wanted else Named(c.name, Literal(c.expr.type, None)) for c in stage.columns
            )
            stage = replace(stage, columns=tuple(blank))
            read = [column.expr for column in stage.columns] + ([] if stage.where is None else [stage.where])
            self.reads = columns_of(read)
            self.is_cheap = not any(isinstance(part, PythonCall) for expr in read for part in expr.walk())
        self._operator = build_operator(stage)

    def rate(self, events: Batch, readers: Sequence[Rate]) -> NDArray[np.float64]:
        """An event is worth the most that a reader makes of what comes of it."""
        numbers, scores = pa.array(np.arange(events.num_rows)), np.zeros(events.num_rows)
        for results in self._operator.push(
            events.set_column(events.schema.get_field_index(SEQ), SEQ, numbers)
        ):
            for rate in readers if results.num_rows else ():
                np.maximum.at(scores, seqs(results) % SOURCE_POSITIONS, rate(results))
        return scores
