"""FILL after GROUP BY."""

from contextlib import suppress

from gridcep.model.errors import ProgramError
from gridcep.model.events import PRIORITY
from gridcep.model.expr import Aggregate, Column, Expr, Literal, Named
from gridcep.model.types import BIGINT, INTERVAL, TIMESTAMP, is_number
from gridcep.plan.fill import Fill
from gridcep.plan.stage import Stage
from gridcep.plan.window import Hopping, Window
from gridcep.sql.scope import Scope
from gridcep.sql.syntax import Node

_METHODS = {"PREVIOUS": "PREVIOUS", "PREV": "PREVIOUS", "LINEAR": "LINEAR"}


def filled(scope: Scope, stage: Stage, node: Node) -> Stage:
    if not (isinstance(stage, Window) and isinstance(stage.shape, Hopping)):
        raise node.error(
            "FILL needs a GROUP BY on the bounds of TUMBLE or HOP, or on time_bucket of the events' time."
        )
    method = _METHODS.get(node[0].source.upper())
    constant = None if method else _constant(scope, node[0])
    values, linear = [], []
    for named in stage.aggregates:
        kind, previous = named.expr.type, Column(named.expr.type, named.name)
        value: Expr = Literal(kind, None)
        if named.name == PRIORITY:
            value = previous
        elif isinstance(named.expr, Aggregate) and named.expr.function in ("count", "count_if"):
            value = Literal(BIGINT, 0)
        elif not named.name.startswith("$aggregate"):
            pass
        elif method == "PREVIOUS":
            value = previous
        elif method == "LINEAR" and (is_number(kind) or kind in (TIMESTAMP, INTERVAL)):
            linear.append(named.name)
        elif constant and (constant.type == kind or (is_number(constant.type) and is_number(kind))):
            value = scope.cast(constant, kind)
        values.append(Named(named.name, value))
    return Fill(
        inputs=(stage,),
        shape=stage.shape,
        timezone=stage.timezone,
        keys=stage.keys,
        values=tuple(values),
        linear=tuple(linear),
        place=node.place,
    )


def _constant(scope: Scope, node: Node) -> Literal:
    with suppress(ProgramError):
        if isinstance(value := scope.bind(node), Literal):
            return value
    raise node.error("Write FILL (NULL), FILL (PREVIOUS), FILL (LINEAR), or a constant such as FILL (0).")
