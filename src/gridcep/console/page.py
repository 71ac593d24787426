"""The console's files. They say nothing about the server, so they need no token."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# Nothing inline, nothing from elsewhere, and no way for a script to turn text into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


def is_page(path: str) -> bool:
    return path == "/" or (path.startswith("/static/") and path.removeprefix("/static/") in _files())


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    async def page() -> Response:
        return await static("index.html")

    @router.get("/static/{name}")
    async def static(name: str) -> Response:
        if name not in _files():
            raise HTTPException(404, "The console has no such file.")
        headers = {"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"}
        return Response(_files()[name], media_type=_TYPES[name.rpartition(".")[2]], headers=headers)

    return router


@cache
def _files() -> dict[str, bytes]:
    entries = files(__package__).joinpath("static").iterdir()
    return {entry.name: entry.read_bytes() for entry in entries if entry.name.rpartition(".")[2] in _TYPES}
