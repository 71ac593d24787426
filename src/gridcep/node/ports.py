"""How far time has come on each input of a unit. A port is as far as its slowest lane."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gridcep.model.time import BEGINNING
from gridcep.node.clocks import UNHEARD, Clocks, DeviceTimes, slowest
from gridcep.node.terms import Terms

# In place of a home: the device's events may come by any lane.
ANYWHERE = -1


class News(NamedTuple):
    port: int
    home: int
    serial: int
    times: DeviceTimes


class Way(Protocol):
    """What is needed of a lane."""

    port: int
    watermark: int
    clocks: Clocks
    ended: bool


class Ports:
    def __init__(self, lanes: Sequence[Way], terms: Terms) -> None:
        count = max(lane.port for lane in lanes) + 1
        self.lanes = [[lane for lane in lanes if lane.port == port] for port in range(count)]
        self.watermarks = [BEGINNING] * count
        self.clocks = [UNHEARD] * count
        self.ended: set[int] = set()
        self.news: list[News] = []
        # The lanes whose last events have been taken, but not yet the clocks that tell of them.
        self.undated: set[Way] = set()
        self._homes = dict(zip(lanes, terms.homes, strict=False))
        self._clockless = terms.timekeeping.clockless if terms.timekeeping else frozenset()
        self._moved: set[int] = set()
        # By port, the lowest serial that a lane has just brought; and the ports that have come as far.
        self._told: dict[int, int] = {}
        self._caught_up: set[int] = set()
        # The ports of which any lane has ever told of clocks.
        self._clocked: set[int] = set()
        self._unaligned: list[deque[tuple[int, DeviceTimes]]] = [deque() for _ in range(count)]

    @property
    def all_ended(self) -> bool:
        return len(self.ended) == len(self.lanes)

    def is_certain(self, port: int) -> bool:
        """Whether its watermark holds for every device: it has ended, or its driver tells of no clocks."""
        return port in self.ended or port not in self._clocked

    def latest_serial(self, port: int) -> int:
        """The clock of the lane that was heard last, where `clocks` has that of the slowest."""
        return max(lane.clocks.serial for lane in self.lanes[port])

    def home(self, lane: Way) -> int:
        return self._homes.get(lane, ANYWHERE)

    def advance(self, lane: Way, watermark: int) -> None:
        if watermark > lane.watermark:
            if lane.watermark == self.watermarks[lane.port]:
                self._moved.add(lane.port)
            lane.watermark = watermark

    def tell(self, lane: Way, clocks: Clocks) -> None:
        # Work that is repeated after a failure sends old clocks again.
        is_current = clocks.serial >= lane.clocks.serial
        if not (is_current or clocks.only_announce):
            return
        port, siblings = lane.port, self.lanes[lane.port]
        if is_current:
            lane.clocks = clocks._replace(devices=()) if clocks.devices else clocks
            self._told[port] = min(clocks.serial, self._told.get(port, clocks.serial))
        serial, home = lane.clocks.serial, ANYWHERE if clocks.only_announce else self.home(lane)
        if _is_clocked(lane):
            self._clocked.add(port)
        for times in clocks.devices:
            if not times.aligned:
                self.news.append(News(port, home, serial, times))
                continue
            if len(siblings) > 1:
                # Its events on this lane must not be judged by an older clock while the other lanes catch up.
                self.news.append(News(port, ANYWHERE, serial, times.unproven()))
            if lane is siblings[0]:
                self._unaligned[port].append((serial, times))

    def end(self, lane: Way) -> None:
        lane.ended = True
        if all(each.ended for each in self.lanes[lane.port]):
            self.ended.add(lane.port)

    def update(self) -> None:
        """Call after marks. A unit can have hundreds of lanes, so they are compared only then."""
        for port in self._moved:
            self.watermarks[port] = min(lane.watermark for lane in self.lanes[port])
        for port, serial in self._told.items():
            before = self.clocks[port].serial
            clocks = self.clocks[port] = slowest(lane.clocks for lane in self.lanes[port])
            if clocks.serial > before or (clocks.serial >= serial and not clocks.only_announce):
                self._caught_up.add(port)
            waiting = self._unaligned[port]
            while waiting and waiting[0][0] <= clocks.serial:
                self.news.append(News(port, ANYWHERE, *waiting.popleft()))
        self._moved.clear()
        self._told.clear()

    def take_told(self) -> set[int]:
        """The ports on which clocks have followed the events."""
        told = self._caught_up - {lane.port for lane in self.undated}
        self._caught_up -= told
        return told

    def take_news(self) -> list[News]:
        news, self.news = self.news, []
        return news

    def common_clocks(self) -> Clocks:
        if len(self.clocks) == 1:
            return self.clocks[0]
        own = [clocks for port, clocks in enumerate(self.clocks) if port not in self._clockless]
        return slowest(own) if own else UNHEARD

    def by_home(self, port: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The watermarks and the servers' clocks, by home. The last entry, ANYWHERE, is the whole port's."""
        size = max(self._homes.values()) + 2
        watermarks, walls = np.full(size, self.watermarks[port]), np.full(size, self.clocks[port].wall)
        for lane in self.lanes[port]:
            watermarks[self._homes[lane]], walls[self._homes[lane]] = lane.watermark, lane.clocks.wall
        return watermarks, walls

    def snapshot(self) -> list[Any]:
        return [
            {
                "clocks": [lane.clocks.to_state() for lane in lanes],
                "unaligned": [Clocks(serial, devices=(times,)).to_state() for serial, times in waiting],
            }
            for lanes, waiting in zip(self.lanes, self._unaligned, strict=True)
        ]

    def restore(self, state: list[Any]) -> None:
        """Once the lanes have their watermarks and ends."""
        for lanes, waiting, saved in zip(self.lanes, self._unaligned, state, strict=False):
            for lane, clocks in zip(lanes, saved["clocks"], strict=False):
                lane.clocks = Clocks.from_state(clocks)
            waiting.extend(
                (each.serial, each.devices[0]) for each in map(Clocks.from_state, saved["unaligned"])
            )
        told = (lane for lanes in self.lanes for lane in lanes if _is_clocked(lane))
        self._clocked = {lane.port for lane in told}
        self.ended = {port for port, lanes in enumerate(self.lanes) if all(lane.ended for lane in lanes)}
        self._moved, self._told = (
            set(range(len(self.lanes))),
            dict.fromkeys(range(len(self.lanes)), BEGINNING),
        )
        self.update()
        self._caught_up.clear()


def _is_clocked(lane: Way) -> bool:
    return lane.clocks.serial > BEGINNING or lane.clocks.only_announce
