"""A server in the test's own thread, under a clock that the test moves."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from gridcep.connectors.live.address import parse_address
from gridcep.model.time import SECOND, to_micros
from gridcep.runtime.live.contract import LATE, REJECTS
from gridcep.runtime.live.outputs import Route
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.server import Server, embedded_engine
from gridcep.runtime.live.settings import Settings
from tests.services import read_lines

START = datetime(2026, 1, 1, tzinfo=UTC)


def at(seconds):
    return (START + timedelta(seconds=seconds)).isoformat()


def seconds(text):
    return (datetime.fromisoformat(text) - START).total_seconds()


def route(stream, address):
    return Route(stream, parse_address(str(address)))


class Rig:
    """Every query writes to one file. `crash` closes the server without a checkpoint."""

    def __init__(self, folder, sql, outputs=(), supervisor=None, **settings):
        self.folder = folder
        self.now = to_micros(START)
        self.supervisor = supervisor
        self.engine = settings.pop("engine", embedded_engine)
        aside = folder / "aside.jsonl"
        outputs = [route("*", folder / "out.jsonl"), route(REJECTS, aside), route(LATE, aside), *outputs]
        defaults = {"has_api": True, "checkpoint_seconds": 3600}
        rules = Rules("app.sql", sql, evidence=settings.pop("evidence", False))
        self.settings = Settings(rules, folder / "state", outputs=outputs, **defaults | settings)
        self.server = None

    def start(self, sql=None, **settings):
        if sql is not None:
            settings["rules"] = replace(self.settings.rules, text=sql)
        self.settings = replace(self.settings, **settings)
        supervisor = self.supervisor and self.supervisor()
        self.server = Server(self.settings, self.engine, supervisor, clock=lambda: self.now).__enter__()
        return self

    def crash(self):
        if self.server is not None:
            self.server.__exit__()
        self.server = None

    def stop(self):
        self.server.checkpoint()
        self.crash()

    def do(self, future):
        self.server.step()
        return future.result(0)

    def send(self, stream, *events):
        payloads = [event if isinstance(event, bytes) else json.dumps(event).encode() for event in events]
        return self.do(self.server.post(stream, payloads)).counts

    def live(self, stream, second, **columns):
        """An event that arrives when it happens."""
        self.go_to(second)
        return self.send(stream, {"ts": at(second), **columns})

    def go_to(self, second):
        target = to_micros(START) + round(second * SECOND)
        while self.now < target:
            self.now = min(target, self.now + SECOND // 2)
            self.server.step()

    def put(self, sql):
        return self.do(self.server.edit(lambda rules: rules.put(sql), sql))

    def remove(self, name):
        return self.do(self.server.edit(lambda rules: rules.remove(name)))

    def status(self):
        return self.do(self.server.status())

    def results(self, stream):
        """As tuples, with times in seconds."""
        rows = [row for row in read_lines(self.folder / "out.jsonl") if row.pop("_stream") == stream]
        return [tuple(seconds(v) if str(v).startswith("2026-") else v for v in row.values()) for row in rows]

    @property
    def set_aside(self):
        return read_lines(self.folder / "aside.jsonl")
