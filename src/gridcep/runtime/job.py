"""An application over finite inputs: finds their types, plans, and starts again when a file surprises."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from gridcep.connectors.files.input import FileInput, Reread
from gridcep.connectors.files.prefilter import prefilter_of
from gridcep.formats.parallel import Threads
from gridcep.formats.profile import Fallback
from gridcep.model.errors import DataError, ProgramError, suggestion
from gridcep.model.events import QUALITY_EVENTS, VIOLATIONS, Batch, Reject
from gridcep.model.types import TEXT
from gridcep.node.ends import Deliver, InOrder, is_shuffled
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, upstream
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.retyping import Schemas, holds_for_any_types, retyped, types_that_compile
from gridcep.runtime.timeline import Arrival, read_ahead, rounds
from gridcep.sql.compile import compile_plan
from gridcep.sql.resolver import NoSuchColumn
from gridcep.sql.script import Script
from gridcep.sql.usage import usage_of

_Outcome = TypeVar("_Outcome")
Rounds = Iterator[list[Arrival]]
_SHOWN_REJECTS = 5
# The part of a text column's values that must be numbers or times for it to be read as such.
_LEAST_COMPARED = 0.1
_AS_TEXT = (
    'The column "{column}" of {name} is compared or sorted as text, in which 10 comes before 9. '
    "For numbers, write TRY_CAST({column} AS DOUBLE), or name its other values with --null."
)
_EVENTS_PER_STAGE = 500
_LARGEST_HELPING = 1 << 20


class Input(Protocol):
    """Files, or data in memory."""

    @property
    def fraction_read(self) -> float: ...

    def declare(self, names: list[str]) -> None: ...

    def schema(self, time_column: str | None, needs_real_time: bool) -> pa.Schema: ...

    def settle(self, only_names: bool) -> bool:
        """Looks at all of the data, or at as much as shows all columns; true if that changed the schema."""

    def fallback(self, column: pa.Field) -> Fallback:
        """What an inferred column could be read as instead."""

    def batches(self, source: Source, on_reject: Callable[[Reject], None]) -> Iterator[Batch]: ...

    def close(self) -> None: ...


class AllRejected(DataError):
    """A file has rows, and not one of them could be read."""


class _Reading:
    """One pass over an input, which notes what each of its files lost."""

    def __init__(self, opened: Input, source: Source, on_reject: Callable[[Reject], None]) -> None:
        self._opened, self._source, self._on_reject = opened, source, on_reject
        self._has_rows = False
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, Reject] = {}

    def batches(self) -> Iterator[Batch]:
        for batch in self._opened.batches(self._source, self._reject):
            self._has_rows |= batch.num_rows > 0
            yield batch

    @property
    def filtered_out(self) -> int:
        return self._opened.filtered_out if isinstance(self._opened, FileInput) else 0

    def _reject(self, reject: Reject) -> None:
        self._counts[reject.place.file] += 1
        self._firsts.setdefault(reject.place.file, reject)
        self._on_reject(reject)

    def require_rows(self) -> None:
        """A run that went on without a whole file would pass for a good one."""
        opened = self._opened
        for file, first in self._firsts.items():
            if not (file in opened.accepted_from if isinstance(opened, FileInput) else self._has_rows):
                whole = "this file" if isinstance(opened, FileInput) else self._source.name
                lost = f"Every row of {whole} was rejected, {self._counts[file]:,} in all."
                raise AllRejected(f"{lost} The first: {first.cause}", first.place)


@dataclass
class Tally:
    """One pass over the inputs. Every row read is either accepted or rejected."""

    accepted: int = 0
    rejected: int = 0
    first_rejects: list[Reject] = field(default_factory=list)
    # Of the accepted rows, those that the reader left out, by the name of their input.
    filtered_out: Counter[str] = field(default_factory=Counter)

    @property
    def read(self) -> int:
        return self.accepted + self.rejected


@dataclass
class Job:
    script: Script
    inputs: Mapping[str, Input]
    # Keyword arguments of `compile_plan`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False
    on_reject: Callable[[Reject], None] = lambda reject: None
    tally: Tally = field(default_factory=Tally)
    # Whether readers may leave out the rows that no query would get past its first filter.
    prefilters: bool = False

    def __post_init__(self) -> None:
        self._warnings: list[str] = []
        self.script = self.script.given(self.inputs)

    def run(self, drive: Callable[[Plan, Rounds], _Outcome]) -> _Outcome:
        """Calls `drive` until one pass gets through. Each call must forget what an earlier one produced."""
        try:
            while True:
                self.tally = Tally()
                try:
                    plan = self.plan()
                    with closing(read_ahead(self._rounds(plan))) as arrivals:
                        return drive(plan, arrivals)
                except Reread:
                    continue
        finally:
            self.close()

    def close(self) -> None:
        for opened in self.inputs.values():
            opened.close()

    def plan(self) -> Plan:
        # Some callers add inputs to a job that they have made.
        self.script = self.script.given(self.inputs)
        self._check_names()
        self._warnings = []
        schemas, usage = self._schemas(), usage_of(self.script)
        # The rest of a file may hold the numbers that its sample does not.
        doubted = {name for name, _, other in self._text_among(schemas, usage.compared) if not other.has_ids}
        if sum(self._given(name).settle(False) for name in doubted):
            schemas = self._schemas()
        try:
            plan = self._compile(schemas)
        except ProgramError as refusal:
            with self._hinting_at_headers():
                schemas = self._mended(schemas, refusal)
            plan = self._compile(schemas)
        for name, column, other in self._text_among(schemas, usage.compared | usage.sorted_by):
            # A comparison is worth rejecting the other values for. An order is not.
            least = _LEAST_COMPARED if column.casefold() in usage.compared else 1
            if other.type is not None and other.share >= least and not other.has_ids:
                with suppress(ProgramError):
                    plan = self._compile(changed := retyped(schemas, {(name, column): other.type}))
                    schemas = changed
                    continue
            if other.misorders:
                self._warnings.append(_AS_TEXT.format(name=name, column=column))
        return plan

    def pin(self, pinned: tuple[str, ...]) -> Plan:
        """From now on these queries keep the layout of their saved state."""
        self.settings = {**self.settings, "pinned": pinned}
        return self.plan()

    @property
    def notes(self) -> list[str]:
        """What the user should hear about the inputs, once they have been read."""
        files = [opened for opened in self.inputs.values() if isinstance(opened, FileInput)]
        return [*(note for opened in files for note in opened.notes), *self._warnings]

    def _text_among(self, schemas: Schemas, names: frozenset[str]) -> list[tuple[str, str, Fallback]]:
        return [
            (name, column.name, self._given(name).fallback(column))
            for name, schema in schemas.items()
            for column in schema
            if column.type == TEXT and column.name.casefold() in names
        ]

    def _mended(self, schemas: Schemas, refusal: ProgramError) -> Schemas:
        """The types came from a sample, and the whole file may be what the query expects."""
        only_names = holds_for_any_types(refusal, self._compile, schemas)
        if sum(self._given(name).settle(only_names) for name in schemas):
            schemas = self._schemas()
        elif only_names:
            raise refusal
        named = {
            node.text.casefold()
            for each in self.script.statements
            for node in each.node.walk()
            if not node.children
        }
        fallbacks = {
            (name, column.name): other.type
            for name, schema in schemas.items()
            for column in schema
            if column.type == TEXT or column.name.casefold() in named
            if (other := self._given(name).fallback(column)).type is not None
            if other.share >= (0.5 if other.has_ids else _LEAST_COMPARED)
        }
        return retyped(schemas, types_that_compile(self._compile, schemas, fallbacks))

    @contextmanager
    def _hinting_at_headers(self) -> Iterator[None]:
        try:
            yield
        except NoSuchColumn as error:
            files = [opened for opened in self.inputs.values() if isinstance(opened, FileInput)]
            if bare := next((each.name for each in files if each.facts.get("header") == "none"), None):
                error.message += f" No header was found in {bare}: see --header-row and --columns."
            raise

    def _given(self, name: str) -> Input:
        opened = self._input(name)
        assert opened is not None
        return opened

    @property
    def fraction_read(self) -> float:
        return min((opened.fraction_read for opened in self.inputs.values()), default=1.0)

    def _input(self, name: str) -> Input | None:
        return next(
            (opened for given, opened in self.inputs.items() if given.casefold() == name.casefold()), None
        )

    def _check_names(self) -> None:
        needs = self.script.inputs()
        known = [need.name for need in needs]
        for need in needs:
            if need.columns is None and self._input(need.name) is None:
                hint = suggestion(need.name, [*self.inputs, *self.script.names()])
                advice = hint or f" Declare it, or give it as an input: --input {need.name}=PATH."
                raise ProgramError(f'There is no stream "{need.name}".{advice}', need.place)
        for name in self.inputs:
            if name.casefold() not in map(str.casefold, known):
                hint = suggestion(name, known) or f" Its inputs are: {', '.join(known) or 'none'}."
                raise ProgramError(f'The program has no input "{name}".{hint}')

    def _compile(self, schemas: Mapping[str, pa.Schema]) -> Plan:
        return compile_plan(self.script, inferred=schemas, finite=True, **self.settings)

    def _schemas(self) -> Schemas:
        """Those of the undeclared inputs."""
        inferred = {}
        for need in self.script.inputs():
            if (opened := self._input(need.name)) is None:
                continue
            if need.columns is None:
                inferred[need.name] = opened.schema(need.time_column, need.real_time)
            else:
                opened.declare([column.name for column in need.columns])
        return inferred

    def _rounds(self, plan: Plan) -> Generator[list[Arrival], None, None]:
        used = {stage.id for stage in upstream(query.stage for query in plan.queries)}
        readings = {}
        for source in plan.sources:
            if (opened := self._input(source.name)) is not None:
                if self.prefilters and isinstance(opened, FileInput):
                    opened.prefilter = prefilter_of(plan, source)
                readings[source] = _Reading(opened, source, self.reject)
            elif source.id in used and not (source.built_in or source.name in (VIOLATIONS, QUALITY_EVENTS)):
                kind, flag = ("table", "--table") if source.is_table else ("stream", "--input")
                raise ProgramError(
                    f"The {kind} {source.name} has no input. Give {flag} {source.name}=PATH.", source.place
                )
        return self._read(readings)

    def _read(self, readings: Mapping[Source, _Reading]) -> Generator[list[Arrival], None, None]:
        yield from rounds(
            {source: self._counted(source.name, reading) for source, reading in readings.items()}
        )
        for reading in readings.values():
            reading.require_rows()

    def _counted(self, name: str, reading: _Reading) -> Iterator[Batch]:
        tally = self.tally
        for batch in reading.batches():
            tally.accepted += batch.num_rows + reading.filtered_out - tally.filtered_out[name]
            tally.filtered_out[name] = reading.filtered_out
            yield batch

    def reject(self, reject: Reject) -> None:
        if self.strict:
            raise DataError(reject.cause, reject.place)
        self.tally.rejected += 1
        if len(self.tally.first_rejects) < _SHOWN_REJECTS:
            self.tally.first_rejects.append(reject)
        self.on_reject(reject)


def read_whole(opened: Input, source: Source, on_reject: Callable[[Reject], None]) -> list[Batch]:
    """All rows of a declared input, such as a reference table."""
    with closing(opened):
        while True:
            rejects: list[Reject] = []
            reading = _Reading(opened, source, rejects.append)
            try:
                batches = list(reading.batches())
            except Reread:
                continue
            for reject in rejects:
                on_reject(reject)
            reading.require_rows()
            return batches


def run_embedded(plan: Plan, arrivals: Rounds, deliver: Deliver, until: int | None = None) -> Runtime:
    """Runs to the end of the inputs on one node."""
    with closing(Threads()) as crew:
        return _run(plan, arrivals, deliver, until, crew)


def _run(plan: Plan, arrivals: Rounds, deliver: Deliver, until: int | None, crew: Threads) -> Runtime:
    # A turn of every unit has a fixed cost, so a large plan takes its events in larger helpings.
    helping = min(_EVENTS_PER_STAGE * len(plan.stages), _LARGEST_HELPING)
    runtime = Runtime(
        plan,
        deliver,
        adjust=lambda limits: replace(
            limits, queue=max(limits.queue, 2 * helping), unhurried=True, crew=crew
        ),
    )
    for name, consumer in runtime.consumers.items():
        if is_shuffled(stage := consumer.query.stage):
            runtime.node.units[stage.id].connect(name, InOrder(stage, consumer))
    waiting = 0
    for arrived in arrivals:
        for arrival in arrived:
            if arrival.batch is not None:
                runtime.push(arrival.source.name, arrival.batch)
                waiting += arrival.batch.num_rows
            runtime.advance(arrival.source.name, arrival.watermark)
        if waiting >= helping:
            runtime.run()
            waiting = 0
    runtime.finish(until)
    return runtime
