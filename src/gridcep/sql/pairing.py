"""Pairs each event with the rows of another relation that fit it, and leaves the event its time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gridcep.compute.functions import call
from gridcep.model.events import SEQ
from gridcep.model.expr import Call, Column, Expr, Named
from gridcep.model.types import BIGINT, INTERVAL, TIMESTAMP
from gridcep.plan.basic import Select, Sort, Source
from gridcep.plan.graph import upstream
from gridcep.plan.join import Join
from gridcep.plan.lookup import Lookup
from gridcep.plan.unnest import Unnest
from gridcep.sql import event_model
from gridcep.sql.binder import Binder
from gridcep.sql.join_bounds import inequalities
from gridcep.sql.relation import CAUSES, EVENT_TIME, Moment, Relation, around
from gridcep.sql.rising import last_time, offsets
from gridcep.sql.situation_draft import is_known
from gridcep.sql.syntax import Node
from gridcep.sql.table_joins import claim, equalities, indexed_by
from gridcep.sql.values import constant_arrays


def is_on_tables(relation: Relation) -> bool:
    return all(stage.is_table for stage in upstream([relation.stage]) if isinstance(stage, Source))


class Pairing:
    """`right` has the other relation's attributes, in columns whose names the events do not have."""

    def __init__(self, binder: Binder, events: Relation, rows: Relation, name: str) -> None:
        self._binder, self._events, self._name = binder, events, name
        self._is_table = is_on_tables(rows)
        self._rows = rows
        self.taken = {*events.stage.schema.names, *rows.stage.schema.names}
        self.offered = {claim(f"{name}.{a.name}", self.taken): Named(a.name, a.expr) for a in rows.attributes}
        columns = (Column(a.expr.type, own) for own, a in zip(self.offered, rows.attributes, strict=True))
        pairs = list(zip(rows.attributes, columns, strict=True))
        timed = (replace(a, expr=column, of_time=rows.of_time(a.expr)) for a, column in pairs)
        self._timed = replace(rows, attributes=tuple(timed))
        self.right = replace(rows, attributes=tuple(replace(a.untimed, expr=column) for a, column in pairs))

    def relation(
        self, terms: Sequence[Expr], node: Node, *, outer: bool, aggregates: Sequence[Named] = ()
    ) -> tuple[Relation, dict[Expr, Expr]]:
        """The events with the rows' columns, or with aggregates over them. Also the `of_time` of those."""
        events, scope = self._events, self._binder.scope(self._events)
        if (arrays := constant_arrays(self._rows)) and not aggregates:
            return self._with_constants(arrays, terms, outer), {}
        pairs, rest = equalities(terms, self.offered)
        on = indexed_by(scope, pairs, self.taken)
        given = [Named(name, event) for name, (event, _) in on.items()]
        found = {name: column.expr for name, column in self.offered.items()}
        causes = claim("$row_causes", self.taken) if self._rows.has(CAUSES) and not aggregates else None
        found |= {causes: self._rows.column(CAUSES)} if causes else {}
        columns = {name: row for name, (_, row) in on.items()} | found
        settings = {
            "on": tuple(on),
            "kept": events.columns_but(),
            "found": tuple(found),
            "where": scope.call("and", *rest) if rest else None,
            "aggregates": tuple(aggregates),
            "outer": outer,
            "name": self._name,
            "place": node.place,
        }
        if self._is_table:
            rows, key = self._keyed(columns, list(on))
            lookup = Lookup(inputs=(rows, events.extended(given).stage), key=key, **settings)  # type: ignore[arg-type]
            return replace(events, stage=lookup), {}
        least, most, last = self._reach(terms)
        until = claim("$until", self.taken) if last is not None and (most is None or most > 0) else None
        given += [Named(until, last)] if until and last else []
        has_key = scope.call("and", *(is_known(row) for _, row in on.values())) if on else None
        named = tuple(Named(*column) for column in columns.items())
        stage = Join(
            inputs=(
                Select(inputs=(self._rows.stage,), columns=named, where=has_key, label="has a key"),
                events.extended(given).stage,
            ),
            back=None if least is None else -least,
            looks_ahead=most is None or most > 0,
            until=until,
            **settings,  # type: ignore[arg-type]
        )
        joined = replace(events, stage=stage)
        if causes:
            both = [joined.column(name) for name in (CAUSES, causes) if joined.has(name)]
            joined = joined.extended([Named(CAUSES, event_model.all_causes(both))])
        if least is None or most is None:
            return joined, {}
        return joined, {a.expr: around(a.of_time, least, most) for a in self._timed.attributes if a.of_time}

    def _with_constants(self, arrays: Sequence[Named], terms: Sequence[Expr], outer: bool) -> Relation:
        """Each event is tried with every row of VALUES, so it waits for nothing."""
        by_name = {named.name: named.expr for named in arrays}
        own = (Named(name, by_name[read]) for name, c in self.offered.items() for read in c.expr.columns())
        stage = Unnest(
            inputs=(self._events.stage,),
            kept=self._events.columns_but(),
            arrays=tuple(own),
            number=claim("$number", self.taken),
            where=call("and", terms) if terms else None,
            outer=outer,
        )
        return replace(self._events, stage=stage)

    def _keyed(self, columns: dict[str, Expr], on: Sequence[str]) -> tuple[Select | Sort, tuple[str, ...]]:
        """A table as a Lookup wants it, and its key."""
        source = self._rows.stage
        parts = map(self._rows.column, source.key) if isinstance(source, Source) and source.key else ()
        key = []
        for part in parts:
            key.append(
                next((name for name in on if columns[name] == part), None) or claim("$key", self.taken)
            )
            columns[key[-1]] = part
        rows = Select(inputs=(source,), columns=tuple(Named(*column) for column in columns.items()))
        if key:
            return rows, tuple(key)
        # Each row stands for itself. The sort numbers those of a query, and makes them hold at all times.
        numbered = Relation(
            rows if isinstance(source, Source) else Sort(inputs=(rows,), keys=(), timeless=True), ()
        )
        number = Named(claim("$key", self.taken), Column(BIGINT, SEQ))
        return Select(inputs=(numbered.stage,), columns=(*numbered.passed(columns), number)), (number.name,)

    def _reach(self, terms: Sequence[Expr]) -> tuple[int | None, int | None, Expr | None]:
        """The least and most by which a row's time can follow its event's, and its last time for an event."""
        scope, leasts, mosts, lasts = self._binder.scope(self._events), [], [], []
        for value, of_row, is_most in self._limits(terms):
            own = self._events.of_time(value)
            spans = offsets(own) if own else None, offsets(of_row)
            if own == of_row and isinstance(own, Moment) and own.is_exact:
                spans = (0, 0), (0, 0)
            if spans[0] and spans[1] and is_most:
                mosts.append(spans[0][1] - spans[1][0])
            elif spans[0] and spans[1]:
                leasts.append(spans[0][0] - spans[1][1])
            if is_most and (last := last_time(scope, of_row, scope.cast(value, TIMESTAMP))):
                # No row fits a NULL, so there is nothing to wait for.
                lasts.append(scope.call("case", scope.call("is_null", value), EVENT_TIME, last))
        last = (scope.call("least", *lasts) if lasts[1:] else lasts[0]) if lasts else None
        return max(leasts, default=None), min(mosts, default=None), last

    def _limits(self, terms: Sequence[Expr]) -> Iterator[tuple[Expr, Expr, bool]]:
        """A value of the event, one made of the row's time, and whether the first is its upper limit."""
        if not (self._events.timed and self._rows.timed):
            return
        for lesser, greater, _ in (each for term in terms for each in inequalities(term)):
            for value, row, is_most in (
                *_moved_over(greater, lesser, True),
                *_moved_over(lesser, greater, False),
            ):
                is_apart = value.columns().isdisjoint(self.offered) and row.columns() <= self.offered.keys()
                if is_apart and (of_row := self._timed.of_time(row)) and row.columns():
                    yield value, of_row, is_most


def _moved_over(value: Expr, row: Expr, is_most: bool) -> Iterator[tuple[Expr, Expr, bool]]:
    """The comparison as it is, and if it is one of a difference of times, with a time on each side."""
    yield value, row, is_most
    match row:
        case Call(function="-", args=(first, second)) if (
            first.type == second.type == TIMESTAMP and value.type == INTERVAL
        ):
            yield call("+", [second, value]), first, is_most
            yield call("-", [first, value]), second, not is_most
