"""The HTTP application, put together from routers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gridcep.console import drafts, health, page, quality, queries, streams, views, why
from gridcep.console.guard import Guard
from gridcep.console.history import Sampler
from gridcep.console.network import Site
from gridcep.model.errors import Error
from gridcep.runtime.live.rules import NoSuchRule, RuleExists
from gridcep.runtime.live.server import Server
from gridcep.runtime.live.why import TracingOff

_STATUSES: dict[type[Error], int] = {NoSuchRule: 404, TracingOff: 404, RuleExists: 409}


@contextmanager
def application(server: Server, token: str | None = None, site: Site | None = None) -> Iterator[FastAPI]:
    """The server is sampled for the console while this is open."""
    history = Sampler(server)
    # FastAPI's own documentation pages load their scripts from outside.
    app = FastAPI(title="gridcep", version="1", docs_url=None, redoc_url=None)
    for router in (
        health.routes(server),
        queries.routes(server),
        streams.routes(server),
        why.routes(server),
        quality.routes(server),
        page.routes(),
        drafts.routes(server),
        views.routes(server, history, site),
    ):
        app.include_router(router)
    app.add_middleware(Guard, token=token, is_public=_is_public)
    for kind in (Error, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _explain)
    with history.sampling():
        yield app


def _is_public(path: str) -> bool:
    return path == "/healthz" or page.is_page(path)


async def _explain(_: Request, error: Exception) -> JSONResponse:
    """Every refusal is an object with "error"."""
    if isinstance(error, Error):
        body: dict[str, Any] = {"error": str(error), "message": error.message}
        if error.place is not None:
            body |= {"file": error.place.file, "line": error.line, "column": error.column}
        return JSONResponse(body, _STATUSES.get(type(error), 400))
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        faults = (f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
        return JSONResponse({"error": "; ".join(faults)}, 422)
    return JSONResponse({"error": "The request was cut short."}, 400)
