"""What stands between a unit's queues and its operator: it decides when events and time get through."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridcep.model.events import Batch, concat, times
from gridcep.model.state import State
from gridcep.model.time import FOREVER
from gridcep.node.clocks import Clocks, DeviceTimes
from gridcep.node.lateness import LateLog
from gridcep.node.limits import Limits
from gridcep.node.messages import Loss
from gridcep.node.ports import News, Ports
from gridcep.operators.contract import Operator
from gridcep.operators.ordering import Reorder
from gridcep.plan.devices import Timekeeping
from gridcep.plan.stage import Stage

# Putting events back takes time for each, so a step takes at least one in this many of those that are due.
MOST_STEPS_PER_RELEASE = 256


@dataclass
class Output:
    """What the operator did in one step."""

    # The events that it was given out of a buffer, where they may have waited.
    released: int = 0
    results: list[Batch] = field(default_factory=list)
    # The news of devices that follows the results.
    devices: list[DeviceTimes] = field(default_factory=list)
    # Whether clocks must follow even if they are the same as before, since events wait for those after them.
    has_clocks: bool = False


class Feeder:
    """For an operator that needs no order: events and watermarks go straight through."""

    def __init__(self, stage: Stage, limits: Limits, operator: Operator, ports: Ports) -> None:
        self.operator = operator
        self.late = LateLog()
        # Whether the operator stopped short of events that are due.
        self.behind = False
        self._stage, self._limits, self._ports = stage, limits, ports
        self._timekeeping = limits.timekeeping or Timekeeping()

    @property
    def buffers(self) -> bool:
        """Whether events wait in it, and go to `add` as they came. Otherwise the unit pushes them."""
        return False

    @property
    def rows(self) -> int:
        return 0

    def add(self, port: int, batch: Batch, home: int) -> None:
        raise NotImplementedError

    def follow(self, most: int, output: Output) -> None:
        """Gives the operator about `most` of the events that the marks so far have settled, and the time."""
        output.has_clocks = bool(self._ports.take_told())
        if self._ports.news:
            output.devices += self._passed_on(self._ports.take_news())
        if (now := min(self._ports.watermarks)) > self.operator.now:
            output.results += self.operator.advance(now)

    def flush(self, output: Output) -> None:
        """All inputs have ended."""

    def watermark(self) -> int:
        return self.operator.watermark()

    def shed_state(self, count: int) -> tuple[int, Loss]:
        """Says how much the operator has freed, and the times of the results that this may bear on."""
        freed = self.operator.shed(count)
        self.behind |= self.operator.behind
        return freed, Loss(self.operator.watermark(), self.operator.now, keys=self.operator.shed_keys)

    def usefulness(self, batch: Batch) -> NDArray[np.float64]:
        """Of queued events. They come after those that wait here, and may carry on what those begin."""
        return self.operator.usefulness(concat([*self._buffered(), batch]))[-batch.num_rows :]

    def status(self) -> dict[str, Any]:
        return {}

    def clocks(self) -> Clocks:
        """Those of the output."""
        return self._ports.common_clocks()

    def deadline(self) -> int | None:
        """The earliest watermark that may bring a result."""
        return self.operator.deadline()

    def deadline_after(self, time: int) -> int | None:
        """The earliest later than `time`, which one that waits for a slow input channel may hide."""
        return None

    def wakeup(self) -> int | None:
        """The earliest time on the server's clock that may bring one."""
        return None

    def shed(self, count: int) -> Batch | None:
        """Gives up some of the events that wait."""
        return None

    def snapshot(self) -> State:
        """Its entries in the unit's."""
        return {"reorder": None}

    def restore(self, state: State) -> None:
        self.operator.restore(state["operator"])

    def _buffered(self) -> list[Batch]:
        """In the shape that the operator takes."""
        return []

    def _passed_on(self, news: Sequence[News]) -> list[DeviceTimes]:
        wanted, first = self._timekeeping.passes_on, self._timekeeping.first_branch
        return [
            times.on_branch(times.branch + first[port]) if first and first[port] else times
            for port, _, _, times in news
            if times.key in wanted
        ]


class OrderedFeeder(Feeder):
    """Merges the inputs in order of time, behind their watermarks."""

    def __init__(
        self, stage: Stage, limits: Limits, operator: Operator, ports: Ports, ties_in_order: Sequence[bool]
    ) -> None:
        super().__init__(stage, limits, operator, ports)
        self._reorder = Reorder(stage, ties_in_order)

    @property
    def buffers(self) -> bool:
        return True

    @property
    def rows(self) -> int:
        return self._reorder.rows

    def add(self, port: int, batch: Batch, home: int) -> None:
        self._reorder.add(port, batch)

    def follow(self, most: int, output: Output) -> None:
        self.behind = False
        watermarks = self._watermarks()
        now = min(watermarks)
        if (batch := self._reorder.release(watermarks, self._ports.ended)) is not None:
            now = min(now, self._push(batch, max(most, batch.num_rows // MOST_STEPS_PER_RELEASE), output))
        self._advance(now, output)
        self.behind |= self.operator.behind

    def flush(self, output: Output) -> None:
        if (batch := self._reorder.flush(self._ports.watermarks)) is not None:
            self._push(batch, FOREVER, output)
            self.behind |= self.operator.behind

    def deadline(self) -> int | None:
        deadlines = (self.operator.deadline(), self._reorder.deadline())
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    def shed(self, count: int) -> Batch | None:
        return self._reorder.shed(count)

    def snapshot(self) -> State:
        return {"reorder": self._reorder.snapshot()}

    def restore(self, state: State) -> None:
        super().restore(state)
        # A filter has none if it did not merge its input channels when it was saved.
        if state["reorder"] is not None:
            self._reorder.restore(state["reorder"])
        self.behind = self._reorder.rows > 0 or self.operator.behind

    def _buffered(self) -> list[Batch]:
        return self._reorder.waiting()

    def _watermarks(self) -> Sequence[int]:
        return self._ports.watermarks

    def _advance(self, now: int, output: Output) -> None:
        if now > self.operator.now or self.operator.behind:
            output.results += self.operator.advance(max(now, self.operator.now))

    def _push(self, batch: Batch, most: int, output: Output) -> int:
        """Gives the time of the first event that the operator left for the next step, or FOREVER."""
        results, taken = self.operator.push_some(batch if batch.num_rows <= most else batch.slice(0, most))
        output.released += taken
        output.results += results
        self._pushed(times(batch)[:taken])
        if taken == batch.num_rows:
            return FOREVER
        self.behind = True
        self._reorder.put_back(batch.slice(taken))
        return int(times(batch)[taken])

    def _pushed(self, moments: np.ndarray) -> None:
        pass
