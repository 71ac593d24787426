"""Spreads arrays into rows."""

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import column, flags, list_lengths, spread, take
from gridcep.compute.evaluate import evaluate, holds
from gridcep.model.events import SEQ, TIME, Batch
from gridcep.model.types import BIGINT
from gridcep.operators.contract import Multiplier
from gridcep.plan.unnest import Unnest

_ITEMS_AT_ONCE = 1 << 18


class UnnestOperator(Multiplier):
    def __init__(self, stage: Unnest) -> None:
        super().__init__()
        self._stage = stage

    def push_some(self, batch: Batch) -> tuple[list[Batch], int]:
        # An array that is written out may be far larger than its event.
        written = max(len(named.expr.children) for named in self._stage.arrays)
        part = batch.slice(0, max(1, _ITEMS_AT_ONCE // max(1, written)))
        return self._spread(part), part.num_rows

    def _spread(self, batch: Batch) -> list[Batch]:
        stage = self._stage
        arrays = [evaluate(named.expr, batch) for named in stage.arrays]
        lengths = [list_lengths(array) for array in arrays]
        counts = np.maximum.reduce(lengths)
        events, places = np.repeat(np.arange(batch.num_rows), counts), spread(np.zeros_like(counts), counts)

        def rows() -> Batch:
            *kept, moments, positions = batch.select([*stage.kept, TIME, SEQ]).take(events).columns
            items = (
                take(
                    array.flatten(),
                    (np.cumsum(own) - own)[events] + places,
                    (places >= 0) & (places < own[events]),
                )
                for array, own in zip(arrays, lengths, strict=True)
            )
            numbers = column(places + 1, BIGINT, places >= 0)
            return pa.RecordBatch.from_arrays(
                [*kept, *items, numbers, moments, positions], schema=stage.schema
            )

        result = rows()
        if stage.where is not None and len(events):
            fits = flags(holds(stage.where, result))
            result, events, places = result.filter(fits), events[fits], places[fits]
        if stage.outer and len(lonely := np.flatnonzero(np.bincount(events, minlength=batch.num_rows) == 0)):
            gaps = np.searchsorted(events, lonely)
            events, places = np.insert(events, gaps, lonely), np.insert(places, gaps, -1)
            result = rows()
        return [result] if result.num_rows else []
