"""Drives one operator with time by device, as its unit would, and checks the contract on the way."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa

from gridcep.model import state
from gridcep.model.events import TIME
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.operators.owners import Owners


def spelled(rows):
    return Counter(repr(sorted(row.items())) for row in rows)


def rows_of(batches):
    return [row for batch in batches for row in batch.to_pylist()]


class Fleet:
    """A device is a value of the column "key", or what `device_of` makes of it."""

    def __init__(self, make_operator, device_of=lambda key: key):
        self.make_operator, self.device_of = make_operator, device_of
        self.numbers, self.clocks, self.promised, self.results = {}, {}, {}, []
        self.checks_floor = True
        self.start()

    def start(self, saved=None):
        self.operator, self.owners = self.make_operator(), Owners(self.identify)
        self.operator.keep_time_by_device(self.owners)
        if saved is not None:
            self.operator.restore(state.decode(saved))

    def restart(self):
        self.start(state.encode(self.operator.snapshot()))

    def number(self, key):
        return self.numbers.setdefault(self.device_of(key), len(self.numbers))

    def identify(self, batch):
        return np.array([self.number(key) for key in batch.column("key").to_pylist()], np.int32)

    def outlook(self, device):
        return [int(times[0]) for times in self.operator.outlook(np.array([device], np.int32))]

    def collect(self, batches):
        rows = rows_of(batches)
        for row in rows if self.checks_floor else ():
            assert row[TIME] >= self.promised.get(self.number(row["key"]), BEGINNING), "below the floor"
        self.results += rows
        return rows

    def push(self, batch):
        while batch.num_rows:
            results, taken = self.operator.push_some(batch)
            self.collect(results)
            pushed, batch = batch.slice(0, taken), batch.slice(taken)
            self.advance(dict(zip(self.identify(pushed).tolist(), pushed[TIME].to_pylist(), strict=True)))

    def advance(self, times):
        """Calls the operator only for the devices whose expiry has come."""
        before = {device: self.outlook(device) for device in times}
        assert all(expiry <= due for due, expiry, _ in before.values())
        ripe = [device for device, time in times.items() if before[device][1] <= time]
        moments = np.array([times[device] for device in ripe], np.int64)
        for row in self.collect(self.operator.advance_devices(np.array(ripe, np.int32), moments)):
            device = self.number(row["key"])
            assert before[device][0] <= times[device], "a result came before it was due"
        for device, time in times.items():
            _, expiry, floor = self.outlook(device)
            assert expiry > time
            self.clocks[device] = time
            self.promised[device] = max(self.promised.get(device, BEGINNING), min(floor, time))

    def play(self, batch, seed):
        """Takes an ordered batch, with one device after another running far ahead."""
        chance = random.Random(seed)
        times, queues = batch[TIME].to_pylist(), {}
        for row, device in enumerate(self.identify(batch).tolist()):
            queues.setdefault(device, []).append(row)
        order, device = [], None
        stay, left = chance.choice([0, 0.8, 1]), {device: rows[::-1] for device, rows in queues.items()}
        while left:
            if device not in left or chance.random() >= stay:
                device = chance.choice(list(left))
            order.append(left[device].pop())
            if not left[device]:
                del left[device]
        while order:
            size = chance.choice([1, 1, 2, 3, 7, len(order)])
            rows, order = order[:size], order[size:]
            self.operator.now = chance.choice([BEGINNING, FOREVER - 1])
            self.push(batch.take(pa.array(rows)))
            for device, own in queues.items():
                queues[device] = own = [row for row in own if row not in rows]
                if own and device in self.clocks and chance.random() < 0.5:
                    self.advance({device: chance.randint(self.clocks[device], times[own[0]])})
            if chance.random() < 0.3:
                self.restart()

    def end(self, until):
        self.advance(dict.fromkeys(self.numbers.values(), until))
        self.collect(self.operator.finish())
        return self.results
