"""The routes that the page reads. They are the page's own, and no part of the API."""

import time

from fastapi import APIRouter, Response

from gridcep.console.calls import json_response
from gridcep.console.history import Sampler
from gridcep.console.inbox import Inbox
from gridcep.console.network import NetworkMap, Site
from gridcep.console.readings import Json
from gridcep.model.time import MILLISECOND
from gridcep.plan.explain import explain, notable, requirements
from gridcep.plan.graph import Plan
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.live.server import Server


def routes(server: Server, history: Sampler, site: Site | None) -> APIRouter:
    router = APIRouter(prefix="/console", include_in_schema=False)
    inbox, network = Inbox(server.feed), site and NetworkMap(site)

    @router.get("/pulse")
    async def pulse(sample: int = 0, result: int = 0) -> Response:
        """How things stand, with the samples and results after those that the browser has."""
        latest, history.watched_at = history.latest, time.monotonic()
        return json_response(
            {
                "run": server.feed.run,
                "now": wall_clock() // MILLISECOND,
                "health": server.health,
                "edition": latest.edition,
                "summary": latest.summary,
                "samples": [encoded for number, encoded in latest.samples if number > sample],
                "results": inbox.after(result, server.pipeline.plan),
            }
        )

    @router.get("/program")
    def program() -> Response:
        rules, plan = server.pipeline.rules, server.pipeline.plan
        statements = [
            {"name": each.name, "sql": each.text, "edited": each.name.casefold() in rules.edits}
            for each in rules.statements()
        ]
        about = {"file": rules.file, "timezone": rules.timezone, "evidence": bool(rules.evidence)}
        about["traces"] = server.recent is not None
        return json_response({**about, "statements": statements, "streams": _streams(plan)})

    @router.get("/network")
    def described_network() -> Response:
        """Null without a topology."""
        return json_response(network and network.describe(server.pipeline.plan))

    @router.get("/units")
    async def units() -> Response:
        reading = history.latest.reading
        return json_response(reading.units() if reading else [])

    @router.get("/sensors")
    async def sensors() -> Response:
        """As GET /quality, but from the latest sample. Null without sensors."""
        reading = history.latest.reading
        return json_response(reading and reading.status["supervisor"])

    return router


def _streams(plan: Plan) -> list[Json]:
    explanation = explain(plan)
    operators = {operator["id"]: operator for operator in explanation["operators"]}

    def shown(stream: Json) -> Json:
        work = [
            {"description": operator["description"], "shared": len(operator["streams"]) > 1}
            for operator in notable(stream, operators)
        ]
        return stream | {"operators": work, "requirements": requirements(stream)}

    return [shown(stream) for stream in explanation["streams"]]
