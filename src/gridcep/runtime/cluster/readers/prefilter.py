"""Drops, where a stream is read, the events that no query wants and the news of devices that none awaits."""

import numpy as np
from numpy.typing import NDArray

from gridcep.compute.evaluate import evaluate
from gridcep.compute.keys import KeyTable
from gridcep.compute.python_calls import calls_python
from gridcep.model.events import Batch, times
from gridcep.model.expr import Expr
from gridcep.model.time import BEGINNING
from gridcep.node.clocks import DOUBT, OFFSET, PROVEN, UNTOLD, DeviceTimes
from gridcep.plan.basic import Select, Source
from gridcep.plan.devices import DeviceKey, map_devices
from gridcep.plan.graph import Plan
from gridcep.runtime.reach import stages_fed_by

_MOST_AWAITED = 250_000


class Prefilter:
    """`latest` is the latest time of the events that were read before it."""

    def __init__(self, plan: Plan, source: Source, latest: int) -> None:
        self._conditions = _conditions(plan, source)
        horizon = None if self._conditions is None else _horizon(plan, source)
        keys = map_devices(plan).keys[source.name.casefold()]
        self._awaited = {} if horizon is None else {key.name: _Awaited(key, horizon, latest) for key in keys}

    def wanted(self, batch: Batch) -> NDArray[np.bool_] | None:
        """Which of these events pass. None for all."""
        if self._conditions is None:
            return None
        passes = np.zeros(batch.num_rows, np.bool_)
        try:
            for condition in self._conditions:
                passes |= evaluate(condition, batch).fill_null(False).to_numpy(zero_copy_only=False)
        except Exception:
            # The filter's own unit contains the fault, and reports it.
            passes[:] = True
        if passes.any():
            for awaited in self._awaited.values():
                awaited.note(batch.filter(passes))
        return passes

    def trimmed(self, news: DeviceTimes) -> DeviceTimes:
        return awaited.trimmed(news) if (awaited := self._awaited.get(news.key)) else news


class _Awaited:
    """A rule may hold something of a device until its time is a horizon past its last event that passed."""

    def __init__(self, key: DeviceKey, horizon: int, latest: int) -> None:
        self._key, self._horizon = key, horizon
        self._last: NDArray[np.int64]
        self._unknown_until: int
        self._forget(latest)

    def note(self, batch: Batch) -> None:
        if len(self._table) > _MOST_AWAITED:
            self._forget(int(self._last.max(initial=self._unknown_until)))
        slots = self._table.slots([evaluate(expr, batch) for expr in self._key.exprs], batch.num_rows)
        if (missing := self._table.capacity - len(self._last)) > 0:
            self._last = np.append(self._last, np.full(missing, BEGINNING))
        np.maximum.at(self._last, np.asarray(slots), times(batch))

    def trimmed(self, news: DeviceTimes) -> DeviceTimes:
        values, slots = news.values, np.asarray(self._table.find(news.devices, len(news.values)))
        is_known, is_sure = slots >= 0, values[:, DOUBT] == 0
        over_before = values[:, PROVEN] - self._horizon
        done = slots[is_known][(is_sure[is_known]) & (over_before[is_known] > self._last[slots[is_known]])]
        self._table.release(done)
        self._last[done] = BEGINNING
        is_unsure = (over_before <= self._unknown_until) & (self._unknown_until > BEGINNING)
        return news.take(np.flatnonzero(is_known | is_unsure | (values[:, OFFSET] == UNTOLD)))

    def _forget(self, latest: int) -> None:
        """Any device may then have had an event up to that time."""
        self._table = KeyTable([expr.type for expr in self._key.exprs])
        self._last = np.empty(0, np.int64)
        self._unknown_until = latest


def _conditions(plan: Plan, source: Source) -> list[Expr] | None:
    """One for each stage that reads the stream. None if some stage wants every event."""
    conditions = []
    for stage in plan.stages:
        if any(each.id == source.id for each in stage.inputs):
            where = stage.where if isinstance(stage, Select) else None
            if where is None or calls_python(where) or not where.columns() <= set(source.input_schema.names):
                return None
            conditions.append(where)
    return None if any(query.stage.id == source.id for query in plan.queries) else conditions


def _horizon(plan: Plan, source: Source) -> int | None:
    """None if a rule may need a device's time at any moment, or for the sake of another stream's events."""
    fed, timekeeping = stages_fed_by(plan, source), map_devices(plan).stages
    total = source.lateness + source.delivered
    for stage in plan.stages:
        if stage.id in fed and (own := timekeeping[stage.id]).device:
            if stage.horizon is None or stage.reports_absence or not own.one_stream:
                return None
            total += stage.horizon
    return total
