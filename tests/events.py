"""Small event lists for tests that go through SQL. Times are seconds after START."""

from datetime import UTC, datetime, timedelta

from gridcep.formats.frames import conform
from gridcep.model.events import times, visible
from gridcep.runtime.embedded import Runtime
from gridcep.sql.compile import compile_plan, parse

START = datetime(2026, 1, 1, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


def plan_of(sql, **settings):
    return compile_plan(parse(sql), inferred={}, **settings)


def as_multiset(rows):
    return sorted(map(repr, rows))


class Harnessed:
    """An embedded runtime that takes dicts and keeps what it delivers."""

    def __init__(self, sql, **arguments):
        self.results = {}
        self.runtime = Runtime(plan_of(sql), self._keep, **arguments)
        self._pushed = 0

    def push(self, stream, rows):
        batch = conform(rows, self.runtime.plan.source(stream), "UTC", _fail, self._pushed)
        self._pushed += len(rows)
        self.runtime.push(stream, batch)
        self.runtime.advance(stream, int(times(batch).max()))

    def _keep(self, query, batch):
        self.results.setdefault(query.name, []).extend(visible(batch).to_pylist())


def _fail(reject):
    raise AssertionError(reject)
