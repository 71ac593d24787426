"""The HTTP application, put together from routers."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gridcep.console import health, quality, queries, streams, why
from gridcep.console.guard import Access, Guard
from gridcep.model.errors import Error
from gridcep.runtime.live.rules import NoSuchRule, RuleExists
from gridcep.runtime.live.server import Server

_STATUSES: dict[type[Error], int] = {NoSuchRule: 404, RuleExists: 409}


def create_app(server: Server, access: Access, more: Sequence[APIRouter] = ()) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from outside.
    app = FastAPI(title="gridcep", version="1", docs_url=None, redoc_url=None)
    for router in (
        health.routes(server),
        queries.routes(server),
        streams.routes(server),
        why.routes(server),
        quality.routes(server),
        *more,
    ):
        app.include_router(router)
    app.add_middleware(Guard, access=access)
    for kind in (Error, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _explain)
    return app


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
