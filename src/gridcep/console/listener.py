"""Serves an HTTP application from a thread of its own."""

import asyncio
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gridcep.console.guard import is_loopback
from gridcep.model.errors import DataError, ProgramError

_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]*)):)?(?P<port>\d{1,5})")
_MOST_CONNECTIONS = 256
_LOOK_SECONDS, _HEALTH_SECONDS = 0.02, 0.9


class Door:
    """While the server recovers, /healthz says that it takes nothing in, and other requests wait."""

    def __init__(self) -> None:
        self._app: ASGIApp | None = None
        self._is_shut = False

    def open(self, app: ASGIApp) -> None:
        self._app = app

    def shut(self) -> None:
        self._app, self._is_shut = None, True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_health, give_up_at = scope["path"] == "/healthz", time.monotonic() + _HEALTH_SECONDS
        while (app := self._app) is None:
            if self._is_shut or (is_health and time.monotonic() > give_up_at):
                app = JSONResponse(
                    {"status": "stalled"} if is_health else {"error": "The server has stopped."}, 503
                )
                break
            await asyncio.sleep(_LOOK_SECONDS)
        await app(scope, receive, send)


def bind(address: str, token: str | None) -> socket.socket:
    """`address` is HOST:PORT, or a port alone for loopback. Port 0 takes any that is free."""
    found = _ADDRESS.fullmatch(address)
    if found is None or int(found["port"]) >= 2**16:
        raise ProgramError(f'--http takes HOST:PORT, such as 127.0.0.1:8080, not "{address}".')
    host = found["v6"] or found["name"] or "127.0.0.1"
    if token is None and not is_loopback(host):
        raise ProgramError(
            f"Others can reach {host}, so the API needs a token. Set GRIDCEP_TOKEN, or give --token-file."
        )
    try:
        family = socket.AF_INET6 if found["v6"] else socket.AF_INET
        listening = socket.create_server((host, int(found["port"])), family=family)
    except OSError as error:
        raise DataError(f"Cannot listen on {address}: {error.strerror}.") from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serving(app: ASGIApp, listening: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        limit_concurrency=_MOST_CONNECTIONS,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = Thread(target=server.run, args=([listening],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(3)
