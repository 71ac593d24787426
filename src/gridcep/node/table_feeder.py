"""Feeds a look-up in a table in a live run. Its events need no order, only the rows of their time."""

from collections import deque
from dataclasses import dataclass

import pyarrow as pa

from gridcep.model.events import Batch, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import UNHEARD, Clocks
from gridcep.node.feeding import Feeder, Output
from gridcep.node.lateness import LATENESS, Late
from gridcep.node.limits import Limits
from gridcep.node.ports import Ports
from gridcep.operators.contract import Operator
from gridcep.operators.lookup import LookupOperator
from gridcep.operators.ordering import tag
from gridcep.plan.basic import Source
from gridcep.plan.graph import upstream
from gridcep.plan.stage import Stage

_TABLE, _EVENTS = 0, 1


@dataclass
class _Waiting:
    """Events, and the marks that came after them."""

    batch: Batch
    # The table's watermark must pass this.
    needs: int
    watermark: int = BEGINNING
    clocks: Clocks = UNHEARD


class TableFeeder(Feeder):
    """Events wait as they came until the table has passed their time, and the marks wait behind them."""

    def __init__(self, stage: Stage, limits: Limits, operator: Operator, ports: Ports) -> None:
        super().__init__(stage, limits, operator, ports)
        assert isinstance(operator, LookupOperator)
        operator.take_any_order()
        self._table_rows: list[Batch] = []
        self._waiting: deque[_Waiting] = deque()
        self._rows = 0
        # A look-up that kept one time for all has let go of the rows from before this.
        self._settled = BEGINNING
        self._watermark, self._clocks = BEGINNING, UNHEARD

    @property
    def buffers(self) -> bool:
        return True

    @property
    def rows(self) -> int:
        return self._rows

    def add(self, port: int, batch: Batch, home: int) -> None:
        if port == _EVENTS and self._settled > BEGINNING and (late := times(batch) < self._settled).any():
            lost, batch = batch.filter(pa.array(late)), batch.filter(pa.array(~late))
            self.late.note(
                Late(self._stage.id, self._timekeeping.raw[port], lost, LATENESS, self._settled - times(lost))
            )
        self._rows += batch.num_rows
        if port == _TABLE:
            self._table_rows.append(batch)
        elif batch.num_rows:
            self._waiting.append(_Waiting(batch, int(times(batch).max())))

    def follow(self, most: int, output: Output) -> None:
        ports, waiting = self._ports, self._waiting
        for batch in self._table_rows:
            self._rows -= batch.num_rows
            self.operator.push(tag(self._stage, _TABLE, batch))
        self._table_rows.clear()
        watermark, clocks = ports.watermarks[_EVENTS], ports.clocks[_EVENTS]
        news = self._passed_on(ports.take_news())
        was_told = _EVENTS in ports.take_told()
        if not waiting:
            output.has_clocks = was_told
            self._watermark, self._clocks = watermark, clocks
            output.devices += news
        else:
            last = waiting[-1]
            last.watermark = watermark
            if was_told or news:
                last.clocks = clocks._replace(devices=(*last.clocks.devices, *news))
            if clocks.live:
                # A clock that is fast cannot make the table's future rows come sooner.
                last.needs = min(last.needs, max(ports.latest_serial(_EVENTS), watermark))
        self._release(FOREVER if _TABLE in ports.ended else ports.watermarks[_TABLE], most, output)
        self.operator.now = self._watermark

    def flush(self, output: Output) -> None:
        self._release(FOREVER, FOREVER, output)

    def watermark(self) -> int:
        return self._watermark

    def clocks(self) -> Clocks:
        return self._clocks

    def deadline(self) -> int | None:
        return self._waiting[0].needs + 1 if self._waiting else None

    def shed(self, count: int) -> Batch | None:
        entry = next((each for each in self._waiting if each.batch.num_rows), None)
        if entry is None:
            return None
        lost, entry.batch = entry.batch.slice(0, count), entry.batch.slice(count)
        self._rows -= lost.num_rows
        return lost

    def snapshot(self) -> State:
        marks = [[each.needs, each.watermark, each.clocks.to_state()] for each in self._waiting]
        return {
            "reorder": {"ports": [self._table_rows, [each.batch for each in self._waiting]]},
            "settled": self._settled,
            "behind_table": [self._watermark, self._clocks.to_state(), marks],
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        for port, batches in enumerate(state["reorder"]["ports"]):
            for batch in batches:
                self._rows += batch.num_rows
                if port == _TABLE:
                    self._table_rows.append(batch)
                else:
                    self._waiting.append(_Waiting(batch, int(times(batch).max(initial=BEGINNING))))
        self._watermark, clocks, marks = state.get(
            "behind_table", [self.operator.now, UNHEARD.to_state(), []]
        )
        self._clocks = Clocks.from_state(clocks)
        for entry, (needs, watermark, clocks) in zip(self._waiting, marks, strict=False):
            entry.needs, entry.watermark, entry.clocks = needs, watermark, Clocks.from_state(clocks)
        is_dated = any(
            isinstance(s, Source) and s.time_column for s in upstream([self._stage.inputs[_TABLE]])
        )
        self._settled = state.get("settled", self.operator.now if is_dated else BEGINNING)
        self.behind = self._rows > 0

    def _release(self, table_time: int, most: int, output: Output) -> None:
        waiting, self.behind = self._waiting, False
        while waiting and waiting[0].needs < table_time:
            entry = waiting[0]
            if entry.batch.num_rows:
                part = tag(
                    self._stage, _EVENTS, entry.batch.slice(0, max(1, min(most, entry.batch.num_rows)))
                )
                results, taken = self.operator.push_some(part)
                output.results += results
                output.released += taken
                self._rows, most = self._rows - taken, most - taken
                entry.batch = entry.batch.slice(taken)
            if entry.batch.num_rows:
                self.behind = True
                return
            waiting.popleft()
            self._watermark = max(self._watermark, entry.watermark)
            if entry.clocks.serial > BEGINNING:
                self._clocks, output.has_clocks = entry.clocks._replace(devices=()), True
            output.devices += entry.clocks.devices
