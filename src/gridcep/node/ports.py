"""How far time has come on each input of a unit. A port is as far as its slowest input channel."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gridcep.model.time import BEGINNING
from gridcep.node.clocks import UNHEARD, Clocks, DeviceTimes, slowest
from gridcep.node.limits import Limits

# In place of a home: the device's events may come by any input channel.
ANYWHERE = -1


class News(NamedTuple):
    port: int
    home: int
    serial: int
    times: DeviceTimes


class Way(Protocol):
    """What is needed of an input channel."""

    port: int
    watermark: int
    clocks: Clocks
    ended: bool


class Ports:
    def __init__(self, in_channels: Sequence[Way], limits: Limits) -> None:
        count = max(in_channel.port for in_channel in in_channels) + 1
        self.in_channels = [
            [in_channel for in_channel in in_channels if in_channel.port == port] for port in range(count)
        ]
        self.watermarks = [BEGINNING] * count
        self.clocks = [UNHEARD] * count
        self.ended: set[int] = set()
        self.news: list[News] = []
        # The input channels whose last events have been taken, but not yet the clocks that tell of them.
        self.undated: set[Way] = set()
        self._homes = dict(zip(in_channels, limits.homes, strict=False))
        self._clockless = limits.timekeeping.clockless if limits.timekeeping else frozenset()
        self._moved: set[int] = set()
        # By port, the lowest serial that a channel has just brought; and the ports that have come as far.
        self._told: dict[int, int] = {}
        self._caught_up: set[int] = set()
        # The ports of which any input channel has ever told of clocks.
        self._clocked: set[int] = set()
        self._unaligned: list[deque[tuple[int, DeviceTimes]]] = [deque() for _ in range(count)]

    @property
    def all_ended(self) -> bool:
        return len(self.ended) == len(self.in_channels)

    def is_certain(self, port: int) -> bool:
        """Whether its watermark holds for every device: it has ended, or its driver tells of no clocks."""
        return port in self.ended or port not in self._clocked

    def latest_serial(self, port: int) -> int:
        """The clock of the input channel that was heard last, where `clocks` has that of the slowest."""
        return max(in_channel.clocks.serial for in_channel in self.in_channels[port])

    def home(self, in_channel: Way) -> int:
        return self._homes.get(in_channel, ANYWHERE)

    def advance(self, in_channel: Way, watermark: int) -> None:
        if watermark > in_channel.watermark:
            if in_channel.watermark == self.watermarks[in_channel.port]:
                self._moved.add(in_channel.port)
            in_channel.watermark = watermark

    def tell(self, in_channel: Way, clocks: Clocks) -> None:
        # Work that is repeated after a failure sends old clocks again.
        is_current = clocks.serial >= in_channel.clocks.serial
        if not (is_current or clocks.only_announce):
            return
        port, siblings = in_channel.port, self.in_channels[in_channel.port]
        if is_current:
            in_channel.clocks = clocks._replace(devices=()) if clocks.devices else clocks
            self._told[port] = min(clocks.serial, self._told.get(port, clocks.serial))
        serial, home = in_channel.clocks.serial, ANYWHERE if clocks.only_announce else self.home(in_channel)
        if _is_clocked(in_channel):
            self._clocked.add(port)
        for times in clocks.devices:
            if not times.aligned:
                self.news.append(News(port, home, serial, times))
                continue
            if len(siblings) > 1:
                # Its events on this channel must not be judged by an older clock while the others catch up.
                self.news.append(News(port, ANYWHERE, serial, times.unproven()))
            if in_channel is siblings[0]:
                self._unaligned[port].append((serial, times))

    def end(self, in_channel: Way) -> None:
        in_channel.ended = True
        if all(each.ended for each in self.in_channels[in_channel.port]):
            self.ended.add(in_channel.port)

    def update(self) -> None:
        """Call after marks. A unit can have hundreds of input channels, so they are compared only then."""
        for port in self._moved:
            self.watermarks[port] = min(in_channel.watermark for in_channel in self.in_channels[port])
        for port, serial in self._told.items():
            before = self.clocks[port].serial
            clocks = self.clocks[port] = slowest(in_channel.clocks for in_channel in self.in_channels[port])
            if clocks.serial > before or (clocks.serial >= serial and not clocks.only_announce):
                self._caught_up.add(port)
            waiting = self._unaligned[port]
            while waiting and waiting[0][0] <= clocks.serial:
                self.news.append(News(port, ANYWHERE, *waiting.popleft()))
        self._moved.clear()
        self._told.clear()

    def take_told(self) -> set[int]:
        """The ports on which clocks have followed the events."""
        told = self._caught_up - {in_channel.port for in_channel in self.undated}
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
        for in_channel in self.in_channels[port]:
            watermarks[self._homes[in_channel]], walls[self._homes[in_channel]] = (
                in_channel.watermark,
                in_channel.clocks.wall,
            )
        return watermarks, walls

    def snapshot(self) -> list[Any]:
        return [
            {
                "clocks": [in_channel.clocks.to_state() for in_channel in in_channels],
                "unaligned": [Clocks(serial, devices=(times,)).to_state() for serial, times in waiting],
            }
            for in_channels, waiting in zip(self.in_channels, self._unaligned, strict=True)
        ]

    def restore(self, state: list[Any]) -> None:
        """Once the input channels have their watermarks and ends."""
        for in_channels, waiting, saved in zip(self.in_channels, self._unaligned, state, strict=False):
            for in_channel, clocks in zip(in_channels, saved["clocks"], strict=False):
                in_channel.clocks = Clocks.from_state(clocks)
            waiting.extend(
                (each.serial, each.devices[0]) for each in map(Clocks.from_state, saved["unaligned"])
            )
        told = (
            in_channel
            for in_channels in self.in_channels
            for in_channel in in_channels
            if _is_clocked(in_channel)
        )
        self._clocked = {in_channel.port for in_channel in told}
        self.ended = {
            port
            for port, in_channels in enumerate(self.in_channels)
            if all(in_channel.ended for in_channel in in_channels)
        }
        self._moved, self._told = (
            set(range(len(self.in_channels))),
            dict.fromkeys(range(len(self.in_channels)), BEGINNING),
        )
        self.update()
        self._caught_up.clear()


def _is_clocked(in_channel: Way) -> bool:
    return in_channel.clocks.serial > BEGINNING or in_channel.clocks.only_announce
