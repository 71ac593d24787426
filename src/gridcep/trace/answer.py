"""What is asked, and what is answered. Times are text here, since the answer goes out as JSON."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

# Of the findings of one stage, of the results, and of the losses.
MOST_SHOWN = 20


@dataclass(frozen=True)
class Question:
    query: str
    # Each is COLUMN=VALUE, or a value for the query's next key column.
    keys: tuple[str, ...] = ()
    # In ISO 8601; both ends are in the range.
    start: str | None = None
    end: str | None = None


class Outcome(StrEnum):
    FIRED = "fired"
    STOPPED = "stopped"
    OPEN = "open"


@dataclass(frozen=True)
class Check:
    condition: str
    result: bool | None
    values: dict[str, Any]


@dataclass(frozen=True)
class Event:
    time: str
    # The step or variable that took it, or that it was offered to.
    role: str
    taken: bool
    values: dict[str, Any]


@dataclass(frozen=True)
class Progress:
    done: int
    of: int


@dataclass(frozen=True)
class Finding:
    # When it was decided; for what is open, when it began.
    time: int
    outcome: Outcome
    cause: str
    text: str
    events: list[Event] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    reached: Progress | None = None


@dataclass
class Findings:
    """What a tracer says of one stage."""

    found: list[Finding] = field(default_factory=list)
    # Results, attempts or events that a limit left without a finding.
    omitted: int = 0


@dataclass(frozen=True)
class Loss:
    kind: str
    stream: str
    time: str | None
    origin: str
    cause: str
    text: str = ""
