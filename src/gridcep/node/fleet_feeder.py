"""Feeds a rule across devices in a live run: in order of time, behind the fleet's watermark."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gridcep.model.events import Batch, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER, MILLISECOND
from gridcep.node.clocks import Clocks
from gridcep.node.feeding import OrderedFeeder, Output
from gridcep.node.lateness import DELIVERED, LATENESS, PROMISED, Late
from gridcep.node.limits import Limits
from gridcep.node.ports import Ports
from gridcep.operators.contract import Operator
from gridcep.operators.window import WindowOperator
from gridcep.plan.stage import Stage

# Quiet settles an event by putting time just past it. One more of the same time is not late for that.
TIE = MILLISECOND


def disorder_allowed(limits: Limits, clocks: Clocks) -> int:
    """How long a unit waits for the fleet's disorder. Half of a latency bound is left for the work."""
    return clocks.disorder if limits.latency is None else min(clocks.disorder, limits.latency // 2)


class FleetFeeder(OrderedFeeder):
    """An event behind the watermark is late only if the operator has taken a later one, or met a deadline."""

    def __init__(
        self, stage: Stage, limits: Limits, operator: Operator, ports: Ports, ties_in_order: Sequence[bool]
    ) -> None:
        super().__init__(stage, limits, operator, ports, ties_in_order)
        self._settled = BEGINNING
        self._windows = (
            operator if isinstance(operator, WindowOperator) and operator.takes_stragglers else None
        )
        delivered, always = self._timekeeping.delivered, stage.waits_always
        # Where every result needs time to pass, the events may as well wait for the batches too.
        self._events_wait = [each * always for each in delivered]
        self._deadlines_wait = max(delivered) * (stage.waits_sometimes and not always)

    def add(self, port: int, batch: Batch, home: int) -> None:
        moments, promise = times(batch), self._ports.clocks[port].promise
        if port not in self._timekeeping.clockless and moments.min() < max(self.operator.now, self._settled):
            windows = self._windows
            late = moments < self._settled if windows is None else windows.first_due(moments) <= windows.now
            if (late := late | (moments < promise)).any():
                self._note_late(port, batch.filter(pa.array(late)))
                batch = batch.filter(pa.array(~late))
        if batch.num_rows:
            self._reorder.add(port, batch)

    def follow(self, most: int, output: Output) -> None:
        self._ports.news.clear()
        super().follow(most, output)

    def clocks(self) -> Clocks:
        """It has waited for the disorder, so no later stage need."""
        clocks = self._ports.common_clocks()
        return clocks._replace(disorder=0, promise=min(clocks.promise, self.watermark()))

    def deadline(self) -> int | None:
        own, buffered = self.operator.deadline(), self._reorder.deadline()
        waits = [] if own is None else [own + self._deadlines_wait]
        waits += [] if buffered is None else [buffered]
        return min(waits) + max(map(self._delay, range(len(self._events_wait)))) if waits else None

    def snapshot(self) -> State:
        return super().snapshot() | {"settled": self._settled}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._settled = state.get("settled", self.operator.now - TIE)

    def _delay(self, port: int) -> int:
        return disorder_allowed(self._limits, self._ports.clocks[port]) + self._events_wait[port]

    def _watermarks(self) -> Sequence[int]:
        ports = self._ports
        return [
            watermark
            if watermark == FOREVER or port in ports.ended
            else max(watermark - self._delay(port), min(watermark, ports.clocks[port].promise), BEGINNING)
            for port, watermark in enumerate(ports.watermarks)
        ]

    def _advance(self, now: int, output: Output) -> None:
        deadline = self.operator.deadline()
        if self._deadlines_wait and deadline is not None and not self._ports.all_ended:
            sure = max(now - self._deadlines_wait, self._ports.common_clocks().promise, self._settled)
            if not self._stage.backdates or self.operator.watermark() < self.operator.now:
                now = min(now, max(sure, deadline - 1))
        if deadline is not None and deadline <= now:
            self._settled = max(self._settled, now - TIE)
        super()._advance(now, output)

    def _pushed(self, moments: np.ndarray) -> None:
        if len(moments):
            self._settled = max(self._settled, int(moments[-1]))

    def _note_late(self, port: int, late: Batch) -> None:
        timekeeping, ports = self._timekeeping, self._ports
        behind = ports.watermarks[port] - times(late)
        if times(late).max() < ports.clocks[port].promise:
            setting = PROMISED
        elif self._stage.waits_always:
            setting = DELIVERED
        else:
            setting, behind = LATENESS, behind + timekeeping.lateness[port]
        self.late.note(Late(self._stage.id, timekeeping.raw[port], late, setting, behind))
