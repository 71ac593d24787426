"""Routes for a rule that is being written: its faults, and what it finds in a sample. They change nothing."""

import re
from dataclasses import replace
from threading import Lock

from fastapi import APIRouter, HTTPException, Response
from pydantic import Base64Bytes, BaseModel

from gridcep.console.readings import Json
from gridcep.console.trial import Trial, run_trial
from gridcep.model.errors import Error, ProgramError
from gridcep.plan.basic import Source
from gridcep.plan.explain import explain
from gridcep.plan.graph import Plan, upstream
from gridcep.runtime.live.reports import doubt_about_columns
from gridcep.runtime.live.rules import SUBMITTED, Rules, split, undeclared
from gridcep.runtime.live.server import Server

_WORD = re.compile(r"\w+")


class Draft(BaseModel):
    sql: str
    # By input, the text of a CSV or JSON file.
    samples: dict[str, str] = {}
    # The same for files that are not UTF-8, which the file reader makes out as it does for `run`.
    files: dict[str, Base64Bytes] = {}


def routes(server: Server) -> APIRouter:
    router = APIRouter(prefix="/console", include_in_schema=False)
    compiling, trying = Lock(), Lock()

    def compiled(sql: str, *, whole: bool = False) -> tuple[Rules, Plan]:
        with compiling:
            running = server.pipeline.rules
            rules = running.put(sql) if whole else _within_reach(running, server.pipeline.plan, sql)
            return rules, rules.compile(sql)

    @router.post("/check")
    def check(draft: Draft) -> Json:
        """The first `fault`, or what deploying the draft would do."""
        try:
            # Every query has a say in the columns of an undeclared stream, and only one may be undeclared.
            rules, plan = compiled(draft.sql, whole=undeclared(server.pipeline.plan) is not None)
            server.settings.check_inputs(plan)
        except Error as error:
            return {"fault": _fault(error)}
        running = {statement.name.casefold() for statement in server.pipeline.rules.statements()}
        names = [statement.name for statement in split(draft.sql)]
        queries, explanation = _queries(plan, draft.sql), explain(plan)
        warnings = [each["message"] for each in explanation["warnings"] if each["stream"] in queries]
        doubt = doubt_about_columns(plan, rules)
        return {
            "fault": None,
            "statements": [{"name": name, "exists": name.casefold() in running} for name in names],
            "queries": [stream for stream in explanation["streams"] if stream["name"] in queries],
            "warnings": warnings if doubt is None else [*warnings, doubt],
            "inputs": _inputs(plan, queries),
        }

    @router.post("/trial")
    def trial(draft: Draft) -> Response:
        rules, plan = compiled(draft.sql)
        if not (queries := _queries(plan, draft.sql)):
            raise ProgramError("There is no query to try. Write CREATE STREAM name AS SELECT ...")
        program = "".join(f"{statement.text};\n" for statement in rules.statements())
        contents = {name: text.encode(errors="replace") for name, text in draft.samples.items()} | draft.files
        samples = {plan.source(name).name: content for name, content in contents.items()}
        timing = server.settings.timing
        if not trying.acquire(blocking=False):
            raise HTTPException(429, "Another trial is running. Try again in a moment.", {"Retry-After": "2"})
        try:
            wanted = Trial(program, rules.timezone, queries, samples, timing.epoch_unit, timing.date_order)
            return Response(run_trial(wanted), media_type="application/json")
        finally:
            trying.release()

    return router


def _within_reach(running: Rules, plan: Plan, sql: str) -> Rules:
    """The rules with the draft, but without the queries that it neither reads nor changes.

    Compiling shares the interpreter with the engine, and for a thousand rules takes seconds.
    """
    rules = running.put(sql)
    texts = {each.name.casefold(): each.text.casefold() for each in rules.statements()}
    if not all(map(_WORD.fullmatch, texts)):
        # Only a name that is one word can be looked for.
        return rules
    mentions = {name: texts.keys() & _WORD.findall(text) for name, text in texts.items()}
    changed = {each.name.casefold() for each in set(split(sql)) - set(running.statements())}
    while readers := {name for name, read in mentions.items() if read & changed} - changed:
        changed |= readers
    named = [statement.name for statement in split(sql)] + [source.name for source in plan.sources]
    kept = changed | (texts.keys() & map(str.casefold, named))
    while needed := {read for name in kept for read in mentions[name]} - kept:
        kept |= needed
    return replace(rules, edits={**rules.edits, **dict.fromkeys(texts.keys() - kept)})


def _queries(plan: Plan, sql: str) -> list[str]:
    written = {statement.name.casefold() for statement in split(sql)}
    return [query.name for query in plan.queries if query.name.casefold() in written]


def _inputs(plan: Plan, queries: list[str]) -> list[str]:
    stages = upstream(plan.query(name).stage for name in queries)
    return [stage.name for stage in stages if isinstance(stage, Source) and not stage.built_in]


def _fault(error: Error) -> Json:
    """A draft can break another rule, and then the fault has no place in it."""
    place = error.place
    if place is None:
        return {"message": error.message}
    if place.file != SUBMITTED:
        return {"message": f"{place}: {error.message}"}
    return {"message": error.message, "line": place.line, "column": place.column, "length": place.length}
