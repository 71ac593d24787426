"""How far time has come for single devices, on the branches of one unit."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import NEVER, UNTOLD
from gridcep.node.device_table import BRANCHES, HOME, LAG, OFFSET
from gridcep.node.fleet_feeder import disorder_allowed
from gridcep.node.limits import Limits
from gridcep.node.ports import Ports
from gridcep.node.sweeps import PORT, SINCE, TIME
from gridcep.plan.devices import Timekeeping
from gridcep.plan.stage import Stage

Longs = NDArray[np.int64]


class Wait(NamedTuple):
    """Some entries wait for a port, until its watermark or its clock reaches a value of theirs."""

    port: int
    waits: NDArray[np.bool_]
    by_watermark: Longs
    by_wall: Longs


class Alarms:
    """For each port, a watermark and a clock before which nothing that waits for it can go on."""

    def __init__(self, ports: int) -> None:
        self.by_watermark, self.by_wall = [FOREVER] * ports, [FOREVER] * ports

    def set(self, wait: Wait) -> None:
        for own, values in ((self.by_watermark, wait.by_watermark), (self.by_wall, wait.by_wall)):
            least = int(values.min(where=wait.waits, initial=FOREVER))
            if least < min(own[wait.port], NEVER // 2):
                own[wait.port] = least

    def reset(self, least: Longs) -> None:
        """`least` has a row of watermarks and a row of clocks."""
        self.by_watermark, self.by_wall = np.where(least < NEVER // 2, least, FOREVER).tolist()

    def are_due(self, watermarks: Sequence[int], walls: Sequence[int]) -> bool:
        pairs = zip((*self.by_watermark, *self.by_wall), (*watermarks, *walls), strict=True)
        return any(due <= now and due < FOREVER for due, now in pairs)


class DeviceClocks:
    """`records` always has a row of the device table for each entry."""

    def __init__(self, stage: Stage, limits: Limits, ports: Ports, ties_in_order: Sequence[bool]) -> None:
        self._limits, self._ports, self._ties_in_order = limits, ports, ties_in_order
        self._timekeeping = timekeeping = limits.timekeeping or Timekeeping()
        self._branches = timekeeping.branches
        self._tables = sorted(timekeeping.clockless)
        self._orders_ties = bool(stage.tie_keys)
        self._waits_always = stage.waits_always

    def furthest(self) -> tuple[list[int], list[int]]:
        """For each port, the watermark and the clock of the input channels that are ahead."""
        ports = self._ports
        if not self._limits.homes:
            return ports.watermarks, [clocks.wall for clocks in ports.clocks]
        watermarks = [
            max(in_channel.watermark for in_channel in in_channels) for in_channels in ports.in_channels
        ]
        return watermarks, [
            max(in_channel.clocks.wall for in_channel in in_channels) for in_channels in ports.in_channels
        ]

    def sure(self, records: Longs) -> Longs:
        """The time that each device's own events, or a promise, have proven."""
        times = (
            np.minimum(np.maximum(proven, self._promise(branch.port, records)), cap)
            for branch, proven, cap in self._by_branch(records)
        )
        return self._least([*times, *(self._of_table(port, records) for port in self._tables)])

    def presumed(self, records: Longs) -> Longs:
        """The time up to which each device is taken to have sent all, if it has been quiet."""
        return self._least([time for _, time, _, _ in self._presumed(records)])

    def deadline_waits(self, records: Longs, deadlines: Longs) -> Iterator[Wait]:
        for port, time, lag, offset in self._presumed(records):
            # A cap is lifted by news of the device, not by time.
            waits = (time < deadlines) & (deadlines < FOREVER)
            for branch, _, cap in self._by_branch(records):
                waits &= (cap >= deadlines) | (branch.port != port)
            yield Wait(port, waits, deadlines + lag, deadlines - offset)

    def event_waits(self, events: Longs, records: Longs, edges: Sequence[int] | None) -> Iterator[Wait]:
        """Which of these buffered events must still wait. `edges` stand in for watermarks that are lower."""
        ports, time, since = self._ports, events[TIME], events[SINCE]
        offset, dated = records[:, OFFSET], since < FOREVER
        told = offset != UNTOLD
        best = records[:, BRANCHES::2].max(axis=1)
        patience = self._patience()
        for branch, proven, cap in self._by_branch(records):
            port, own = branch.port, events[PORT] == branch.port
            watermark, wall = self._of_port(port, records)
            lag = records[:, LAG] + disorder_allowed(self._limits, ports.clocks[port])
            if branch.delivered and self._waits_always:
                lag = lag + branch.delivered * ~told
            reach = np.maximum(np.maximum(proven, self._promise(port, records)), watermark - lag)
            if edges is not None:
                reach = np.maximum(reach, np.maximum(watermark, edges[port] - branch.lateness))
            # An event that has waited long enough has nothing of its device left to wait for.
            ripe_at = np.where(dated & (offset > -NEVER), since + (patience + branch.lateness), FOREVER)
            by_wall = np.maximum(time + 1 - offset, BEGINNING if self._timekeeping.one_stream else ripe_at)
            by_wall = np.where(time <= best, np.minimum(by_wall, ripe_at), by_wall)
            settled = self._settles_ties(port, events)
            prompt = (
                settled | (own & dated & told) if branch.keeps_ties and not self._orders_ties else settled
            )
            capped = cap + settled <= time
            waits = capped | ((reach + prompt <= time) & (wall < by_wall))
            yield Wait(
                port,
                waits,
                np.where(capped, FOREVER, time + lag + ~prompt),
                np.where(capped, FOREVER, by_wall),
            )
        for port in self._tables:
            ahead = self._of_table(port, records) - ports.watermarks[port]
            needed = time - ahead + ~self._settles_ties(port, events)
            yield Wait(port, ports.watermarks[port] < needed, needed, np.full(len(time), FOREVER))

    def _presumed(self, records: Longs) -> Iterator[tuple[int, Longs, Longs, Longs]]:
        """For each branch: its port, the devices' times, and their distances to its watermark and clock."""
        for branch, proven, cap in self._by_branch(records):
            port, clocks = branch.port, self._ports.clocks[branch.port]
            watermark, wall = self._of_port(port, records)
            lag = records[:, LAG] + (disorder_allowed(self._limits, clocks) + branch.delivered)
            offset = records[:, OFFSET] - branch.delivered
            by_fleet, by_wall = watermark - lag, wall + offset
            if clocks.live:
                # The server's clock decides. A device of a stream in order also waits for the stream.
                runs = records[:, OFFSET] > -NEVER
                is_held = runs & (lag < NEVER) & (by_fleet < by_wall)
                by_wall = np.where(is_held, by_fleet, by_wall)
                by_fleet = np.where(runs, BEGINNING, by_fleet)
                lag, offset = np.where(runs & ~is_held, NEVER, lag), np.where(is_held, -NEVER, offset)
            time = np.maximum(np.maximum(by_fleet, by_wall), proven)
            yield port, np.minimum(np.maximum(time, self._promise(port, records)), cap), lag, offset
        for port in self._tables:
            time = self._of_table(port, records)
            yield port, time, self._ports.watermarks[port] - time, np.full(len(records), -NEVER)

    def _by_branch(self, records: Longs) -> Iterator[tuple[Any, Longs, Longs]]:
        for number, branch in enumerate(self._branches):
            yield branch, records[:, BRANCHES + 2 * number], records[:, BRANCHES + 2 * number + 1]

    def _of_port(self, port: int, records: Longs) -> tuple[Any, Any]:
        if not self._limits.homes:
            return self._ports.watermarks[port], self._ports.clocks[port].wall
        watermarks, walls = self._ports.by_home(port)
        return watermarks[records[:, HOME]], walls[records[:, HOME]]

    def _promise(self, port: int, records: Longs) -> Any:
        if self._ports.is_certain(port):
            return self._of_port(port, records)[0]
        return self._ports.clocks[port].promise

    def _of_table(self, port: int, records: Longs) -> Longs:
        """A clock that is fast cannot make a table's future rows come sooner."""
        watermark = self._ports.watermarks[port]
        if watermark in (BEGINNING, FOREVER) or not self._ports.common_clocks().live:
            return np.full(len(records), watermark)
        return np.asarray(watermark + np.maximum(records[:, OFFSET], 0))

    def _settles_ties(self, port: int, events: Longs) -> NDArray[np.bool_]:
        """Whether no event that is still to come by this port goes before one of the same time."""
        if self._orders_ties:
            return np.zeros(events.shape[1], np.bool_)
        if port in self._ports.ended:
            return np.ones(events.shape[1], np.bool_)
        return np.asarray(events[PORT] <= port if self._ties_in_order[port] else events[PORT] < port)

    def _patience(self) -> int:
        clocks, bound = self._ports.common_clocks(), self._limits.latency
        return min(clocks.wait, bound // 2) if clocks.live and bound is not None else clocks.wait

    @staticmethod
    def _least(times: Sequence[Longs]) -> Longs:
        return times[0] if len(times) == 1 else np.asarray(np.minimum.reduce(times))
