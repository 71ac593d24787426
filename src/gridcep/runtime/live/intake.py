"""From messages to events. Each ends as accepted, rejected, late or a duplicate, and is counted as that."""

import hashlib
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.fleet.identity import Events
from gridcep.formats.decoding import decode, texts
from gridcep.formats.frames import conform
from gridcep.formats.messages import Decoded, Messages
from gridcep.formats.plain import PlainRows
from gridcep.formats.values.events import visible_fields
from gridcep.model.events import PRODUCER, RECEIVED, SEQ, TIME, Batch, Reject, times
from gridcep.model.state import State
from gridcep.model.time import SECOND, format_duration
from gridcep.model.types import TEXT, TIMESTAMP
from gridcep.plan.basic import Source
from gridcep.runtime.live.records import Arrival
from gridcep.runtime.live.watermarks import WatermarkGenerator

REMEMBERED_IDS = 100_000
_RECENT_EVENTS, _RECENT_POLLS, _RECENT_BYTES = 20_000, 64, 4 << 20
_LONGEST_TEXT = 10_000
_LONGEST_ID = 200
_NO_SAMPLE = "the stream is not declared, and this event does not show the columns that the queries read"

SIDE_SCHEMA = pa.schema(
    [("received", TIMESTAMP), *((name, TEXT) for name in ("stream", "kind", "origin", "cause", "text"))]
)


@dataclass
class Counts:
    accepted: int = 0
    rejected: int = 0
    late: int = 0
    duplicate: int = 0

    def add(self, other: "Counts") -> None:
        self.accepted += other.accepted
        self.rejected += other.rejected
        self.late += other.late
        self.duplicate += other.duplicate

    def status(self) -> dict[str, int]:
        counts = asdict(self)
        return {"read": sum(counts.values()), **counts}


@dataclass
class Admission:
    """What became of one arrival."""

    arrival: Arrival
    clock: int
    batches: list[Batch] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    # Rows of SIDE_SCHEMA.
    rejects: list[dict[str, Any]] = field(default_factory=list)
    late: list[dict[str, Any]] = field(default_factory=list)
    # Of the rejected events, those whose time was too far ahead.
    ahead: int = 0
    # The batches as the fleet heard them, and the ids that were new.
    heard: list[Events] = field(default_factory=list)
    ids: list[str | None] = field(default_factory=list)

    def reject(self, origin: str, cause: str, text: bytes) -> None:
        self.counts.rejected += 1
        self.rejects.append(self._side_row("rejected", origin, cause, text))

    def reject_unread(self, cause: str) -> None:
        for messages in self.arrival.messages:
            for index, text in enumerate(texts(messages)):
                self.reject(self.origin(messages, index), cause, text)

    def set_late(self, origin: str, cause: str, text: bytes) -> None:
        self.counts.late += 1
        self.late.append(self._side_row("late", origin, cause, text))

    def origin(self, messages: Messages, index: int) -> str:
        return messages.origin(self.arrival.label, index)

    def decode(self, messages: Messages, time_column: str | None) -> Decoded:
        decoded = decode(messages, time_column)
        for reject in messages.unreadable:
            self.reject(str(reject.place), reject.cause, reject.text.encode(errors="replace"))
        for index, cause, text in decoded.faults:
            self.reject(self.origin(messages, index), cause, text)
        return decoded

    def _side_row(self, kind: str, origin: str, cause: str, text: bytes) -> dict[str, Any]:
        return side_row(self.clock, self.arrival.stream, kind, origin, cause, text)


def side_row(clock: int, stream: str, kind: str, origin: str, cause: str, text: bytes) -> dict[str, Any]:
    shown = text[:_LONGEST_TEXT].decode(errors="backslashreplace")
    return dict(zip(SIDE_SCHEMA.names, (clock, stream, kind, origin, cause, shown), strict=True))


@dataclass(frozen=True)
class _Events:
    batch: Batch
    # For each event of the batch, its row in `decoded`.
    rows: NDArray[np.int64]
    messages: Messages
    # None where each message was one plain object.
    decoded: Decoded | None

    @property
    def size(self) -> int:
        """With the rows that have been set aside."""
        return len(self.messages.payloads if self.decoded is None else self.decoded.rows)

    def locate(self, event: int, admission: Admission) -> tuple[str, bytes]:
        """Where an event came from, and its text."""
        row = self.rows[event]
        if self.decoded is None:
            return admission.origin(self.messages, row), msgspec.json.format(
                self.messages.payloads[row], indent=-1
            )
        text = msgspec.json.encode(self.decoded.rows[row])
        return admission.origin(self.messages, self.decoded.owners[row]), text

    def topics(self) -> list[str] | None:
        origins = self.messages.origins
        if not (origins and isinstance(origins[0], str)):
            return None
        return self._by_event(origins)

    def senders(self) -> list[bytes] | None:
        topics = self.topics()
        return list(map(str.encode, topics)) if topics else self._by_event(self.messages.keys) or None

    def without(self, aside: NDArray[np.bool_]) -> "_Events":
        return replace(self, batch=self.batch.filter(pa.array(~aside)), rows=self.rows[~aside])

    def _by_event(self, by_message: list[Any]) -> list[Any]:
        if not by_message or (self.decoded is None and len(self.rows) == len(by_message)):
            return by_message
        owners = range(len(by_message)) if self.decoded is None else self.decoded.owners
        return [by_message[owners[row]] for row in self.rows.tolist()]


class Recalled(NamedTuple):
    time: int
    received: int
    origin: str
    text: bytes


class _Kept(NamedTuple):
    first: int
    size: int
    times: NDArray[np.int64]
    admission: Admission
    # In one piece: thousands of small objects are slow to free once they have left the cache.
    messages: bytes


class Intake:
    """One stream's. It reads no clock, so recovery can repeat it."""

    def __init__(self, source: Source, timezone: str, generator: WatermarkGenerator) -> None:
        self.counts = Counts()
        # While the columns are provisional, no event may pass.
        self.awaits_sample = False
        # Whether its events must come in order, as a table's rows always must.
        self.keeps_one_time = False
        # For a stream that is read elsewhere, finds an event by its position.
        self.recall: Callable[[int], Recalled | None] = lambda position: None
        self._generator = generator
        self.next_seq = 0
        # The latest messages, each with the position of its first event, since a rule may yet find one late.
        self._recent: deque[_Kept] = deque()
        self._recent_bytes = 0
        self._late: dict[int, None] = {}
        self._decoded: tuple[_Kept, Messages, Decoded] | None = None
        self._ids: set[Hashable] = set()
        self._ids_by_age: deque[Hashable] = deque()
        self.declare(source, timezone)

    def declare(self, source: Source, timezone: str) -> None:
        self.source = source
        self._timezone = timezone
        # Without its key, since a live table's later row replaces an earlier one, in whichever batch.
        self._in_payload = replace(source, columns=tuple(visible_fields(source)), key=())
        self._plain = PlainRows(self._in_payload, timezone)

    def admit(self, arrival: Arrival, clock: int) -> Admission:
        admission = Admission(arrival, clock, counts=Counts(duplicate=arrival.redelivered))
        for messages in arrival.messages:
            if (events := self._conform(admission, messages)) is None:
                continue
            self._keep(admission, events)
            self.next_seq += events.size
            if self.awaits_sample:
                for event in range(len(events.rows)):
                    origin, text = events.locate(event, admission)
                    admission.reject(origin, _NO_SAMPLE, text)
                continue
            events = self._without_duplicates(admission, events)
            if events.batch.num_rows:
                admission.batches.append(self._in_time(admission, events))
                admission.counts.accepted += admission.batches[-1].num_rows
        self.counts.add(admission.counts)
        return admission

    def has_recent(self, position: int, time: int) -> bool:
        if (kept := self._kept(position)) is not None:
            return time in kept.times
        return (recalled := self.recall(position)) is not None and recalled.time == time

    def set_late(self, position: int) -> tuple[str, bytes] | None:
        """Counts an event that a rule has lost. Gives its origin and text, or None if it has counted."""
        if position in self._late:
            return None
        self._late[position] = None
        if len(self._late) > 2 * _RECENT_EVENTS:
            self._late = dict.fromkeys(list(self._late)[_RECENT_EVENTS:])
        kept = self._kept(position)
        for counts in (self.counts, *([kept.admission.counts] if kept else [])):
            counts.accepted, counts.late = counts.accepted - 1, counts.late + 1
        if kept is None:
            return (
                ("", b"") if (recalled := self.recall(position)) is None else (recalled.origin, recalled.text)
            )
        if self._decoded is None or self._decoded[0] is not kept:
            messages = msgspec.msgpack.decode(kept.messages, type=Messages)
            self._decoded = kept, messages, decode(messages, self.source.time_column)
        (_, messages, decoded), row = self._decoded, position - kept.first
        return kept.admission.origin(messages, decoded.owners[row]), msgspec.json.encode(decoded.rows[row])

    def snapshot(self) -> State:
        return {"counts": asdict(self.counts), "next_seq": self.next_seq, "ids": list(self._ids_by_age)}

    def restore(self, state: State) -> None:
        self.counts = Counts(**state["counts"])
        self.next_seq = state["next_seq"]
        self._ids, self._ids_by_age = set(state["ids"]), deque(state["ids"])

    def _keep(self, admission: Admission, events: _Events) -> None:
        recent = self._recent
        # Without its batches and messages, which would keep much more alive.
        arrival = msgspec.structs.replace(admission.arrival, messages=[], progress={})
        brief = Admission(arrival, admission.clock, counts=admission.counts)
        packed = msgspec.msgpack.encode(events.messages)
        recent.append(_Kept(self.next_seq, events.size, times(events.batch), brief, packed))
        self._recent_bytes += len(packed)
        while len(recent) > 1 and (
            len(recent) > _RECENT_POLLS
            or self._recent_bytes > _RECENT_BYTES
            or self.next_seq - recent[0].first > _RECENT_EVENTS
        ):
            self._recent_bytes -= len(recent.popleft().messages)

    def _kept(self, position: int) -> "_Kept | None":
        found = next((kept for kept in reversed(self._recent) if kept.first <= position), None)
        return found if found is not None and position < found.first + found.size else None

    def _conform(self, admission: Admission, messages: Messages) -> _Events | None:
        is_bare = messages.format == "json" and not (messages.columns or messages.unreadable)
        if (
            is_bare
            and (batch := self._plain.read(messages.payloads, self.next_seq, admission.clock)) is not None
        ):
            return _Events(batch, np.arange(batch.num_rows), messages, None)
        decoded = admission.decode(messages, self.source.time_column)
        if not decoded.rows:
            return None
        rows = np.arange(len(decoded.rows))
        if isinstance(decoded.rows, list) and (
            batch := self._plain.conform(decoded.rows, self.next_seq, admission.clock)
        ):
            return _Events(batch, rows, messages, decoded)
        rejects: list[Reject] = []
        timing = self._generator.timing
        parsing = {"epoch_unit": timing.epoch_unit, "date_order": timing.date_order}

        def second_pass(batch: Batch, again: NDArray[np.int64]) -> Any:
            fleet = self._generator.fleets.get(self.source.name.casefold())
            own = _Events(batch, np.asarray(batch.column(SEQ)) - self.next_seq, messages, decoded)
            return fleet and fleet.second_pass(_as_arrived(admission, own, batch), again, admission.clock)

        batch = conform(
            decoded.rows,
            self._in_payload,
            self._timezone,
            rejects.append,
            self.next_seq,
            received=admission.clock,
            second_pass=second_pass,
            **parsing,
        )
        events = _Events(batch, rows, messages, decoded)
        for reject in rejects:
            origin, text = events.locate(reject.place.line - 1, admission)
            admission.reject(origin, reject.cause, text)
        return (
            replace(events, rows=np.delete(rows, [r.place.line - 1 for r in rejects])) if rejects else events
        )

    def _without_duplicates(self, admission: Admission, events: _Events) -> _Events:
        if self.source.id_column is not None:
            ids = events.batch.column(self.source.id_column).cast(TEXT).to_pylist()
        elif events.decoded and events.decoded.ids:
            ids = list(map(events.decoded.ids.get, events.rows.tolist()))
        else:
            return events
        fresh = np.fromiter(map(self.is_fresh, ids), np.bool_, len(ids))
        admission.ids += compress(ids, fresh)
        admission.counts.duplicate += len(ids) - int(fresh.sum())
        return events.without(~fresh)

    def _in_time(self, admission: Admission, events: _Events) -> Batch:
        name, clock, generator = self.source.name.casefold(), admission.clock, self._generator
        if self.source.time_column is None:
            moments = np.full(len(events.rows), max(clock, generator.watermark(name)))
        else:
            moments = times(events.batch)
        if (ahead := generator.is_too_far_ahead(name, moments, clock)).any():
            for at in np.flatnonzero(ahead).tolist():
                origin, text = events.locate(at, admission)
                admission.reject(origin, self._ahead_cause(moments[at] - clock), text)
                admission.ahead += 1
            events, moments = events.without(ahead), moments[~ahead]
        if (self.source.is_table or self.keeps_one_time) and len(moments):
            return self._rows_in_time(admission, events, moments)
        batch = self._complete(admission, events, moments)
        if batch.num_rows:
            admission.heard.append(_as_arrived(admission, events, batch))
            generator.receive(name, admission.heard[-1], clock)
        return batch

    def _rows_in_time(self, admission: Admission, events: _Events, moments: NDArray[np.int64]) -> Batch:
        lane = (admission.arrival.input, events.messages.partition)
        verdict = self._generator.judge(self.source.name.casefold(), lane, moments, admission.clock)
        for at in np.flatnonzero(verdict.late).tolist():
            origin, text = events.locate(at, admission)
            admission.set_late(origin, self._late_cause(verdict.limits[at] - moments[at]), text)
        return self._complete(admission, events, verdict.times).filter(pa.array(~verdict.late))

    def _complete(self, admission: Admission, events: _Events, detected: NDArray[np.int64]) -> Batch:
        """Adds the columns that only the driver knows."""
        batch, schema = events.batch, self.source.input_schema
        added = {TIME: pa.array(detected)}
        if RECEIVED in schema.names:
            added[RECEIVED] = pa.array(np.full(batch.num_rows, admission.clock), TIMESTAMP)
        if PRODUCER in schema.names and self.source.producer_column is not None:
            added[PRODUCER] = batch.column(self.source.producer_column).cast(TEXT)
        elif PRODUCER in schema.names:
            added[PRODUCER] = pa.array(events.topics() or [admission.arrival.label] * batch.num_rows, TEXT)
        columns = [added[name] if name in added else batch.column(name) for name in schema.names]
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def is_fresh(self, event_id: str | None) -> bool:
        """From now on it is not."""
        if event_id is None:
            return True
        key = event_id if len(event_id) <= _LONGEST_ID else hashlib.sha256(event_id.encode()).digest()
        if key in self._ids:
            return False
        self._ids.add(key)
        self._ids_by_age.append(key)
        if len(self._ids_by_age) > REMEMBERED_IDS:
            self._ids.remove(self._ids_by_age.popleft())
        return True

    def _ahead_cause(self, lead: int) -> str:
        limit = format_duration(self._generator.timing.max_skew)
        return f"its time is {lead / SECOND:,.0f} s ahead of the server's clock, and the limit is {limit}"

    def _late_cause(self, delay: int) -> str:
        allowed = format_duration(self.source.lateness)
        return f"late by {delay / SECOND:,.6g} s beyond the stream's LATENESS of {allowed}"


def _as_arrived(admission: Admission, events: _Events, batch: Batch) -> Events:
    arrival = admission.arrival
    return Events(batch, events.senders(), f"{arrival.input}/{events.messages.partition}", arrival.spread)
