"""The hour that comes twice in autumn, on a live stream: each device's last event tells the two apart."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.fleet.devices import Longs
from gridcep.model.events import Batch, times, visible
from gridcep.model.time import BEGINNING, MINUTE

# A smaller step back is an event that came a little late, not the clocks changing.
_JITTER = 2 * MINUTE


class Folds:
    def __init__(self, hourly: Sequence[str] = ()) -> None:
        # The events that came a whole hour after their device's last, and so will come again.
        self.hourly = set(hourly)

    def second_pass(
        self, events: Batch, again: Longs, devices: Sequence[object], before: Longs, present: int
    ) -> NDArray[np.bool_]:
        """`events` bear the time of the first pass, which `again` later is the second's, unless that is 0."""
        latest: dict[object, int] = {}
        second = np.zeros(events.num_rows, np.bool_)
        texts = [column for column in visible(events).columns if pa.types.is_string(column.type)]
        for row, (time, device) in enumerate(zip(times(events).tolist(), devices, strict=True)):
            last, length = latest.get(device, int(before[row])), int(again[row])
            if length:
                twin = repr((time, [column[row].as_py() for column in texts]))
                if last == BEGINNING:
                    second[row] = time + length // 2 < present < time + 2 * length
                else:
                    second[row] = twin in self.hourly or time + _JITTER < last <= time + length + _JITTER
                if second[row]:
                    self.hourly.discard(twin)
                elif abs(time - length - last) <= _JITTER:
                    self.hourly.add(twin)
            latest[device] = time + length * int(second[row])
        return second
