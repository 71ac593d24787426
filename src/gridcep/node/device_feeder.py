"""Feeds a rule that is keyed by device in a live run: each device in its own order, and by its own time.

- An event waits only until its device's time has reached it on every branch.
- Time without events fires a deadline only if that gives a result. State that would merely expire waits
  for the device's next event, for at most HORIZON, and while there is room.
- An event is late if it lies before one of its device that the operator has had, or a deadline that it met.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import grown
from gridcep.model.events import Batch, concat, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, DAY, FOREVER
from gridcep.node import clocks as told
from gridcep.node import sweeps as buffered
from gridcep.node.clocks import IN_STEP, DeviceTimes
from gridcep.node.device_buffer import DeviceBuffer
from gridcep.node.device_clocks import Alarms, DeviceClocks, Longs
from gridcep.node.device_table import (
    BRANCHES,
    DEADLINE,
    HEARD,
    HOLD,
    HOME,
    LAG,
    OFFSET,
    SETTLED,
    DeviceTable,
    Slots,
)
from gridcep.node.feeding import MOST_STEPS_PER_RELEASE, Feeder, Output
from gridcep.node.fleet_feeder import TIE, disorder_allowed
from gridcep.node.lateness import DELIVERED, LATENESS, PROMISED, Late
from gridcep.node.limits import Limits
from gridcep.node.messages import Loss
from gridcep.node.ports import ANYWHERE, News, Ports
from gridcep.operators.contract import Operator
from gridcep.operators.ordering import tag
from gridcep.operators.owners import Owners
from gridcep.operators.silence import SilenceOperator
from gridcep.operators.window import WindowOperator
from gridcep.plan.devices import PASSED_ON
from gridcep.plan.stage import Stage
from gridcep.state.tracking import PART_SLOTS

HORIZON = DAY
# Past this many devices, those that have nothing open are forgotten, the longest quiet first.
MOST_DEVICES = 130_000
# A device meets this many deadlines one by one, so that what it has settled is known exactly.
_EXACT_ROUNDS = 3
# Of the devices that fall due together or have been restored, a step looks at this many.
_DEVICES_PER_STEP = 8192


class DeviceFeeder(Feeder):
    def __init__(
        self, stage: Stage, limits: Limits, operator: Operator, ports: Ports, ties_in_order: Sequence[bool]
    ) -> None:
        super().__init__(stage, limits, operator, ports)
        timekeeping, count = self._timekeeping, len(stage.inputs)
        types = [stage.input_schema.field(name).type for name in timekeeping.device]
        self._table = DeviceTable(types, len(timekeeping.branches))
        self._buffer = DeviceBuffer(stage)
        self._clocks = DeviceClocks(stage, limits, ports, ties_in_order)
        self._ties_in_order = ties_in_order
        self._owners = Owners(self._identify)
        operator.keep_time_by_device(self._owners)
        self._takes_stragglers = isinstance(operator, WindowOperator) and operator.takes_stragglers
        self._roster = operator if isinstance(operator, SilenceOperator) and timekeeping.clockless else None
        self._distrusts = (
            told.UNLIKELY
            if stage.reports_absence
            else told.SUSPECT
            if stage.waits_always
            else told.IMPOSSIBLE
        )
        self._hold_slack = max(timekeeping.delivered) * stage.waits_sometimes
        # The devices that the next step must look at.
        self._touched: list[Longs | Slots] = []
        # Those that are due or have been restored, and wait for their step. Their holds stand meanwhile.
        self._unchecked: Longs | Slots = np.zeros(0, np.int32)
        self._event_alarms, self._deadline_alarms = Alarms(count), Alarms(count)
        # For each port: its last promise, and the time of its latest event.
        self._promises, self._edges = [BEGINNING] * count, [BEGINNING] * count
        self._ended = 0
        self._promised = BEGINNING
        # For each device, its place among those that are being released, and otherwise -1.
        self._places: Slots = np.zeros(0, np.int32)
        self._first_time = FOREVER
        self._has_shed = False
        # What an operator that kept one time for all had settled, before it kept time by device.
        self._settled_for_all = BEGINNING
        self._least_hold = FOREVER
        self._most_devices = MOST_DEVICES
        self._pushing: tuple[Batch, Slots] | None = None

    @property
    def buffers(self) -> bool:
        return True

    @property
    def rows(self) -> int:
        return self._buffer.rows

    def status(self) -> dict[str, Any]:
        return {
            "devices": len(self._table),
            "follows_fleet": self._table.follows_fleet,
            "timekeeping_bytes": self._table.nbytes + self._owners.nbytes,
        }

    def add(self, port: int, batch: Batch, home: int) -> None:
        devices, moments = self._identify(batch), times(batch)
        records = self._table.records
        if port not in self._timekeeping.clockless:
            # A promise binds a stream's own events, and not the results that an earlier stage holds back.
            is_raw = all(b.key != PASSED_ON for b in self._timekeeping.branches if b.port == port)
            floor = max(self._settled_for_all, self._ports.clocks[port].promise if is_raw else BEGINNING)
            if (late := moments < np.maximum(records[devices, SETTLED], floor)).any():
                self._note_late(port, batch.filter(pa.array(late)), devices[late])
                batch, devices = batch.filter(pa.array(~late)), devices[~late]
            self._first_time = min(self._first_time, int(moments.min()))
            if self._limits.sorted_input:
                records[devices, HOME] = home
        if batch.num_rows:
            records[devices, HEARD] = self._ports.clocks[port].serial + 1
            self._table.tracker.touch(devices)
            self._buffer.add(tag(self._stage, port, batch), devices, port)
            self._touched.append(devices)
            if self._ties_in_order[port] and self._limits.memory is not None:
                self._edges[port] = max(self._edges[port], int(moments.max()))

    def follow(self, most: int, output: Output) -> None:
        # One more step follows the last of the unchecked devices, to look at the alarms again.
        self.behind = bool(len(self._unchecked))
        self.operator.now = max(self.operator.now, min(self._ports.watermarks))
        if self._roster is not None:
            clocks = self._ports.common_clocks()
            if (start := self._first_time if clocks.serial == BEGINNING else clocks.start) < FOREVER:
                self._roster.begin(start, clocks.replay)
        if self._has_shed or self.operator.behind:
            # Shedding may have settled results, and a slice may have left some.
            self._has_shed = False
            output.results += self.operator.advance_devices(np.empty(0, np.int32), np.empty(0, np.int64))
        for news in self._ports.take_news():
            self._hear(news, output)
        self._notice_time()
        if len(self._unchecked) and not self.operator.behind:
            self._touched.append(self._unchecked[:_DEVICES_PER_STEP])
            self._unchecked = self._unchecked[_DEVICES_PER_STEP:]
        if self._touched:
            devices = self._table.distinct(np.concatenate(self._touched))
            self._touched = []
            waiting = self._release(devices, most, output)
            self._meet_deadlines(devices, waiting, output)
            if self.operator.behind:
                self._touched.append(devices)
        self.behind |= self.operator.behind or bool(len(self._unchecked))
        if self._roster is not None and not self.behind:
            output.results += self._roster.advance_unheard(self._fleet_time())
        output.has_clocks = bool(output.results)
        if len(self._table) > self._most_devices and not (len(self._unchecked) or self.operator.behind):
            self._forget_quiet_devices()

    def flush(self, output: Output) -> None:
        """The last step has let through all that the inputs' last times allow."""
        streams = (
            w for port, w in enumerate(self._ports.watermarks) if port not in self._timekeeping.clockless
        )
        positions, records = self._buffer.waiting(), self._buffer.records
        of_stream = ~np.isin(records[buffered.PORT, positions], list(self._timekeeping.clockless))
        last = max(*streams, int(records[buffered.TIME, positions].max(where=of_stream, initial=BEGINNING)))
        self._push(positions[records[buffered.TIME, positions] <= last], FOREVER, output)
        if not self.behind:
            self._buffer.remove(self._buffer.waiting())

    def watermark(self) -> int:
        """The fleet's time, held back by the undecided results of devices that are in step with it."""
        stage, now = self._stage, self.operator.now
        if stage.answers_at_end:
            return self.operator.watermark()
        now = max(BEGINNING, now - stage.result_lag)
        if self._roster is not None and (unheard := self._roster.unheard_deadline()) is not None:
            now = min(now, unheard + self._hold_slack)
        if now <= self._least_hold + self._hold_slack or not self._timekeeping.leads_to_order:
            return now
        records, clocks = self._table.records, self._ports.common_clocks()
        holds, reach = records[:, HOLD], 2 * IN_STEP + clocks.wait
        self._least_hold = int(holds.min(initial=FOREVER))
        in_step = (records[:, LAG] <= reach) | (records[:, OFFSET] >= now - clocks.serial - reach)
        return min(now, int(holds.min(where=in_step, initial=FOREVER)) + self._hold_slack)

    def clocks(self) -> told.Clocks:
        """A promise must not overtake the results that are still to be worked out."""
        clocks = super().clocks()
        if not self.behind:
            self._promised = clocks.promise
        return clocks._replace(promise=self._promised)

    def shed_state(self, count: int) -> tuple[int, Loss]:
        records, now = self._table.records, self.operator.now
        is_behind = (records[:, DEADLINE] < FOREVER) & (records[:, LAG] > IN_STEP)
        first = np.minimum(records[:, HOLD], np.where(is_behind, records[:, SETTLED], now))
        self._has_shed = True
        freed = self.operator.shed(count)
        self.behind |= self.operator.behind
        span = int(first.min(initial=now)), int(records[:, SETTLED].max(initial=now))
        return freed, Loss(*span, keys=self.operator.shed_keys)

    def deadline(self) -> int | None:
        due = min(*self._event_alarms.by_watermark, *self._deadline_alarms.by_watermark)
        if self._roster is not None and (unheard := self._roster.unheard_deadline()) is not None:
            due = min(due, unheard + self._fleet_delay())
        return None if due == FOREVER else due

    def device_times(self, rows: Batch) -> Longs:
        """For each of the operator's rows, how far the time of its device has come."""
        devices = self._identify(rows)
        records = self._table.records[devices]
        presumed = np.minimum(self._clocks.presumed(records), records[:, DEADLINE] - 1)
        return np.maximum(presumed, records[:, SETTLED])

    def deadline_after(self, time: int) -> int | None:
        deadlines = self._table.records[:, DEADLINE]
        due = int(deadlines.min(where=deadlines > time, initial=FOREVER))
        return None if due == FOREVER else due

    def wakeup(self) -> int | None:
        due = min(*self._event_alarms.by_wall, *self._deadline_alarms.by_wall)
        return None if due == FOREVER else due

    def shed(self, count: int) -> Batch | None:
        positions = self._buffer.waiting()
        if not len(positions):
            return None
        records = self._buffer.records
        fullest = positions[
            records[buffered.PORT, positions] == np.bincount(records[buffered.PORT, positions]).argmax()
        ]
        oldest = fullest[np.argsort(records[buffered.TIME, fullest], kind="stable")[:count]]
        lost = self._buffer.events(oldest)
        self._touched.append(records[buffered.DEVICE, oldest])
        self._buffer.remove(oldest)
        return lost

    def snapshot(self) -> State:
        positions, records = self._buffer.waiting(), self._buffer.records
        by_port = [positions[records[buffered.PORT, positions] == port] for port in range(len(self._edges))]
        events = (
            [self._buffer.events(own).select(source.schema.names)] if len(own) else []
            for own, source in zip(by_port, self._stage.inputs, strict=True)
        )
        own = {
            "since": [records[buffered.SINCE, each] for each in by_port],
            "first": self._first_time,
            "most": self._most_devices,
            "settled": self._settled_for_all,
        }
        return {"reorder": {"ports": list(events)}, "devices": self._table.snapshot() | own}

    def restore(self, state: State) -> None:
        own = state.get("devices")
        if own is not None and own["types"] != list(map(str, self._table.types)):
            own = None
        if own is not None:
            self._table.restore(own)
            self._first_time, self._most_devices = own["first"], own.get("most", MOST_DEVICES)
        super().restore(state)
        self._settled_for_all = self.operator.now - TIE if own is None else own["settled"]
        for port, batches in enumerate(state["reorder"]["ports"]):
            for batch in batches:
                self._buffer.add(tag(self._stage, port, batch), self._identify(batch), port)
        self._unchecked = self._table.keys.live()
        if own is None:
            # Until the first steps have found their holds, the watermark must promise nothing.
            self._table.records[self._unchecked, HOLD] = BEGINNING
        else:
            self._buffer.records[buffered.SINCE] = np.concatenate(own["since"])
        self._promises, self._ended = (
            [clocks.promise for clocks in self._ports.clocks],
            len(self._ports.ended),
        )
        self._least_hold = BEGINNING
        self.behind = bool(len(self._table))

    def _identify(self, rows: Batch) -> Slots:
        if self._pushing is not None and rows is self._pushing[0]:
            return self._pushing[1]
        return self._table.enter([rows.column(name) for name in self._timekeeping.device])

    def _hear(self, news: News, output: Output) -> None:
        timekeeping, times = self._timekeeping, news.times
        if (number := timekeeping.branch_of(news.port, times.branch, times.key)) is None:
            return
        places = timekeeping.branches[number].places
        # Clocks that were on their way when the rules changed may be of other columns.
        if (
            len(places) != len(times.devices)
            or [times.devices[at].type for at in places] != self._table.types
        ):
            return
        columns, values = [times.devices[at] for at in places], times.values
        # With one branch, a device that has brought no event here needs no record.
        devices = (
            self._table.enter(columns) if len(timekeeping.branches) > 1 else self._table.keys.find(columns)
        )
        if times.broadcast and self._limits.is_copy:
            self._timekeeping = timekeeping = timekeeping.passing_nothing_on()
        if PASSED_ON in timekeeping.passes_on and len(unknown := np.flatnonzero(devices < 0)):
            output.devices.append(DeviceTimes(PASSED_ON, columns, values).take(unknown))
        heeded = (devices >= 0) & (values[:, told.DOUBT] < self._distrusts)
        devices, values, records = devices[heeded], values[heeded], self._table.records
        if not len(devices):
            return
        self._table.tell(devices, values[:, told.LAG], values[:, told.OFFSET])
        records[devices, HEARD], records[devices, HOME] = news.serial, news.home
        self._table.prove(devices, number, values[:, told.PROVEN])
        records[devices, BRANCHES + 2 * number + 1] = values[:, told.CAP]
        self._touched.append(devices)
        if self._buffer.rows and (values[:, told.OFFSET] == told.UNTOLD).any():
            self._buffer.clear_alarms()
        if news.home != ANYWHERE and self._buffer.rows:
            self._buffer.stamp(news.port, news.serial, devices)

    def _notice_time(self) -> None:
        """Finds the devices for which the marks may have changed something."""
        ports, buffer, records = self._ports, self._buffer, self._table.records
        for port in ports.take_told():
            if buffer.rows:
                self._touched.append(buffer.stamp(port, ports.clocks[port].serial))
        watermarks, walls = self._clocks.furthest()
        promises = [clocks.promise for clocks in ports.clocks]
        is_news = promises != self._promises or len(ports.ended) > self._ended
        if is_news or (self._is_short_of_room() and not len(self._unchecked)):
            self._promises, self._ended = promises, len(ports.ended)
            self._event_alarms, self._deadline_alarms = Alarms(len(promises)), Alarms(len(promises))
            self._check_later(records[:, DEADLINE] < FOREVER)
            self._touched.append(buffer.records[buffered.DEVICE, buffer.waiting()])
            buffer.clear_alarms()
            return
        if self._event_alarms.are_due(watermarks, walls):
            due, least = buffer.ring(watermarks, walls)
            self._touched.append(due)
            self._event_alarms.reset(least)
        if self._deadline_alarms.are_due(watermarks, walls) and not len(self._unchecked):
            self._deadline_alarms = Alarms(len(promises))
            self._check_later(records[:, DEADLINE] <= self._clocks.presumed(records))
            for wait in self._clocks.deadline_waits(records, records[:, DEADLINE]):
                self._deadline_alarms.set(wait)

    def _check_later(self, chosen: NDArray[np.bool_]) -> None:
        chosen[self._unchecked] = True
        self._unchecked = np.flatnonzero(chosen)
        if len(self._unchecked) > _DEVICES_PER_STEP:
            self._unchecked = self._unchecked[
                np.argsort(self._table.records[self._unchecked, DEADLINE], kind="stable")
            ]

    def _buffered(self) -> list[Batch]:
        return [self._buffer.events(self._buffer.waiting())] if self._buffer.rows else []

    def _is_certain(self) -> bool:
        return all(map(self._ports.is_certain, range(len(self._edges))))

    def _is_short_of_room(self) -> bool:
        limit = self._limits.memory
        return limit is not None and 4 * (self.operator.held() + self._buffer.rows) >= limit

    def _release(self, devices: Slots, most: int, output: Output) -> Longs:
        """Pushes what these devices' times allow. Gives the time of each one's first event that is left."""
        buffer = self._buffer
        if not buffer.rows:
            return np.full(len(devices), FOREVER)
        records = self._table.records
        places = self._places = grown(self._places, len(records), -1)
        places[devices] = np.arange(len(devices))
        # A key that follows the fleet may have many events waiting, and no news changes their alarms.
        positions = buffer.to_judge(
            places, (records[devices, OFFSET] != told.UNTOLD) | bool(self._limits.homes)
        )
        free, waiting = buffer.let_through(places, len(devices), self._judge(positions))
        if (left := self._push(free, most, output)).size:
            np.minimum.at(waiting, places[left[buffered.DEVICE]], left[buffered.TIME])
        places[devices] = -1
        return waiting

    def _judge(self, positions: Longs) -> Longs:
        """Gives those that are free to leave, and sets the alarms of the others."""
        if not len(positions):
            return positions
        events = self._buffer.records.take(positions, axis=1)
        edges = self._edges if self._is_short_of_room() else None
        records = self._table.records.take(events[buffered.DEVICE], axis=0)
        waits = list(self._clocks.event_waits(events, records, edges))
        held = np.logical_or.reduce([wait.waits for wait in waits])
        if self._limits.lead is None or edges is None:
            # Until the news that follows it has come, an event could be judged by an outdated time.
            is_certain = np.array([self._ports.is_certain(port) for port in range(len(self._edges))])
            held |= (events[buffered.SINCE] == FOREVER) & ~is_certain[events[buffered.PORT]]
        if held.any():
            for wait in self._buffer.set_alarms(positions, held, waits):
                self._event_alarms.set(wait)
        return np.asarray(positions[~held])

    def _push(self, positions: Longs, most: int, output: Output) -> Longs:
        """Gives the records of the events that the operator has not taken yet."""
        if not len(positions):
            return self._buffer.records[:, :0]
        buffer, positions = self._buffer, self._buffer.in_order(positions, self._ties_in_order)
        devices = buffer.records[buffered.DEVICE].take(positions).astype(np.int32)
        count = min(len(positions), max(most, len(positions) // MOST_STEPS_PER_RELEASE))
        batch = buffer.events(positions[:count])
        self._pushing = batch, devices[:count]
        results, count = self.operator.push_some(batch)
        self._pushing = None
        output.results += results
        output.released += count
        if not self._takes_stragglers:
            # Where a device comes twice, its last event is assigned last.
            self._table.records[devices[:count], SETTLED] = times(batch)[:count]
            self._table.tracker.touch(devices[:count])
        left = buffer.records[:, positions[count:]]
        if count < len(positions):
            self.behind = True
            self._touched.append(devices[count:])
        buffer.remove(positions[:count])
        if not buffer.rows:
            self._event_alarms = Alarms(len(self._edges))
        return left

    def _meet_deadlines(self, devices: Slots, waiting: Longs, output: Output) -> None:
        records, operator = self._table.records.take(devices, axis=0), self.operator
        horizon = 0 if self._is_certain() or self._is_short_of_room() else HORIZON
        outlook = operator.outlook(devices)
        if (outlook.expiry < FOREVER).any():
            sure = np.maximum(np.minimum(self._clocks.sure(records), waiting), records[:, SETTLED])
            presumed = np.maximum(np.minimum(self._clocks.presumed(records), waiting), sure)
            expired = np.maximum(sure, presumed - horizon)
            results: list[Batch] = []
            for turn in range(_EXACT_ROUNDS + 1):
                is_due = outlook.due <= presumed
                if not len(moved := np.flatnonzero(is_due | (outlook.expiry <= expired))):
                    break
                to = np.where(is_due, outlook.due if turn < _EXACT_ROUNDS else presumed, expired)[moved]
                results += operator.advance_devices(devices[moved], to)
                settled = np.where(to <= sure[moved], to, to - TIE) if not self._takes_stragglers else to
                records[moved, SETTLED] = np.maximum(records[moved, SETTLED], settled)
                outlook = operator.outlook(devices)
                if operator.behind:
                    break
            output.results += self._in_order(results)
        deadlines = np.minimum(outlook.due, np.minimum(outlook.expiry, FOREVER - horizon) + horizon)
        earliest_result = np.minimum(outlook.due, waiting)
        records[:, DEADLINE] = deadlines
        records[:, HOLD] = np.minimum(earliest_result - (earliest_result < FOREVER), outlook.floor)
        if self._table.tracker.is_on:
            before = self._table.records.take(devices, axis=0)
            self._table.tracker.touch(devices[(records != before).any(axis=1)])
        self._table.records[devices] = records
        self._least_hold = min(self._least_hold, int(records[:, HOLD].min(initial=FOREVER)))
        if (deadlines < FOREVER).any():
            for wait in self._clocks.deadline_waits(records, deadlines):
                self._deadline_alarms.set(wait)
        if PASSED_ON in self._timekeeping.passes_on and len(devices):
            output.devices.append(self._news_of(devices, records))

    def _in_order(self, results: list[Batch]) -> list[Batch]:
        """As they would leave if all devices kept one time. The rows of a match stay together."""
        if not results or self._stage.backdates:
            return results
        batch = concat(results)
        moments = times(batch)
        return [
            batch.take(np.argsort(moments, kind="stable")) if (moments[1:] < moments[:-1]).any() else batch
        ]

    def _news_of(self, devices: Slots, records: Longs) -> DeviceTimes:
        values = np.zeros((len(devices), told.WIDTH), np.int64)
        values[:, told.PROVEN] = np.maximum(self._clocks.sure(records), records[:, SETTLED])
        values[:, told.LAG], values[:, told.OFFSET] = records[:, LAG], records[:, OFFSET]
        values[:, told.CAP] = np.minimum(records[:, HOLD], records[:, BRANCHES + 1 :: 2].min(axis=1))
        return DeviceTimes(PASSED_ON, self._table.keys.keys(devices), values)

    def _fleet_delay(self) -> int:
        if self._is_certain():
            return 0
        clocks = self._ports.common_clocks()
        disorder = disorder_allowed(self._limits, clocks)
        # In a live fleet any event of the key will do, whatever time it bears.
        return (min(disorder, clocks.wait) if clocks.live else disorder) + max(self._timekeeping.delivered)

    def _fleet_time(self) -> int:
        """For keys that were never heard. Events that wait may be theirs."""
        now = max(
            self.operator.now - self._fleet_delay(),
            min(self.operator.now, self._ports.common_clocks().promise),
        )
        records = self._buffer.records
        undated = (records[buffered.SINCE] == FOREVER) & (records[buffered.DEVICE] >= 0)
        return min(now, int(records[buffered.TIME].min(where=undated, initial=FOREVER)))

    def _forget_quiet_devices(self) -> None:
        """Down to half of the limit. State that is overdue expires, and a device with any other stays."""
        table = self._table
        live = table.keys.live()
        free = np.concatenate(list(map(self._forgettable, np.array_split(live, len(live) // PART_SLOTS + 1))))
        oldest = free[np.argsort(table.records[free, HEARD], kind="stable")][: len(table) - MOST_DEVICES // 2]
        if len(expiring := oldest[self._owners.have_state(oldest)]):
            presumed = self._clocks.presumed(table.records[expiring])
            self._touched.append(expiring)
            self.operator.advance_devices(expiring, presumed)
            table.records[expiring, SETTLED] = presumed
            table.tracker.touch(expiring)
        gone = oldest[~self._owners.have_state(oldest)]
        table.forget(gone, self.operator.now)
        self._touched = [np.setdiff1d(each, gone) for each in self._touched]
        self._most_devices = max(MOST_DEVICES, len(table) + len(table) // 2)

    def _forgettable(self, devices: Slots) -> Slots:
        """Takes a few at a time, since the work needs more memory than their records do."""
        records, outlook = self._table.records.take(devices, axis=0), self.operator.outlook(devices)
        overdue = (outlook.expiry <= self._clocks.presumed(records)) & (outlook.due == FOREVER)
        free = (overdue | ~self._owners.have_state(devices)) & (records[:, HOLD] == FOREVER)
        return np.asarray(devices[free & (records[:, BRANCHES + 1 :: 2] == FOREVER).all(axis=1)])

    def _note_late(self, port: int, late: Batch, devices: Slots) -> None:
        timekeeping, moments, records = self._timekeeping, times(late), self._table.records[devices]
        proven = self._table.furthest(devices)
        behind = np.maximum(np.maximum(self._clocks.presumed(records), proven), records[:, SETTLED]) - moments
        was_quiet = len(timekeeping.branches) == 1 and bool((moments >= proven).all())
        if moments.max() < self._ports.clocks[port].promise:
            setting = PROMISED
        elif was_quiet and self._stage.waits_sometimes:
            setting, behind = DELIVERED, behind + timekeeping.delivered[port]
        else:
            setting, behind = LATENESS, behind + timekeeping.lateness[port]
        self.late.note(Late(self._stage.id, timekeeping.raw[port], late, setting, behind))
