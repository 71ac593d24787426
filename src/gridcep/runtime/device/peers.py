"""What nodes tell each other beside their channels: their status, and events for the built-in streams."""

import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec

from gridcep.model.errors import DataError
from gridcep.model.time import FOREVER

# In seconds.
_REPEAT, _SOONEST_ANSWER = 2.0, 0.2
_LARGEST_STATUS = 32 * 2**20
_MOST_WAITING_ROWS = 1_000


class Question(msgspec.Struct, tag="question"):
    pass


class Answer(msgspec.Struct, tag="answer"):
    # As deflated JSON.
    status: bytes


class Reports(msgspec.Struct, tag="reports"):
    """Rows of built-in streams, each with a rising serial and its stream's name."""

    rows: list[tuple[Annotated[int, msgspec.Meta(ge=0, le=FOREVER)], str, dict[str, str | float | None]]]
    # The receiver fills these in for its journal.
    origin: str = ""
    time: int = 0


class Seen(msgspec.Struct, tag="seen"):
    serial: int


class Reporter:
    """Repeats rows until the node that reads their stream has them in its journal."""

    def __init__(self) -> None:
        self._serial = 0
        # By node, the last of its rows that this one has taken.
        self.seen: dict[str, int] = {}
        self._owed: set[str] = set()
        self._waiting: dict[str, deque[Any]] = defaultdict(lambda: deque(maxlen=_MOST_WAITING_ROWS))
        self._due: dict[str, float] = {}

    def add(self, node: str, stream: str, rows: Sequence[Mapping[str, Any]], clock: int) -> None:
        for row in rows:
            self._serial = max(self._serial + 1, clock)
            self._waiting[node].append((self._serial, stream, dict(row)))

    def clear(self) -> None:
        """After a recovery, whose rows may have been passed on before."""
        self._waiting.clear()

    def take(self, reports: Reports) -> list[tuple[str, dict[str, Any]]]:
        """The rows that are new."""
        seen = self.seen.get(reports.origin, 0)
        self.seen[reports.origin] = max([seen, *(serial for serial, _, _ in reports.rows)])
        self._owed.add(reports.origin)
        return [(stream, row) for serial, stream, row in reports.rows if serial > seen]

    def receive(self, origin: str, seen: Seen) -> None:
        waiting = self._waiting[origin]
        while waiting and waiting[0][0] <= seen.serial:
            waiting.popleft()
            self._due[origin] = 0

    def messages(self, now: float) -> Iterator[tuple[str, Reports | Seen]]:
        while self._owed:
            yield (node := self._owed.pop()), Seen(self.seen[node])
        for node, waiting in self._waiting.items():
            if waiting and now >= self._due.get(node, 0):
                self._due[node] = now + _REPEAT
                yield node, Reports(list(waiting))


class Survey:
    """Asks the other nodes for their status, but only when somebody wants to see it."""

    def __init__(self, nodes: Sequence[str], own_status: Callable[[], dict[str, Any]]) -> None:
        self._own_status = own_status
        self._latest: dict[str, tuple[dict[str, Any], float] | None] = dict.fromkeys(nodes)
        self._wanted: deque[Future[None]] = deque()
        self._open: list[Future[None]] = []
        # The nodes that have not answered the last question, and those that the open one waits for.
        self._silent: set[str] = set()
        self._awaited: set[str] = set()
        self._askers: set[str] = set()
        self._asked_at = self._answered_at = -_REPEAT

    def request(self) -> Future[None]:
        """From any thread. Done once the nodes that answered last time have done so again."""
        self._wanted.append(future := Future[None]())
        future.set_running_or_notify_cancel()
        return future

    def receive(self, origin: str, message: Question | Answer, now: float) -> None:
        if isinstance(message, Question):
            self._askers.add(origin)
            return
        status = _checked(message.status)
        for node in self._latest.keys() & {origin, *status["covers"]}:
            self._latest[node] = status, now
            self._silent.discard(node)

    def messages(self, now: float) -> Iterator[tuple[str, Question | Answer]]:
        if self._open and (self._awaited.isdisjoint(self._silent) or now - self._asked_at > _REPEAT):
            for future in self._open:
                future.set_result(None)
            self._open = []
        if self._wanted and not self._open and now - self._asked_at >= _SOONEST_ANSWER:
            self._open = [self._wanted.popleft() for _ in range(len(self._wanted))]
            self._awaited, self._silent = self._latest.keys() - self._silent, set(self._latest)
            self._asked_at = now
            yield from ((node, Question()) for node in self._latest)
        if self._askers and now - self._answered_at >= _SOONEST_ANSWER:
            askers, self._askers, self._answered_at = self._askers, set(), now
            answer = Answer(zlib.compress(msgspec.json.encode(self._own_status())))
            yield from ((node, answer) for node in askers)

    def status(self, now: float) -> dict[str, dict[str, Any] | None]:
        return {
            node: None if latest is None else latest[0] | {"age_seconds": round(now - latest[1], 1)}
            for node, latest in self._latest.items()
        }


# What the console computes with. All else in another node's status is only shown.


class _Alarm(TypedDict):
    key: dict[str, str | None]


class _Unit(TypedDict):
    stage: str
    queued: int
    memory: int
    shed: int
    shed_state: int
    shed_results: int
    failure: str | None


class _AlarmUnit(TypedDict):
    raised: int
    latest_raised: list[_Alarm]


class _Results(TypedDict):
    events: int
    overdue: int
    slowest_ms: list[tuple[int, float]]


class _Violation(TypedDict):
    time: int


class _Engine(TypedDict):
    units: dict[str, _Unit]
    sources: dict[str, dict[str, int]]
    streams: dict[str, _Results]
    violations: list[_Violation]
    shed: int


class _Query(TypedDict):
    late: int
    dropped: int
    failed_keys: int
    latest_failed_keys: NotRequired[list[Any]]


class _Counts(TypedDict):
    late: int
    rejected: int
    duplicate: int


class _Quality(TypedDict):
    power_mw: float
    policies: Any


class _Status(TypedDict):
    covers: list[str]
    health: str
    problems: list[str]
    stalled: str | None
    last_minute: dict[str, int]
    clocks: dict[str, dict[str, Any]]
    queries: dict[str, _Query]
    events: dict[str, _Counts]
    engine: _Engine
    supervisor: _Quality | None


def _checked(deflated: bytes) -> dict[str, Any]:
    try:
        status: dict[str, Any] = msgspec.json.decode(
            zlib.decompressobj().decompress(deflated, _LARGEST_STATUS)
        )
        msgspec.convert(status, _Status)
        msgspec.convert(
            [unit for unit in status["engine"]["units"].values() if "raised" in unit], list[_AlarmUnit]
        )
    except (msgspec.MsgspecError, zlib.error, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"A node's status is damaged: {error}") from None
    return status
