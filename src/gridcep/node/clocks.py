"""What a live run tells its units of time, beside the watermark: the server's clock, and each device's.

A device's time is the latest of three: its last event's, the fleet's less its lag, and the server's clock
plus its offset. So a unit needs news of a device only when that device is heard.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.errors import DataError
from gridcep.model.time import BEGINNING, FOREVER, SECOND

# Clocks that differ by no more than this are in step. Rules across devices wait no longer for disorder.
IN_STEP = 5 * SECOND
# A lag, or a negative offset, so large that the device's time never moves by it.
NEVER = 2**60
# As an offset: the key has no clock of its own, so it follows the fleet.
UNTOLD = -NEVER - 1

# The columns of `DeviceTimes.values`. No event of the device is expected before PROVEN. No time of the
# device counts beyond CAP, where a stage on the way still has a result to give.
PROVEN, LAG, OFFSET, CAP, DOUBT = range(5)
WIDTH = 5
# Values of DOUBT: the device has just leapt ahead of the fleet; and its key may have several clocks; or it
# is even far ahead of the server's clock.
UNLIKELY, SUSPECT, IMPOSSIBLE = 1, 2, 3


@dataclass(frozen=True, slots=True)
class DeviceTimes:
    """News of some devices, each once."""

    # The name of what tells them apart, and its columns.
    key: str
    devices: list[pa.Array]
    values: NDArray[np.int64]
    # Which input of the unions on the way it came by.
    branch: int = 0
    # Whether the transport or a PRODUCER says that these are devices, and not just a rule's keys.
    certain: bool = False
    # It went to all units of a stage, although each gets only some of the events.
    broadcast: bool = False
    # The events took several input channels, so it holds only once all have come as far.
    aligned: bool = False

    @property
    def is_sound(self) -> bool:
        values = self.values
        if not (isinstance(values, np.ndarray) and values.dtype == np.int64 and values.shape[1:] == (WIDTH,)):
            return False
        fits = all(isinstance(column, pa.Array) and len(column) == len(values) for column in self.devices)
        distances = values[:, LAG : OFFSET + 1]
        return fits and bool(((distances >= -2 * NEVER) & (distances <= 2 * NEVER)).all())

    def unproven(self) -> "DeviceTimes":
        """Only how far the devices' clocks are off, for where their events may still be on their way."""
        values = self.values.copy()
        values[:, PROVEN] = BEGINNING
        return replace(self, values=values, aligned=False)

    def on_branch(self, branch: int) -> "DeviceTimes":
        return replace(self, branch=branch)

    def take(self, rows: NDArray[np.integer[Any]]) -> "DeviceTimes":
        return replace(self, devices=[column.take(rows) for column in self.devices], values=self.values[rows])


class Clocks(NamedTuple):
    """A mark that follows the events which it tells of, and goes before their watermark."""

    # Rises with each step of the server. It is about the server's clock at that step.
    serial: int = BEGINNING
    # The server's clock, as far as all that was sent by then has been read.
    wall: int = BEGINNING
    # Unlike the watermark, this holds for every device.
    promise: int = BEGINNING
    # How far behind the watermark the events of devices that are in step may come.
    disorder: int = 0
    # How long after its arrival an event is sure that no earlier one of its device is on another way.
    wait: int = 0
    # The fleet sends in real time, so only the server's clock moves a quiet device.
    live: bool = False
    # When the fleet began, and whether all its events came in order and not in real time.
    start: int = FOREVER
    replay: bool = True
    devices: tuple[DeviceTimes, ...] = ()

    @property
    def only_announce(self) -> bool:
        return self.serial == BEGINNING and self.wait > 0

    def to_state(self) -> list[Any]:
        return [*self[:-1], [[getattr(each, f.name) for f in fields(each)] for each in self.devices]]

    @staticmethod
    def from_state(state: Sequence[Any]) -> "Clocks":
        return Clocks._make([*state[:-1], tuple(DeviceTimes(*each) for each in state[-1])])

    @staticmethod
    def from_outside(state: Any) -> "Clocks":
        """As another machine has sent them, which may be anything."""
        try:
            clocks = Clocks.from_state(msgspec.convert(state, _Sent))
        except msgspec.ValidationError as error:
            raise DataError(f"The clocks on a channel are damaged: {error}") from None
        if not all(times.is_sound for times in clocks.devices):
            raise DataError("The devices' times on a channel are damaged.")
        return clocks

    def pieces(self, most_devices: int) -> Iterator["Clocks"]:
        """Only the last moves the server's clock, so that no device is judged before its news."""
        if sum(len(times.values) for times in self.devices) > most_devices:
            for times in self.devices:
                for first in range(0, len(times.values), most_devices):
                    rows = np.arange(first, min(first + most_devices, len(times.values)))
                    yield self._replace(wall=BEGINNING, devices=(times.take(rows),))
            yield self._replace(devices=())
        else:
            yield self


UNHEARD = Clocks()
# Clocks will follow. Until a unit knows that, it takes a watermark to hold for every device.
# It may bring news of devices, but dates no event.
ANNOUNCED = Clocks(wait=1)

_Time = Annotated[int, msgspec.Meta(ge=BEGINNING, le=FOREVER)]
_Span = Annotated[int, msgspec.Meta(ge=0, le=NEVER)]
_Sent = tuple[
    _Time,
    _Time,
    _Time,
    _Span,
    _Span,
    bool,
    _Time,
    bool,
    list[tuple[str, list[Any], Any, _Span, bool, bool, bool]],
]


def slowest(all_clocks: Iterable[Clocks]) -> Clocks:
    """What holds for several ways at once. They must be without devices."""
    first, *others = all_clocks
    if not others:
        return first
    serial, wall, promise, disorder, wait, live, start, replay, _ = zip(first, *others, strict=True)
    return Clocks(
        min(serial), min(wall), min(promise), max(disorder), max(wait), any(live), min(start), all(replay)
    )
