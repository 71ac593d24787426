"""Which of a unit's queued events go when it is full."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.events import SEQ, SOURCE_POSITIONS, Batch, concat, seqs, times
from gridcep.node.queues import EventQueue
from gridcep.operators.contract import Operator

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


def rate_by_results(operator: Operator, events: Batch, readers: Sequence[Rate]) -> NDArray[np.float64]:
    """For an operator without state: an event is worth the most that a reader makes of what comes of it."""
    numbered = events.set_column(
        events.schema.get_field_index(SEQ), SEQ, pa.array(np.arange(events.num_rows))
    )
    scores = np.zeros(events.num_rows)
    for results in operator.push(numbered):
        for rate in readers if results.num_rows else ():
            np.maximum.at(scores, seqs(results) % SOURCE_POSITIONS, rate(results))
    return scores
