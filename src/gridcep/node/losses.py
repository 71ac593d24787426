"""Which results a loss may have falsified."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import column, grown
from gridcep.compute.hashing import hash_keys
from gridcep.compute.keys import KeyTable
from gridcep.model.events import Batch, concat, times
from gridcep.model.time import BEGINNING, FOREVER, SECOND
from gridcep.model.types import BIGINT
from gridcep.node.messages import Loss
from gridcep.plan.stage import Stage

_KEPT_SPANS = 15
# Past this many keys in doubt, all are. Below a few, those whose doubts are over may stay.
_MOST_KEYS = 1 << 18
_FEW_KEYS = 1024


def loss_of(batch: Batch) -> Loss:
    return Loss(int(times(batch).min()), int(times(batch).max()), keys=batch)


class _KeySpans:
    """For each key, by its hash, one span that holds all its doubts."""

    def __init__(self) -> None:
        self.table = KeyTable([BIGINT])
        self.whole = (FOREVER, BEGINNING)
        self._earliest = self._latest = np.empty(0, np.int64)
        self._sweep_at = _FEW_KEYS

    def add(self, keys: Batch, earliest: int, latest: int) -> None:
        slots = self.table.slots([_hashed(keys)])
        self._earliest = grown(self._earliest, self.table.capacity, FOREVER)
        self._latest = grown(self._latest, self.table.capacity, BEGINNING)
        self._earliest[slots] = np.minimum(self._earliest[slots], earliest)
        self._latest[slots] = np.maximum(self._latest[slots], latest)
        self.whole = min(self.whole[0], earliest), max(self.whole[1], latest)

    def forget_before(self, watermark: int) -> None:
        if len(self.table) >= self._sweep_at:
            live = self.table.live()
            past = live[self._latest[live] < watermark]
            self.table.release(past)
            self._earliest[past], self._latest[past] = FOREVER, BEGINNING
            self._sweep_at = max(_FEW_KEYS, 2 * len(self.table))

    def cover(self, keys: Batch, time: NDArray[np.int64]) -> NDArray[np.bool_]:
        slots = self.table.find([_hashed(keys)])
        return np.asarray((slots >= 0) & (self._earliest[slots] <= time) & (time <= self._latest[slots]))


def _hashed(keys: Batch) -> pa.Array:
    return column(hash_keys(keys.columns).view(np.int64), BIGINT)


class Doubts:
    """Spans of time, both ends included, in which the results of some keys or of all may be wrong."""

    def __init__(self, spans: Iterable[Sequence[int]] = ()) -> None:
        self._for_all = [(earliest, latest) for earliest, latest in spans]
        # By the columns that name the keys.
        self._by_key: dict[pa.Schema, _KeySpans] = {}

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Whatever the key. This is all that is saved, so after a restart the doubts hold for all keys."""
        return [*self._for_all, *(each.whole for each in self._by_key.values())]

    def add(self, earliest: int, latest: int, keys: Batch | None = None) -> None:
        if keys is not None and keys.num_rows and keys.num_columns:
            own = self._by_key.setdefault(keys.schema, _KeySpans())
            own.add(keys, earliest, latest)
            if len(own.table) <= _MOST_KEYS:
                return
            earliest, latest = self._by_key.pop(keys.schema).whole
        apart = [span for span in self._for_all if span[1] < earliest or latest < span[0]]
        touching = [(earliest, latest), *(span for span in self._for_all if span not in apart)]
        self._for_all = [*apart, (min(span[0] for span in touching), max(span[1] for span in touching))]

    def forget_before(self, watermark: int) -> None:
        if self._for_all:
            self._for_all = [span for span in self._for_all if span[1] >= watermark]
        if self._by_key:
            self._by_key = {names: own for names, own in self._by_key.items() if own.whole[1] >= watermark}
            for own in self._by_key.values():
                own.forget_before(watermark)

    def cover(self, results: Batch) -> NDArray[np.bool_]:
        time, spans = times(results), list(self._for_all)
        doubtful = np.zeros(len(time), bool)
        for columns, own in self._by_key.items():
            if set(columns) <= set(results.schema):
                doubtful |= own.cover(results.select(columns.names), time)
            else:
                spans.append(own.whole)
        for earliest, latest in spans:
            doubtful |= (earliest <= time) & (time <= latest)
        return doubtful


class Fallout:
    """Turns a loss in a stage's input into the span and the keys of the results that it can touch.

    Where matches chain, a wrong one takes events from a later one, which may be missing altogether and so
    leave its own events to a third. The doubt therefore lasts until two horizons pass without a match.
    """

    def __init__(self, stage: Stage) -> None:
        self.doubts = Doubts()
        self._stage = stage
        self._chains = stage.chains and stage.horizon is not None
        self._reach = FOREVER if stage.horizon is None else stage.horizon * (1 + stage.chains)
        # A row pattern's match bears the time of its last row, yet a later row could have made it longer.
        self._reach_back = (stage.horizon or FOREVER) if stage.backdates else 0

    def of_loss(self, loss: Loss) -> Loss:
        keys = self._passed_on(loss.keys)
        if not self._reach:
            return replace(loss, keys=keys)
        earliest = BEGINNING if self._reach_back == FOREVER else loss.earliest - self._reach_back
        latest = FOREVER if self._reach == FOREVER else min(FOREVER, loss.latest + self._reach)
        if self._chains:
            self.doubts.add(earliest, latest, keys)
        return Loss(earliest, latest, True, keys)

    def of_results(self, results: Sequence[Batch]) -> list[Loss]:
        """How far these results prolong the doubt."""
        if not (results and self.doubts.spans):
            return []
        batch = concat(results)
        batch = batch.take(np.argsort(times(batch), kind="stable"))
        time, losses = times(batch), []
        for rows in np.split(np.arange(len(time)), np.flatnonzero(np.diff(time) > self._reach) + 1):
            chain = batch.slice(rows[0], len(rows))
            if (doubtful := self.doubts.cover(chain)).any():
                first = int(time[rows][doubtful][0])
                keys = chain.filter(pa.array(doubtful))
                losses.append(self.of_loss(Loss(first, int(time[rows[-1]]), keys=keys)))
        return losses

    def _passed_on(self, keys: Batch | None) -> Batch | None:
        """The columns that the results still have, and that keep events from bearing on each other's."""
        stage = self._stage
        if keys is None or not stage.inputs:
            return keys
        # A lost row of a table has only the split keys in common with the events that it would have met.
        is_mixed = stage.event_inputs != stage.inputs
        columns = {
            name: keys.column(own)
            for own in keys.schema.names
            if own in stage.split_keys or not is_mixed
            for name in sorted(stage.copies_of([{own}] * len(stage.inputs)))
        }
        return pa.record_batch(dict(sorted(columns.items()))) if columns else None


class ShedSpans:
    """The latest spans of event time in which a unit has shed, each with how much. Near ones are merged."""

    def __init__(self) -> None:
        self.spans: list[tuple[int, int, int]] = []

    def note(self, loss: Loss, count: int) -> Loss:
        earliest, latest = loss.earliest, loss.latest
        if self.spans and earliest <= self.spans[-1][1] + SECOND:
            first, last, before = self.spans[-1]
            self.spans = self.spans[:-1]
            earliest, latest, count = min(first, earliest), max(last, latest), before + count
        self.spans = [*self.spans[-_KEPT_SPANS:], (earliest, latest, count)]
        return loss
