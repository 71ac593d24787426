"""Routes that ask why a query did or did not fire."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query

from gridcep.console.calls import answer
from gridcep.runtime.device.region import producers
from gridcep.runtime.device.server import RegionServer
from gridcep.runtime.live.server import Server
from gridcep.runtime.live.why import Standing, ask_server, recent_keys
from gridcep.runtime.mishaps import listed
from gridcep.trace.answer import Question

_LONGEST = 1_000


def routes(server: Server) -> APIRouter:
    router = APIRouter(prefix="/why", tags=["Rules"])
    tracing, elsewhere = asyncio.Lock(), _read_elsewhere(server)

    @router.get("")
    async def why(
        query: Annotated[str, Query(max_length=_LONGEST)],
        key: Annotated[list[str] | None, Query(description="VALUE or COLUMN=VALUE. May repeat.")] = None,
        start: Annotated[str | None, Query(alias="from")] = None,
        end: Annotated[str | None, Query(alias="to")] = None,
    ) -> dict[str, Any]:
        """Replays the recent input, and says how far each attempt got. 429 while another trace runs."""
        if tracing.locked():
            raise HTTPException(429, "Another trace is running. Ask again in a moment.", {"Retry-After": "1"})
        question = Question(query, tuple(filter(None, key or ())), start or None, end or None)
        async with tracing:
            standing = await answer(server.ask(lambda: Standing.of(server)))
            return await asyncio.to_thread(ask_server, server, standing, question, elsewhere)

    @router.get("/keys")
    async def keys(query: Annotated[str, Query(max_length=_LONGEST)]) -> dict[str, list[str]]:
        """The columns that a query is keyed by, and recent values of the first."""
        standing = await answer(server.ask(lambda: Standing.of(server)))
        return await asyncio.to_thread(recent_keys, standing, query)

    return router


def _read_elsewhere(server: Server) -> dict[str, str]:
    if not isinstance(server, RegionServer):
        return {}
    region = server.region
    others = {
        source.name: [node for node in producers(region.deployment, source.name) if node not in region.here]
        for source in region.plan.sources
        if not source.built_in
    }
    return {stream: listed(nodes) for stream, nodes in others.items() if nodes}
