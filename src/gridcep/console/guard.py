"""Who may use the HTTP API, and how much they may send."""

import hmac
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LARGEST_BODY = 2**20

_TOO_LARGE = f"The body is larger than {LARGEST_BODY // 2**20} MiB."
_SAFETY_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, is_public: Callable[[str], bool]) -> None:
        """`is_public` tells the paths that need no token."""
        self._app = app
        self._token = token
        self._is_public = is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_SAFETY_HEADERS]
            await send(message)

        refusal = self._refusal(scope["path"], Headers(scope=scope))
        return await (refusal or self._app)(scope, _limited(receive), send_safely)

    def _refusal(self, path: str, headers: Headers) -> JSONResponse | None:
        host, origin, token = headers.get("host", ""), headers.get("origin"), self._token
        # A page can make its own name lead to this machine, and is then of the same origin.
        if token is None and not is_loopback(_host_name(host)):
            return _refuse(403, "Without a token, the server answers only to a loopback name.")
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            return _refuse(403, "A page from another origin cannot use this server.")
        if token is not None and not self._is_public(path):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), token.encode()):
                message = 'This server needs its token, as "Authorization: Bearer TOKEN".'
                return JSONResponse({"error": message}, 401, {"WWW-Authenticate": "Bearer"})
        length = headers.get("content-length", "0")
        if len(length) > 12 or (length.isdecimal() and int(length) > LARGEST_BODY):
            return _refuse(413, _TOO_LARGE)
        return None


def _refuse(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message}, status)


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _limited(receive: Receive) -> Receive:
    """For a body in chunks, whose length is not announced."""
    received = 0

    async def limited() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > LARGEST_BODY:
            raise HTTPException(413, _TOO_LARGE)
        return message

    return limited
