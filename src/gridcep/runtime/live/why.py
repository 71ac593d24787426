"""Answers "why did it not fire?" from a server's recent input, away from the thread of its loop."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from gridcep.model.errors import ProgramError
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.clocks import Clocks
from gridcep.node.ends import fitted
from gridcep.operators.contract import KeyFault
from gridcep.plan.graph import Plan
from gridcep.runtime.live.contract import LATE, REJECTS
from gridcep.runtime.live.recent import Past
from gridcep.runtime.live.replay import LiveReplay
from gridcep.runtime.live.rules import running_query
from gridcep.runtime.live.server import Server
from gridcep.runtime.mishaps import Mishaps, spell_key
from gridcep.runtime.reach import is_built_in
from gridcep.runtime.timeline import Arrival
from gridcep.trace.answer import Loss, Question
from gridcep.trace.inquiry import Inquiry
from gridcep.trace.wording import Style

_SEARCHED_ENTRIES = 750
# How the cause of a late event names the queries that lost it.
_LATE_FOR = re.compile(r"late for (.*?)(?: and \d+ more)?(?:\. |: )")
_MOST_SUGGESTED = 50
_MOST_FAULTS = 3


class TracingOff(ProgramError):
    pass


@dataclass(frozen=True)
class Standing:
    """What a trace needs of the loop."""

    plan: Plan
    gather: Callable[[], Past]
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
        gather = server.recent.gather(server.recent.past())
        return cls(plan, gather, list(engine["units"].values()), engine.get("suspended", []))

    @cached_property
    def past(self) -> Past:
        return self.gather()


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
    _find_losses(server, standing, inquiry)
    replay = LiveReplay(inquiry, standing.plan)
    replay.take(_tables(server, inquiry, past))
    replay.repeat(past.entries)
    inquiry.notes += _caveats(inquiry, standing)
    answer = replay.answer(complete=past.complete and not away)
    answer["summary"] = " ".join([answer["summary"], *_failures(inquiry, standing)])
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
    for name, batch in reversed([*tables, *standing.past.entries[-_SEARCHED_ENTRIES:]]):
        for column in spots.get(name, ()):
            if isinstance(batch, Clocks | int) or len(values) >= _MOST_SUGGESTED:
                break
            if column in batch.schema.names:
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
        rows = pa.concat_batches([fitted(batch, source) for batch in batches]) if batches else None
        yield Arrival(source, rows, BEGINNING if read is None and source.time_column else FOREVER)


def _find_losses(server: Server, standing: Standing, inquiry: Inquiry) -> None:
    for channel in (REJECTS, LATE):
        for entry in server.feed.after(channel, 0):
            for row in entry.batch.drop_columns(["received"]).to_pylist():
                if channel == REJECTS or _was_late_for(inquiry.query.name, row["cause"]):
                    inquiry.losses.set_aside(Loss(time=None, **row))
    traced = {stage.id for stage in inquiry.stages}
    for unit in standing.units:
        for earliest, latest, count in unit.get("shed_spans", ()) if unit.get("stage") in traced else ():
            inquiry.losses.shed(inquiry.streams[unit["stage"]], unit["operator"], earliest, latest, count)


def _was_late_for(query: str, cause: str) -> bool:
    """A cause that names no query holds for all. Where it leaves some out, the replay finds those."""
    named = _LATE_FOR.match(cause)
    return named is None or f", {query}, " in f", {named[1]}, "


def _failures(inquiry: Inquiry, standing: Standing) -> Iterator[str]:
    name = inquiry.query.name
    status = Mishaps(standing.plan).status(standing.units)[name]
    if status["failure"]:
        yield f"{name} has stopped, and has given no result since. {status['failure']}"
    faults = [fault for fault in status["latest_failed_keys"] if _may_be_asked(fault["key"], inquiry)]
    for fault in faults[-_MOST_FAULTS:]:
        key = spell_key(KeyFault(**fault))
        yield f"The key {key} is set aside, and has given no result since. {fault['cause']}"
    if len(faults) > _MOST_FAULTS or status["failed_keys"] > len(status["latest_failed_keys"]):
        yield f"In all, {status['failed_keys']:,} of its keys are set aside."


def _may_be_asked(key: Mapping[str, str | None], inquiry: Inquiry) -> bool:
    """A part of the question that the key does not have rules none out."""
    return all(
        key[column] == asked.text
        for asked in inquiry.keys
        for column in asked.columns(*inquiry.stages)
        if column in key
    )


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
    if (clock := past.changed.get(inquiry.query.name.casefold())) is not None:
        yield (
            f"{inquiry.query.name} was added or changed while running, "
            f"after the input of {Style(inquiry.plan.timezone).moment(clock)}. "
            "For the events that arrived until then, this shows what it would have done."
        )
    for source in inquiry.sources:
        if is_built_in(source):
            yield f"The events of {source.name} are not kept for replay."
