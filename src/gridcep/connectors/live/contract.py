"""What a live source and a live sink must do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from gridcep.formats.messages import Messages as Messages
from gridcep.model.errors import DataError

# How far a source has been read. The server stores it, and updates it with each delivery's `progress`.
Position: TypeAlias = dict[str | int, Any]

MESSAGES_PER_POLL = 5_000
BYTES_PER_POLL = 2**20


class Outage(DataError):
    """The other side is away or refuses for now; worth another try."""


class Refused(DataError):
    """The other side will never take the one result that was sent, though it may take the next."""


@dataclass(frozen=True)
class Delivery:
    messages: Sequence[Messages] = ()
    progress: Position = field(default_factory=dict)
    # Every partition that the source reads now, and whether it is connected with nothing left unread.
    # Only then may time move on without events.
    caught_up: Mapping[str, bool] = field(default_factory=dict)
    # Messages left out because they were durable already.
    redelivered: int = 0
    # Whether another poll would find more at once.
    more: bool = False
    # How many microseconds ago `caught_up` was last made sure of. Quiet since then does not count yet.
    age: int = 0

    @property
    def is_eventful(self) -> bool:
        """Whether there is anything to journal and acknowledge."""
        return bool(self.messages or self.progress or self.redelivered)


class LiveSource(Protocol):
    """All calls come from one thread, and none may wait for the network."""

    @property
    def connected(self) -> bool:
        """Whether it is subscribed, so that nothing sent from now on is missed."""

    def open(self, position: Position) -> None:
        """Starts after `position`, which the server keeps up to date."""

    def fileno(self) -> int | None:
        """What becomes readable when there is work. Without one, the source is polled every few ms."""

    def poll(self) -> Delivery: ...

    def acknowledge(self) -> None:
        """Everything polled so far is durable."""

    def close(self) -> None: ...


class PolledSource:
    """The defaults of a source that is always there, and needs no acknowledgement."""

    connected = True

    def fileno(self) -> int | None:
        return None

    def acknowledge(self) -> None:
        pass

    def close(self) -> None:
        pass


class Result(NamedTuple):
    # The same each time that this result is sent.
    id: str
    # One JSON object.
    payload: bytes


class LiveSink(Protocol):
    """Called from a thread of its own, so it may wait."""

    @property
    def batch_size(self) -> int:
        """The most results for one `send`."""

    @property
    def columns(self) -> Sequence[str]:
        """Those that it needs the results to have."""

    def send(self, results: Sequence[Result]) -> None:
        """Returns once the other side has them all. After an exception they are sent again."""

    def close(self) -> None: ...


class Backoff:
    """Waits in seconds that double from one failure to the next."""

    FIRST, LONGEST = 0.1, 5.0

    def __init__(self) -> None:
        self.failures = 0

    def next_wait(self) -> float:
        self.failures += 1
        return min(self.FIRST * 2.0 ** min(self.failures - 1, 10), self.LONGEST)

    def reset(self) -> None:
        self.failures = 0
