"""Routes that take events in, and give results and set-aside events out."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import pyarrow as pa
from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse

from gridcep.console.calls import answer, json_response, require_intake
from gridcep.formats.writers import json_lines
from gridcep.model.events import EVIDENCE, is_hidden
from gridcep.model.time import to_datetime
from gridcep.runtime.live.contract import LATE, REJECTS
from gridcep.runtime.live.feed import Entry
from gridcep.runtime.live.rules import running_query
from gridcep.runtime.live.server import Server

_POLL_SECONDS = 0.025
_KEEP_ALIVE_SECONDS = 15
_SHOWN_FAULTS = 20
_LINE_FORMATS = ("ndjson", "jsonl", "json-lines")
_EVENTS_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {"schema": {"oneOf": [{"type": "object"}, {"type": "array"}]}},
            "application/x-ndjson": {"schema": {"type": "string"}},
            "application/cloudevents+json": {"schema": {"type": "object"}},
            "application/cloudevents-batch+json": {"schema": {"type": "array"}},
        },
    }
}

Limit = Annotated[int, Query(ge=1, le=1_000)]


@dataclass
class Receipt:
    accepted: int
    rejected: int
    late: int
    duplicate: int
    # Why the first few were rejected or late.
    causes: list[str]


def routes(server: Server) -> APIRouter:
    router = APIRouter(tags=["Streams"])

    def query_name(stream: str) -> str:
        return running_query(server.pipeline.plan, stream).name

    @router.post("/streams/{stream}/events", openapi_extra=_EVENTS_BODY)
    async def post_events(stream: str, request: Request, response: Response) -> Receipt:
        """Answers once the events are durable; with 400 if every one was rejected."""
        payloads = _payloads(request, await request.body())
        require_intake(server)
        if is_hidden(stream):
            raise HTTPException(404, f'There is no input stream "{stream[:200]}".')
        admission = await answer(server.post(stream, payloads))
        counts = admission.counts
        if counts.rejected and not (counts.accepted or counts.late or counts.duplicate):
            response.status_code = 400
        causes = [row["cause"] for row in (*admission.rejects, *admission.late)[:_SHOWN_FAULTS]]
        return Receipt(counts.accepted, counts.rejected, counts.late, counts.duplicate, causes)

    @router.get("/streams/{stream}/events", response_class=StreamingResponse)
    async def subscribe(
        stream: str, evidence: bool = False, last_event_id: Annotated[str, Header()] = ""
    ) -> StreamingResponse:
        """A query's results from now on, as server-sent events. A `gap` counts what a slow reader missed."""
        name = query_name(stream)
        newest = server.feed.newest(name)
        run, _, number = last_event_id.partition("-")
        resumes = run == server.feed.run and number.isdecimal() and len(number) < 20
        events = _server_sent(server, name, min(int(number), newest) if resumes else newest, evidence)
        return StreamingResponse(events, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})

    @router.get("/streams/{stream}/recent")
    async def recent_results(stream: str, limit: Limit = 100, evidence: bool = False) -> Response:
        """The latest results of a query, oldest first, each as `{number, at, result, evidence}`."""
        timezone = server.pipeline.plan.timezone
        entries = _latest(server, query_name(stream), limit)
        return json_response([row for entry in entries for row in _described(entry, timezone, evidence)])

    @router.get("/rejects")
    async def recent_rejects(kind: Literal["rejected", "late"] = "rejected", limit: Limit = 100) -> Response:
        """The latest events that were set aside, oldest first, each with its cause."""
        entries = _latest(server, LATE if kind == "late" else REJECTS, limit)
        timezone = server.pipeline.plan.timezone
        return json_response(
            [msgspec.Raw(line) for entry in entries for line in json_lines(entry.batch, timezone)]
        )

    return router


def _payloads(request: Request, body: bytes) -> list[bytes]:
    if any(name in request.headers.get("content-type", "") for name in _LINE_FORMATS):
        return [line for line in body.split(b"\n") if line.strip()]
    if "ce-specversion" in request.headers:
        # CloudEvents in binary mode: the attributes are headers, and the body is the data.
        attributes = {name[3:]: value for name, value in request.headers.items() if name.startswith("ce-")}
        return [msgspec.json.encode({**attributes, "data": msgspec.Raw(body.strip() or b"{}")})]
    return [body]


def _latest(server: Server, stream: str, count: int) -> list[Entry]:
    return server.feed.after(stream, server.feed.newest(stream) - count)


def _described(entry: Entry, timezone: str, with_evidence: bool) -> Iterator[dict[str, Any]]:
    at = to_datetime(entry.clock, timezone)
    evidence = _evidence(entry) if with_evidence else [None] * entry.batch.num_rows
    for index, (line, causes) in enumerate(zip(json_lines(entry.batch, timezone), evidence, strict=True)):
        yield {"number": entry.first + index, "at": at, "result": msgspec.Raw(line), "evidence": causes}


def _evidence(entry: Entry) -> list[msgspec.Raw | None]:
    batch = entry.batch
    texts = batch.column(EVIDENCE) if EVIDENCE in batch.schema.names else pa.nulls(batch.num_rows)
    return [msgspec.Raw(text) if text else None for text in texts.to_pylist()]


async def _server_sent(server: Server, stream: str, sent: int, with_evidence: bool) -> AsyncIterator[bytes]:
    yield b": subscribed\n\n"
    spoke_at, timezone = time.monotonic(), server.pipeline.plan.timezone
    while not server.stopping:
        if server.feed.newest(stream) < sent:
            # The query was removed, and its numbers start again if it comes back.
            sent = 0
        chunks = []
        for entry in server.feed.after(stream, sent):
            if entry.first > sent + 1:
                chunks.append(b'event: gap\ndata: {"missed":%d}\n\n' % (entry.first - sent - 1))
            for row in _described(entry, timezone, with_evidence):
                data = msgspec.json.encode(row if with_evidence else row["result"])
                chunks.append(b"id: %b-%d\ndata: %b\n\n" % (server.feed.run.encode(), row["number"], data))
            sent = entry.last
        if chunks or time.monotonic() - spoke_at > _KEEP_ALIVE_SECONDS:
            yield b"".join(chunks) or b":\n\n"
            spoke_at = time.monotonic()
        await asyncio.sleep(_POLL_SECONDS)
