"""FROM ALARM, and THROTTLE."""

from dataclasses import replace

from gridcep.model.expr import Column, Expr, Literal, Named
from gridcep.model.types import TEXT, TIMESTAMP
from gridcep.plan.alarm import CLEARED_AT, RAISED_AT, Alarm, Quorum, Trigger
from gridcep.plan.context import Throttle
from gridcep.sql import event_model
from gridcep.sql.binder import Binder, Extension
from gridcep.sql.literals import duration
from gridcep.sql.names import new_name, refuse_repeats
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.scope import Scope
from gridcep.sql.syntax import Node

_QUORUMS = {"alarm_any": Quorum.ANY, "alarm_every": Quorum.EVERY}
_OPPOSITE = {Quorum.LATEST: Quorum.LATEST, Quorum.ANY: Quorum.EVERY, Quorum.EVERY: Quorum.ANY}
_OWN_COLUMNS = ("state", "raised_at", "cleared_at", "duration")


class _MeasureScope(Scope):
    """An aggregate becomes a column of the alarm's stage."""

    def __init__(self, events: Scope) -> None:
        super().__init__(events.environment, events.relation)
        self._events = events
        self.aggregates: dict[Expr, Named] = {}

    def aggregate(self, node: Node) -> Expr:
        call = self._events.aggregate_call(node)
        named = self.aggregates.setdefault(call, Named(f"$measure{len(self.aggregates)}", call))
        return Column(call.type, named.name)


def _alarm(binder: Binder, node: Node) -> Relation:
    events = binder.relation(node[0])
    binder.require_time(events, node[0])
    scope = binder.scope(events)
    keys = [scope.key(key) for key in node.inside("partition_by")]
    members = _members(scope, node)
    raising = _trigger(scope, node.child("alarm_raise"))
    if clause := node.find("alarm_clear"):
        clearing = _trigger(scope, clause)
    else:
        clearing = Trigger(scope.call("not", raising.condition), _OPPOSITE[raising.quorum])
    measuring = _MeasureScope(scope)
    measures = _measures(measuring, node)

    events, names = events.computed([*keys, *members])
    stage = Alarm(
        inputs=(events.stage,),
        keys=tuple(dict.fromkeys(names[: len(keys)])),
        member=names[-1] if members else None,
        raising=raising,
        clearing=clearing,
        carried=events.columns_but(),
        measures=tuple(measuring.aggregates.values()),
        place=node.place,
    )
    added = [*_own_attributes(scope), *measures]
    taken = {attribute.name.casefold() for attribute in added}
    return Relation(
        stage, (*(_as_trigger(a, taken) for a in events.attributes), *added), True, events.priority
    )


def _members(scope: Scope, node: Node) -> list[Expr]:
    """The column after ANY or EVERY, if there is one."""
    names = [part[0] for side in node.all("alarm_raise", "alarm_clear") for part in side.all(*_QUORUMS)]
    members = [scope.key(name, scope.attribute(name).expr) for name in names]
    if len(set(members)) > 1:
        raise names[1].error(f"RAISE and CLEAR must range over the same column, here {names[0].text}.")
    return members[:1]


def _trigger(scope: Scope, node: Node) -> Trigger:
    quorum, hold = node.find(*_QUORUMS), node.find("alarm_hold")
    return Trigger(
        scope.condition(node[1 if quorum else 0]),
        _QUORUMS[quorum.kind] if quorum else Quorum.LATEST,
        duration(hold[0]) if hold else 0,
    )


def _measures(scope: Scope, node: Node) -> list[Attribute]:
    measures = node.inside("measures")
    refuse_repeats([name for _, name in measures], "measure")
    for _, name in measures:
        if name.text.casefold() in _OWN_COLUMNS:
            raise name.error(f'An alarm has a column "{name.text}" of its own. Choose another name.')
    return [Attribute(new_name(name), scope.bind(value)) for value, name in measures]


def _own_attributes(scope: Scope) -> list[Attribute]:
    raised, cleared = Column(TIMESTAMP, RAISED_AT), Column(TIMESTAMP, CLEARED_AT)
    state = scope.call(
        "case", scope.call("is_null", cleared), Literal(TEXT, "raised"), Literal(TEXT, "cleared")
    )
    values = (state, raised, cleared, scope.call("-", cleared, raised))
    return [Attribute(name, value) for name, value in zip(_OWN_COLUMNS, values, strict=True)]


def _as_trigger(attribute: Attribute, taken: set[str]) -> Attribute:
    """A hold time puts the change later than its event, so the time column is that of the change."""
    shadowed = attribute.name.casefold() in taken
    return replace(
        attribute,
        expr=event_model.event_time() if attribute.is_time else attribute.expr,
        qualifier=attribute.qualifier or ("event" if shadowed else None),
        starred=attribute.starred and not shadowed,
        bound=None,
        in_step=False,
        of_time=None,
    )


def _throttle(binder: Binder, results: Relation, node: Node) -> Relation:
    binder.require_time(results, node)
    scope = binder.scope(results)
    results, keys = results.computed([scope.key(name, scope.attribute(name).expr) for name in node.names])
    stage = Throttle(
        inputs=(results.stage,), keys=tuple(dict.fromkeys(keys)), pause=duration(node[0]), place=node.place
    )
    return replace(results, stage=stage)


EXTENSION = Extension(
    relations={"alarm": _alarm}, clauses={"throttle": _throttle}, timed=frozenset({"alarm", "throttle"})
)
