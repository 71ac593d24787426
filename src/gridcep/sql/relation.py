"""A stage, with the names by which a query can read it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice

from gridcep.model.errors import Place
from gridcep.model.events import DEFAULT_PRIORITY, PRIORITY, SEQ, TIME, is_hidden
from gridcep.model.expr import Call, Column, Expr, Named
from gridcep.model.types import BIGINT, DATE, TIMESTAMP
from gridcep.plan.basic import Select
from gridcep.plan.stage import Stage
from gridcep.plan.window import Counted, Cumulating, Hopping, Session
from gridcep.sql.names import unused

# Inside a query, its evidence: JSON objects with commas between them, so that joining two is cheap.
CAUSES = "$causes"
EVENT_TIME = Call(TIMESTAMP, (Column(BIGINT, TIME),), "from_micros")
# Subqueries that each compute on the time of the one before must not make this grow without end.
_LARGEST_OF_TIME = 60


class Edge(Enum):
    START = auto()
    END = auto()
    LAST_MOMENT = auto()


@dataclass(frozen=True)
class Bound:
    """Marks a column as an edge of a window that holds the event's time."""

    shape: Hopping
    edge: Edge
    # Whether the event is the window's result, and so has the window's last moment as its time.
    closed: bool = False


@dataclass(frozen=True)
class Moment(Expr):
    """Stands for an event's time, or for an edge of its window."""

    bound: Bound | None = None
    # After a join: how long after the result's time that event lies, at the least and at the most.
    least: int = 0
    most: int = 0

    @property
    def is_exact(self) -> bool:
        """Whether two results that agree in it have the same time."""
        return not (self.least or self.most) and (self.bound is None or self.bound.closed)


def around(of_time: Expr, least: int, most: int) -> Expr:
    """For the result of a join, from which the event with this value lies so far."""
    return of_time.rewrite(
        lambda e: replace(e, least=e.least + least, most=e.most + most) if isinstance(e, Moment) else None
    )


@dataclass(frozen=True)
class Attribute:
    """A column as a query sees it. Those whose names start with "$" belong to the event model."""

    name: str
    expr: Expr
    qualifier: str | None = None
    # Whether `*` includes it.
    starred: bool = True
    # Whether it always equals the event's TIME.
    is_time: bool = False
    bound: Bound | None = None
    # Whether it rises with TIME, and is equal only where that is.
    in_step: bool = False
    # If it is a time that is worked out from the event's alone: how, from a Moment.
    of_time: Expr | None = None

    @property
    def untimed(self) -> "Attribute":
        """For a relation whose events have other times."""
        return replace(self, is_time=False, bound=None, in_step=False, of_time=None)


@dataclass(frozen=True)
class Enclosure:
    """A context around a relation's events: no pattern or group reaches from one instance to another."""

    # Columns of the stage, which MATCH_RECOGNIZE and GROUP BY add to their keys.
    keys: tuple[str, ...]
    # Further columns of the stage that `aggregate` reads.
    needs: tuple[str, ...] = ()
    # The longest that an instance lasts.
    longest: int | None = None
    # Stands in for a Window over the whole input. From its input, keys and aggregates it builds a
    # stage that outputs those keys and aggregates.
    aggregate: Callable[[Stage, tuple[str, ...], tuple[Named, ...]], Stage] | None = None


@dataclass(frozen=True)
class PendingWindow:
    """Windows whose bounds are not a function of one event. A GROUP BY can spare working them out."""

    shape: Hopping | Cumulating | Session | Counted
    keys: tuple[Expr, ...]
    place: Place


@dataclass(frozen=True)
class Relation:
    stage: Stage
    attributes: tuple[Attribute, ...]
    # Whether TIME is real time, and not just an order.
    timed: bool = True
    # Holds where the stage has no PRIORITY column.
    priority: int = DEFAULT_PRIORITY
    enclosure: Enclosure | None = None
    window: PendingWindow | None = None

    @property
    def visible(self) -> tuple[Attribute, ...]:
        return tuple(attribute for attribute in self.attributes if not is_hidden(attribute.name))

    def has(self, column: str) -> bool:
        return bool(self.stage.schema.get_field_index(column) >= 0)

    def column(self, name: str) -> Column:
        """A column of the stage."""
        return Column(self.stage.schema.field(name).type, name)

    def columns_but(self, *names: str) -> tuple[str, ...]:
        """The stage's columns, without these, TIME and SEQ."""
        left_out = {TIME, SEQ, *names}
        return tuple(name for name in self.stage.schema.names if name not in left_out)

    def passed(self, names: Iterable[str]) -> tuple[Named, ...]:
        return tuple(Named(name, self.column(name)) for name in names)

    def carried(self) -> tuple[Named, ...]:
        """The hidden columns that go wherever the event goes."""
        return self.passed(name for name in (PRIORITY, CAUSES) if self.has(name))

    def describing(self, name: str, expr: Expr) -> Attribute:
        """An attribute for this expression, with what is known of its link to the event's time."""
        for known in self.attributes:
            if (known.is_time or known.bound or known.in_step or known.of_time) and known.expr == expr:
                return replace(known, name=name, qualifier=None, starred=True)
        return Attribute(name, expr, of_time=self.of_time(expr))

    def of_time(self, expr: Expr) -> Expr | None:
        if expr.type not in (TIMESTAMP, DATE) or any(islice(expr.walk(), _LARGEST_OF_TIME, None)):
            return None
        known: dict[Expr, Expr] = {EVENT_TIME: Moment(TIMESTAMP)}
        for each in self.attributes:
            if each.expr.type == TIMESTAMP and (each.is_time or each.bound):
                known[each.expr] = Moment(TIMESTAMP, None if each.is_time else each.bound)
            elif each.of_time:
                known[each.expr] = each.of_time
        found = expr.rewrite(known.get)
        return None if found.columns() or any(islice(found.walk(), _LARGEST_OF_TIME, None)) else found

    def qualified(self, qualifier: str) -> "Relation":
        renamed = (replace(old, qualifier=qualifier) for old in self.attributes)
        return replace(self, attributes=tuple(renamed))

    def extended(
        self, columns: Sequence[Named] = (), where: Expr | None = None, label: str = ""
    ) -> "Relation":
        """The events for which `where` holds, with `columns` added to the stage's or replacing them."""
        kept = self.passed(self.columns_but(*(column.name for column in columns)))
        stage = Select(inputs=(self.stage,), columns=(*kept, *columns), where=where, label=label)
        return replace(self, stage=stage)

    def computed(self, exprs: Sequence[Expr]) -> tuple["Relation", tuple[str, ...]]:
        """This relation with a column of its stage for each expression, and the names of those."""
        taken = set(self.stage.schema.names)
        added: dict[Expr, Named] = {}
        for expr in exprs:
            if not _is_plain(expr) and expr not in added:
                added[expr] = Named(unused(f"$value{len(added)}", taken), expr)
                taken.add(added[expr].name)
        names = tuple(
            expr.name if isinstance(expr, Column) and _is_plain(expr) else added[expr].name for expr in exprs
        )
        return (self.extended(tuple(added.values())) if added else self), names

    def settled(self) -> "Relation":
        """The same, but every attribute is a plain Column of the stage."""
        relation, names = self.computed([attribute.expr for attribute in self.attributes])
        if relation is self:
            return self
        pairs = zip(self.attributes, names, strict=True)
        return replace(
            relation, attributes=tuple(replace(a, expr=relation.column(name)) for a, name in pairs)
        )

    def projected(
        self,
        attributes: Sequence[Attribute],
        where: Expr | None = None,
        label: str = "",
        hidden: Sequence[Named] | None = None,
    ) -> "Relation":
        """Only these attributes, each in a column of its own name where that is free, and `hidden`.

        By default those are the carried columns.
        """
        hidden = self.carried() if hidden is None else hidden
        taken = {TIME, SEQ, PRIORITY, CAUSES}
        columns, outputs = [], []
        for old in attributes:
            name = unused(old.name, taken)
            taken.add(name)
            columns.append(Named(name, old.expr))
            column = Column(old.expr.type, name)
            outputs.append(replace(old, expr=column))
        stage = Select(inputs=(self.stage,), columns=(*columns, *hidden), where=where, label=label)
        return Relation(stage, tuple(outputs), self.timed, self.priority)


def _is_plain(expr: Expr) -> bool:
    return isinstance(expr, Column) and expr.name not in (TIME, SEQ)
