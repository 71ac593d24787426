"""Work that is done again after a failure makes the same events, in other batches and in another order."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from gridcep.model.events import CLOCK, PRIORITY, SEQ, TIME, Batch
from gridcep.plan.basic import Select
from gridcep.plan.graph import upstream
from gridcep.plan.stage import Stage

POSITION = (TIME, SEQ)


def identifying(stage: Stage) -> Sequence[str]:
    """The columns by which its events are known again: all, unless some may differ with the clock.

    Not the priority, which an edit of the rules may change.
    """
    selects = (each for each in upstream([stage]) if isinstance(each, Select))
    reads_clock = any(CLOCK in column.expr.columns() for each in selects for column in each.columns)
    return POSITION if reads_clock else [name for name in stage.schema.names if name != PRIORITY]


class Deduplicator:
    """The events that were handed on before. Time does not tell, since a device may be far behind the others.

    They are known by the columns that all of them have, and identical ones by their number.
    """

    def __init__(self, earlier: Iterable[Batch] = ()) -> None:
        self._earlier = [batch for batch in earlier if batch.num_rows]
        names = [batch.schema.names for batch in self._earlier]
        self._columns = sorted(set(names[0]).intersection(*names)) if names else []
        self._expected = Counter(digest for batch in self._earlier for digest in self._digests(batch))

    def new_among(self, batch: Batch) -> Batch:
        if not self._expected or not batch.num_rows:
            return batch
        return batch.filter(pa.array(~self._strike(batch, self._expected)))

    def expected(self) -> list[Batch]:
        """Those of `earlier` that have not come again yet."""
        left = self._expected.copy()
        batches = (batch.filter(pa.array(self._strike(batch, left))) for batch in self._earlier if left)
        return [batch for batch in batches if batch.num_rows]

    def _strike(self, batch: Batch, counts: Counter[int]) -> np.ndarray:
        found = np.zeros(batch.num_rows, np.bool_)
        for row, digest in enumerate(self._digests(batch)):
            if count := counts.pop(digest, 0):
                found[row] = True
                if count > 1:
                    counts[digest] = count - 1
        return found

    def _digests(self, batch: Batch) -> Iterator[int]:
        columns = (batch.column(name) for name in self._columns)
        values = ((c.view(pa.int64()) if pa.types.is_timestamp(c.type) else c).to_pylist() for c in columns)
        return (hash(repr(row)) for row in zip(*values, strict=True))
