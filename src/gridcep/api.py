"""The public Python calls: `query` for data at rest, `Engine` for events as they come."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from datetime import datetime
from io import IOBase
from typing import Any, TypeAlias

import pyarrow as pa

from gridcep.connectors.files.input import FileInput
from gridcep.connectors.text import read_text
from gridcep.formats.options import ReadOptions
from gridcep.formats.writers import in_zone, json_lines
from gridcep.model import state
from gridcep.model.errors import DataError, Place, ProgramError, suggestion
from gridcep.model.events import Batch, Reject, is_hidden
from gridcep.model.time import BEGINNING, FOREVER, parse_moment, zone
from gridcep.model.types import named_type
from gridcep.node.ends import result_schema
from gridcep.node.lateness import Late
from gridcep.plan.devices import map_devices
from gridcep.plan.graph import Plan, Query
from gridcep.plan.warnings import Finding, doubtful, never_answering
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.job import Input, Job, Rounds, read_whole, run_embedded
from gridcep.runtime.memory_input import MemoryInput
from gridcep.runtime.mishaps import Mishaps, listed
from gridcep.runtime.pushed import PushedStream
from gridcep.sql.compile import compile_plan, parse
from gridcep.sql.script import Script

Program: TypeAlias = str | os.PathLike[str]
Functions: TypeAlias = Mapping[str, tuple[Callable[..., Any], str]]

_OPTIONS = tuple(option.name for option in fields(ReadOptions) if "timezone" not in option.name)
_SNAPSHOT_FORMAT = "engine snapshot"
_SNAPSHOT_VERSION = 2
# What each argument must be, and how to say so.
_ARGUMENTS: dict[str, tuple[Any, str]] = {
    "stream": (str, "text"),
    **dict.fromkeys(("functions", "options", "tables", "qos"), (Mapping | None, "a dict")),
    "select": (str | None, "a query's name"),
    "until": (datetime | str | None, "a datetime or text"),
    "time": (datetime | str, "a datetime or text"),
    "callback": (Callable, "a function"),
    "on_reject": (Callable | None, "a function"),
    "snapshot": (bytes | bytearray | memoryview | None, "the bytes from Engine.snapshot()"),
}


def query(
    sql: Program,
    /,
    *,
    select: str | None = None,
    timezone: str = "UTC",
    until: datetime | str | None = None,
    strict: bool = False,
    functions: Functions | None = None,
    options: Mapping[str, Any] | None = None,
    **inputs: Any,
) -> pa.Table:
    """Runs an application to the end of its inputs and returns the results of one query.

    `sql` is the text, or a `pathlib.Path` to it. Each further keyword names a stream or table, and gives a
    pandas, Polars or Arrow table, a list of dicts, a path, a glob, or a list of paths. `options` holds the
    file options of `gridcep run`, such as {"epoch_unit": "ms"}. Malformed rows give a warning, or with
    `strict` an error.
    """
    _check(select=select, until=until, functions=functions, options=options)
    read_options = _read_options(timezone, options)
    end = None if until is None else parse_moment(until, timezone)

    doubts: list[Finding] = []

    def drive(plan: Plan, arrivals: Rounds) -> pa.Table:
        chosen = plan.selected(select)
        doubts[:] = doubtful(plan)
        results: list[Batch] = []
        run_embedded(
            plan, arrivals, lambda made_by, batch: results.append(batch) if made_by is chosen else None, end
        )
        return _for_users(pa.Table.from_batches(results, result_schema(chosen)), timezone)

    script = _parse(sql)
    for name in (inputs.keys() & _OPTIONS) - {need.name.casefold() for need in script.inputs()}:
        raise ProgramError(f'Give this file option as options={{"{name}": ...}}.')
    opened = {name: _open(name, data, read_options) for name, data in inputs.items()}
    job = Job(script, opened, _settings(timezone, functions), strict, prefilters=True)
    table = job.run(drive)
    for finding in doubts:
        warnings.warn(finding.message, stacklevel=2)
    if job.tally.rejected:
        first = job.tally.first_rejects[0]
        counts = f"{job.tally.rejected} of {job.tally.read} rows were set aside"
        warnings.warn(f"{counts}. The first: {first.place}: {first.cause}", stacklevel=2)
    for note in job.notes:
        warnings.warn(note, stacklevel=2)
    return table


class Engine:
    """An application inside your program. It works in the calling thread, and is not safe for several.

    Streams must be declared. `tables` gives the rows of each reference table. `qos` replaces a query's QOS
    clause: {"Alerts": "latency <= 50 ms"}. `on_reject` gets a dict for each event that is malformed or late;
    without it they give a warning. `snapshot` resumes from `Engine.snapshot()`.
    """

    def __init__(
        self,
        sql: Program,
        *,
        timezone: str = "UTC",
        tables: Mapping[str, Any] | None = None,
        functions: Functions | None = None,
        qos: Mapping[str, str] | None = None,
        on_reject: Callable[[dict[str, Any]], None] | None = None,
        snapshot: bytes | None = None,
    ) -> None:
        _check(tables=tables, functions=functions, qos=qos, on_reject=on_reject, snapshot=snapshot)
        if not all(isinstance(clause, str) for clause in (qos or {}).values()):
            raise ProgramError('Give each requirement in qos as text, such as "latency <= 50 ms".')
        self._options = _read_options(timezone, None)
        self._settings: dict[str, Any] = {**_settings(timezone, functions), "qos": qos or {}}
        self._on_reject = on_reject
        self._subscribers: dict[str, list[Callable[[pa.Table], None]]] = {}
        self._undelivered: list[tuple[str, Batch]] = []
        self._finished = False
        saved = None if snapshot is None else state.unseal(snapshot, _SNAPSHOT_FORMAT, _SNAPSHOT_VERSION)
        self._runtime = runtime = Runtime(self._compile(sql, saved), self._collect, clock=wall_clock)
        self._mishaps, keys = Mishaps(runtime.plan), map_devices(runtime.plan).keys
        self._streams = {
            name: PushedStream(source, keys[name], runtime)
            for source in runtime.plan.sources
            if (name := source.name.casefold()) and not source.is_table
        }
        self._reset: tuple[str, ...] = ()
        for finding in (*never_answering(runtime.plan), *doubtful(runtime.plan)):
            warnings.warn(finding.message, stacklevel=2)
        if saved is not None:
            self._reset = self._runtime.restore(saved["runtime"]).reset
            if self._reset:
                warnings.warn(
                    "The snapshot does not fit these queries any more, so they start afresh: "
                    f"{', '.join(self._reset)}.",
                    stacklevel=2,
                )
            for name, stream in self._streams.items():
                stream.restore(saved["counts"].get(name, {}), saved.get("fleets", {}).get(name))
            if stopped := self._mishaps.queries(runtime.incidents().failures):
                runtime.revive()
                self._reset = tuple(dict.fromkeys([*self._reset, *stopped]))
                warnings.warn(
                    f"A failure had stopped these queries, so they start afresh: {listed(stopped)}.",
                    stacklevel=2,
                )
        self._incidents = runtime.incidents()
        self._load_tables(self._runtime.plan, tables or {})
        # Restored state may have results that are due. They wait until there are subscribers.
        if saved is None:
            runtime.run()

    def subscribe(self, stream: str, callback: Callable[[pa.Table], None]) -> None:
        """Calls `callback` with each new batch of the query's results."""
        _check(stream=stream, callback=callback)
        self._subscribers.setdefault(self._runtime.plan.query(stream).name.casefold(), []).append(callback)

    def push(self, stream: str, events: Any) -> None:
        """Takes a dict, a list of dicts or a table. Each device's events must come in order of time."""
        self._check_running()
        _check(stream=stream)
        source = self._runtime.plan.source(stream)
        if source.is_table:
            raise ProgramError(f"{source.name} is a table. Give its rows with Engine(..., tables=...).")
        rows = [events] if isinstance(events, Mapping) else events
        self._work(self._streams[source.name.casefold()].push(rows, self._options.timezone))

    def advance(self, time: datetime | str) -> None:
        """Promises that no event before `time` is still to come, so that windows and absences fall due."""
        self._check_running()
        _check(time=time)
        watermark = parse_moment(time, self._options.timezone)
        for stream in self._streams.values():
            stream.promise(watermark)
        self._work()

    def finish(self) -> None:
        """Ends the input, as the end of a file does."""
        if not self._finished:
            self._finished = True
            self._runtime.finish()
            self._work()

    def snapshot(self) -> bytes:
        """All state. Given to an engine with other rules, it restores the queries that mean the same."""
        self._check_running()
        saved = {
            "runtime": self._runtime.snapshot(),
            "counts": {name: dict(stream.counts) for name, stream in self._streams.items()},
            "fleets": {name: stream.fleet.snapshot() for name, stream in self._streams.items()},
        }
        return state.seal(saved, _SNAPSHOT_FORMAT, _SNAPSHOT_VERSION)

    def status(self) -> dict[str, Any]:
        """For each source its events by fate, for each query its results and latency, and what was shed.

        "queries" has what each has lost, "clocks" the devices that are off, and "reset" the queries that
        could not go on from the snapshot.
        """
        status = self._runtime.status()
        sources = {}
        for source in self._runtime.plan.sources:
            stream = self._streams.get(source.name.casefold())
            counts = Counter[str]() if stream is None else stream.counts
            sources[source.name] = {"read": counts.total()} | {
                fate: counts[fate] for fate in ("accepted", "rejected", "late")
            }
        shown = {key: status[key] for key in ("streams", "shed", "violations")}
        clocks = {name: own.fleet.status() for name in sources if (own := self._streams.get(name.casefold()))}
        queries = self._mishaps.status(status["units"].values())
        return {"sources": sources, **shown, "queries": queries, "clocks": clocks, "reset": list(self._reset)}

    def _compile(self, sql: Program, saved: state.State | None) -> Plan:
        script = _parse(sql)
        for need in script.inputs():
            if need.columns is None:
                hint = suggestion(need.name, script.names())
                advice = (
                    hint
                    or f" An Engine needs its columns: CREATE STREAM {need.name} (ts TIMESTAMP, ...) TIME ts;"
                )
                raise ProgramError(f'There is no stream "{need.name}".{advice}', need.place)

        def plan_with(pinned: tuple[str, ...]) -> Plan:
            return compile_plan(script, inferred={}, pinned=pinned, **self._settings)

        if saved is None:
            return plan_with(())
        from gridcep.compat.pins import state_pins

        return plan_with(state_pins(saved["runtime"], plan_with))

    def _load_tables(self, plan: Plan, tables: Mapping[str, Any]) -> None:
        given = {plan.source(name): data for name, data in tables.items()}
        for source in plan.sources:
            if not source.is_table or self._runtime.watermark(source.name) > BEGINNING:
                continue
            if source not in given:
                raise ProgramError(
                    f'The table {source.name} has no rows. Give tables={{"{source.name}": ...}}.',
                    source.place,
                )
            opened = _open(source.name, given[source], self._options)
            opened.declare([column.name for column in source.columns])
            for batch in read_whole(opened, source, self._set_aside):
                self._runtime.push(source.name, batch)
            self._runtime.advance(source.name, FOREVER)

    def _check_running(self) -> None:
        if self._finished:
            raise ProgramError("This engine has finished. Make a new one.")

    def _collect(self, made_by: Query, batch: Batch) -> None:
        if made_by.name.casefold() in self._subscribers:
            self._undelivered.append((made_by.name.casefold(), batch))

    def _work(self, rejects: Sequence[Reject] = ()) -> None:
        """Callbacks run after the engine's own work, so that one which fails or pushes cannot damage it."""
        self._runtime.run()
        before, self._incidents = self._incidents, (incidents := self._runtime.incidents())
        rejects = [*rejects, *(reject for late in incidents.late for reject in self._late(late))]
        while self._undelivered:
            name, batch = self._undelivered.pop(0)
            table = _for_users(pa.Table.from_batches([batch]), self._options.timezone)
            for callback in self._subscribers[name]:
                callback(table)
        for reject in rejects:
            self._set_aside(reject)
        for sentence in self._mishaps.keys_set_aside(before, incidents):
            warnings.warn(sentence, stacklevel=3)
        for sentence in self._mishaps.failures(before, incidents):
            raise DataError(sentence)

    def _late(self, late: Late) -> Iterator[Reject]:
        """An event that several rules lose is given once. One that is itself a result is given as it is."""
        pushed = {
            row: (name, event)
            for name in late.streams
            if (stream := self._streams.get(name.casefold()))
            for row, event in stream.find(late).items()
        }
        made_by = listed(sorted(late.streams) or self._mishaps.queries([late.stage]))
        for row, cause in enumerate(self._mishaps.late_causes(late)):
            name, event = pushed.get(row) or (made_by, late.events.slice(row, 1))
            for line in () if event is None else json_lines(event, self._options.timezone):
                yield Reject(name, Place(name), cause, line.decode().rstrip())

    def _set_aside(self, reject: Reject) -> None:
        if self._on_reject is None:
            warnings.warn(f"An event was set aside. {reject.place}: {reject.cause}", stacklevel=4)
        else:
            self._on_reject({"stream": reject.stream, "cause": reject.cause, "event": reject.text})


def _check(**arguments: object) -> None:
    for name, value in arguments.items():
        kind, wanted = _ARGUMENTS[name]
        if not isinstance(value, kind):
            raise ProgramError(f"{name} must be {wanted}, not {type(value).__name__}.")
        if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
            raise ProgramError(f"The keys of {name} must be text.")


def _parse(sql: Program) -> Script:
    if isinstance(sql, os.PathLike):
        return parse(read_text(sql), os.fspath(sql))
    if not isinstance(sql, str):
        raise ProgramError(f"The query must be text or a path, not {type(sql).__name__}.")
    if sql.endswith(".sql") and len(sql.split()) == 1:
        raise ProgramError(f'Text is taken for the query itself. For a file, give pathlib.Path("{sql}").')
    return parse(sql)


def _settings(timezone: str, functions: Functions | None) -> dict[str, Any]:
    typed = {}
    for name, entry in (functions or {}).items():
        match entry:
            case (function, str(result)) if callable(function):
                typed[name] = (function, named_type(result))
            case _:
                raise ProgramError(
                    f'Give the function "{name}" with the type of its result: (function, "DOUBLE").'
                )
    return {"timezone": timezone, "functions": typed}


def _read_options(timezone: str, options: Mapping[str, Any] | None) -> ReadOptions:
    zone(timezone)
    for name in options or {}:
        if name not in _OPTIONS:
            raise ProgramError(f'There is no option "{name}".{suggestion(name, _OPTIONS)}')
    return ReadOptions(timezone=timezone, **(options or {}))


def _open(name: str, data: Any, options: ReadOptions) -> Input:
    if isinstance(data, IOBase):
        raise ProgramError(f"Give the path of {name}'s file, not an open file.")
    paths = list(data) if isinstance(data, list | tuple) else [data]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        return FileInput(name, [os.fspath(path) for path in paths], options)
    return MemoryInput(data, options)


def _for_users(table: pa.Table, timezone: str) -> pa.Table:
    """Without the hidden columns, and with times shown in the zone."""
    shown = [index for index, name in enumerate(table.column_names) if not is_hidden(name)]
    return in_zone(table.select(shown), timezone)
