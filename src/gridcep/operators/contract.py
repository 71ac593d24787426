"""The one contract that all operators share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gridcep.model.errors import DataError
from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.operators.owners import Owners

if TYPE_CHECKING:
    from gridcep.matcher.observer import Observer


class Outlook(NamedTuple):
    """For each of some devices, three times. FOREVER stands for none."""

    # The earliest at which the passing of time may give a result.
    due: NDArray[np.int64]
    # The earliest at which `advance_devices` has any work, be it only to free state. Never after `due`.
    expiry: NDArray[np.int64]
    # The earliest that an undecided result can bear, where that may lie before the device's last event.
    floor: NDArray[np.int64]


@dataclass(frozen=True)
class KeyFault:
    """A key that an operator has set aside."""

    # By column, the value as text.
    key: dict[str, str | None]
    cause: str


class Crew(Protocol):
    """Threads that a driver lends to operators."""

    size: int

    def run(self, tasks: Sequence[Callable[[], None]]) -> None:
        """Returns once all are done. Raises the error of the first that failed."""


class Operator(ABC):
    """Turns one stream of batches into another.

    - A watermark w promises that no later event has a time below w. Events at w may still come.
    - If the stage needs order, batches arrive sorted by time, with several inputs merged and told apart by
      PORT. An event at t then proves that time has reached t, whether or not a watermark said so.
    - Limits are half-open: a deadline d falls due once time reaches d, before an event at d is looked at.
    - Results have the stage's schema and may leave in any order, but never below an earlier `watermark()`.
    - The results, with their TIME and SEQ, do not depend on how the input is cut or when watermarks come.

    After `keep_time_by_device`, all this holds for each device by itself. Batches are then sorted only within
    a device, and an event proves the time of its own key alone. `advance_devices` and `outlook` stand in for
    `advance`, `deadline` and `watermark`, and the unit sets `now` to the fleet's time, which moves nothing.
    """

    # Of its saved state; the first release's was 1. When it rises, compat/ must bring the earlier one up.
    version: ClassVar[int] = 2
    # The input columns that `key0`, `key1` and so on hold in its saved tables.
    key_names: Sequence[str] = ()

    def __init__(self) -> None:
        # The input's watermark. `advance` keeps it, and a snapshot must hold it.
        self.now = BEGINNING
        self.owners: Owners | None = None
        self.observer: Observer | None = None
        # Whether a call may stop after a few milliseconds of work, and leave the operator `behind`.
        self.sliced = False
        # Whether it may be asked to shed, so that it pays to learn what events are worth.
        self.lossy = False
        # The keys that lost something in the last `shed`. None stands for any.
        self.shed_keys: Batch | None = None

    @abstractmethod
    def push(self, batch: Batch) -> list[Batch]:
        """Takes a batch that is not empty, and gives the results that it settles."""

    def push_some(self, batch: Batch) -> tuple[list[Batch], int]:
        """As `push`, but may stop once it has many results. Also says how many events it took."""
        return self.push(batch), batch.num_rows

    def advance(self, watermark: int) -> list[Batch]:
        """Moves time on, never back, and gives the results that this settles."""
        self.now = watermark
        return []

    @property
    def behind(self) -> bool:
        """Whether work is left that is due. `advance` or `advance_devices` goes on with it."""
        return False

    def finish(self) -> list[Batch]:
        """Ends the input: flushes windows and undecided matches. Time stops, so no deadline falls due."""
        return []

    def watermark(self) -> int:
        """The output's watermark: behind the input's while an earlier result is undecided. Must be cheap."""
        return self.now

    def deadline(self) -> int | None:
        """The earliest watermark at which `advance` may have work to do."""
        return None

    def keep_time_by_device(self, owners: Owners) -> None:
        """Called on a new operator, before `restore`. It must tell `owners` of each slot that has a timer."""
        self.owners = owners

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        """Moves each of these distinct devices to its time. One may lie before an earlier call's."""
        return []

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        never = np.full(len(devices), FOREVER)
        return Outlook(never, never, never)

    def isolate_keys(self) -> None:  # noqa: B027
        """From now on a key that fails is set aside, and raises nothing. Called before `restore`."""

    def key_faults(self) -> list[KeyFault]:
        """The keys that are set aside, oldest first. Must be cheap while there are none."""
        return []

    def readmit_keys(self) -> None:  # noqa: B027
        """The keys that were set aside start afresh."""

    def held(self) -> int:
        """The state's size in events; a partial match, a timer or a group counts as one. Must be cheap."""
        return 0

    def shed(self, count: int) -> int:
        """Frees about `count` of `held`, the least promising and then the oldest first; says how many."""
        return 0

    @property
    def rated_by(self) -> Collection[str] | None:
        """The input columns that `usefulness` reads, or None if it knows nothing."""
        return None

    def usefulness(self, batch: Batch) -> NDArray[np.float64]:
        """For each event, from 0 to 1, the matches that it is worth. They may bear on each other."""
        return np.full(batch.num_rows, 0.5)

    def progress(self) -> list[tuple[str, int]]:
        """How many events or attempts reached each step, to explain a run without results."""
        return []

    def observe(self, observer: "Observer") -> None:
        """From now on it reports what becomes of attempts. Called on a new operator; no result changes."""
        self.observer = observer

    def report_open(self) -> None:  # noqa: B027
        """Tells the observer, if there is one, how the attempts stand that are still open."""

    def status(self) -> dict[str, Any]:
        """What it adds to its unit's status, ready for JSON."""
        return {}

    def snapshot(self) -> State:
        """Must be cheap. It may be a view of the operator: encode it before the next call.

        All that belongs to a key goes under "tables", as rows with the columns of `state/tables.py`. They
        come back in any order and any batches. Numbers under "counts" are added up when replicas merge,
        and "results" are batches that have yet to leave. Of any other entry, a merge keeps the greatest.
        """
        return {"version": self.version, "now": self.now, "tables": {}, "counts": {}}

    def restore(self, state: State) -> None:
        """Called on a new operator of the same stage. It reads each table once, batch by batch."""
        if state["version"] != self.version:
            raise DataError(
                f"An operator's saved state is from another version: {state['version']}, not {self.version}."
            )
        self.now = state["now"]


class Multiplier(Operator):
    """An operator whose results for one batch may be more than memory holds."""

    @abstractmethod
    def push_some(self, batch: Batch) -> tuple[list[Batch], int]: ...

    def push(self, batch: Batch) -> list[Batch]:
        results, taken = self.push_some(batch)
        while taken < batch.num_rows:
            more, count = self.push_some(batch.slice(taken))
            results += more
            taken += count
        return results
