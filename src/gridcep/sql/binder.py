"""Turns one statement into stages. Each part of the language plugs in as an Extension."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gridcep.model.events import is_hidden
from gridcep.model.expr import Column
from gridcep.model.qos import Qos, QualityTerm
from gridcep.model.types import TIMESTAMP
from gridcep.plan.basic import Source
from gridcep.sql import event_model
from gridcep.sql.names import new_name, refuse_repeats
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.resolver import Environment
from gridcep.sql.scope import Scope
from gridcep.sql.script import InputNeed, Statement
from gridcep.sql.syntax import Node

Refinement = Callable[["Binder", Relation, Node], Relation]


@dataclass(frozen=True)
class Extension:
    """Handlers by kind of node."""

    # Give a Source for an input, a Relation for a derived stream, or anything else for `Binder.lookup`.
    statements: Mapping[str, Callable[["Binder", Node], object]] = field(default_factory=dict)
    # For the statements that give a Source: what a reader must know before the program is bound.
    inputs: Mapping[str, Callable[[Node], InputNeed]] = field(default_factory=dict)
    relations: Mapping[str, Callable[["Binder", Node], Relation]] = field(default_factory=dict)
    # What may follow an item in FROM, and what may follow a statement's query.
    suffixes: Mapping[str, Refinement] = field(default_factory=dict)
    clauses: Mapping[str, Refinement] = field(default_factory=dict)
    # The kinds of node that need their events to have real times.
    timed: frozenset[str] = frozenset()
    # For an item of FROM that takes over parts of its `select`: gives its relation, and what is left of that.
    selects: Mapping[str, Callable[["Binder", Node], tuple[Relation, Node]]] = field(default_factory=dict)

    def __or__(self, other: "Extension") -> "Extension":
        return Extension(
            {**self.statements, **other.statements},
            {**self.inputs, **other.inputs},
            {**self.relations, **other.relations},
            {**self.suffixes, **other.suffixes},
            {**self.clauses, **other.clauses},
            self.timed | other.timed,
            {**self.selects, **other.selects},
        )


@dataclass(frozen=True)
class DerivedTable:
    """What CREATE TABLE ... AS stands for. `by_group` is set if a join can work out each event's group."""

    rows: Relation
    by_group: Any = None


@dataclass
class Binder:
    language: Extension
    environment: Environment
    statement: Statement
    # What the names of the program stand for, by name in lower case: all that this statement reads.
    known: Mapping[str, object]
    # Whether the events that the statement reads are to be carried along as evidence.
    evidence: bool = False
    # What decides between equal times, by name in lower case: the order of declaration, then of mention.
    ranks: Mapping[str, int] = field(default_factory=dict)
    qos: Qos = field(default_factory=Qos)
    quality: tuple[QualityTerm, ...] = ()
    # The queries named by WITH.
    named: dict[Node, Relation] = field(default_factory=dict)

    @property
    def timezone(self) -> str:
        return self.environment.timezone

    def scope(self, relation: Relation) -> Scope:
        return Scope(self.environment, relation)

    def relation(self, node: Node) -> Relation:
        """From a `query`, a `from`, a `stream_name`, a `table_name` or an item of FROM."""
        return self.language.relations[node.kind](self, node)

    def lookup(self, name: Node) -> Any:
        """What a `stream_name`, `table_name` or `declared_name` stands for."""
        if name in self.statement.local:
            return self.named[self.statement.local[name]]
        return self.known[name[0].text.casefold()]

    def is_table(self, name: Node) -> bool:
        """Whether the name stands for a table from a file."""
        return isinstance(found := self.lookup(name), Source) and found.is_table

    def refuse_table(self, source: Node) -> None:
        if source.kind == "stream_name" and self.is_table(source):
            raise source.error(
                f"{source[0].text} is a table, and its rows are no events. Look them up with JOIN."
            )

    def rank(self, source: Node) -> int:
        """Where the events of a stream or query stand among those of equal time."""
        names = list(self._names_in(source))
        # A table that is looked up brings no events.
        streams = [n for n in names if isinstance(self.lookup(n), Source | Relation) and not self.is_table(n)]
        return min((self.ranks[name[0].text.casefold()] for name in streams or names), default=0)

    def _names_in(self, source: Node) -> Iterator[Node]:
        """Those of the program's streams and tables, also behind the names of a WITH."""
        pending, seen = [source], set()
        while pending:
            for name in pending.pop().walk():
                if name.kind != "stream_name":
                    continue
                if (named := self.statement.local.get(name)) is None:
                    yield name
                elif named not in seen:
                    seen.add(named)
                    pending.append(named)

    def stream(self, name: Node) -> Relation:
        """The events of a stream or the rows of a table, under its name."""
        found = self.lookup(name)
        if name in self.statement.local:
            return self.named[self.statement.local[name]].qualified(name[0].text)
        if isinstance(found, DerivedTable):
            return found.rows.qualified(name[0].text)
        if not isinstance(found, Source | Relation):
            raise name.error(f"{name[0].text} is not a stream or a table, so it has no rows to read.")
        relation = of_source(found) if isinstance(found, Source) else found
        spelt = self.statement.reads[name[0].text.casefold()]
        is_cause = self.evidence and not self.is_table(name)
        return event_model.as_read(relation, spelt, self.statement.functions, is_cause).qualified(
            name[0].text
        )

    def aliased(self, relation: Relation, parent: Node) -> Relation:
        """Under the `alias` among the node's children, if there is one."""
        alias = parent.find("alias")
        return renamed(relation, alias).qualified(alias[0].text) if alias else relation

    def require_time(self, relation: Relation, node: Node) -> None:
        if not relation.timed:
            raise node.error(
                "This needs events that have a time, and these have none. "
                "Declare their stream with a TIMESTAMP column: CREATE STREAM name (...) TIME column."
            )


def of_source(source: Source) -> Relation:
    time = None if source.only_orders else source.time_column
    attributes = tuple(
        Attribute(column.name, Column(column.type, column.name), is_time=column.name == time)
        for column in source.columns
        if not is_hidden(column.name)
    )
    timed = any(attribute.is_time and attribute.expr.type == TIMESTAMP for attribute in attributes)
    return Relation(source, attributes, timed, source.priority)


def renamed(relation: Relation, parent: Node) -> Relation:
    """With the `column_names` among the node's children, if there are any."""
    names = parent.find("column_names")
    if names is None:
        return relation
    refuse_repeats(names.children, "column")
    old = [attribute for attribute in relation.visible if attribute.starred]
    if len(old) != len(names.children):
        raise names.error(f"There are {len(old)} columns, but {len(names.children)} names for them.")
    new = [replace(attribute, name=new_name(name)) for attribute, name in zip(old, names, strict=True)]
    return replace(relation, attributes=(*new, *(a for a in relation.attributes if is_hidden(a.name))))
