"""How a route reaches the server's loop, and how it answers."""

import asyncio
from concurrent.futures import Future
from typing import TypeVar

import msgspec
from fastapi import HTTPException, Response

from gridcep.connectors.live.contract import Outage
from gridcep.runtime.live.server import Server

_T = TypeVar("_T")
_PATIENCE_SECONDS = 30
_RETRY = {"Retry-After": "5"}


async def answer(request: Future[_T]) -> _T:
    """A request that the loop has not begun in time is withdrawn; one that it has begun is waited for."""
    waiting = asyncio.wrap_future(request)
    await asyncio.wait([waiting], timeout=_PATIENCE_SECONDS)
    if request.cancel():
        raise HTTPException(503, "The server is too busy, and has not done this.", _RETRY)
    try:
        return await waiting
    except Outage as outage:
        raise HTTPException(503, outage.message, _RETRY) from None


def require_intake(server: Server) -> None:
    if cause := server.stalled or ("it is shutting down" if server.stopping else None):
        raise HTTPException(503, f"The server takes nothing in now: {cause}.", _RETRY)


def json_response(content: object) -> Response:
    """FastAPI's own encoder would not pass `msgspec.Raw` through."""
    return Response(msgspec.json.encode(content), media_type="application/json")
