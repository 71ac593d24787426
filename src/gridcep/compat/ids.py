"""The first release stored state under a hash of the plan. This works those hashes out for a plan of today.

It spells the names of classes and fields as they were then: whoever renames one must translate it here.
"""

import hashlib
from dataclasses import MISSING, fields, is_dataclass, replace
from enum import Enum
from typing import Any

import pyarrow as pa

from gridcep.compute.functions import call
from gridcep.model.events import PRIORITY
from gridcep.model.expr import Call, Expr, Literal, Named
from gridcep.model.time import DAY, Period
from gridcep.model.types import BIGINT, INTERVAL, type_name
from gridcep.plan.basic import Select, Sort, Union
from gridcep.plan.graph import Plan
from gridcep.plan.match import Match
from gridcep.plan.pinned import PinnedGroups, PinnedSort
from gridcep.plan.rewrites import fuse_selects
from gridcep.plan.sharing import SharedFilter
from gridcep.plan.silence import Silence
from gridcep.plan.stage import Stage
from gridcep.plan.window import Whole, Window


def released_ids(plan: Plan) -> dict[str, str]:
    """By today's id. A stage without state that the release did not have may be missing."""
    settled = {query.stage.id for query in plan.queries}
    speller, ids = _Speller(), {}
    then: dict[str, Stage] = {}
    # Selects that stand where there is now a union, so that the release fused them with the next.
    open_ended: set[str] = set()
    for stage in plan.stages:
        inputs = tuple(then[source.id] for source in stage.inputs)
        earlier = _with_released_forms(replace(stage, inputs=inputs))
        if isinstance(stage, Union) and _is_added_hop(stage.inputs[-1]):
            then[stage.id] = replace(earlier, inputs=inputs[:-1]) if len(inputs) > 2 else _unsorted(inputs[0])
            open_ended |= {stage.id} if len(inputs) == 2 else set()
            speller.id(then[stage.id])
            continue
        if isinstance(stage, Select) and stage.inputs[0].id in open_ended - settled:
            earlier = fuse_selects(earlier, inputs[0].inputs)
            open_ended.add(stage.id)
        then[stage.id] = earlier
        if stage.id not in open_ended:
            ids[stage.id] = speller.id(earlier)
    return ids


def _unsorted(stage: Stage) -> Stage:
    """A union has its columns by name. Without one they stood as in the input, and the bounds came last."""
    if not isinstance(stage, Select):
        return stage
    given = stage.inputs[0].schema.names
    bounds = {"$window_start": 1, "$window_end": 2}

    def place(column: Named) -> int:
        return given.index(column.name) if column.name in given else len(given) + bounds.get(column.name, 0)

    return replace(stage, columns=tuple(sorted(stage.columns, key=place)))


def _with_released_forms(stage: Stage) -> Stage:
    if isinstance(stage, PinnedGroups):
        return Window(inputs=stage.inputs, shape=Whole(), keys=stage.keys, aggregates=stage.aggregates)
    if isinstance(stage, PinnedSort):
        return Sort(inputs=stage.inputs, keys=stage.keys, time_column=stage.time_column)
    if isinstance(stage, Match | Silence):
        return replace(stage, measures=tuple(map(_released_measure, stage.measures)))
    if isinstance(stage, Select):
        columns = tuple(Named(column.name, column.expr.rewrite(_released_bound)) for column in stage.columns)
        return replace(stage, columns=columns, where=stage.where and stage.where.rewrite(_released_bound))
    return stage


def _released_measure(measure: Named) -> Named:
    match measure.expr:
        case Call(function="coalesce", args=(level, default)) if measure.name == PRIORITY:
            absent = Literal(BIGINT, 2**31)
            known = call("nullif", [call("coalesce", [level, absent]), absent])
            return Named(PRIORITY, call("coalesce", [known, default]))
    return measure


def _hop_settings(expr: Expr) -> list[Any] | None:
    if not isinstance(expr, Call) or expr.function != "hop_bound":
        return None
    return [arg.value for arg in expr.args[1:] if isinstance(arg, Literal)]


def _released_bound(expr: Expr) -> Expr | None:
    """The bound of a hopping window was spelled as the latest start, moved back and then forth."""
    if (settings := _hop_settings(expr)) is None:
        return None
    slide, back, length, zone = Period(*settings[:3]), settings[4], Period(*settings[5:8]), settings[8]

    def moved(moment: Expr, period: Period, times: int) -> Expr:
        if period.micros:
            return call("+", [moment, Literal(INTERVAL, period.micros * times)], zone)
        steps = (Literal(BIGINT, count * times) for count in (period.months, period.days))
        return call("add_period", [moment, *steps], zone)

    start = moved(call("period_start", expr.children[:5], zone), slide, -back)
    return start if length == Period() else moved(start, length, 1)


def _is_added_hop(stage: Stage) -> bool:
    """Whether it copies events into a window that the release left out, taking no day for a short one."""
    while isinstance(stage, Select) and stage.where is None:
        stage = stage.inputs[0]
    tests = stage.where.walk() if isinstance(stage, Select) and stage.where else ()
    return any(
        0 < settings[5] <= settings[4] * (settings[1] + 28 * settings[2]) * DAY
        for settings in filter(None, map(_hop_settings, tests))
    )


class _Speller:
    def __init__(self) -> None:
        self._ids: dict[Stage, str] = {}

    def id(self, stage: Stage) -> str:
        if stage not in self._ids:
            self._ids[stage] = f"{stage.kind}-{hashlib.sha256(self._fields(stage).encode()).hexdigest()[:16]}"
        return self._ids[stage]

    def _fields(self, value: Any) -> str:
        chosen = (
            f"{spec.name}={self._spell(getattr(value, spec.name))}"
            for spec in sorted(fields(value), key=lambda spec: spec.name)
            if spec.compare and (spec.default is MISSING or getattr(value, spec.name) != spec.default)
        )
        return f"({','.join(chosen)})"

    def _spell(self, value: object) -> str:
        if isinstance(value, SharedFilter):
            return self._spell(value.inputs[0])
        if isinstance(value, Stage):
            return self.id(value)
        if isinstance(value, tuple):
            return f"[{','.join(map(self._spell, value))}]"
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, pa.DataType):
            return type_name(value)
        if isinstance(value, pa.Field):
            return f"{value.name!r}:{type_name(value.type)}"
        return type(value).__name__ + self._fields(value) if is_dataclass(value) else repr(value)
