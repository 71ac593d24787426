"""Answers "why did it not fire?" from a server's recent input, away from the thread of its loop."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from gridcep.model.errors import ProgramError
from gridcep.model.events import Batch
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan
from gridcep.runtime.live.contract import LATE, REJECTS
from gridcep.runtime.live.recent import Past
from gridcep.runtime.live.rules import running_query
from gridcep.runtime.live.server import Server
from gridcep.runtime.reach import is_built_in
from gridcep.runtime.timeline import Arrival
from gridcep.runtime.why import Replay
from gridcep.trace.answer import Loss, Question
from gridcep.trace.inquiry import Inquiry
from gridcep.trace.wording import Style

# The replay goes in rounds of about this many events or entries, and leaves the loop a turn after each.
_ROUND_EVENTS = 16_384
_ROUND_ENTRIES = 500
_PAUSE_SECONDS = 0.002
_MOST_SUGGESTED = 50


class TracingOff(ProgramError):
    pass


@dataclass(frozen=True)
class Standing:
    """What a trace needs of the loop."""

    plan: Plan
    past: Past
    units: list[dict[str, Any]]
    # The queries for which a cluster has no room.
    suspended: list[str]

    @classmethod
    def of(cls, server: Server) -> "Standing":
        """Only on the loop's thread."""
        if server.recent is None:
            raise TracingOff(
                "This server keeps no input to trace. Start it without --why-memory 0, "
                "or with the MiB to keep, such as --why-memory 32."
            )
        plan, engine = server.pipeline.plan, server.pipeline.engine.status()
        return cls(plan, server.recent.past(), list(engine["units"].values()), engine.get("suspended", []))


def ask_server(
    server: Server, standing: Standing, question: Question, elsewhere: Mapping[str, str]
) -> dict[str, Any]:
    """`elsewhere` names, for each input that other nodes of a placement read too, those nodes."""
    inquiry, past = _inquiry(standing.plan, question), standing.past
    away = ", and ".join(f"{s.name} on {elsewhere[s.name]}" for s in inquiry.sources if s.name in elsewhere)
    here = server.pipeline.fed_sources()
    if away and not any(s.name.casefold() in here for s in inquiry.sources if not s.is_table):
        raise ProgramError(
            f"This server has no input of {inquiry.query.name} to trace: the placement reads {away}. "
            "Ask there, or run gridcep why on files of that input."
        )
    replay = Replay(inquiry)
    replay.take(_tables(server, inquiry, past))
    for arrivals in _rounds(inquiry, past):
        replay.take(arrivals)
        time.sleep(_PAUSE_SECONDS)
    _find_losses(server, standing, inquiry)
    inquiry.notes += _caveats(inquiry, standing)
    answer = replay.answer(complete=past.complete and not away)
    if away:
        answer["summary"] = f"On this server's input alone, {answer['summary']}"
        answer["notes"].insert(
            0, f"The placement reads {away}. What arrived there is missing from this replay."
        )
    return answer


def recent_keys(standing: Standing, query: str) -> dict[str, list[str]]:
    """What a query can be asked by, and the latest values of the first such column."""
    inquiry = _inquiry(standing.plan, Question(query))
    names = inquiry.lineage.key_columns
    spots = {
        s.name.casefold(): inquiry.lineage.columns(names[0], s) if names else [] for s in inquiry.sources
    }
    tables = [(name, rows) for name, batches in standing.past.tables.items() for rows in batches[-1:]]
    values: dict[str, None] = {}
    for name, batch in reversed([*tables, *standing.past.entries[-_ROUND_ENTRIES:]]):
        for column in spots.get(name, ()):
            if not isinstance(batch, int) and column in batch.schema.names and len(values) < _MOST_SUGGESTED:
                latest = batch.column(column).unique().drop_null()[-_MOST_SUGGESTED:]
                values.update(dict.fromkeys(map(str, latest.to_pylist())))
    return {"key_columns": names, "recent": sorted(list(values)[:_MOST_SUGGESTED])}


def _inquiry(plan: Plan, question: Question) -> Inquiry:
    running_query(plan, question.query)
    return Inquiry(plan, question, timed_on_arrival=True)


def _tables(server: Server, inquiry: Inquiry, past: Past) -> Iterator[Arrival]:
    for source in (source for source in inquiry.sources if source.is_table):
        name = source.name.casefold()
        read = server.settings.tables.get(name)
        # After a restart the rows are only in the engine's state.
        batches = past.tables.get(name) or ([read(source)] if read else [])
        yield Arrival(
            source, _joined(source, batches), BEGINNING if read is None and source.time_column else FOREVER
        )


def _rounds(inquiry: Inquiry, past: Past) -> Iterator[list[Arrival]]:
    sources = {source.name.casefold(): source for source in inquiry.sources}
    batches: dict[str, list[Batch]] = defaultdict(list)
    watermarks = dict.fromkeys(sources, BEGINNING)
    events = 0
    for number, (name, entry) in enumerate(past.entries, 1):
        if name in sources and isinstance(entry, int):
            watermarks[name] = entry
        elif name in sources and not isinstance(entry, int):
            batches[name].append(entry)
            events += entry.num_rows
        if events >= _ROUND_EVENTS or number % _ROUND_ENTRIES == 0 or number == len(past.entries):
            yield [
                Arrival(s, _joined(s, batches.pop(key, [])), watermarks[key]) for key, s in sources.items()
            ]
            events = 0


def _joined(source: Source, batches: list[Batch]) -> Batch | None:
    """A column that the stream has gained since, or whose type has changed, is NULL."""
    schema = source.input_schema
    fitted = [batch if batch.schema == schema else _fitted(batch, schema) for batch in batches]
    return pa.concat_batches(fitted) if fitted else None


def _fitted(batch: Batch, schema: pa.Schema) -> Batch:
    present = set(batch.schema)
    columns = [batch.column(c.name) if c in present else pa.nulls(batch.num_rows, c.type) for c in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _find_losses(server: Server, standing: Standing, inquiry: Inquiry) -> None:
    for channel in (REJECTS, LATE):
        for entry in server.feed.after(channel, 0):
            for row in entry.batch.drop_columns(["received"]).to_pylist():
                inquiry.losses.set_aside(Loss(time=None, **row))
    traced = {stage.id for stage in inquiry.stages}
    for unit in standing.units:
        for earliest, latest, count in unit.get("shed_spans", ()) if unit.get("stage") in traced else ():
            inquiry.losses.shed(inquiry.streams[unit["stage"]], unit["operator"], earliest, latest, count)


def _caveats(inquiry: Inquiry, standing: Standing) -> Iterator[str]:
    past = standing.past
    if inquiry.query.name in standing.suspended:
        yield (
            f"{inquiry.query.name} is suspended, since the nodes that are left have no room for it. "
            "For the events since then, this shows what it would have done."
        )
    if not past.complete:
        yield (
            "The server keeps only its recent input; see the reach. What earlier events began, such as "
            "an attempt or a raised alarm, is missing from this replay."
        )
    if (clock := past.changed.get(inquiry.query.stage.id)) is not None:
        yield (
            f"{inquiry.query.name} was added or changed while running, "
            f"after the input of {Style(inquiry.plan.timezone).moment(clock)}. "
            "For the events that arrived until then, this shows what it would have done."
        )
    for source in inquiry.sources:
        if is_built_in(source):
            yield f"The events of {source.name} are not kept for replay."
