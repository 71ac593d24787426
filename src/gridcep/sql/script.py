"""A parsed program: its statements, what each reads, and the order in which they can be bound."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from gridcep.model.errors import Place, ProgramError, suggestion
from gridcep.model.events import CLOCK_FAULTS, QUALITY_EVENTS, VIOLATIONS
from gridcep.model.types import DOUBLE, TEXT, TIMESTAMP
from gridcep.sql import limits
from gridcep.sql.aliases import settle_aliases
from gridcep.sql.macros import expand_macros
from gridcep.sql.names import new_name, refuse_repeats
from gridcep.sql.syntax import Node

BARE_NAME = "result"
_REFERENCES = ("stream_name", "table_name", "declared_name")

# The streams that gridcep itself produces. The first column is the time.
BUILT_IN = {
    VIOLATIONS: {"ts": TIMESTAMP, "query": TEXT, "dimension": TEXT, "bound": DOUBLE, "measured": DOUBLE},
    QUALITY_EVENTS: {"ts": TIMESTAMP, "source": TEXT, "kind": TEXT, "query": TEXT, "detail": TEXT},
    CLOCK_FAULTS: {"ts": TIMESTAMP, "stream": TEXT, "device": TEXT, "fault": TEXT, "seconds": DOUBLE},
}


@dataclass(frozen=True)
class InputNeed:
    """What a reader must know about an input before the program can be bound."""

    name: str
    # None when they are to be inferred.
    columns: tuple[pa.Field, ...] | None = None
    # The column wanted as the time, as the query spells it.
    time_column: str | None = None
    # If so and no column is named, the first TIMESTAMP column is taken.
    needs_time: bool = False
    # Whether the time must be a TIMESTAMP. If not, a BIGINT that only gives an order will do.
    real_time: bool = False
    # Whether an aggregate such as last() takes its events in order of time, if they have one.
    wants_order: bool = False
    # The columns by which OVER orders it. With no other time, the first that is a TIMESTAMP is taken.
    ordered_by: tuple[str, ...] = ()
    is_table: bool = False
    place: Place | None = None


@dataclass(eq=False)
class Statement:
    name: str
    node: Node
    # All its nodes by kind, each kind in the order of the text.
    nodes: dict[str, list[Node]] = field(default_factory=dict)
    # The names that mean a query of its own WITH, and that query.
    local: dict[Node, Node] = field(default_factory=dict)
    # Its other names of streams, tables and contexts.
    references: list[Node] = field(default_factory=list)
    # What those stand for: the name in lower case, and as it was declared.
    reads: dict[str, str] = field(default_factory=dict)
    # The functions that it calls, in lower case.
    functions: frozenset[str] = frozenset()

    @property
    def is_bare(self) -> bool:
        return self.node.kind == "bare_query"

    @property
    def key(self) -> str:
        """Nothing can read a bare SELECT."""
        return "" if self.is_bare else self.name.casefold()

    @property
    def head(self) -> Node:
        """Where an error about the whole statement points."""
        return self.node if self.is_bare else self.node[0]


@dataclass(frozen=True)
class Script:
    # In the order of the text.
    statements: tuple[Statement, ...]
    # Each after all that it reads.
    ordered: tuple[Statement, ...]
    needs: tuple[InputNeed, ...]
    # The built-in streams that it reads, each as the need that it becomes if an input has its name.
    built_in: tuple[InputNeed, ...] = ()

    def given(self, names: Collection[str]) -> "Script":
        """With inputs of these names, which take the place of built-in streams."""
        keys = {name.casefold() for name in names}
        return replace(
            self,
            needs=(*self.needs, *(need for need in self.built_in if need.name.casefold() in keys)),
            built_in=tuple(need for need in self.built_in if need.name.casefold() not in keys),
        )

    def inputs(self) -> list[InputNeed]:
        """Declared inputs, then those that are only read; the built-in streams are not among them."""
        return list(self.needs)

    def names(self) -> list[str]:
        """All that the program declares."""
        return [statement.name for statement in self.statements if not statement.is_bare]


def statements_of(tree: Node) -> tuple[Statement, ...]:
    if not tree.children:
        raise ProgramError(
            "The program is empty. Write a SELECT or a CREATE STREAM.", Place(tree.document.file)
        )
    if len(tree.children) > limits.STATEMENTS:
        raise tree[limits.STATEMENTS].error(f"A program may have {limits.STATEMENTS:,} statements at most.")
    expand_macros(tree.children)
    statements = tuple(map(_statement, tree))
    first: dict[str, Statement] = {}
    for statement in statements:
        other = first.setdefault(statement.name.casefold(), statement)
        if other is statement:
            continue
        if statement.is_bare and other.is_bare:
            raise statement.head.error(
                "Only one SELECT can go without a name. Write CREATE STREAM name AS SELECT."
            )
        note = f' A bare SELECT is named "{BARE_NAME}".' if statement.is_bare or other.is_bare else ""
        raise statement.head.error(f"{other.name} is already declared on line {other.head.place.line}.{note}")
    return statements


def _statement(node: Node) -> Statement:
    statement = Statement(BARE_NAME if node.kind == "bare_query" else new_name(node[0]), node)
    settle_aliases(node)
    for part in node.walk():
        if part.children:
            statement.nodes.setdefault(part.kind, []).append(part)
    if "with" in statement.nodes:
        statement.local = dict(_local_names(node, {}))
    # What a macro reads counts for the statements that call it.
    kinds = () if node.kind == "macro" else _REFERENCES
    references = [name for kind in kinds for name in statement.nodes.get(kind, ())]
    statement.references = sorted((n for n in references if n not in statement.local), key=lambda n: n.start)
    statement.functions = frozenset(call[0].text.casefold() for call in statement.nodes.get("function", ()))
    return statement


def _local_names(node: Node, visible: dict[str, Node]) -> Iterator[tuple[Node, Node]]:
    if node.kind == "stream_name" and node[0].text.casefold() in visible:
        yield node, visible[node[0].text.casefold()]
    for child in node:
        if child.kind != "with":
            yield from _local_names(child, visible)
            continue
        refuse_repeats([query[0] for query in child.all("named_query")], "name")
        visible = dict(visible)
        for query in child.all("named_query"):
            own = {query[0].text.casefold(): query}
            yield from _local_names(query, visible | own if child.find("recursive") else visible)
            visible |= own


def spell_reads(statements: Sequence[Statement]) -> None:
    declared = {statement.key: statement.name for statement in statements if not statement.is_bare}
    spellings = {name.casefold(): name for name in BUILT_IN} | declared
    for statement in statements:
        for reference in statement.references:
            name = new_name(reference[0])
            if reference.kind == "declared_name" and name.casefold() not in declared:
                raise reference.error(f'"{name}" is not declared.{suggestion(name, declared.values())}')
            statement.reads[name.casefold()] = spellings.setdefault(name.casefold(), name)


def in_order(statements: Sequence[Statement]) -> tuple[Statement, ...]:
    """Each after those it reads."""
    by_key = {statement.key: statement for statement in statements}
    done: dict[Statement, None] = {}
    for root in statements:
        path = {root: iter(root.references)}
        while path:
            statement = next(reversed(path))
            reference = next(path[statement], None)
            if reference is None:
                done[path.popitem()[0]] = None
            elif (read := by_key.get(reference[0].text.casefold())) and read not in done:
                if read in path:
                    raise _cycle(path, read, reference)
                path[read] = iter(read.references)
    return tuple(done)


def read_by(ordered: Sequence[Statement], kinds: Collection[str], functions: set[str]) -> set[str]:
    """All that lies upstream of a statement with one of these kinds of node or functions."""
    keys: set[str] = set()
    for statement in reversed(ordered):
        has_kind = any(kind in statement.nodes for kind in kinds)
        if has_kind or statement.functions & functions or statement.key in keys:
            keys.update(statement.reads)
    return keys


def _cycle(path: Mapping[Statement, object], start: Statement, reference: Node) -> ProgramError:
    steps = list(path)
    names = [statement.name for statement in (*steps[steps.index(start) :], start)]
    shown = names if len(names) <= 20 else [*names[:10], "...", *names[-9:]]
    return reference.error(
        f"These depend on each other in a cycle: {' -> '.join(shown)}. Each reads the next."
    )
