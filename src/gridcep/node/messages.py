"""What travels on a channel: batches of events, and the marks between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from gridcep.model.events import Batch
from gridcep.node.clocks import Clocks


@dataclass(frozen=True, slots=True)
class Watermark:
    """No later event has an earlier time. It never overtakes an event that was sent before it.

    In a live run it is the fleet's time, which the events of single devices may lie behind.
    """

    time: int


@dataclass(frozen=True, slots=True)
class End:
    """The sender has nothing more. With a `failure` its results are incomplete, so the receiver stops too."""

    failure: str | None = None


@dataclass(frozen=True, slots=True)
class Loss:
    """Events of this span of time were shed. It overtakes everything, to arrive before what it affects."""

    earliest: int
    latest: int
    # False while events are merely missing; true once a result in the span may be wrong.
    falsifies: bool = False
    # Values of some of the sender's columns. What has none of these rows' values is not affected.
    keys: Batch | None = field(default=None, compare=False)


Mark: TypeAlias = Watermark | Clocks | End
Message: TypeAlias = Batch | Mark | Loss


class Channel(Protocol):
    """The sending end of a FIFO connection. Only events need room."""

    @property
    def lossy(self) -> bool:
        """Whether the receiver would rather shed events than keep the sender waiting."""

    def room(self) -> int:
        """How many events may be sent now."""

    def send(self, message: Message) -> None: ...


_READERS: dict[str, Callable[..., Message]] = {
    "watermark": Watermark,
    "clocks": Clocks.from_state,
    "loss": Loss,
    "end": End,
}


def to_state(message: Message) -> list[Any]:
    """In a form that `model.state` can encode."""
    match message:
        case Watermark(time):
            return ["watermark", time]
        case Loss(earliest, latest, falsifies):
            return ["loss", earliest, latest, falsifies]
        case End(failure):
            return ["end"] if failure is None else ["end", failure]
        case Clocks():
            return ["clocks", message.to_state()]
    return ["events", message]


def from_state(state: list[Any]) -> Message:
    kind, *values = state
    return values[0] if kind == "events" else _READERS[kind](*values)
