"""A checkpoint that is taken in slices holds the state at its last slice."""

import random

import numpy as np
import pyarrow as pa
import pytest

from gridcep.fleet.devices import Devices
from gridcep.model.state import decode, encode
from gridcep.model.tables import LazyTable
from gridcep.model.time import FOREVER
from gridcep.model.types import BIGINT
from gridcep.state.capture import Capture, attach
from gridcep.state.tracking import Table, Tracker
from tests.state.replicas import Replicas, recorded


class Lists:
    """A list of numbers in each slot, with a row for each number."""

    def __init__(self, capacity):
        self.slots, self.tracker = [[] for _ in range(capacity)], Tracker()

    def put(self, slot, values):
        self.slots += [[] for _ in range(slot + 1 - len(self.slots))]
        self.slots[slot] = values
        self.tracker.touch(np.array([slot]))

    def rows(self, slots):
        pairs = [(slot, value) for slot in slots for value in self.slots[slot]]
        return pa.record_batch(list(zip(*pairs, strict=True)), names=["slot", "value"])

    def snapshot(self):
        def sizes(slots):
            return np.array([len(self.slots[slot]) for slot in slots])

        used, weight = sum(map(bool, self.slots)), sum(map(len, self.slots))
        return {"nested": [Table(self.tracker, lambda: len(self.slots), sizes, self.rows, used, weight)]}


class Disk:
    def __init__(self, slice_rows):
        self.parts, self.written = {}, []
        self.capture = Capture(self.write, slice_rows)

    def write(self, part):
        self.written.append(part.num_rows)
        self.parts[len(self.written)] = part
        return len(self.written)

    def commit(self, done):
        self.parts = {name: self.parts[name] for name in done.parts}
        return attach(decode(encode(done.state)), self.parts.__getitem__)

    def checkpoint(self, snapshot, work=lambda: None):
        while (done := self.capture.step(snapshot)) is None:
            work()
        return self.commit(done)


def rows_of(state):
    return sorted((row["slot"], row["value"]) for batch in state["nested"][0] for row in batch.to_pylist())


def filled(count):
    lists = Lists(count)
    for slot in range(count):
        lists.put(slot, [slot])
    return lists


@pytest.mark.parametrize("seed", range(20))
def test_it_holds_the_state_at_its_end_whatever_changes_meanwhile(seed):
    chance = random.Random(seed)
    lists, disk = Lists(50), Disk(chance.choice([4, 16, 400]))

    def work():
        if chance.random() < 0.02:
            chance.shuffle(lists.slots)
            lists.tracker.reset()
        for _ in range(chance.choice([0, 1, 30])):
            lists.put(chance.randrange(200), [chance.random() for _ in range(chance.choice([0, 1, 1, 3]))])

    for _ in range(15):
        work()
        if chance.random() < 0.1:
            disk = Disk(16)
        if chance.random() < 0.3:
            disk.capture.copy(lists.snapshot)
            work()
            saved = disk.commit(disk.capture.finish(lists.snapshot))
        else:
            saved = disk.checkpoint(lists.snapshot, work)
        assert rows_of(saved) == sorted((slot, v) for slot, values in enumerate(lists.slots) for v in values)


def test_slices_are_bounded_and_only_changes_are_written_again():
    lists, disk = filled(1000), Disk(100)
    totals = [0]
    disk.checkpoint(lists.snapshot, lambda: totals.append(sum(disk.written)))
    assert sum(disk.written) == 1000 and np.diff([*totals, 1000]).max() <= 100
    lists.put(7, [-1])
    lists.put(900, [])
    assert len(rows_of(disk.checkpoint(lists.snapshot))) == 999
    assert sum(disk.written) == 1001


def test_what_is_kept_stays_in_proportion_to_the_state():
    chance, lists, disk = random.Random(0), filled(500), Disk(400)
    for _ in range(100):
        for slot in chance.sample(range(500), 40):
            lists.put(slot, [0])
        disk.checkpoint(lists.snapshot)
        assert len(disk.parts) <= 18 and sum(part.num_rows for part in disk.parts.values()) <= 1250


def test_a_large_batch_is_written_once_and_small_state_has_no_parts():
    disk, large = Disk(100), pa.record_batch({"n": range(200)})
    state = {"rows": [large, large.slice(0, 3)], **filled(5).snapshot()}
    for _ in range(2):
        saved = disk.commit(disk.capture.step(lambda: state))
        assert saved["rows"] == state["rows"] and len(rows_of(saved)) == 5
    assert disk.written == [200]


def contents(value):
    """Tables as their rows, in no order."""
    if isinstance(value, LazyTable):
        return sorted(repr(row) for batch in value for row in batch.to_pylist())
    if isinstance(value, dict):
        return {name: contents(each) for name, each in value.items()}
    return list(map(contents, value)) if isinstance(value, list | tuple) else repr(value)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 5))])
def test_every_operator_tells_of_all_that_it_changes(seed, live):
    plan, messages, expected = recorded(seed)
    chance, rig, disk = random.Random(seed), Replicas(plan, live), Disk(1)

    def tables():
        units = {label: own[0] for label, own in rig.snapshot().items()}
        return {
            label: [u["operator"]["tables"], u.get("devices", {}).get("table")] for label, u in units.items()
        }

    for source, message in messages:
        rig.feed(source, message)
        if chance.random() < 12 / len(messages):
            rig.worker.work()
            done = disk.capture.finish(tables)
            disk.parts = {name: disk.parts[name] for name in done.parts}
            assert contents(attach(done.state, disk.parts.__getitem__)) == contents(tables())
    rig.worker.work()
    assert len(disk.written) > 100 and {name: own for name, own in expected.items() if own} == rig.results


@pytest.mark.parametrize("live", [False, True])
def test_operators_go_on_from_parts_of_several_checkpoints(live):
    plan, messages, expected = recorded(1)
    rig, disk = Replicas(plan, live), Disk(1)
    for number, (source, message) in enumerate(messages, 1):
        rig.feed(source, message)
        if number % (stride := len(messages) // 7) == 0:
            rig.worker.work()
            saved = disk.commit(disk.capture.finish(rig.snapshot))
            if number % (3 * stride) == 0:
                rig.restore(saved)
    rig.worker.work()
    assert {name: own for name, own in expected.items() if own} == rig.results


def test_a_fleets_devices_are_captured_though_nothing_tells_of_their_lags():
    chance, devices, disk = random.Random(0), Devices([BIGINT]), Disk(8)
    turn = 0

    def work():
        nonlocal turn
        slots = devices.enter([pa.array(chance.sample(range(60), 3))])
        devices.receive(slots, np.full(3, turn), turn, turn, 0, FOREVER, wary=False)
        devices.note_senders(slots, [chance.randbytes(1) for _ in slots])
        turn += 3
        # Few values, so that some are changed back between two snapshots.
        for array in (devices.lag, devices.flags):
            array[chance.choices(devices.known(), k=4)] = 4 * chance.randrange(2)

    for _ in range(30):
        work()
        restored = Devices.restore(disk.checkpoint(devices.snapshot, work))
        assert contents(restored.snapshot()["table"]) == contents(devices.snapshot()["table"])
