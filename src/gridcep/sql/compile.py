"""Text to plan, in two steps, between which the caller finds out the columns of undeclared inputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import pyarrow as pa

from gridcep.compute import installed
from gridcep.compute.functions import call
from gridcep.model.errors import Document, Place, ProgramError, suggestion
from gridcep.model.events import DEFAULT_PRIORITY, EVIDENCE, PRIORITY, PRODUCER, RECEIVED, is_hidden
from gridcep.model.expr import Literal, Named
from gridcep.model.qos import Qos
from gridcep.model.time import zone
from gridcep.model.types import BIGINT, TEXT, TIMESTAMP
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query, upstream
from gridcep.plan.rewrites import narrow_sources, optimize
from gridcep.plan.sharing import share_scans
from gridcep.sql import event_model, inference, lexer
from gridcep.sql.binder import Binder
from gridcep.sql.language import LANGUAGE
from gridcep.sql.names import unused
from gridcep.sql.parser import parse_tree
from gridcep.sql.relation import Relation
from gridcep.sql.requirements import qos_of
from gridcep.sql.resolver import Environment, UserFunction
from gridcep.sql.script import (
    BUILT_IN,
    InputNeed,
    Script,
    Statement,
    in_order,
    read_by,
    spell_reads,
    statements_of,
)
from gridcep.sql.syntax import Node
from gridcep.sql.values import NOTHING


def parse_statements(text: str | bytes, file: str) -> tuple[Statement, ...]:
    """They may be only a part of a program, so the names that they read are not looked up."""
    return statements_of(parse_tree(lexer.document(text, file)))


def parse(text: str | bytes, file: str = "query") -> Script:
    statements = parse_statements(text, file)
    spell_reads(statements)
    ordered = in_order(statements)
    declared = [LANGUAGE.inputs[s.node.kind](s.node) for s in statements if s.node.kind in LANGUAGE.inputs]
    undeclared = inference.undeclared_inputs(statements, ordered, LANGUAGE.timed)
    reserved = {name.casefold() for name in BUILT_IN}
    built_in = tuple(need for need in undeclared if need.name.casefold() in reserved and not need.is_table)
    needs = (*declared, *(need for need in undeclared if need not in built_in))
    return Script(statements, ordered, needs, built_in)


def parse_qos(text: str) -> Qos:
    """Requirements as they follow the word QOS."""
    # The text gets a line of its own, so that an error's column and caret fit it.
    lead = "SELECT 1 QOS\n"
    try:
        tree = parse_tree(Document("qos", lead + lexer.document(text, "qos").text))
        clauses = tree[0].inside("clauses")
        if len(tree.children) > 1 or len(clauses) != 1:
            raise ProgramError("Write only requirements, such as: latency <= 2000 ms AND priority = 1.")
        return replace(qos_of(clauses[0]), place=None)
    except ProgramError as error:
        place = (
            replace(error.place, line=error.place.line - 1) if error.place and error.place.line > 1 else None
        )
        raise ProgramError(error.message, place or Place("qos")) from None


def compile_plan(
    script: Script,
    *,
    inferred: Mapping[str, pa.Schema] | None = None,
    timezone: str = "UTC",
    functions: Mapping[str, UserFunction] | None = None,
    evidence: bool = False,
    qos: Mapping[str, str] | None = None,
    tables: Collection[str] = (),
    finite: bool = False,
    pinned: Collection[str] = (),
) -> Plan:
    """`inferred` has the columns of the undeclared inputs, and `tables` says which of those are tables.

    With `evidence`, every query's output has an EVIDENCE column. `qos` replaces the QOS clauses of queries.
    `finite` inputs can be sorted, so an aggregate such as last() gets even undeclared ones in order of time.
    `pinned` names, in lower case, the queries that keep the layout of their saved state.
    """
    zone(timezone)
    environment = Environment(
        timezone, {name.casefold(): f for name, f in {**installed.typed(), **(functions or {})}.items()}
    )
    planner = _Planner(
        script.given(inferred or ()),
        environment,
        {name.casefold(): parse_qos(text) for name, text in (qos or {}).items()},
        frozenset(pinned),
    )
    planner.add_undeclared(
        {name.casefold(): s for name, s in (inferred or {}).items()}, {n.casefold() for n in tables}, finite
    )
    causes = read_by(script.ordered, (), {"evidence"})
    for statement in script.ordered:
        try:
            planner.add(statement, evidence or "evidence" in statement.functions or statement.key in causes)
        except RecursionError:
            raise statement.head.error("This is nested too deeply. Split it into several steps.") from None
    plan = planner.plan()
    for name in qos or ():
        plan.query(name)
    return share_scans(narrow_sources(plan))


@dataclass
class _Planner:
    script: Script
    environment: Environment
    overrides: Mapping[str, Qos]
    pinned: frozenset[str]
    # These two go by name in lower case.
    known: dict[str, object] = field(default_factory=dict)
    strata: dict[str, int] = field(default_factory=dict)
    queries: dict[Statement, Query] = field(default_factory=dict)
    # The sources and the queries' outputs, by object. A query's rewrites stop at these.
    settled: set[object] = field(default_factory=lambda: {NOTHING})

    def __post_init__(self) -> None:
        called = {name for statement in self.script.statements for name in statement.functions}
        wanted = {"producer": pa.field(PRODUCER, TEXT), "reception_time": pa.field(RECEIVED, TIMESTAMP)}
        self._ranks = {statement.key: rank for rank, statement in enumerate(self.script.statements)}
        self._driver_columns = [column for function, column in wanted.items() if function in called]

    def add_undeclared(self, schemas: Mapping[str, pa.Schema], tables: Collection[str], finite: bool) -> None:
        declared = {statement.key for statement in self.script.statements}
        for need in self.script.needs:
            key = need.name.casefold()
            if key not in declared:
                if key not in schemas:
                    raise self._unknown(need, schemas)
                self._add_source(key, _inferred(need, schemas[key], need.is_table or key in tables, finite))
        read = {need.name.casefold() for need in self.script.built_in}
        for name, types in BUILT_IN.items():
            if name.casefold() in read:
                columns = tuple(pa.field(*column) for column in types.items())
                source = Source(name=name, columns=columns, time_column="ts", built_in=True)
                self._add_source(name.casefold(), source)

    def _unknown(self, need: InputNeed, given: Collection[str]) -> ProgramError:
        noun = "table" if need.is_table else "stream"
        hint = suggestion(need.name, [*self.script.names(), *given, *BUILT_IN])
        advice = hint or f" Declare it with CREATE {noun.upper()}, or give it as an input."
        return ProgramError(f'There is no {noun} "{need.name}".{advice}', need.place)

    def _add_source(self, key: str, source: Source) -> None:
        if self._driver_columns and not source.is_table:
            source = replace(source, columns=(*source.columns, *self._driver_columns))
        self.known[key] = source
        self.settled.add(source)

    def add(self, statement: Statement, evidence: bool) -> None:
        # Undeclared streams go by this statement's own order, so that no other rule bears on its answer.
        ranks = {key: self._ranks.get(key, len(self._ranks) + at) for at, key in enumerate(statement.reads)}
        binder = Binder(
            LANGUAGE,
            replace(self.environment, name=statement.name, is_pinned=statement.key in self.pinned),
            statement,
            self.known,
            evidence,
            ranks,
        )
        result = LANGUAGE.statements[statement.node.kind](binder, statement.node)
        self.strata[statement.key] = max((self.strata.get(key, 0) for key in statement.reads), default=0)
        if isinstance(result, Source):
            self._add_source(statement.key, result)
        elif isinstance(result, Relation):
            self.strata[statement.key] += 1
            self.known[statement.key] = self._add_query(binder, result, statement.node)
        else:
            self.known[statement.key] = result

    def _add_query(self, binder: Binder, relation: Relation, node: Node) -> Relation:
        statement = binder.statement
        for clause in node.inside("clauses"):
            relation = LANGUAGE.clauses[clause.kind](binder, relation, clause)
        binder.qos = self.overrides.get(statement.name.casefold(), binder.qos)
        output = _output(binder, relation)
        stage = optimize(output.stage, self.settled)
        self.settled.add(stage)
        self.queries[statement] = Query(
            statement.name,
            stage,
            self.strata[statement.key],
            tuple(statement.reads.values()),
            binder.qos,
            binder.quality,
            node.source,
            statement.head.place,
        )
        return replace(output, stage=stage)

    def plan(self) -> Plan:
        keys = dict.fromkeys([*(statement.key for statement in self.script.statements), *self.known])
        sources = [source for key in keys if isinstance(source := self.known[key], Source)]
        queries = [
            self.queries[statement] for statement in self.script.statements if statement in self.queries
        ]
        if NOTHING in upstream(query.stage for query in queries):
            sources.append(NOTHING)
        pinned = tuple(sorted(self.pinned.intersection(query.name.casefold() for query in queries)))
        return Plan(tuple(sources), tuple(queries), self.environment.timezone, pinned)


def _inferred(need: InputNeed, schema: pa.Schema, is_table: bool, finite: bool) -> Source:
    schema = pa.schema([column for column in schema if not is_hidden(column.name)])
    time = None if is_table else inference.time_column(need, schema)
    is_sorted = finite and need.wants_order and not need.real_time
    order = inference.order_column(schema) if is_sorted and not (is_table or time) else None
    return Source(
        name=need.name,
        columns=tuple(schema),
        time_column=time or order,
        only_orders=order is not None,
        declared=False,
        is_table=is_table,
        place=need.place,
    )


def _output(binder: Binder, relation: Relation) -> Relation:
    """A query's result as others see it: its own columns under distinct names, its priority and evidence."""
    names: dict[str, None] = {}
    attributes = []
    for attribute in relation.visible:
        if attribute.starred:
            name = unused(attribute.name, names)
            names[name] = None
            attributes.append(replace(attribute, name=name, qualifier=None))
    hidden = []
    asked = binder.qos.priority
    if relation.has(PRIORITY):
        level = relation.column(PRIORITY)
        is_raised = asked is not None and asked < DEFAULT_PRIORITY
        hidden.append(Named(PRIORITY, call("least", [level, Literal(BIGINT, asked)]) if is_raised else level))
    if binder.evidence:
        hidden.append(Named(EVIDENCE, event_model.evidence_of(relation)))
    priority = asked or relation.priority
    if relation.priority < DEFAULT_PRIORITY:
        priority = min(priority, relation.priority)
    return replace(relation.projected(attributes, hidden=hidden), priority=priority)
