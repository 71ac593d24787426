"""The ASOF JOIN of two streams: its condition, and looking up the latest event of the right side."""

from dataclasses import replace

from gridcep.model.expr import Column, Expr, Literal, Named
from gridcep.model.types import BOOLEAN, INTERVAL
from gridcep.plan.basic import Select
from gridcep.plan.lookup import Lookup
from gridcep.sql.binder import Binder
from gridcep.sql.event_model import event_time
from gridcep.sql.join_kinds import Inequality, asof_inequality, join_kind
from gridcep.sql.literals import duration
from gridcep.sql.relation import Relation
from gridcep.sql.situation_draft import is_known
from gridcep.sql.syntax import Node
from gridcep.sql.table_joins import claim, equalities, indexed_by, join_condition, merge_equals


class AsofJoin:
    """The condition of an ASOF JOIN of two streams, taken apart."""

    def __init__(self, binder: Binder, left: Relation, right: Relation, node: Node) -> None:
        self._scope, self._right, self._node = binder.scope(left), right, node
        self._taken = set(left.stage.schema.names)
        self._offered = {
            claim(f"$right.{a.name}", self._taken): Named(a.name, a.expr) for a in right.attributes
        }
        pairs = list(zip(self._offered, right.attributes, strict=True))
        own = [replace(a.untimed, expr=Column(a.expr.type, name)) for name, a in pairs]
        self._attributes, self._terms = join_condition(
            binder, left, replace(right, attributes=tuple(own)), node
        )
        self._pairs, rest = equalities(self._terms, self._offered)
        times = [Column(a.expr.type, name) for name, a in pairs if a.is_time]
        if as_of := node.child("stream", "subquery").find("as_of"):
            if rest or not times:
                raise as_of.error(
                    "For a stream, this takes only equalities in ON, and its time must be among its columns."
                )
            self.nearness = Inequality(event_time(), ">=", times[0])
            return
        self.nearness = asof_inequality(node, rest, self._offered.__contains__)
        self.by_times = left.describing("", self.nearness.left).is_time and self.nearness.right in times

    def latest(self) -> Relation:
        """For `left.ts >= right.ts`. Only one event of each key is kept, so it needs no time limit."""
        scope, events = self._scope, self._scope.relation
        on = indexed_by(scope, self._pairs, self._taken)
        rows = {name: row for name, (_, row) in on.items()} | {n: c.expr for n, c in self._offered.items()}
        # Unlike a table's, these rows must be awaited in order of time, as those of a context are.
        never = claim("$withdraws", self._taken)
        rows[never] = Literal(BOOLEAN, False)
        # Among such rows NULL would equal NULL.
        has_key = scope.call("and", *(is_known(row) for _, row in on.values())) if on else None
        columns = tuple(Named(*row) for row in rows.items())
        source = self._node.child("stream", "subquery")[0]
        stage = Lookup(
            inputs=(
                Select(inputs=(self._right.stage,), columns=columns, where=has_key, label="has a key"),
                events.extended([Named(name, event) for name, (event, _) in on.items()]).stage,
            ),
            key=tuple(on),
            on=tuple(on),
            kept=events.columns_but(),
            found=tuple(self._offered),
            where=self._is_recent(),
            outer=join_kind(self._node).name == "LEFT",
            withdraws=never,
            of_stream=True,
            name=source.label if source.kind == "stream_name" else "a query",
            place=self._node.place,
        )
        joined = replace(events, stage=stage, attributes=self._attributes)
        return joined if stage.outer else merge_equals(joined, self._terms, self._offered)

    def _is_recent(self) -> Expr | None:
        if (limit := self._node.find("within")) is None:
            return None
        age = self._scope.call("-", event_time(), self.nearness.right)
        return self._scope.call("<", age, Literal(INTERVAL, duration(limit[0])))
