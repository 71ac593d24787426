"""Routes that list and change the rules."""

from dataclasses import asdict, dataclass
from typing import Any

import msgspec
from fastapi import APIRouter, Request

from gridcep.console.calls import answer, require_intake
from gridcep.model.errors import ProgramError
from gridcep.plan.warnings import live_warnings
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.rules import split
from gridcep.runtime.live.server import Server

_EXAMPLE = "CREATE STREAM Low AS SELECT * FROM Reading WHERE voltage < 207"
_SQL_OBJECT = {"type": "object", "required": ["sql"], "properties": {"sql": {"type": "string"}}}
_SQL_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {"schema": _SQL_OBJECT, "example": {"sql": _EXAMPLE}},
            "application/sql": {"schema": {"type": "string"}, "example": _EXAMPLE},
        },
    }
}


@dataclass
class Rule:
    name: str
    sql: str
    # False for a declaration of a stream, a table or a context.
    is_query: bool
    # Whether it was added or replaced while running.
    edited: bool


class _Submission(msgspec.Struct):
    sql: str


@dataclass(frozen=True)
class Edited(Changes):
    """With what is doubtful about the new queries, such as that one will never answer."""

    warnings: tuple[str, ...] = ()


def routes(server: Server) -> APIRouter:
    router = APIRouter(prefix="/queries", tags=["Rules"])

    def current_rules() -> list[Rule]:
        rules, plan = server.pipeline.rules, server.pipeline.plan
        queries = {query.name.casefold() for query in plan.queries}
        return [
            Rule(each.name, each.text, each.name.casefold() in queries, each.name.casefold() in rules.edits)
            for each in rules.statements()
        ]

    def warned(changes: Changes) -> Edited:
        warnings = live_warnings(server.pipeline.plan, [*changes.added, *changes.reset])
        return Edited(**asdict(changes), warnings=tuple(warnings))

    @router.get("")
    async def list_rules() -> list[Rule]:
        """Every statement of the running program."""
        return await answer(server.ask(current_rules))

    @router.post("", status_code=201, openapi_extra=_SQL_BODY, response_model_exclude_defaults=True)
    async def add_rules(request: Request) -> Edited:
        """Adds one or more CREATE statements, all or none. 409 if a name is taken."""
        sql = await _sql(request)
        require_intake(server)
        return warned(await answer(server.edit(lambda rules: rules.put(sql, exists=False), sql)))

    @router.put("/{name:path}", openapi_extra=_SQL_BODY, response_model_exclude_defaults=True)
    async def put_rule(name: str, request: Request) -> Edited:
        """Replaces the statement of this name, or adds it. Others in the body change along with it."""
        sql = await _sql(request)
        require_intake(server)
        if name.casefold() not in (statement.name.casefold() for statement in split(sql)):
            raise ProgramError(f"The body should hold CREATE STREAM {name[:200]} AS SELECT ...")
        return warned(await answer(server.edit(lambda rules: rules.put(sql), sql)))

    @router.delete("/{name:path}")
    async def remove_rule(name: str) -> Changes:
        """Refused while another statement reads it."""
        require_intake(server)
        return await answer(server.edit(lambda rules: rules.remove(name)))

    return router


async def _sql(request: Request) -> str:
    body = await request.body()
    try:
        if body.lstrip().startswith(b"{"):
            return msgspec.json.decode(body, type=_Submission).sql
        return body.decode("utf-8-sig")
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise ProgramError(f'The body should be SQL in UTF-8, or {{"sql": "..."}}: {error}') from None
