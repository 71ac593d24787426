"""Drives one operator with time by device, as a unit would."""

import numpy as np
import pyarrow as pa

from gridcep.model import state
from gridcep.model.events import TIME
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.operators.build import build_operator
from gridcep.operators.owners import Owners


class DeviceRig:
    """The device is the column `device`. Checks each result against what `outlook` had said."""

    def __init__(self, stage, device):
        self.stage, self.device = stage, device
        self.numbers, self.results = {}, []
        self.start()

    def start(self, saved=None):
        self.operator = build_operator(self.stage)
        self.owners = Owners(lambda rows: self.devices(rows.column(self.device).to_pylist()))
        self.operator.keep_time_by_device(self.owners)
        if saved is not None:
            self.operator.restore(state.decode(state.encode(saved)))

    def devices(self, names):
        return np.array([self.numbers.setdefault(name, len(self.numbers)) for name in names], np.int32)

    def outlook(self, name):
        return tuple(int(times[0]) for times in self.operator.outlook(self.devices([name])))

    def push(self, rows):
        found = rows_of(self.operator.push(pa.RecordBatch.from_pylist(rows, self.stage.input_schema)))
        self.results += found
        return found

    def advance(self, times):
        before = {name: self.outlook(name) for name in times}
        moments = np.array(list(times.values()), np.int64)
        found = rows_of(self.operator.advance_devices(self.devices(times), moments))
        self.results += found
        for name, time in times.items():
            due, expiry, floor = before[name]
            own = [row[TIME] for row in found if row[self.device] == name]
            assert expiry <= due and bool(own) == (due <= time)
            assert min(own, default=FOREVER) >= floor
            assert self.outlook(name)[1] > time
        return found

    def run(self, rows, chance, until, *, shuffled=False):
        """Interleaves the devices of sorted rows. `shuffled` also mixes the rows of each."""
        queues = {}
        for row in chance.sample(rows, len(rows)) if shuffled else rows:
            queues.setdefault(row[self.device], []).append(row)
        names = list(queues)
        while any(queues.values()):
            eager = chance.sample(names, chance.randint(1, len(names)))
            picks = (queues[chance.choice(eager)] for _ in range(chance.choice([1, 2, 5, 30])))
            if batch := [queue.pop(0) for queue in picks if queue]:
                self.operator.now = chance.choice([BEGINNING, until, until + 10**12])
                self.push(batch)
            safe = {name: min([until, *(row[TIME] for row in queues[name])]) for name in eager}
            self.advance({name: time - chance.choice([0, 0, 2, 50]) for name, time in safe.items()})
            if chance.random() < 0.3:
                before = [self.outlook(name) for name in names]
                self.start(self.operator.snapshot())
                assert [self.outlook(name) for name in names] == before
        self.advance(dict.fromkeys(self.numbers, until))
        self.operator.now = until
        self.results += rows_of(self.operator.finish())
        if not self.operator.held():
            assert not self.owners.have_state(self.devices(names)).any()
        return self.results


def rows_of(batches):
    return [row for batch in batches for row in batch.to_pylist()]
